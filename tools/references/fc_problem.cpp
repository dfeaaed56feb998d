#include <algorithm>
#include <cmath>
#include <set>

#include "tools/models/random.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {
namespace {

using enum selector::FullyConnected::Input;

double at(const Tensor& tensor, std::int64_t index) { return tensor.get_float(static_cast<std::size_t>(index)); }

double expected_output(const selector::FullyConnected& fc, std::int64_t routed, const graph::Weights& weights,
                       const std::vector<Tensor>& in, std::int64_t row, std::int64_t column) {
  const selector::WeightsFormat& format = fc.weights;
  const std::int64_t input_row = routed > 0 ? row / routed : row;
  const std::int64_t chosen = routed > 0           ? std::lround(at(in[experts_input], row))
                              : format.experts > 0 ? row / (fc.rows / format.experts)
                                                   : 0;
  const std::int64_t expert = std::clamp<std::int64_t>(chosen, 0, std::max<std::int64_t>(format.experts, 1) - 1);
  const auto product = [&](std::int64_t n) {
    double sum = 0;
    double squares = 0;
    for (std::int64_t k = 0; k < format.k; ++k) {
      const double x = at(in[x_input], input_row * format.k + k);
      sum += x * (fc.prologue.norm_epsilon ? at(in[gamma_input], k) : 1) * weight_at(weights, expert * format.n + n, k);
      squares += x * x;
    }
    if (fc.prologue.norm_epsilon) sum /= std::sqrt(squares / static_cast<double>(format.k) + *fc.prologue.norm_epsilon);
    return sum + (fc.epilogue.bias ? at(in[bias_input], expert * format.n + n) : 0);
  };
  const double value = fc.epilogue.gated ? activated(fc.epilogue, product(2 * column), product(2 * column + 1))
                                         : activated(fc.epilogue, product(column));
  return value + (fc.epilogue.residual
                      ? at(in[residual_input], row * (fc.epilogue.gated ? format.n / 2 : format.n) + column)
                      : 0);
}

}  // namespace

double activated(const selector::Epilogue& epilogue, double sum, double up) {
  const auto activate = [&](double x) {
    return epilogue.activation != nullptr ? epilogue.activation->on_floats(x, 0, 0) : x;
  };
  if (!epilogue.clamp) return activate(sum) * up;
  const double limit = epilogue.clamp->limit;
  const double slope = epilogue.clamp->slope;
  return activate(slope * std::min(sum, limit)) / slope * (std::clamp(up, -limit, limit) + epilogue.clamp->offset);
}

graph::Weights random_weights(const selector::WeightsFormat& format, std::uint64_t seed) {
  models::Random random(seed);
  const std::int64_t rows = std::max<std::int64_t>(format.experts, 1) * format.n;
  const double size = 2 / std::sqrt(format.k);
  const auto table = [&](const Tensor& values) { return graph::Table{values, format.groups(), 1, format.group}; };
  const Shape shape{rows, format.k};
  graph::WeightRows part{{format.type == DataType::f8e4m3 ? random.tensor(format.type, shape, -448, 448)
                          : format.scale_type             ? random.codes(format.type, shape)
                                                          : random.tensor(format.type, shape, -size, size),
                          format.k, 1, 1},
                         {},
                         {},
                         0,
                         format.n,
                         format.n};
  // The span of the codes' values, so that the weights of all types are about as large.
  const double codes = format.type == DataType::nf4      ? 2
                       : format.type == DataType::f8e4m3 ? 2 * 448
                                                         : std::ldexp(1, bit_width(format.type));
  if (format.scale_type)
    part.scales = table(random.tensor(*format.scale_type, {rows, format.groups()}, size / codes, 3 * size / codes));
  if (format.zero_type) {
    const DataType type = format.zero_type == DataType::u8 ? format.type : DataType::f32;
    part.zeros = table(random.tensor(type, {rows, format.groups()}, codes / 4 - format.code_bias(),
                                     3 * codes / 4 - format.code_bias()));
  }
  return {format, {part}};
}

double weight_at(const graph::Weights& weights, std::int64_t row, std::int64_t column) {
  const graph::WeightRows& part = weights.parts[0];
  const auto entry = [&](const graph::Table& table, double otherwise) {
    return table.values ? table.values.get_float(table.index(row, column)) : otherwise;
  };
  return (entry(part.codes, 0) -
          entry(part.zeros, weights.format.zero - static_cast<float>(weights.format.code_bias()))) *
         entry(part.scales, 1);
}

namespace {

/// Each token's differ, as a router's do.
Tensor random_experts(models::Random& random, std::int64_t rows, std::int64_t experts, std::int64_t top_k) {
  std::vector<std::int64_t> chosen;
  while (std::ssize(chosen) < rows) {
    const std::int64_t expert = random.integer(0, experts - 1);
    if (std::find(chosen.end() - std::ssize(chosen) % top_k, chosen.end(), expert) == chosen.end())
      chosen.push_back(expert);
  }
  return Tensor::from_integers(DataType::i32, {rows}, chosen);
}

std::int64_t matrices_read(const selector::FullyConnected& fc, const Tensor& experts) {
  if (!experts) return std::max<std::int64_t>(fc.weights.experts, 1);
  const std::vector<std::int64_t> chosen = experts.to_integers();
  return std::ssize(std::set(chosen.begin(), chosen.end()));
}

/// `fc.rows` counts the rows of all matrices, if there is a stack of them.
Problem product_problem(selector::FullyConnected fc, std::int64_t routed, std::int64_t top_k, double magnitude,
                        std::uint64_t seed) {
  const selector::WeightsFormat& format = fc.weights;
  const std::int64_t width = fc.epilogue.gated ? format.n / 2 : format.n;
  models::Random random(seed);
  std::vector<Tensor> in(selector::FullyConnected::inputs);
  in[x_input] =
      random.tensor(DataType::f32, {routed > 0 ? fc.rows / routed : fc.rows, format.k}, -magnitude, magnitude);
  if (fc.prologue.norm_epsilon) in[gamma_input] = random.tensor(DataType::f32, {format.k}, 0.5, 1.5);
  if (fc.epilogue.bias)
    in[bias_input] = random.tensor(DataType::f32, {std::max<std::int64_t>(format.experts, 1) * format.n});
  if (fc.epilogue.residual) in[residual_input] = random.tensor(DataType::f32, {fc.rows, width});
  if (routed > 0) in[experts_input] = random_experts(random, fc.rows, format.experts, top_k);
  const graph::Weights weights = random_weights(format, seed + 1);
  fc.largest_scale = static_cast<float>(6 / std::sqrt(format.k) / std::ldexp(1, bit_width(format.type)));

  Problem problem{[fc, routed, top_k](const selector::Context& context) {
                    if (fc.weights.experts == 0) return selector::select(fc, context);
                    selector::ExpertProduct product{fc, fc.rows, routed, top_k};
                    product.each.rows = 1;
                    return selector::select(product, context);
                  },
                  in,
                  {{weights_input, weights}},
                  {{DataType::f32, {fc.rows, width}}}};
  problem.bytes = format.payload_bytes() * matrices_read(fc, in[experts_input]) +
                  4 * (element_count(in[x_input].get_shape()) + fc.rows * width);
  const auto expected = std::make_shared<std::vector<std::pair<std::int64_t, double>>>();
  problem.error = [=](const std::vector<Tensor>& out) {
    for (const std::int64_t i : sample_positions(expected->empty() ? fc.rows * width : 0,
                                                 std::max<std::int64_t>(256, (1 << 22) / fc.weights.k))) {
      expected->emplace_back(i, expected_output(fc, routed, weights, in, i / width, i % width));
    }
    ErrorSum sum;
    for (const auto& [i, value] : *expected) sum.add(at(out[0], i), value);
    return sum.value();
  };
  return problem;
}

}  // namespace

Problem fc_problem(const selector::FullyConnected& fc, double magnitude, std::uint64_t seed) {
  return product_problem(fc, 0, 1, magnitude, seed);
}

Problem expert_problem(const selector::ExpertProduct& product) {
  selector::FullyConnected all = product.each;
  all.rows = product.rows;
  return product_problem(all, product.routed, product.top_k, 1, 7);
}

}  // namespace nibble::bench
