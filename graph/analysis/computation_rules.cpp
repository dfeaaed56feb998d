// Primitives that compute. Beyond elementwise ones, a rule says only what an element depends on.
#include <algorithm>

#include "graph/analysis/rules.hpp"
#include "graph/primitives/convolution.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/experts.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "graph/primitives/layer_norm.hpp"
#include "graph/primitives/loop.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/rms_norm.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/weights.hpp"
#include "kernel_selector/experts/experts.hpp"

namespace nibble::graph {
namespace {

Rule eltwise_rule(SymbolicGraph& graph, const Node& node) {
  TermList shape;
  for (const Value input : node.inputs) shape = graph.broadcast_shapes(shape, graph.shape(input));
  return {shape, [&graph, &node, shape](const TermList& at) {
            TermList values;
            std::vector<DataType> types;
            for (const Value input : node.inputs) {
              values.push_back(graph.broadcast_element(input, shape, at));
              types.push_back(input.type());
            }
            for (const selector::Step& step : node.as<Eltwise>()->steps) {
              TermList operands;
              for (const std::size_t operand : step.operands) operands.push_back(values[operand]);
              values.push_back(graph.terms.apply(*step.operation, step.type, types[step.operands.back()], operands));
              types.push_back(step.type);
            }
            return values.back();
          }};
}

/// An element depends on the first input's elements with the same first `kept` indices, and on all of the others.
Rule by_rows(SymbolicGraph& graph, const Node& node, TermList shape, std::size_t kept) {
  return {std::move(shape), [&graph, &node, kept](const TermList& at) {
            TermList operands(at.begin() + std::ssize(first_of(at, kept)), at.end());
            graph.take_in(operands, node.inputs[0], first_of(at, kept));
            for (const Value other : std::span(node.inputs).subspan(1)) {
              const bool is_alike = other && graph.shape(other) == graph.shape(node.inputs[0]);
              if (other) graph.take_in(operands, other, is_alike ? first_of(at, kept) : TermList{});
            }
            return graph.terms.fold(&node, operands);
          }};
}

Rule rms_norm_rule(SymbolicGraph& graph, const Node& node) {
  TermList shape = graph.shape(node.inputs[0]);
  for (const std::size_t addend : {2, 4}) {
    if (node.input(addend)) shape = graph.broadcast_shapes(shape, graph.shape(node.inputs[addend]));
  }
  require(!shape.empty());
  return {shape, [&graph, &node, shape](TermList at) {
            TermList operands{std::exchange(at.back(), graph.any_position(shape.back())), shape.back()};
            for (const Value input : node.inputs) {
              if (input) operands.push_back(graph.broadcast_element(input, shape, at));
            }
            return graph.terms.fold(&node, operands);
          }};
}

Rule fully_connected_rule(SymbolicGraph& graph, const Node& node) {
  using enum selector::FullyConnected::Input;
  const TermList& x = graph.shape(node.inputs[x_input]);
  require(!x.empty() && node.shape && !node.shape->empty());
  const Value experts = node.input(experts_input);
  const Value residual = node.input(residual_input);
  TermList shape = experts ? graph.shape(experts) : first_of(x, x.size() - 1);
  shape.push_back(graph.as_size(graph.terms.integer(node.shape->back())));
  if (residual) shape = graph.broadcast_shapes(shape, graph.shape(residual));
  return {shape, [&graph, &node, &x, experts, residual, shape](const TermList& at) {
            const std::size_t rows = experts ? x.size() - 1 : shape.size() - 1;
            TermList sizes = first_of(shape, rows);
            TermList source = first_of(at, rows);
            sizes.push_back(x.back());
            source.push_back(graph.any_position(x.back()));
            TermList operands{at.back(), graph.broadcast_element(node.inputs[x_input], sizes, source)};
            if (experts) operands.push_back(graph.element(experts, first_of(at, at.size() - 1)));
            if (!experts && graph.shape(node.inputs[weights_input]).size() > 2) operands.push_back(at[0]);
            if (residual) operands.push_back(graph.broadcast_element(residual, shape, at));
            return graph.terms.fold(&node, operands);
          }};
}

Rule embedding_rule(SymbolicGraph& graph, const Node& node) {
  TermList shape = graph.shape(node.inputs[1]);
  shape.push_back(graph.shape(node.inputs[0]).back());
  return {
      shape, [&graph, &node](const TermList& at) {
        return graph.terms.opaque(&node, 0, {graph.element(node.inputs[1], first_of(at, at.size() - 1)), at.back()});
      }};
}

Rule top_k_rule(SymbolicGraph& graph, const Node& node) {
  TermList shape = graph.shape(node.inputs[0]);
  const std::size_t axis = normalise_axis(node.as<TopK>()->axis, std::ssize(shape));
  const TermList count = graph.list(node.inputs[1]);
  require(count.size() == 1);
  shape[axis] = graph.terms.minimum(graph.as_size(count[0]), shape[axis]);
  return {shape, [&graph, &node, axis, size = shape[axis]](TermList at) {
            TermList operands{std::exchange(at[axis], nullptr), size};
            graph.take_in(operands, node.inputs[0], at);
            return graph.terms.fold(&node, operands);
          }};
}

Rule expert_combine_rule(SymbolicGraph& graph, const Node& node) {
  using enum selector::ExpertCombine::Input;
  const TermList sums{graph.shape(node.inputs[weights_input]).at(0), graph.shape(node.inputs[rows_input]).back()};
  const Value residual = node.input(residual_input);
  const TermList shape = residual ? graph.shape(residual) : sums;
  return {shape, [&graph, &node, sums, residual, shape](const TermList& at) {
            const TermList own = graph.unflatten(sums, graph.flatten(shape, at));
            TermList operands;
            graph.take_in(operands, node.inputs[rows_input],
                          node.as<ExpertCombine>()->by_expert ? TermList{nullptr, own[0], own[1]}
                                                              : TermList{own[0], nullptr, own[1]});
            graph.take_in(operands, node.inputs[weights_input], {own[0]});
            if (node.input(experts_input)) graph.take_in(operands, node.inputs[experts_input], {own[0]});
            if (residual) operands.push_back(graph.element(residual, at));
            if (node.as<ExpertCombine>()->shared) {
              for (const auto input : {shared_input, gate_input}) graph.take_in(operands, node.inputs[input], {own[0]});
            }
            return graph.terms.fold(&node, operands);
          }};
}

Rule convolution_rule(SymbolicGraph& graph, const Node& node) {
  const Convolution& convolution = *node.as<Convolution>();
  require(!convolution.transposed &&
          std::ranges::count(convolution.sliding.strides, 1) == std::ssize(convolution.sliding.strides));
  // With strides of 1 the output is a fixed amount longer than the input.
  constexpr std::int64_t long_enough = 1 << 9;
  TermList shape = graph.shape(node.inputs[0]);
  std::vector<Operand> in = node.operands();
  in[0].shape.clear();
  for (const Term size : shape) in[0].shape.push_back(size->integer().value_or(in[0].shape.empty() ? 1 : long_enough));
  in[Convolution::residual_input] = {};
  const auto out = convolution.output_shape(in);
  require(out && is_static(*out) && out->size() == shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    shape[axis] = graph.terms.plus(shape[axis], (*out)[axis] - in[0].shape[axis]);
  const Value residual = node.input(Convolution::residual_input);
  return by_rows(graph, node, residual ? graph.broadcast_shapes(shape, graph.shape(residual)) : shape,
                 residual ? 0 : 1);
}

}  // namespace

std::optional<Rule> computation_rule(SymbolicGraph& graph, const Node& node) {
  if (node.as<Eltwise>() != nullptr) return eltwise_rule(graph, node);
  if (node.as<FullyConnected>() != nullptr) return fully_connected_rule(graph, node);
  if (node.as<Embedding>() != nullptr) return embedding_rule(graph, node);
  if (node.as<RmsNorm>() != nullptr) return rms_norm_rule(graph, node);
  if (node.as<TopK>() != nullptr) return top_k_rule(graph, node);
  if (node.as<ExpertCombine>() != nullptr) return expert_combine_rule(graph, node);
  if (node.as<Convolution>() != nullptr) return convolution_rule(graph, node);
  if (const auto* norm = node.as<LayerNorm>()) {
    const TermList& shape = graph.shape(node.inputs[0]);
    return by_rows(graph, node, shape, normalise_axis(norm->first_axis, std::ssize(shape)));
  }
  if (const auto* routing = node.as<ExpertRouting>())
    return by_rows(graph, node, {graph.shape(node.inputs[0]).at(0), graph.terms.integer(routing->top_k)}, 1);
  if (node.as<LoopResult>() != nullptr && node.input(1)) return by_rows(graph, node, graph.shape(node.inputs[1]), 0);
  return std::nullopt;
}

}  // namespace nibble::graph
