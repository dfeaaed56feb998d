#include "graph/ocl/sm_90a.hpp"

#include <cctype>
#include <string_view>

namespace nibble::ocl {

std::optional<std::string> retarget_to_sm_90a(std::string binary) {
  constexpr std::string_view target = "\n.target sm_90";
  constexpr std::string_view mark = "//sm_90a ";
  const std::size_t found = binary.find(target);
  if (found == std::string::npos) return std::nullopt;
  const std::size_t end = found + target.size();
  if (std::isalnum(static_cast<unsigned char>(binary[end])) != 0) return std::nullopt;
  binary.insert(end, "a");
  for (std::size_t at = binary.find(mark); at != std::string::npos; at = binary.find(mark, at))
    binary.replace(at, mark.size(), mark.size(), ' ');
  return binary;
}

}  // namespace nibble::ocl
