#include "src/ir/importers/families.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/text.hpp"
#include "graph/primitives/gather.hpp"

namespace nibble::ir {

Value as_positions(Layer& layer, Value value) {
  if (value.type() != DataType::u64) return value;
  const Value farthest = layer.convert(layer.model.graph.scalar(DataType::i64, 0x1p63), DataType::u64);
  return layer.convert(layer.eltwise("Minimum", {value, farthest}), DataType::i64);
}

Values inputs_with_positions(Layer& layer, const std::vector<std::size_t>& positions) {
  Values inputs = layer.inputs;
  for (const std::size_t i : positions) inputs.at(i) = as_positions(layer, inputs.at(i));
  return inputs;
}

double within_type(double value, DataType type) {
  if (is_floating(type)) return value;
  const double end = std::ldexp(1, bit_width(type) - (is_signed_integer(type) ? 1 : 0));
  return std::clamp(value, is_signed_integer(type) ? -end : 0, end - 1);
}

Value clamped(Layer& layer, Value x, double low, double high) {
  return layer.eltwise("Minimum",
                       {layer.eltwise("Maximum", {x, layer.scalar_like(x, low)}), layer.scalar_like(x, high)});
}

Value entry(Layer& layer, Value x, std::int64_t axis, std::int64_t index) {
  return layer.add(Gather(),
                   {x, layer.model.graph.scalar(DataType::i64, static_cast<double>(index)), layer.list({axis})});
}

const std::vector<Family>& families() {
  static const std::vector<Family> all{
      {"graph and state", graph_importers()},
      {"data movement", movement_importers()},
      {"blocks and patches", block_importers()},
      {"indexing", index_importers()},
      {"elementwise", elementwise_importers()},
      {"reductions", reduction_importers()},
      {"normalisation", normalisation_importers()},
      {"products", product_importers()},
      {"convolution and pooling", window_importers()},
      {"resampling", resampling_importers()},
      {"sampling at coordinates", sampling_importers()},
      {"searches", search_importers()},
      {"recurrent", recurrent_importers()},
  };
  return all;
}

const Importer* find_importer(std::string_view type) {
  static const auto by_type = [] {
    std::unordered_map<std::string, const Importer*> map;
    for (const Family& family : families()) {
      for (const Importer& importer : family.importers) map.emplace(lower_case(importer.type), &importer);
    }
    return map;
  }();
  const auto found = by_type.find(lower_case(type));
  return found == by_type.end() ? nullptr : found->second;
}

}  // namespace nibble::ir
