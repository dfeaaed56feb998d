#pragma once

#include "graph/ocl/stream.hpp"
#include "graph/primitives/weights.hpp"
#include "kernel_selector/attention/attention.hpp"
#include "kernel_selector/convolution/convolution.hpp"
#include "kernel_selector/cumulative_sum/cumulative_sum.hpp"
#include "kernel_selector/experts/expert_product.hpp"
#include "kernel_selector/experts/experts.hpp"
#include "kernel_selector/layer_norm/layer_norm.hpp"
#include "kernel_selector/matmul/matmul.hpp"
#include "kernel_selector/pool/pool.hpp"
#include "kernel_selector/reduce/reduce.hpp"
#include "kernel_selector/rms_norm/rms_norm.hpp"
#include "kernel_selector/scatter/scatter.hpp"

/// Problems serve the tests, the benchmarks and the tuner alike: one primitive on seeded random data, with a host f64
/// reference.
namespace nibble::bench {

struct Problem {
  std::function<selector::Selection(const selector::Context&)> select;
  /// In the order of the primitive's inputs; an absent one is empty.
  std::vector<Tensor> inputs = {};
  /// They stand in for those inputs.
  std::map<std::size_t, graph::Weights> weights = {};
  std::vector<std::pair<DataType, Shape>> outputs = {};
  /// |outputs - reference| / |reference|, on a sample of the outputs where there are many.
  std::function<double(const std::vector<Tensor>&)> error = {};
  /// What must be read and written.
  std::int64_t bytes = 0;
};

/// Adds up an error. Any NaN makes it infinite.
class ErrorSum {
 public:
  void add(double got, double expected);
  double value() const;

 private:
  double difference_ = 0, size_ = 0;
};

double relative_error(const Tensor& got, const Tensor& expected);

/// Every position below `count` if there are at most `most`, and else that many spread over them, the last included.
std::vector<std::int64_t> sample_positions(std::int64_t count, std::int64_t most);

graph::Weights random_weights(const selector::WeightsFormat& format, std::uint64_t seed);
double weight_at(const graph::Weights& weights, std::int64_t row, std::int64_t column);
/// The output of a sum, or of a gate and its `up`, after the bias and before the residual.
double activated(const selector::Epilogue& epilogue, double sum, double up = 1);

/// `magnitude` is that of the activations.
Problem fc_problem(const selector::FullyConnected& fc, double magnitude = 1, std::uint64_t seed = 7);
Problem expert_problem(const selector::ExpertProduct& product);
/// Fills in the geometry but for the query and key counts. `past` is the rows in the cache, if there is one.
Problem attention_problem(selector::Attention attention, std::int64_t past, double magnitude = 1,
                          std::uint64_t seed = 11);
/// A step as an engine makes it, of sequences with so many new rows after so many in the cache. Those of one row come
/// first. It also has rows that belong to none of them. With `looks_ahead`, the others do so in turn in windows,
/// everywhere and never.
Problem ragged_attention_problem(selector::Attention attention,
                                 const std::vector<std::pair<int, std::int64_t>>& sequences);
/// An f16 or u8 cache rounds the new rows whichever kernel reads them, which then stands in for the kernel's tolerance.
inline std::optional<double> cache_rounding_error(const selector::Attention& attention) {
  return attention.cache_type.value_or(DataType::f32) != DataType::f32 ? std::optional(1e-3) : std::nullopt;
}
/// The inputs of attention on sequences with so many new rows after so many in the cache, of which it fills in the
/// geometry. A negative past only fills the step up. The step is the same for any seed, window or page group.
std::vector<Tensor> step_inputs(selector::Attention& attention,
                                const std::vector<std::pair<int, std::int64_t>>& sequences, std::uint64_t seed);
/// The whole output, as [rows, heads * value_dim].
Tensor attention_reference(const selector::Attention& attention, const std::vector<Tensor>& in);
Problem rms_norm_problem(const selector::RmsNorm& norm);
/// `data` has the reduction's type and at least as many elements.
Problem reduce_problem(const selector::Reduce& reduce, const Tensor& data);
Problem top_k_problem(const selector::TopK& top, const Tensor& data);
Problem combine_problem(const selector::ExpertCombine& combine, bool skips);
Problem convolution_problem(const selector::Convolution& convolution);
/// Its windows do not adapt.
Problem pool_problem(const selector::Pool& pool);
Problem matmul_problem(const selector::MatMul& matmul);
Problem layer_norm_problem(const selector::LayerNorm& norm);
Problem cumulative_sum_problem(const selector::CumulativeSum& sum);
/// `count` indices into a list of `size`, half of them out of range.
Problem pick_problem(std::int64_t size, std::int64_t count);

}  // namespace nibble::bench
