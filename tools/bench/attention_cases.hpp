#pragma once

#include "tools/bench/kernel_cases.hpp"

namespace nibble::bench {

/// The cases of `nibble bench --kernels` for attention on a paged KV cache.
std::vector<KernelCase> attention_cases(const Options& options);

}  // namespace nibble::bench
