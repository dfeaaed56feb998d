#include "cl_kernels/sources.hpp"

#include <algorithm>
#include <set>

#include "base/fail.hpp"

namespace nibble::kernels {
namespace {

std::string_view text_of(std::string_view name) {
  const auto file = std::ranges::find(files(), name, &File::name);
  if (file == files().end()) fail("there is no kernel source {}", name);
  return file->text;
}

std::string_view take_line(std::string_view& text) {
  const std::string_view line = text.substr(0, text.find('\n'));
  text.remove_prefix(std::min(text.size(), line.size() + 1));
  return line;
}

/// A comment would swallow the rest of the macro.
void append_macro_body(std::string_view text, std::string& result) {
  while (!text.empty()) {
    const std::string_view line = take_line(text);
    result.append("\\\n").append(line.substr(0, line.find("//"))).push_back(' ');
  }
  result.push_back('\n');
}

void expand(std::string_view name, std::set<std::string, std::less<>>& included, std::string& result) {
  if (!included.emplace(name).second) return;
  constexpr std::string_view directive = "#include \"";
  for (std::string_view rest = text_of(name); !rest.empty();) {
    const std::string_view line = take_line(rest);
    const std::size_t at = line.starts_with('#') ? line.find(directive) : std::string_view::npos;
    if (at == std::string_view::npos) {
      if (line != "#pragma once") result.append(line).push_back('\n');
      continue;
    }
    const std::string_view header = line.substr(at + directive.size(), line.rfind('"') - at - directive.size());
    if (at == 0) {
      expand(header, included, result);
    } else {
      append_macro_body(text_of(header), result.append(line.substr(0, at)));
    }
  }
}

}  // namespace

std::string source(std::string_view name) {
  std::set<std::string, std::less<>> included;
  std::string result;
  expand(std::string(name) + ".cl", included, result);
  return result;
}

}  // namespace nibble::kernels
