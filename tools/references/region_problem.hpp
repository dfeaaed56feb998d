#pragma once

#include "kernel_selector/decoder/decoder.hpp"
#include "tools/models/random.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {

/// Builds a region node by node on seeded random data, and computes each node in f64 on the host as it goes.
class RegionBuilder {
 public:
  /// Rows of floats: an input of the region, or an output of one of its nodes.
  struct Value {
    selector::Decoder::Link link;
    Tensor rows;

    explicit operator bool() const { return bool(rows); }
    std::int64_t width() const { return rows.get_shape().back(); }
  };

  /// Each sequence has so many new rows after so many in the cache. With a negative past its rows only fill the step
  /// up.
  explicit RegionBuilder(std::vector<std::pair<int, std::int64_t>> sequences, std::uint64_t seed = 3);

  /// The first is the residual stream, and the problem's error is that of what the region adds to it.
  Value input(std::int64_t width, double magnitude = 1);
  /// One row, which is broadcast.
  Value constant(std::int64_t width);

  /// `format` gives all but the sizes.
  Value product(const Value& x, selector::WeightsFormat format, std::int64_t n, selector::Prologue prologue,
                selector::Epilogue epilogue, const Value& residual = {});
  /// Of the geometry it takes the first columns.
  Value attention(selector::Attention attention, const Value& q, const Value& k, const Value& v);
  /// The norm, and with Residual::before the sum.
  std::array<Value, 2> norm(const Value& x, selector::RmsNorm::Residual order, const Value& residual = {});
  Value eltwise(std::string_view operation, const std::vector<Value>& operands);
  Value eltwise(const std::vector<selector::Step>& steps, const std::vector<Value>& operands);
  /// The weights and the experts.
  std::array<Value, 2> routing(const Value& scores, std::int64_t top_k, bool renormalise);
  /// By the `experts`, if there are any. Of `fc` it takes the sizes too.
  Value multiply(const Value& x, selector::FullyConnected fc, const Value& residual, const Value& experts);
  Value combine(const Value& rows, const Value& weights, const Value& residual);
  /// A routing by `scores`, the chosen experts' gate and up of the normalised x, their down, and the combine.
  Value mixture(const Value& x, const Value& scores, std::int64_t top_k, bool renormalise,
                const selector::WeightsFormat& format, std::int64_t intermediate, const Value& residual);

  /// Its output is the last node's.
  Problem problem() const;
  /// The least distance of a chosen expert's score from one that is left out. Rounding may cross a small one.
  double closest_tie() const { return closest_tie_; }

 private:
  /// Gives an input of the region a place in the next node, unless it has one in an earlier.
  Value add(selector::Decoder::Params params, std::vector<Value> inputs, Tensor output);
  Value of_model(Tensor tensor) { return {{selector::Decoder::Link::From::model}, std::move(tensor)}; }

  std::vector<std::pair<int, std::int64_t>> sequences_;
  selector::Decoder region_;
  Problem problem_;
  models::Random random_;
  /// The index of each input that has one, by its elements' address.
  std::map<const void*, std::size_t> placed_;
  Tensor stream_, last_;
  double closest_tie_ = 1;
  /// What all attention nodes share: the step and the rotation.
  std::vector<Tensor> shared_;
};

/// The first layers of a model's region, on one sequence with that many tokens in the cache.
Problem problem_like(const selector::Decoder& region, int layers, std::int64_t past);

/// The usual layer: h = x + o(attention(qkv(norm(x)))), and then h + down(gate_up(norm(h))).
RegionBuilder::Value add_attention_block(RegionBuilder& region, const RegionBuilder::Value& x,
                                         selector::Attention attention, const selector::WeightsFormat& format);
RegionBuilder::Value add_mlp_block(RegionBuilder& region, const RegionBuilder::Value& h, std::int64_t intermediate,
                                   const selector::WeightsFormat& format);
RegionBuilder::Value add_mixture_block(RegionBuilder& region, const RegionBuilder::Value& h, std::int64_t top_k,
                                       std::int64_t intermediate, const selector::WeightsFormat& router,
                                       const selector::WeightsFormat& experts);

}  // namespace nibble::bench
