#include "tools/references/region_problem.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/parallel.hpp"

namespace nibble::bench {
namespace {

using selector::Attention;
using selector::Decoder;
using selector::FullyConnected;
using selector::RmsNorm;
using Value = RegionBuilder::Value;
using From = Decoder::Link::From;
using Numbers = std::vector<double>;

constexpr float epsilon = 1e-6F;

/// The layers normalise their input, so they add about 1 to an element of any size. Up to this size f32 keeps that.
constexpr double largest_open_element = 32;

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

Tensor rows_of(const Numbers& numbers, std::size_t width) {
  return Tensor::from_floats(
      DataType::f32, {static_cast<std::int64_t>(numbers.size() / width), static_cast<std::int64_t>(width)}, numbers);
}

Numbers normalised(Numbers x, const Numbers& gamma, double added) {
  for (std::size_t first = 0; first < x.size(); first += gamma.size()) {
    const std::span row(x.data() + first, gamma.size());
    const double factor =
        1 / std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / static_cast<double>(row.size()) +
                      added);
    for (std::size_t i = 0; i < row.size(); ++i) row[i] *= factor * gamma[i];
  }
  return x;
}

void add_to(Numbers& sums, const Tensor& addends) {
  for (std::size_t i = 0; addends && i < sums.size(); ++i) sums[i] += addends.get_float(i % addends.get_size());
}

/// As `weight_at` gives it, but several times as quickly.
Numbers weight_row(const graph::Weights& weights, std::int64_t row) {
  const selector::WeightsFormat& format = weights.format;
  const graph::WeightRows& part = weights.parts[0];
  Numbers line;
  line.reserve(static_cast<std::size_t>(format.k));
  for (std::int64_t first = 0; first < format.k; first += format.group) {
    const double zero = part.zeros.values ? part.zeros.values.get_float(part.zeros.index(row, first))
                                          : format.zero - static_cast<float>(format.code_bias());
    const double scale = part.scales.values ? part.scales.values.get_float(part.scales.index(row, first)) : 1;
    const std::size_t start = part.codes.index(row, first);
    for (std::size_t i = 0; std::cmp_less(i, format.group); ++i)
      line.push_back((part.codes.values.get_float(start + i) - zero) * scale);
  }
  return line;
}

/// Output row r is by matrix `experts[r]`, and the rows of x are shared out evenly among them.
Numbers products(const Numbers& x, const graph::Weights& weights, const std::vector<std::int64_t>& experts) {
  const auto n = static_cast<std::size_t>(weights.format.n);
  const auto k = static_cast<std::size_t>(weights.format.k);
  Numbers sums(experts.size() * n);
  parallel_for(n, worker_count(n, 64), [&](std::size_t output, std::size_t /*worker*/) {
    Numbers line;
    for (std::size_t row = 0; row < experts.size(); ++row) {
      if (row == 0 || experts[row] != experts[row - 1])
        line = weight_row(weights, experts[row] * weights.format.n + static_cast<std::int64_t>(output));
      sums[row * n + output] =
          std::inner_product(line.begin(), line.end(), x.data() + row * (x.size() / k) / experts.size() * k, 0.0);
    }
  });
  return sums;
}

}  // namespace

RegionBuilder::RegionBuilder(std::vector<std::pair<int, std::int64_t>> sequences, std::uint64_t seed)
    : sequences_(std::move(sequences)), random_(seed) {
  region_.rows = 0;
  for (const auto& [rows, past] : sequences_) region_.rows += rows;
}

Value RegionBuilder::input(std::int64_t width, double magnitude) {
  Tensor x = random_.tensor(DataType::f32, {region_.rows, width}, -magnitude, magnitude);
  // Every other element stays small enough to show what the layers add.
  for (std::size_t i = 1; i < x.get_size(); i += 2)
    x.set_float(i, x.get_float(i) * std::min(1.0, largest_open_element / magnitude));
  if (!stream_) stream_ = x;
  return {{From::input}, x};
}

Value RegionBuilder::constant(std::int64_t width) {
  return of_model(random_.tensor(DataType::f32, {1, width}, 0.5, 1.5));
}

Value RegionBuilder::add(Decoder::Params params, std::vector<Value> inputs, Tensor output) {
  Decoder::Node& node =
      region_.body.emplace_back(Decoder::Node{fmt::format("node {}", region_.body.size()), std::move(params), {}});
  for (Value& input : inputs) {
    const bool outside = input.link.from == From::input || input.link.from == From::model;
    if (outside)
      input.link.index =
          input ? placed_.emplace(input.rows.data(), problem_.inputs.size()).first->second : problem_.inputs.size();
    problem_.inputs.push_back(outside && input.link.index == problem_.inputs.size() ? input.rows : Tensor{});
    node.inputs.push_back(input.link);
  }
  last_ = output;
  return {{From::node, region_.body.size() - 1}, std::move(output)};
}

Value RegionBuilder::multiply(const Value& x, FullyConnected fc, const Value& residual, const Value& experts) {
  const graph::Weights weights = random_weights(fc.weights, random_.bits() >> 32);
  const Value gamma = fc.prologue.norm_epsilon ? constant(fc.weights.k) : Value{};
  const Value bias =
      fc.epilogue.bias
          ? of_model(random_.tensor(DataType::f32, {std::max<std::int64_t>(fc.weights.experts, 1) * fc.weights.n}))
          : Value{};
  fc.epilogue.residual = bool(residual);
  const std::vector<std::int64_t> chosen =
      experts ? experts.rows.to_integers() : std::vector<std::int64_t>(static_cast<std::size_t>(fc.rows));

  Numbers sums = products(
      gamma ? normalised(x.rows.to_floats(), gamma.rows.to_floats(), *fc.prologue.norm_epsilon) : x.rows.to_floats(),
      weights, chosen);
  const auto n = static_cast<std::size_t>(fc.weights.n);
  for (std::size_t i = 0; bias && i < sums.size(); ++i)
    sums[i] += bias.rows.get_float(static_cast<std::size_t>(chosen[i / n]) * n + i % n);
  Numbers y;
  for (std::size_t i = 0; i < sums.size(); i += fc.epilogue.gated ? 2 : 1)
    y.push_back(activated(fc.epilogue, sums[i], fc.epilogue.gated ? sums[i + 1] : 1));
  add_to(y, residual.rows);

  problem_.weights.emplace(problem_.inputs.size() + FullyConnected::weights_input, weights);
  problem_.bytes += fc.weights.payload_bytes() * std::clamp<std::int64_t>(fc.weights.experts, 1, std::ssize(chosen));
  Decoder::Params params = fc;
  if (experts)
    params =
        selector::ExpertProduct{fc, std::ssize(chosen), std::ssize(chosen) / x.rows.get_shape()[0], experts.width()};
  return add(params, {x, of_model({}), gamma, bias, residual, experts}, rows_of(y, y.size() / chosen.size()));
}

Value RegionBuilder::product(const Value& x, selector::WeightsFormat format, std::int64_t n,
                             selector::Prologue prologue, selector::Epilogue epilogue, const Value& residual) {
  format.n = n, format.k = x.width();
  if (format.group <= 0) format.group = format.k;
  return multiply(x, {format, region_.rows, {}, prologue, epilogue}, residual, {});
}

Value RegionBuilder::attention(Attention attention, const Value& q, const Value& k, const Value& v) {
  const Attention::Geometry given = attention.geometry;
  std::vector<Tensor> in = step_inputs(attention, sequences_, random_.bits() >> 32);
  Attention::Geometry& geometry = attention.geometry;
  geometry.q = {given.q.start, 0, attention.head_dim, q.width()};
  geometry.k = {given.k.start, 0, attention.head_dim, k.width()};
  geometry.v = {given.v.start, 0, attention.head_dim, v.width()};
  if (shared_.empty()) shared_ = in;
  std::vector<Value> inputs{q, k, v};
  for (std::size_t i = 0; i < Attention::sizes_input; ++i) {
    const bool shared = i == Attention::step_input || i == Attention::cosines_input || i == Attention::sines_input;
    if (i >= inputs.size())
      inputs.push_back(!in[i] ? Value{} : shared ? Value{{From::input}, shared_[i]} : of_model(in[i]));
    in[i] = inputs[i].rows;
  }
  for (const auto& [rows, past] : sequences_)
    problem_.bytes +=
        2 * attention.kv_heads * (past + rows) * attention.head_dim * bit_width(*attention.cache_type) / 8;
  return add(attention, inputs, attention_reference(attention, in));
}

std::array<Value, 2> RegionBuilder::norm(const Value& x, RmsNorm::Residual order, const Value& residual) {
  const Value weight = constant(x.width());
  const auto width = static_cast<std::size_t>(x.width());
  Numbers sum = x.rows.to_floats();
  if (order == RmsNorm::Residual::before) add_to(sum, residual.rows);
  Numbers y = normalised(sum, weight.rows.to_floats(), epsilon);
  if (order == RmsNorm::Residual::after) add_to(y, residual.rows);
  const Value first = add(RmsNorm{DataType::f32, DataType::f32, region_.rows, x.width(), epsilon, 0, order},
                          {x, weight, residual}, rows_of(y, width));
  return {first, Value{{From::node, first.link.index, 1}, rows_of(sum, width)}};
}

Value RegionBuilder::eltwise(std::string_view operation, const std::vector<Value>& operands) {
  selector::Step step{&selector::operation(operation), std::vector<std::size_t>(operands.size()), DataType::f32};
  std::iota(step.operands.begin(), step.operands.end(), 0);
  return eltwise(std::vector{step}, operands);
}

Value RegionBuilder::eltwise(const std::vector<selector::Step>& steps, const std::vector<Value>& operands) {
  selector::Eltwise params{std::vector(operands.size(), DataType::f32), {}, steps, {region_.rows, 1}};
  for (const Value& operand : operands) {
    params.shapes.push_back(operand.rows.get_shape());
    params.shape = {std::max(params.shape[0], operand.rows.get_shape()[0]), std::max(params.shape[1], operand.width())};
  }
  Numbers y;
  for (std::int64_t i = 0; i < element_count(params.shape); ++i) {
    Numbers values;
    for (const Value& operand : operands) {
      const Shape& shape = operand.rows.get_shape();
      values.push_back(
          operand.rows.get_float(static_cast<std::size_t>(i / params.shape[1] % shape[0] * shape[1] + i % shape[1])));
    }
    for (const selector::Step& step : steps) {
      const auto at = [&](std::size_t j) { return j < step.operands.size() ? values[step.operands[j]] : 0; };
      values.push_back(step.operation->on_floats(at(0), at(1), at(2)));
    }
    y.push_back(values.back());
  }
  return add(params, operands, rows_of(y, static_cast<std::size_t>(params.shape[1])));
}

std::array<Value, 2> RegionBuilder::routing(const Value& scores, std::int64_t top_k, bool renormalise) {
  const Numbers all = scores.rows.to_floats();
  const auto chosen = static_cast<std::size_t>(top_k);
  Numbers weights;
  std::vector<std::int64_t> experts;
  for (auto row = all.begin(); row != all.end(); row += scores.width()) {
    std::vector<std::int64_t> order(static_cast<std::size_t>(scores.width()));
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater(), [&](std::int64_t expert) { return row[expert]; });
    if (chosen < order.size()) closest_tie_ = std::min(closest_tie_, row[order[chosen - 1]] - row[order[chosen]]);
    double total = 0;
    for (const std::int64_t expert : std::span(order).first(renormalise ? chosen : order.size()))
      total += std::exp(row[expert]);
    for (const std::int64_t expert : std::span(order).first(chosen))
      experts.push_back(expert), weights.push_back(std::exp(row[expert]) / total);
  }
  const Value first = add(selector::ExpertRouting{region_.rows, scores.width(), top_k, renormalise}, {scores},
                          rows_of(weights, chosen));
  return {first, Value{{From::node, first.link.index, 1},
                       Tensor::from_integers(DataType::i32, {region_.rows, top_k}, experts)}};
}

Value RegionBuilder::combine(const Value& rows, const Value& weights, const Value& residual) {
  const auto width = static_cast<std::size_t>(rows.width());
  Numbers y(static_cast<std::size_t>(region_.rows) * width);
  for (std::size_t i = 0; i < rows.rows.get_size(); ++i)
    y[i / width / static_cast<std::size_t>(weights.width()) * width + i % width] +=
        weights.rows.get_float(i / width) * rows.rows.get_float(i);
  add_to(y, residual.rows);
  return add(
      selector::ExpertCombine{DataType::f32, region_.rows, weights.width(), rows.width(), 0, false, bool(residual)},
      {rows, weights, {}, residual}, rows_of(y, width));
}

Value RegionBuilder::mixture(const Value& x, const Value& scores, std::int64_t top_k, bool renormalise,
                             const selector::WeightsFormat& format, std::int64_t intermediate, const Value& residual) {
  const auto [weights, chosen] = routing(scores, top_k, renormalise);
  const auto stack = [&](std::int64_t n, std::int64_t k) {
    selector::WeightsFormat sized = format;
    sized.n = n, sized.k = k, sized.experts = scores.width();
    if (sized.group <= 0) sized.group = k;
    return sized;
  };
  const Value inner =
      multiply(x, {stack(2 * intermediate, x.width()), 1, {}, {epsilon}, {false, &selector::operation("Silu"), true}},
               {}, chosen);
  return combine(multiply(inner, {stack(x.width(), intermediate), 1}, {}, chosen), weights, residual);
}

Problem RegionBuilder::problem() const {
  Problem problem = problem_;
  problem.select = [region = region_](const selector::Context& context) { return selector::select(region, context); };
  problem.outputs = {{DataType::f32, last_.get_shape()}, {DataType::u32, {region_.trace_words()}}};
  const Tensor x = stream_.get_shape() == last_.get_shape() ? stream_ : Tensor(DataType::f32, last_.get_shape());
  problem.error = [y = last_, x](const std::vector<Tensor>& out) { return error_of_additions(out[0], y, x); };
  return problem;
}

Value add_attention_block(RegionBuilder& region, const Value& x, Attention attention,
                          const selector::WeightsFormat& format) {
  attention.geometry.k.start = attention.heads * attention.head_dim;
  attention.geometry.v.start = (attention.heads + attention.kv_heads) * attention.head_dim;
  const Value qkv =
      region.product(x, format, (attention.heads + 2 * attention.kv_heads) * attention.head_dim, {epsilon}, {true});
  return region.product(region.attention(attention, qkv, qkv, qkv), format, x.width(), {}, {}, x);
}

Value add_mlp_block(RegionBuilder& region, const Value& h, std::int64_t intermediate,
                    const selector::WeightsFormat& format) {
  const Value inner =
      region.product(h, format, 2 * intermediate, {epsilon}, {false, &selector::operation("Silu"), true});
  return region.product(inner, format, h.width(), {}, {}, h);
}

Value add_mixture_block(RegionBuilder& region, const Value& h, std::int64_t top_k, std::int64_t intermediate,
                        const selector::WeightsFormat& router, const selector::WeightsFormat& experts) {
  return region.mixture(h, region.product(h, router, experts.experts, {epsilon}, {}), top_k, true, experts,
                        intermediate, h);
}

}  // namespace nibble::bench
