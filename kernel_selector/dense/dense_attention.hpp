#pragma once

#include <optional>

#include "kernel_selector/dense/forms.hpp"
#include "kernel_selector/kernel.hpp"
#include "nibble/options.hpp"

namespace nibble::selector {

/// Scaled dot-product attention without a KV cache. The output is [batch, queries, heads, head_dim].
/// cl_kernels/dense/dense_attention_mma.cl has the details.
struct DenseAttention {
  enum Input : std::uint8_t { q_input, k_input, v_input, mask_input };

  /// Where q, k or v lies in its input, which is a matrix with a head's vector in some columns of a row.
  struct Source {
    std::int64_t rows = 0, width = 0;
    /// A token is one row. These count rows, and heads within a row; a step of 0 broadcasts.
    std::int64_t batch_rows = 0, head_rows = 0, first_head = 0, head_step = 0;
    /// The input is a narrow tensor, for which `head_dim` must be 64.
    bool narrow = false;
    /// It is the same tensor as the input before it.
    bool repeats = false;
  };

  std::int64_t batch = 0, heads = 0, queries = 0, keys = 0, head_dim = 0;
  float scale = 1;
  bool causal = false;
  std::array<Source, 3> sources = {};
  std::optional<DataType> mask_type = {};
  /// Along the batch, the heads, the queries and the keys.
  std::array<std::int64_t, 4> mask_steps = {};
  /// Those of the output. A narrow one needs heads of 64.
  Forms forms = {};
  Precision precision = Precision::automatic;
};

KernelList<DenseAttention> kernels(const DenseAttention&);

}  // namespace nibble::selector
