#pragma once

#include "graph/graph.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {

/// Writes a stateful language model of one head from parts, in the spelling of optimum-intel's exports.
class LanguageModel {
 public:
  static constexpr std::int64_t width = 16, vocabulary = 50;

  explicit LanguageModel(IrBuilder& builder, bool takes_positions = true);

  Port op(const std::string& type, const std::vector<Port>& inputs, const IrBuilder::Attributes& attributes = {}) {
    return ir.op(type, inputs, attributes);
  }
  Port integer(std::int64_t value) { return ir.constant(integers({}, {value})); }
  Port real(Port x) { return ir.convert(x, f32); }
  Port size(Port x, std::int64_t axis) { return op("Gather", {op("ShapeOf", {x}), integer(axis), integer(0)}); }
  /// Of scalars.
  Port shape(const std::vector<Port>& sizes);
  Port range(Port start, Port stop) { return op("Range", {start, stop, integer(1)}, {{"output_type", "i64"}}); }
  Port unsqueeze(Port x, const Integers& axes) { return op("Unsqueeze", {x, ir.integers(axes)}); }
  Port concat(const std::vector<Port>& parts, int axis) {
    return op("Concat", parts, {{"axis", std::to_string(axis)}});
  }
  Port slice(Port x, Port start, Port stop, std::int64_t axis);
  Port reduce(const std::string& type, Port x, const Integers& axes, bool keep = true);
  Port all_of(const std::vector<Port>& conditions);
  Port additive(Port seen) { return op("Select", {seen, ir.scalar(0), ir.scalar(-65504)}); }
  Port causal() { return op("LessEqual", {key, query}); }
  /// A product with random weights.
  Port project(Port x, std::int64_t outputs = width);

  /// A variable [batch, sizes...] that starts as zeros; a size of 0 is dynamic.
  Port read(const std::string& name, const Integers& sizes);
  void assign(const std::string& name, Port value) { op("Assign", {value}, {{"variable_id", name}}); }
  /// The cache "key" or "value" with `rows` [batch, tokens, width] appended, as [batch, 1, keys, width].
  Port append(const std::string& name, Port rows);
  /// All are [batch, tokens, width]. The mask may be empty.
  Port attend(Port q, Port k, Port v, Port mask);
  /// `x` plus its attention to itself, with RoPE if there are `frequencies` [width / 2].
  Port layer(Port x, Port mask, Port frequencies = {});
  Port layer(Port x) { return layer(x, additive(all_of({causal(), present}))); }

  IrBuilder& ir;
  Port ids, attention_mask, positions;
  /// Scalars.
  Port batch, past, tokens, total;
  /// Positions [1, 1, tokens, 1] and [1, 1, 1, keys], and attention_mask as booleans [batch, 1, 1, keys].
  Port query, key, present;
  Port embedded;

 private:
  Port beams_;
  std::map<std::string, Port> caches_;
  Random random_{1};
};

using ModelBody = std::function<Port(LanguageModel&)>;

/// `body` gives the rows that the head reads.
fs::path write_language_model(const ModelBody& body, bool takes_positions = true);

/// The model after all passes. It takes no device.
graph::Graph compiled_graph(const fs::path& model, bool fusion = true);

}  // namespace nibble::test
