#pragma once

#include <string>
#include <vector>

#include "kernel_selector/kernel.hpp"

/// The names of all kernels. A primitive enters its list by being selected anywhere in the program.
namespace nibble::selector {

/// Sorted.
std::vector<std::string> kernel_names();

/// Fails with the list of kernels unless it is one of them, or "reference".
void check_kernel_name(const std::string& name);

/// Always returns true.
bool add_to_catalogue(std::vector<std::string_view> (*names)());

template <class Params>
inline const bool is_catalogued = add_to_catalogue([] {
  std::vector<std::string_view> names;
  for (const Kernel<Params>* kernel : kernels(Params{})) names.push_back(kernel->name);
  return names;
});

}  // namespace nibble::selector
