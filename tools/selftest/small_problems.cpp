#include "tools/selftest/small_problems.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "kernel_selector/copy/strided_copy.hpp"
#include "kernel_selector/dense/dense_attention.hpp"
#include "kernel_selector/eltwise/eltwise.hpp"
#include "kernel_selector/gather/gather.hpp"
#include "kernel_selector/range/range.hpp"
#include "kernel_selector/sample/sample.hpp"
#include "kernel_selector/search_sorted/search_sorted.hpp"
#include "kernel_selector/softmax/softmax.hpp"
#include "kernel_selector/weights/embedding.hpp"
#include "tools/models/random.hpp"

namespace nibble::bench {
namespace {

using namespace selector;
using enum DataType;
using models::Random;

double at(const Tensor& tensor, std::int64_t index) { return tensor.get_float(static_cast<std::size_t>(index)); }

Tensor tabulate(DataType type, std::int64_t count, const std::function<double(std::int64_t)>& element) {
  Tensor tensor(type, {count});
  for (std::int64_t i = 0; i < count; ++i) tensor.set_float(static_cast<std::size_t>(i), element(i));
  return tensor;
}

/// The error is that of the worst output.
template <class Params>
Problem expecting(const Params& params, std::vector<Tensor> inputs, const std::vector<Tensor>& expected) {
  Problem problem{[=](const Context& context) { return select(params, context); }, std::move(inputs)};
  for (const Tensor& output : expected) problem.outputs.emplace_back(output.get_element_type(), output.get_shape());
  problem.error = [=](const std::vector<Tensor>& out) {
    double worst = 0;
    for (std::size_t i = 0; i < out.size(); ++i) worst = std::max(worst, relative_error(out[i], expected[i]));
    return worst;
  };
  return problem;
}

}  // namespace

Problem softmax_problem(std::int64_t rows, std::int64_t size) {
  const Tensor x = Random(1).tensor(f32, {rows * size}, -5, 5);
  return expecting(Softmax{rows, size, 1}, {x}, {tabulate(f32, rows * size, [&](std::int64_t i) {
                     double total = 0;
                     for (std::int64_t j = 0; j < size; ++j) total += std::exp(at(x, i / size * size + j));
                     return std::exp(at(x, i)) / total;
                   })});
}

Problem floor_division_problem(std::int64_t largest) {
  const Tensor numbers = tabulate(f32, largest, [](std::int64_t i) { return static_cast<double>(i + 1); });
  const auto step = [](const char* name, std::vector<std::size_t> operands) {
    return Step{&operation(name), std::move(operands), f32};
  };
  const Eltwise both{{f32, f32},
                     {{largest, 1}, {largest}},
                     {step("Divide", {0, 1}), step("Floor", {2}), step("Multiply", {0, 1}), step("Sqrt", {4}),
                      step("Floor", {5}), step("Add", {3, 6})},
                     {largest, largest}};
  return expecting(both, {numbers, numbers}, {tabulate(f32, largest * largest, [&](std::int64_t i) {
                     const double a = at(numbers, i / largest);
                     const double b = at(numbers, i % largest);
                     return std::floor(a / b) + std::floor(std::sqrt(a * b));
                   })});
}

Problem gather_problem(std::int64_t size, std::int64_t picks, std::int64_t inner) {
  const Tensor x = Random(1).tensor(f32, {size * inner});
  const Tensor indices = Random(2).tensor(i32, {picks}, 0, static_cast<double>(size - 1));
  return expecting(Gather{f32, i32, 1, 1, size, picks, inner}, {x, indices},
                   {tabulate(f32, picks * inner, [&](std::int64_t i) {
                     return at(x, std::lround(at(indices, i / inner)) * inner + i % inner);
                   })});
}

Problem scatter_problem(std::int64_t size) {
  const std::int64_t count = (size + 1) / 2;
  const Tensor x = Random(1).tensor(f32, {size});
  const Tensor updates = Random(2).tensor(f32, {count});
  const Tensor indices = tabulate(i32, count, [&](std::int64_t i) { return static_cast<double>(2 * (count - 1 - i)); });
  const Scatter scatter{{f32, i32, {{count}, {{0, {0}}, {0, {1}}, {0, {1}}}}, {size}, {1}}, nullptr, size};
  return expecting(
      scatter, {x, indices, updates},
      {tabulate(f32, size, [&](std::int64_t i) { return i % 2 == 0 ? at(updates, count - 1 - i / 2) : at(x, i); })});
}

Problem transposition_problem(std::int64_t rows, std::int64_t columns) {
  const Tensor x = Random(1).tensor(f32, {rows * columns});
  return expecting(
      StridedCopy{f32, {{0, {columns, rows}, dense_view({columns, rows}), {0, {1, columns}}}}}, {x},
      {tabulate(f32, rows * columns, [&](std::int64_t i) { return at(x, i % rows * columns + i / rows); })});
}

Problem range_problem(std::int64_t count) {
  return expecting(Range{i64, count, -7, 3}, {},
                   {tabulate(i64, count, [](std::int64_t i) { return static_cast<double>(3 * i - 7); })});
}

Problem search_problem(std::int64_t size, std::int64_t count) {
  const Tensor bounds = tabulate(f32, size, [](std::int64_t i) { return static_cast<double>(i); });
  const Tensor values = Random(1).tensor(f32, {count}, -2, static_cast<double>(size + 2));
  return expecting(SearchSorted{f32, f32, i32, false, size, {{count}, {{0, {0}}, {0, {1}}}}}, {bounds, values},
                   {tabulate(i32, count, [&](std::int64_t i) {
                     return std::clamp(std::ceil(at(values, i)), 0.0, static_cast<double>(size));
                   })});
}

Problem self_attention_problem(std::int64_t heads, std::int64_t tokens, std::int64_t dim) {
  const std::int64_t width = heads * dim;
  DenseAttention attention{1, heads, tokens, tokens, dim, 0.25F};
  attention.sources.fill({tokens, width, tokens, 0, 0, 1});
  const Tensor q = Random(1).tensor(f32, {tokens * width});
  const Tensor k = Random(2).tensor(f32, {tokens * width});
  const Tensor v = Random(3).tensor(f32, {tokens * width});
  const Tensor weights = tabulate(f32, tokens * heads * tokens, [&](std::int64_t i) {
    double score = 0;
    for (std::int64_t d = 0; d < dim; ++d)
      score += at(q, i / tokens * dim + d) * at(k, i % tokens * width + i / tokens % heads * dim + d);
    return std::exp(score * attention.scale);
  });
  return expecting(attention, {q, k, v, {}}, {tabulate(f32, tokens * width, [&](std::int64_t i) {
                     double sum = 0;
                     double total = 0;
                     for (std::int64_t key = 0; key < tokens; ++key) {
                       const double weight = at(weights, i / dim * tokens + key);
                       sum += weight * at(v, key * width + i % width);
                       total += weight;
                     }
                     return sum / total;
                   })});
}

Problem embedding_problem(const WeightsFormat& format) {
  constexpr std::int64_t count = 9;
  const graph::Weights weights = random_weights(format, 1);
  const Tensor rows = Random(2).tensor(i64, {count}, 0, static_cast<double>(format.n - 1));
  Problem problem =
      expecting(Embedding{format, i64, count}, {{}, rows}, {tabulate(f32, count * format.k, [&](std::int64_t i) {
                  return weight_at(weights, std::lround(at(rows, i / format.k)), i % format.k);
                })});
  problem.weights.emplace(0, weights);
  return problem;
}

Problem routing_problem(const ExpertRouting& routing) {
  const Tensor scores = Random(1).tensor(f32, {routing.tokens * routing.experts}, -3, 3);
  const Tensor factors = routing.factors ? Random(2).tensor(f32, {routing.experts}, 0.5, 2) : Tensor{};
  std::vector<double> weights;
  std::vector<std::int64_t> experts;
  for (std::int64_t token = 0; token < routing.tokens; ++token) {
    const auto weight = [&](std::int64_t expert) { return std::exp(at(scores, token * routing.experts + expert)); };
    std::vector<std::int64_t> order(static_cast<std::size_t>(routing.experts));
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{}, weight);
    double total = 0;
    for (const std::int64_t expert :
         std::span(order).first(static_cast<std::size_t>(routing.renormalise ? routing.top_k : routing.experts)))
      total += weight(expert);
    for (const std::int64_t expert : std::span(order).first(static_cast<std::size_t>(routing.top_k))) {
      experts.push_back(expert);
      weights.push_back(weight(expert) / total * (factors ? at(factors, expert) : 1));
    }
  }
  const Shape shape{routing.tokens, routing.top_k};
  return expecting(routing, {scores, factors},
                   {Tensor::from_floats(f32, shape, weights), Tensor::from_integers(i32, shape, experts)});
}

Problem sample_problem(std::int64_t vocabulary) {
  constexpr std::int32_t count = 8;
  const auto best = [&](std::int64_t row) { return (row + 1) * (vocabulary - 1) / count; };
  Tensor logits = Random(1).tensor(f32, {count * vocabulary}, -1, 1);
  Sample sample;
  for (std::int32_t row = 0; row < count; ++row) {
    logits.set_float(static_cast<std::size_t>(row * vocabulary + best(row)), 2);
    Draw& draw = sample.draws.emplace_back(make_draw(vocabulary, 1, 50, 0.01F, 1, 3));
    draw.row = draw.position = draw.token_slot = row;
  }
  Tensor words(u8, {count * static_cast<std::int64_t>(sizeof(Draw))});
  std::memcpy(words.data(), sample.draws.data(), words.get_byte_size());
  const auto zeros = [](std::int64_t bytes) { return tabulate(u8, bytes, [](std::int64_t) { return 0; }); };
  return expecting(sample, {logits, zeros(vocabulary), zeros(count * sample_state_bytes), words},
                   {tabulate(i32, count, [&](std::int64_t row) { return static_cast<double>(best(row)); })});
}

}  // namespace nibble::bench
