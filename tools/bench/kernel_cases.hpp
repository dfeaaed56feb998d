#pragma once

#include "tools/references/problem.hpp"

namespace nibble::bench {

/// One row of `nibble bench --kernels`.
struct KernelCase {
  std::string family, name;
  std::function<Problem()> make;
  /// Empty for the selector's choice.
  std::string forced = {};
  /// None for that of f32 or f16 arithmetic, by the kernel.
  std::optional<double> allowed_error = {};
};

std::vector<KernelCase> kernel_cases(const selector::Context& context, const Options& options);

}  // namespace nibble::bench
