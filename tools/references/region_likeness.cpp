#include <algorithm>

#include "tools/references/region_problem.hpp"

namespace nibble::bench {
namespace {

using namespace selector;
using Value = RegionBuilder::Value;
using From = Decoder::Link::From;

/// The nodes of the first layers: up to the one whose output the next layer's attention block starts from.
std::size_t nodes_of_layers(const Decoder& region, int layers) {
  for (const Decoder::Node& node : region.body) {
    if (!std::holds_alternative<Attention>(node.params) || layers-- > 0) continue;
    Decoder::Link link = region.body[node.input(Attention::q_input).index].input(0);
    const auto is_bare_norm = [&](const Decoder::Link& each) {
      const auto* norm = each.from == From::node ? std::get_if<RmsNorm>(&region.body[each.index].params) : nullptr;
      return norm != nullptr && norm->residual != RmsNorm::Residual::after;
    };
    if (is_bare_norm(link)) link = region.body[link.index].input(0);
    if (link.from == From::node) return link.index + 1;
  }
  return region.body.size();
}

/// Gives a builder the nodes of a region, on new data.
class Copier {
 public:
  explicit Copier(RegionBuilder& builder) : builder_(builder) {}

  void copy(const Decoder::Node& node) {
    node_ = &node;
    outputs_.push_back(std::visit(*this, node.params));
  }

  using Outputs = std::array<Value, 2>;

  Outputs operator()(const FullyConnected& fc) { return {product(fc, {})}; }
  Outputs operator()(const ExpertProduct& experts) {
    return {product(experts.each, input(FullyConnected::experts_input, 0))};
  }
  Outputs operator()(const RmsNorm& norm) {
    return builder_.norm(input(0, norm.width), norm.residual, input(2, norm.width));
  }
  Outputs operator()(const ExpertRouting& routing) {
    return builder_.routing(input(0, routing.experts), routing.top_k, routing.renormalise);
  }

  Outputs operator()(Attention attention) {
    attention.page_group %= 2;
    const Attention::Geometry& g = attention.geometry;
    return {builder_.attention(attention, input(0, g.q.token), input(1, g.k.token), input(2, g.v.token))};
  }

  Outputs operator()(const Eltwise& eltwise) {
    std::vector<Value> operands;
    for (const Shape& shape : eltwise.shapes)
      operands.push_back(input(operands.size(), shape.empty() ? 1 : shape.back()));
    return {builder_.eltwise(eltwise.steps, operands)};
  }

  Outputs operator()(const ExpertCombine& combine) {
    return {builder_.combine(input(0, combine.width), input(1, combine.top_k),
                             input(ExpertCombine::residual_input, combine.width))};
  }

 private:
  Value product(const FullyConnected& fc, const Value& experts) {
    const Value x = input(FullyConnected::x_input, fc.weights.k);
    return builder_.multiply(
        x, fc, input(FullyConnected::residual_input, fc.epilogue.gated ? fc.weights.n / 2 : fc.weights.n), experts);
  }

  Value input(std::size_t i, std::int64_t width) {
    const Decoder::Link link = node_->input(i);
    if (link.from == From::nowhere) return {};
    if (link.from == From::node) return outputs_[link.index].at(link.port);
    if (!outside_.contains(link.index))
      outside_[link.index] = link.from == From::model ? builder_.constant(width) : builder_.input(width);
    return outside_.at(link.index);
  }

  RegionBuilder& builder_;
  const Decoder::Node* node_ = nullptr;
  std::vector<Outputs> outputs_;
  std::map<std::size_t, Value> outside_;
};

}  // namespace

Problem problem_like(const Decoder& region, int layers, std::int64_t past) {
  constexpr double safe_tie = 3e-3;
  constexpr std::uint64_t most_tries = 5;
  for (std::uint64_t seed = 1;; ++seed) {
    RegionBuilder builder({{static_cast<int>(region.rows), past}}, seed);
    Copier copier(builder);
    for (const Decoder::Node& node : std::span(region.body).first(nodes_of_layers(region, layers))) copier.copy(node);
    if (builder.closest_tie() > safe_tie || seed == most_tries) return builder.problem();
  }
}

}  // namespace nibble::bench
