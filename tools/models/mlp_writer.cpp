#include "tools/models/mlp_writer.hpp"

namespace nibble::models {

using Port = IrBuilder::Port;
using enum DataType;

Port MlpWriter::activated(Port gate) {
  return a_.gelu ? ir_.op("Gelu", {gate}, {{"approximation_mode", "TANH"}}) : ir_.op("Swish", {gate});
}

Port MlpWriter::gated_halves(Port both, std::int64_t width) {
  const Port gate = ir_.op("VariadicSplit", {both, index(-1), list({width, -1})}, {}, 2);
  return ir_.op("Multiply", {activated(gate), gate.next()});
}

Port MlpWriter::feed_forward(Port x, std::int64_t width, const Shape& experts, const std::string& name) {
  const auto project = [&](Port input, std::int64_t n, std::int64_t k, double gain, const std::string& own) {
    Shape rows = experts;
    rows.push_back(n);
    return linear(input, rows, k, gain, a_.mlp_bias, name + own);
  };
  const Port inner = a_.merged_projections
                         ? gated_halves(project(x, 2 * width, a_.hidden, 1, "gate_up_proj"), width)
                         : ir_.op("Multiply", {activated(project(x, width, a_.hidden, 1, "gate_proj")),
                                               project(x, width, a_.hidden, 1, "up_proj")});
  return project(inner, a_.hidden, width, 0.5, "down_proj");
}

/// The gains bring a few of the gates and ups past the limit.
Port MlpWriter::clamped_feed_forward(Port x) {
  const Port both = linear(x, {a_.experts, 2 * a_.intermediate}, a_.hidden, 3.5, true, "gate_up_proj");
  const Port gate = ir_.op("Minimum", {slice(both, 2, 0, to_the_end, 2), ir_.scalar(7, f32, 3)});
  const Port up = ir_.op("Clamp", {slice(both, 2, 1, to_the_end, 2)}, {{"min", "-7"}, {"max", "7"}});
  const Port inner =
      ir_.op("Multiply", {ir_.op("Add", {up, ir_.scalar(1, f32, 3)}), ir_.op("Swish", {gate, ir_.scalar(1.702)})});
  return linear(inner, {a_.experts, a_.hidden}, a_.intermediate, 0.04, true, "down_proj");
}

Port MlpWriter::top_k(Port x, Port count, const std::string& mode) {
  return ir_.op("TopK", {x, count},
                {{"axis", "-1"}, {"mode", mode}, {"sort", "value"}, {"index_element_type", "i64"}, {"stable", "false"}},
                2);
}

MlpWriter::Routing MlpWriter::route(Port tokens) {
  const auto softmax = [&](Port x) { return ir_.op("SoftMax", {x}, {{"axis", "-1"}}); };
  Port scores = product(tokens, weights_.matrix({a_.experts}, a_.hidden, 2), "router");
  if (a_.expert_spelling == ExpertSpelling::gpt_oss)
    scores = ir_.op("Add", {scores, weights_.uniform(f32, {1, a_.experts}, -0.3, 0.3)});
  const bool softmax_first = a_.expert_spelling == ExpertSpelling::dense;
  const Port top = top_k(softmax_first ? softmax(scores) : scores, index(a_.experts_per_token), "max");
  const Port weights = !softmax_first          ? softmax(top)
                       : a_.normalised_routing ? ir_.op("Divide", {top, reduce("ReduceSum", top, -1, true)})
                                               : top;
  return {weights, ir_.convert(top.next(), i32)};
}

/// With as many rows as `like`.
Port MlpWriter::zeros(Port like, std::int64_t width) {
  return ir_.op("Broadcast", {ir_.scalar(0), concat({unsqueeze(size_of(like, 0), {0}), list({width})})},
                {{"mode", "numpy"}});
}

Port MlpWriter::scatter(Port data, Port indices, Port updates, std::int64_t axis, const std::string& reduction) {
  return ir_.op("ScatterElementsUpdate", {data, indices, updates, index(axis)},
                {{"reduction", reduction}, {"use_init_val", "true"}});
}

Port MlpWriter::dense_mixture(Port tokens) {
  const bool clamps = a_.expert_spelling == ExpertSpelling::gpt_oss;
  const Port repeated = reshape(ir_.op("Tile", {tokens, list({a_.experts, 1})}), list({a_.experts, -1, a_.hidden}));
  Port rows = clamps ? clamped_feed_forward(repeated) : feed_forward(repeated, a_.intermediate, {a_.experts});
  const auto [weights, experts] = route(tokens);
  Port dense =
      unsqueeze(ir_.op("Transpose", {scatter(zeros(experts, a_.experts), experts, weights, 1), list({1, 0})}), {2});
  if (clamps) {
    rows = reshape(rows, concat({list({a_.experts}), unsqueeze(size_of(experts, 0), {0}), list({-1, a_.hidden})}));
    dense = unsqueeze(dense, {3});
  }
  return reduce("ReduceSum", ir_.op("Multiply", {rows, dense}), 0, false);
}

Port MlpWriter::sorted_mixture(Port tokens) {
  const auto [weights, experts] = route(tokens);
  const Port flat = reshape(experts, list({-1}));
  const Port order = top_k(flat, size_of(flat, 0), "min").next();
  const Port token_of_row = ir_.op("Divide", {order, index(a_.experts_per_token)});
  const Port marks = scatter(zeros(weights, a_.experts), experts, expand(ir_.scalar(1), shape_of(weights)), 1);
  const Port counts = reduce("ReduceSum", ir_.convert(marks, i64), 0, false);
  std::vector starts{list({0}), gather(counts, list({0}))};
  for (std::int64_t expert = 1; expert < a_.experts; ++expert)
    starts.push_back(ir_.op("Add", {starts.back(), gather(counts, list({expert}))}));

  const auto by_slices = [&](Port x, std::int64_t n, std::int64_t k, double gain, const std::string& name) {
    std::vector<Port> parts;
    for (std::size_t i = 0; i + 1 < starts.size(); ++i) {
      const Port own = ir_.op("Slice", {x, starts[i], starts[i + 1], list({1}), list({0})});
      parts.push_back(linear(own, {n}, k, gain, false, fmt::format("{}.{}", name, i)));
    }
    return ir_.named(concat(parts), prefix_ + name);
  };
  const Port both = by_slices(gather(tokens, token_of_row), 2 * a_.intermediate, a_.hidden, 1, "gate_up_proj");
  const Port rows = by_slices(gated_halves(both, a_.intermediate), a_.hidden, a_.intermediate, 0.5, "down_proj");
  const Port weighted = ir_.op("Multiply", {rows, unsqueeze(gather(reshape(weights, list({-1})), order), {1})});
  const Port places = expand(reshape(token_of_row, list({-1, 1})), list({1, a_.hidden}));
  return scatter(zeros(tokens, a_.hidden), places, weighted, 0, "sum");
}

Port MlpWriter::mlp(Port x, std::int64_t layer) {
  if (a_.experts == 0 || a_.dense_layers.contains(layer))
    return feed_forward(x, a_.experts > 0 ? a_.dense_intermediate : a_.intermediate, {});
  const Port tokens = reshape(x, list({-1, a_.hidden}));
  Port sum = ir_.named(a_.expert_spelling == ExpertSpelling::sorted ? sorted_mixture(tokens) : dense_mixture(tokens),
                       prefix_ + "experts");
  if (a_.shared_intermediate > 0) {
    const Port gate = ir_.op("Sigmoid", {linear(tokens, {1}, a_.hidden, 1, false, "shared_expert_gate")});
    sum = ir_.op("Add",
                 {sum, ir_.op("Multiply", {gate, feed_forward(tokens, a_.shared_intermediate, {}, "shared_expert.")})});
  }
  return reshape(sum, shape_of(x));
}

}  // namespace nibble::models
