#pragma once

#include "graph/primitives/shapes.hpp"
#include "graph/primitives/sliding.hpp"
#include "src/ir/layer.hpp"

/// The importers, a file to a family. A layer that needs no kernel of its own is spelled in other primitives.
namespace nibble::ir {

using namespace graph;
using Values = std::vector<Value>;

inline constexpr std::size_t any_number = 1 << 16;

/// Positions as primitives read them, which is signed: a u64 beyond i64 must lie far out, not count from the end.
Value as_positions(Layer& layer, Value value);
/// The layer's inputs, with that done to those that `positions` lists.
Values inputs_with_positions(Layer& layer, const std::vector<std::size_t>& positions);

/// A layer that is one primitive on the same inputs, of which `positions` lists the indices and bounds.
template <class Make>
auto direct(Make make, const std::vector<std::size_t>& positions = {}) {
  return [make, positions](Layer& layer) {
    return Values{layer.add(make(layer), inputs_with_positions(layer, positions))};
  };
}

template <class P>
auto direct(const std::vector<std::size_t>& positions = {}) {
  return direct([](const Layer&) { return P(); }, positions);
}

/// A layer with one output.
template <class Make>
auto single(Make make) {
  return [make](Layer& layer) { return Values{make(layer)}; };
}

/// The nearest value that the type holds.
double within_type(double value, DataType type);

Value clamped(Layer& layer, Value x, double low, double high);
/// One entry along an axis, without that axis.
Value entry(Layer& layer, Value x, std::int64_t axis, std::int64_t index);

Sliding sliding_of(const Layer& layer);

/// The weighted sums that give each position of one axis. A position outside the axis counts as 0.
struct Taps {
  std::int64_t first = 0;
  std::vector<double> weights = {};
};

/// Applies `taps` along the `nth` of `axes`. It gets the operands `like` (only its shape), `axes` and `values`, and
/// that axis.
using TapsOf = std::function<std::vector<Taps>(Operands, std::size_t axis)>;
Value resample(Layer& layer, Value x, Value axes, std::int64_t nth, Value like, const Values& values,
               const TapsOf& taps);

std::vector<Importer> graph_importers();
std::vector<Importer> movement_importers();
std::vector<Importer> block_importers();
std::vector<Importer> index_importers();
std::vector<Importer> elementwise_importers();
std::vector<Importer> reduction_importers();
std::vector<Importer> normalisation_importers();
std::vector<Importer> product_importers();
std::vector<Importer> window_importers();
std::vector<Importer> resampling_importers();
std::vector<Importer> sampling_importers();
std::vector<Importer> search_importers();
std::vector<Importer> recurrent_importers();

}  // namespace nibble::ir
