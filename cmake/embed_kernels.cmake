# Writes OUTPUT, a C++ file that holds the text of each of FILES. Run with `cmake -P`.
set(entries "")
foreach(file IN LISTS FILES)
  get_filename_component(name "${file}" NAME)
  if(DEFINED path_of_${name})
    message(FATAL_ERROR "Kernel files are found by name alone, but two share one: ${path_of_${name}} and ${file}")
  endif()
  set(path_of_${name} "${file}")
  file(READ "${file}" text)
  string(APPEND entries "      {\"${name}\", R\"OPENCL(${text})OPENCL\"sv},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"cl_kernels/sources.hpp\"

std::span<const nibble::kernels::File> nibble::kernels::files() {
  // With their lengths, which are too many steps for a compiler to count.
  using namespace std::string_view_literals;
  static constexpr File all[]{
${entries}  };
  return all;
}
")
