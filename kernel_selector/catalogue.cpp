#include "kernel_selector/catalogue.hpp"

#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace nibble::selector {
namespace {

std::vector<std::vector<std::string_view> (*)()>& lists() {
  static std::vector<std::vector<std::string_view> (*)()> all;
  return all;
}

}  // namespace

bool add_to_catalogue(std::vector<std::string_view> (*names)()) {
  lists().push_back(names);
  return true;
}

std::vector<std::string> kernel_names() {
  std::set<std::string_view> names;
  for (const auto& list : lists()) std::ranges::copy(list(), std::inserter(names, names.end()));
  return {names.begin(), names.end()};
}

void check_kernel_name(const std::string& name) {
  const std::vector<std::string> known = kernel_names();
  if (name != "reference" && std::ranges::count(known, name) == 0)
    fail("there is no kernel '{}'; the kernels are {}", name, join(known));
}

}  // namespace nibble::selector
