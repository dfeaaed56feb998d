cmake_minimum_required(VERSION 3.22)
project(nibble VERSION 0.1.0 LANGUAGES CXX)

option(NIBBLE_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(NIBBLE_ONEDNN "Use oneDNN, 2.6 or later, for dense products and convolution" ON)
set(NIBBLE_MPI AUTO CACHE STRING "Use MPI to split experts across ranks: ON, OFF, or AUTO if it is found")
option(NIBBLE_PYTHON "Build the Python package; needs nanobind in Python_EXECUTABLE's environment" OFF)
option(NIBBLE_SANITIZE "Build with ASan and UBSan, and add the fuzzers; needs Clang" OFF)
option(NIBBLE_STATIC_PUGIXML "Link pugixml statically, for programs that run where it is not installed" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# The time is spent in kernels, and a higher level doubles the build.
string(REPLACE "-O3" "-O1" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
add_compile_options(-Wall -Wextra -fPIC)
if(NIBBLE_SANITIZE)
  add_compile_options(-fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all -g1 -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(CLI11 REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(OpenCL REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(pugixml REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(xxhash REQUIRED IMPORTED_TARGET libxxhash)

set(pugixml_library pugixml::pugixml)
if(NIBBLE_STATIC_PUGIXML)
  set(pugixml_library pugixml::static)
endif()

include(cmake/layers.cmake)

nibble_layer(base DEPENDS fmt::fmt Threads::Threads)
target_include_directories(nibble_base PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")

nibble_layer(cl_kernels DEPENDS nibble_base)
file(GLOB_RECURSE kernel_files CONFIGURE_DEPENDS cl_kernels/*.cl cl_kernels/*.h)
add_custom_command(
  OUTPUT embedded_kernels.cpp
  COMMAND "${CMAKE_COMMAND}" "-DFILES=${kernel_files}" -DOUTPUT=embedded_kernels.cpp -P
          "${PROJECT_SOURCE_DIR}/cmake/embed_kernels.cmake"
  DEPENDS ${kernel_files} cmake/embed_kernels.cmake
  VERBATIM)
target_sources(nibble_cl_kernels PRIVATE embedded_kernels.cpp)

nibble_layer(kernel_selector DEPENDS nibble_cl_kernels nlohmann_json::nlohmann_json)
nibble_layer(graph DEPENDS nibble_kernel_selector OpenCL::OpenCL PkgConfig::xxhash EXCLUDE "^onednn/")
include(cmake/onednn.cmake)
nibble_layer(src DEPENDS nibble_graph ${pugixml_library} EXCLUDE "^(python|ranks/mpi)/")
include(cmake/mpi.cmake)
add_library(nibble::nibble ALIAS nibble_src)
target_compile_features(nibble_src PUBLIC cxx_std_20)

nibble_layer(tools DEPENDS nibble_src EXCLUDE "^cli/main.cpp$")
add_executable(nibble tools/cli/main.cpp)
target_link_libraries(nibble PRIVATE nibble_tools CLI11::CLI11)
# Building the command line takes CLI11 longer to optimise than it will ever run.
set_source_files_properties(tools/cli/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_compile_definitions(nibble PRIVATE NIBBLE_VERSION="${PROJECT_VERSION}")

include(cmake/install.cmake)
if(NIBBLE_PYTHON)
  include(cmake/python.cmake)
endif()

if(NIBBLE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
