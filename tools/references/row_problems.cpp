#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernel_selector/walk.hpp"
#include "tools/models/random.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {
namespace {

double at(const Tensor& tensor, std::int64_t index) { return tensor.get_float(static_cast<std::size_t>(index)); }

/// What storing the exact result in that type would give.
double rounded(double value, DataType type) { return Tensor::from_floats(type, {}, {&value, 1}).get_float(0); }

template <class Params>
Problem problem_for(const Params& params) {
  return {[params](const selector::Context& context) { return selector::select(params, context); }};
}

Tensor first_elements(const Tensor& data, const Shape& shape) {
  return {data.get_element_type(), shape, data.data(), std::make_shared<Tensor>(data)};
}

bool ahead(double a, double b, bool largest) { return (largest ? a > b : a < b) || (std::isnan(a) && !std::isnan(b)); }

/// The reduction of the elements that a walk visits, and for an extreme its position.
std::pair<double, double> reduce_walk(Reduction reduction, const Tensor& x, const selector::Walk& walk) {
  using enum Reduction;
  const bool largest = reduction == max || reduction == argmax;
  const bool extreme = reduction != sum && reduction != mean && reduction != product;
  double value = extreme ? (largest ? -INFINITY : INFINITY) : reduction == product ? 1 : 0;
  double position = 0;
  double count = 0;
  walk.merged().for_each([&](const auto& offsets) {
    const double element = at(x, offsets[0]);
    if (!extreme) value = reduction == product ? value * element : value + element;
    if (extreme && ahead(element, value, largest)) value = element, position = count;
    ++count;
  });
  return {reduction == mean ? value / count : value, position};
}

void add_allowing_nan(ErrorSum& sum, double got, double expected) {
  if (!std::isnan(got) || !std::isnan(expected)) sum.add(got, expected);
}

}  // namespace

Problem rms_norm_problem(const selector::RmsNorm& norm) {
  using enum selector::RmsNorm::Residual;
  models::Random random(3);
  const Shape shape{norm.rows, norm.width};
  std::vector in{random.tensor(norm.type, shape, -2, 2), random.tensor(norm.weight_type, {norm.width}),
                 norm.residual == none ? Tensor{} : random.tensor(norm.type, shape, -2, 2)};
  if (norm.inner_epsilons) {
    in.insert(in.end(), {random.tensor(norm.weight_type, {norm.width}), random.tensor(norm.type, shape, -5, 5),
                         random.tensor(norm.weight_type, {norm.width})});
  }
  Problem problem = problem_for(norm);
  problem.inputs = in;
  problem.outputs.assign(norm.residual == before ? 2 : 1, {norm.type, shape});
  problem.bytes = static_cast<std::int64_t>(
      byte_size(norm.type, shape) *
      (problem.outputs.size() + (norm.residual == none ? 1 : 2) + (norm.inner_epsilons ? 1 : 0)));
  problem.error = [=](const std::vector<Tensor>& out) {
    ErrorSum sum;
    for (const std::int64_t row : sample_positions(norm.rows, 64)) {
      const auto root_of = [&](const auto& element, double epsilon) {
        double squares = 0;
        for (std::int64_t i = 0; i < norm.width; ++i) squares += element(i) * element(i);
        return std::sqrt(squares / static_cast<double>(norm.width) + epsilon);
      };
      const auto row_of = [&](std::size_t input) {
        return [&, input](std::int64_t i) { return at(in[input], row * norm.width + i); };
      };
      const auto& inner = norm.inner_epsilons;
      const double x_root = inner ? root_of(row_of(0), (*inner)[0]) : 1;
      const double other_root = inner ? root_of(row_of(4), (*inner)[1]) : 1;
      const auto s = [&](std::int64_t i) {
        if (inner) return row_of(0)(i) / x_root * at(in[3], i) + row_of(4)(i) / other_root * at(in[5], i);
        return row_of(0)(i) + (norm.residual == before ? row_of(2)(i) : 0);
      };
      const double root = root_of(s, norm.epsilon);
      for (std::int64_t i = 0, index = row * norm.width; i < norm.width; ++i, ++index) {
        const double addend = norm.residual == after ? at(in[2], index) : 0;
        sum.add(at(out[0], index), norm.factor * (s(i) / root * (norm.weight_offset + at(in[1], i)) + addend));
        if (norm.residual == before && at(out[1], index) != rounded(s(i), norm.type)) return double{INFINITY};
      }
    }
    return sum.value();
  };
  return problem;
}

Problem reduce_problem(const selector::Reduce& reduce, const Tensor& data) {
  const Tensor x = first_elements(data, reduce.shape);
  const Shape strides = selector::dense_view(reduce.shape).strides;
  std::array<selector::Walk, 2> walks{{{{}, {{}}}, {{}, {{}}}}};
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    selector::Walk& walk = walks[reduce.reduced[axis] ? 1 : 0];
    walk.shape.push_back(reduce.shape[axis]);
    walk.views[0].strides.push_back(strides[axis]);
  }
  const bool positions = reduce.reduction == Reduction::argmax || reduce.reduction == Reduction::argmin;
  Problem problem = problem_for(reduce);
  problem.inputs = {x};
  problem.outputs = {{reduce.type, walks[0].shape}};
  if (positions) problem.outputs.emplace_back(reduce.index_type, walks[0].shape);
  problem.bytes = static_cast<std::int64_t>(x.get_byte_size());

  std::vector<std::int64_t> starts;
  walks[0].for_each([&](const auto& offsets) { starts.push_back(offsets[0]); });
  std::map<std::int64_t, std::pair<double, double>> expected;
  for (const std::int64_t i : sample_positions(
           std::ssize(starts), std::max<std::int64_t>(1, (1 << 22) / (1 + element_count(walks[1].shape))))) {
    walks[1].views[0].start = starts[static_cast<std::size_t>(i)];
    expected[i] = reduce_walk(reduce.reduction, x, walks[1]);
  }
  problem.error = [=](const std::vector<Tensor>& out) {
    ErrorSum sum;
    for (const auto& [i, result] : expected) {
      if (positions && at(out[1], i) != result.second) return double{INFINITY};
      add_allowing_nan(sum, at(out[0], i),
                       is_floating(reduce.type) ? result.first : rounded(result.first, reduce.type));
    }
    return sum.value();
  };
  return problem;
}

Problem top_k_problem(const selector::TopK& top, const Tensor& data) {
  const Tensor x = first_elements(data, {top.outer, top.size, top.inner});
  Problem problem = problem_for(top);
  problem.inputs = {x};
  problem.outputs = {{top.type, {top.outer, top.k, top.inner}}, {top.index_type, {top.outer, top.k, top.inner}}};
  problem.bytes = static_cast<std::int64_t>(x.get_byte_size());
  problem.error = [=](const std::vector<Tensor>& out) {
    ErrorSum sum;
    for (const std::int64_t line : sample_positions(top.outer * top.inner, 64)) {
      const auto element = [&](std::int64_t i) {
        return at(x, (line / top.inner * top.size + i) * top.inner + line % top.inner);
      };
      std::vector<std::int64_t> order(static_cast<std::size_t>(top.size));
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(
          order, [&](std::int64_t a, std::int64_t b) { return ahead(element(a), element(b), top.largest); });
      order.resize(static_cast<std::size_t>(top.k));
      if (top.by_position) std::ranges::sort(order);
      std::int64_t index = line / top.inner * top.k * top.inner + line % top.inner;
      for (const std::int64_t position : order) {
        if (std::lround(at(out[1], index)) != position) return double{INFINITY};
        add_allowing_nan(sum, at(out[0], index), element(position));
        index += top.inner;
      }
    }
    return sum.value();
  };
  return problem;
}

Problem combine_problem(const selector::ExpertCombine& c, bool skips) {
  models::Random random(5);
  const Shape slots{c.tokens, c.top_k};
  const Shape shape{c.tokens, c.width};
  Tensor experts(DataType::i32, slots);
  for (std::int64_t token = 0; token < c.tokens; ++token) {
    const std::int64_t first = random.integer(0, 1000);
    for (std::int64_t k = 0; k < c.top_k; ++k) {
      experts.set_integer(static_cast<std::size_t>(token * c.top_k + k),
                          skips && random.integer(0, 3) == 0 ? -1 : (first + k) % std::max<std::int64_t>(c.experts, 1));
    }
  }
  const std::vector in{random.tensor(c.type, {c.experts > 0 ? c.experts : c.top_k, c.tokens, c.width}),
                       random.tensor(DataType::f32, slots, 0, 1),
                       c.has_experts ? experts : Tensor{},
                       c.residual ? random.tensor(c.type, shape) : Tensor{},
                       c.shared ? random.tensor(c.type, shape) : Tensor{},
                       c.shared ? random.tensor(DataType::f32, {c.tokens}, 0, 1) : Tensor{}};
  Problem problem = problem_for(c);
  problem.inputs = in;
  problem.outputs = {{c.type, shape}};
  problem.bytes =
      (c.top_k + (c.residual ? 2 : 1) + (c.shared ? 1 : 0)) * static_cast<std::int64_t>(byte_size(c.type, shape));
  problem.error = [=](const std::vector<Tensor>& out) {
    ErrorSum sum;
    for (const std::int64_t i : sample_positions(c.tokens * c.width, 1 << 16)) {
      const std::int64_t token = i / c.width;
      double expected = (c.residual ? at(in[3], i) : 0) + (c.shared ? at(in[4], i) * at(in[5], token) : 0);
      for (std::int64_t slot = token * c.top_k; slot < (token + 1) * c.top_k; ++slot) {
        const std::int64_t expert = std::lround(at(experts, slot));
        if (expert >= 0)
          expected +=
              at(in[1], slot) * at(in[0], (c.experts > 0 ? expert * c.tokens + token : slot) * c.width + i % c.width);
      }
      sum.add(at(out[0], i), expected);
    }
    return sum.value();
  };
  return problem;
}

}  // namespace nibble::bench
