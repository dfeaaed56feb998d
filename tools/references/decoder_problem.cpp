#include <algorithm>
#include <cmath>

#include "tools/references/problem.hpp"

namespace nibble::bench {
namespace {

/// The layers normalise their input, so they add about 1 to an element of any size. Up to this size f32 keeps that.
constexpr double largest_open_element = 32;

/// Leaves every other element small enough to show what the layers add.
void open_up(Tensor& x, double magnitude) {
  const double factor = std::min(1.0, largest_open_element / magnitude);
  for (std::size_t i = 1; i < x.get_size(); i += 2) x.set_float(i, x.get_float(i) * factor);
}

/// Of what the layers add to `x`, which would hide any fault if it were counted. Large elements must pass through.
double error_of_additions(const Tensor& got, const Tensor& expected, const Tensor& x) {
  ErrorSum added;
  ErrorSum passed;
  for (std::size_t i = 0; i < x.get_size(); ++i) {
    const double before = x.get_float(i);
    if (std::abs(before) <= largest_open_element) {
      added.add(got.get_float(i) - before, expected.get_float(i) - before);
    } else {
      passed.add(got.get_float(i), expected.get_float(i));
    }
  }
  return std::max(added.value(), passed.value());
}

}  // namespace

Problem decoder_problem(selector::Decoder decoder, std::int64_t past, double magnitude) {
  using selector::Attention;
  using selector::Decoder;
  using Fc = selector::FullyConnected;
  Attention& attention = decoder.attention;
  Attention::Geometry& geometry = attention.geometry;
  geometry.queries = 1;
  geometry.scale = static_cast<float>(1 / std::sqrt(attention.head_dim));
  geometry.q.head = geometry.k.head = geometry.v.head = attention.head_dim;

  Problem problem{[decoder](const selector::Context& context) { return selector::select(decoder, context); }};
  std::uint64_t seed = 100;
  // Each node's inputs are those of a problem of its own, but for the ones that earlier nodes give.
  const auto add_product = [&](Decoder::Product which, const Tensor& x, const Tensor& residual) {
    Problem node = fc_problem(decoder.products[which], magnitude, seed += 2);
    if (x) {
      node.inputs[Fc::x_input] = x;
    } else {
      open_up(node.inputs[Fc::x_input], magnitude);
    }
    node.inputs[Fc::residual_input] = residual;
    const graph::Weights& weights = node.weights.at(Fc::weights_input);
    problem.weights.emplace(problem.inputs.size() + Fc::weights_input, weights);
    problem.inputs.insert(problem.inputs.end(), node.inputs.begin(), node.inputs.end());
    problem.bytes += node.bytes;
    return fc_reference(decoder.products[which], weights, node.inputs);
  };
  const auto add_attention = [&](const Tensor& qkv) {
    Problem node = attention_problem(attention, past, 1, ++seed);
    for (const auto input : {Attention::q_input, Attention::k_input, Attention::v_input}) node.inputs[input] = qkv;
    for (const auto input : {Attention::step_input, Attention::cosines_input, Attention::sines_input}) {
      if (problem.inputs.size() > Decoder::layer_inputs) node.inputs[input] = problem.inputs[Decoder::input_of(input)];
    }
    problem.inputs.insert(problem.inputs.end(), node.inputs.begin(), node.inputs.end());
    problem.bytes += node.bytes;
    return attention_reference(attention, node.inputs);
  };

  Tensor x;
  for (std::int64_t layer = 0; layer < decoder.layers; ++layer) {
    const Tensor heads = add_attention(add_product(Decoder::qkv, x, {}));
    const Tensor h = add_product(Decoder::o, heads, x ? x : Tensor(problem.inputs[Fc::x_input]));
    x = add_product(Decoder::down, add_product(Decoder::gate_up, h, {}), h);
  }
  problem.outputs = {{DataType::f32, x.get_shape()},
                     {DataType::u32, {decoder.layers * std::int64_t{Decoder::layer_nodes} + 1}}};
  problem.error = [y = x, first = problem.inputs[Fc::x_input]](const std::vector<Tensor>& out) {
    return error_of_additions(out[0], y, first);
  };
  return problem;
}

}  // namespace nibble::bench
