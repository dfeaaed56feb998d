#pragma once

#include <span>
#include <string>
#include <string_view>

namespace nibble::kernels {

struct File {
  std::string_view name;
  std::string_view text;
};

/// Every .cl file and header below this folder, embedded at build time. A name has no folder in it.
std::span<const File> files();

/// The text of NAME.cl with its headers in place, each once. `#define NAME(...) #include "header"` makes the header the
/// body of that macro, for code that is needed in several versions.
std::string source(std::string_view name);

}  // namespace nibble::kernels
