#pragma once

#include "tools/bench/kernel_cases.hpp"

namespace nibble::bench {

/// The cases of `nibble bench --kernels` for the persistent decoder; none on a device that cannot run it.
std::vector<KernelCase> decoder_cases(const selector::Context& context, const Options& options);

}  // namespace nibble::bench
