#pragma once

#include "base/arithmetic.hpp"
#include "kernel_selector/attention/kv_format.hpp"
#include "kernel_selector/kernel.hpp"

/// Layers that carry a state of a fixed size for each sequence. The Step says which rows continue which state;
/// cl_kernels/recurrent/step_runs.h has the details.
namespace nibble::selector {

/// The pool keeps a state of so many floats as it does a page of this format, in order from the page's start.
inline KvFormat state_format(std::int64_t floats) { return {DataType::f32, 1, ceil_div(floats, page_tokens)}; }
inline std::int64_t slot_floats(std::int64_t floats) { return state_format(floats).page_bytes() / 4; }

/// Where an operand's columns start in its tensor [rows, width].
struct OperandColumns {
  std::int32_t start = 0, width = 0;
};

/// A causal convolution of each channel along the tokens, as cl_kernels/recurrent/short_convolution.cl defines it.
struct ShortConvolution {
  enum Input : std::uint8_t {
    x_input,
    before_input,
    after_input,
    columns_input,
    filters_input,
    bias_input,
    state_input,
    step_input,
    /// As Attention::sizes_input.
    sizes_input,
    inputs
  };
  /// Its window is in registers.
  static constexpr std::int64_t most_kept = 16;

  /// A state has each channel's last `kept` inputs, which are at least `taps` - 1.
  std::int64_t channels, taps, kept;
  bool before = false, after = false, bias = false, silu = false;
  std::int64_t rows = 0;
  std::array<OperandColumns, columns_input> sources = {};
};

KernelList<ShortConvolution> kernels(const ShortConvolution&);

/// The gated delta rule with its gated RMSNorm, as cl_kernels/recurrent/delta_rule.h defines it.
struct DeltaRule {
  enum Input : std::uint8_t {
    q_input,
    k_input,
    v_input,
    a_input,
    b_input,
    z_input,
    columns_input,
    decays_input,
    gamma_input,
    state_input,
    step_input,
    sizes_input,
    inputs
  };
  /// Of `key_dim` and `value_dim`.
  static constexpr std::int64_t largest_dim = 1024;

  std::int64_t heads, key_dim, value_dim;
  float query_scale = 1, length_epsilon = 0, norm_epsilon = 0;
  /// About how many of the step's runs have one row, and how many have more. It is exact only that there are no longer
  /// ones if `long_runs` is 0.
  std::int64_t rows = 0, short_runs = 0, long_runs = 0;
  std::array<OperandColumns, columns_input> sources = {};
};

KernelList<DeltaRule> kernels(const DeltaRule&);

/// The position of each of the step's rows in its text. Its one input is the step.
struct TokenPositions {
  DataType type;
  std::int64_t rows;
};

KernelList<TokenPositions> kernels(const TokenPositions&);

}  // namespace nibble::selector
