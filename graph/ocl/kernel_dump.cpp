#include "graph/ocl/kernel_dump.hpp"

#include <fmt/core.h>

#include <map>
#include <mutex>
#include <set>

#include "base/files.hpp"
#include "graph/ocl/runtime.hpp"

namespace nibble::ocl {
namespace {

/// A name is the model's text, so all that could end or continue a line for some compiler is spelled out.
std::string user_comment(std::string_view name) {
  std::string text = "// Used by \"";
  for (const char c : name) {
    const bool plain = c >= ' ' && c <= '~' && c != '\\' && c != '"' && c != '?';
    text += plain ? std::string{c} : fmt::format("\\x{:02x}", static_cast<unsigned char>(c));
  }
  return text + "\"\n";
}

struct Users {
  std::set<std::string> names;
  std::string comments;
};

}  // namespace

std::string dump_name(const selector::Launch& launch) {
  return launch.source + "-" + digest(launch.source + launch.build_options + launch.defines.str()).substr(0, 8);
}

void dump_kernel(const std::filesystem::path& folder, const selector::Launch& launch,
                 const std::optional<std::string>& log, const std::vector<std::string>& users) {
  if (folder.empty()) return;
  static std::mutex mutex;
  static std::map<std::string, Users> users_by_file;
  const std::string stem = folder / "kernels" / dump_name(launch);
  const std::scoped_lock lock(mutex);
  Users& known = users_by_file[stem];
  for (const std::string& name : users) {
    if (known.names.insert(name).second) known.comments += user_comment(name);
  }
  std::string source = full_source(launch);
  write_file(stem + ".cl", source.insert(source.find('\n') + 1, known.comments));
  write_file(stem + ".options", launch.build_options + "\n");
  if (log) write_file(stem + ".log", *log);
}

}  // namespace nibble::ocl
