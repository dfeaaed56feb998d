#pragma once

#include "kernel_selector/kernel.hpp"

namespace nibble::selector {

/// Picks each token's experts from f32 scores [tokens][experts]. Outputs: f32 weights and i32 experts, [tokens][top_k].
struct ExpertRouting {
  std::int64_t tokens, experts, top_k;
  /// Makes each token's weights sum to 1; otherwise they are the softmax over all experts.
  bool renormalise;
  /// A second input, f32 [experts], has a factor for each expert's weight.
  bool factors = false;
};

KernelList<ExpertRouting> kernels(const ExpertRouting&);

/// The weighted sum of each token's expert rows. cl_kernels/experts/expert_combine.cl has the details.
struct ExpertCombine {
  enum Input : std::uint8_t { rows_input, weights_input, experts_input, residual_input, shared_input, gate_input };

  DataType type;
  std::int64_t tokens, top_k, width;
  /// The first size of rows [experts][tokens][width]; 0 for rows [tokens][top_k][width].
  std::int64_t experts = 0;
  bool has_experts = false;
  bool residual = false;
  /// A shared expert's rows [tokens][width] are added too, each times its f32 gate [tokens].
  bool shared = false;
};

KernelList<ExpertCombine> kernels(const ExpertCombine&);

}  // namespace nibble::selector
