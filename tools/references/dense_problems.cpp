#include <cmath>

#include "tools/models/random.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {
namespace {

using selector::WindowAxis;
using enum DataType;

double at(const Tensor& tensor, std::int64_t index) { return tensor.get_float(static_cast<std::size_t>(index)); }

/// A problem whose one output has `expected` at each position.
template <class Params>
Problem checked(const Params& params, std::vector<Tensor> inputs, DataType type, std::int64_t count,
                const std::function<double(std::int64_t)>& expected) {
  Problem problem{[params](const selector::Context& context) { return selector::select(params, context); },
                  std::move(inputs),
                  {},
                  {{type, {count}}}};
  problem.error = [=](const std::vector<Tensor>& out) {
    ErrorSum sum;
    for (const std::int64_t i : sample_positions(count, 4096)) sum.add(at(out[0], i), expected(i));
    return sum.value();
  };
  problem.bytes = count * bit_width(type) / 8;
  for (const Tensor& input : problem.inputs)
    problem.bytes += input ? static_cast<std::int64_t>(input.get_byte_size()) : 0;
  return problem;
}

/// The input that a tap of the window at `position` reads; none in the padding.
std::optional<std::int64_t> tapped(const selector::Window& window, std::int64_t position, std::int64_t tap,
                                   bool transposed) {
  std::int64_t index = 0;
  std::int64_t stride = 1;
  for (auto axis = window.rbegin(); axis != window.rend(); ++axis) {
    const std::int64_t offset = tap % axis->size * axis->dilation - axis->before;
    const std::int64_t to = position % axis->out;
    const std::int64_t from = transposed ? (to - offset) / axis->stride : to * axis->stride + offset;
    if (from < 0 || from >= axis->in || (transposed && from * axis->stride + offset != to)) return std::nullopt;
    index += from * std::exchange(stride, stride * axis->in);
    position /= axis->out;
    tap /= axis->size;
  }
  return index;
}

}  // namespace

Problem convolution_problem(const selector::Convolution& convolution) {
  const selector::Convolution& c = convolution;
  const std::int64_t in = volume(c.window, &WindowAxis::in);
  const std::int64_t out = volume(c.window, &WindowAxis::out);
  const std::int64_t taps = volume(c.window, &WindowAxis::size);
  const std::int64_t channels = c.groups * c.output_channels;
  models::Random random(1);
  const Tensor x = random.tensor(f32, {c.images * c.groups * c.input_channels * in});
  const Tensor filters = random.tensor(f32, {channels * c.input_channels * taps});
  const Tensor bias = c.bias ? random.tensor(f32, {channels}) : Tensor{};
  const Tensor residual = c.residual ? random.tensor(f32, {c.images * channels * out}) : Tensor{};
  return checked(c, {x, filters, bias, residual}, f32, c.images * channels * out, [=](std::int64_t i) {
    const std::int64_t o = i / out % c.output_channels;
    const std::int64_t product = i / out / c.output_channels;
    double sum = (bias ? at(bias, i / out % channels) : 0) + (residual ? at(residual, i) : 0);
    for (std::int64_t k = 0; k < c.input_channels * taps; ++k) {
      const std::int64_t filter = product % c.groups * c.input_channels * c.output_channels +
                                  (c.transposed ? k / taps * c.output_channels + o : o * c.input_channels + k / taps);
      if (const auto from = tapped(c.window, i % out, k % taps, c.transposed))
        sum += at(filters, filter * taps + k % taps) * at(x, (product * c.input_channels + k / taps) * in + *from);
    }
    return c.activation != nullptr ? c.activation->on_floats(sum, 0, 0) : sum;
  });
}

Problem pool_problem(const selector::Pool& pool) {
  const std::int64_t in = volume(pool.window, &WindowAxis::in);
  const std::int64_t out = volume(pool.window, &WindowAxis::out);
  const Tensor x = models::Random(1).tensor(pool.type, {pool.planes * in}, -100, 20);
  return checked(pool, {x}, pool.type, pool.planes * out, [=](std::int64_t i) {
    double largest = -INFINITY;
    double sum = 0;
    double count = 0;
    for (std::int64_t tap = 0; tap < volume(pool.window, &WindowAxis::size); ++tap) {
      const auto from = tapped(pool.window, i % out, tap, false);
      if (from) largest = std::max(largest, at(x, i / out * in + *from)), sum += at(x, i / out * in + *from);
      if (from || pool.kind == selector::Pool::Kind::mean_with_padding) ++count;
    }
    return pool.kind == selector::Pool::Kind::largest ? largest : sum / count;
  });
}

Problem matmul_problem(const selector::MatMul& matmul) {
  const selector::MatMul& m = matmul;
  const std::int64_t batch = element_count(m.batch.shape);
  const Tensor a = models::Random(1).tensor(m.type, {batch * m.rows * m.terms}, -9, 9);
  const Tensor b = models::Random(2).tensor(m.type, {batch * m.columns * m.terms}, -9, 9);
  std::vector<std::vector<std::int64_t>> starts;
  m.batch.for_each([&](const auto& offsets) { starts.push_back(offsets); });
  return checked(m, {a, b}, m.type, batch * m.rows * m.columns, [=](std::int64_t i) {
    const auto& start = starts[static_cast<std::size_t>(i / m.columns / m.rows)];
    double sum = 0;
    for (std::int64_t k = 0; k < m.terms; ++k)
      sum += at(a, start[0] + i / m.columns % m.rows * m.a.line + k * m.a.term) *
             at(b, start[1] + i % m.columns * m.b.line + k * m.b.term);
    return sum;
  });
}

Problem layer_norm_problem(const selector::LayerNorm& norm) {
  models::Random random(1);
  const Tensor x = random.tensor(f32, {norm.rows * norm.width}, 9, 12);
  const Tensor gamma = norm.gamma ? random.tensor(f32, {norm.width}) : Tensor{};
  const Tensor beta = norm.beta ? random.tensor(f32, {norm.width}) : Tensor{};
  return checked(norm, {x, gamma, beta}, f32, norm.rows * norm.width, [=](std::int64_t i) {
    const std::int64_t first = i - i % norm.width;
    double mean = 0;
    double variance = 0;
    for (std::int64_t j = 0; j < norm.width; ++j) mean += at(x, first + j) / static_cast<double>(norm.width);
    for (std::int64_t j = 0; j < norm.width; ++j)
      variance += std::pow(at(x, first + j) - mean, 2) / static_cast<double>(norm.width);
    return (at(x, i) - mean) / std::sqrt(variance + norm.epsilon) * (gamma ? at(gamma, i - first) : 1) +
           (beta ? at(beta, i - first) : 0);
  });
}

Problem cumulative_sum_problem(const selector::CumulativeSum& sum) {
  const Tensor x = models::Random(1).tensor(sum.type, {sum.outer * sum.size * sum.inner}, -5, 9);
  return checked(sum, {x}, sum.type, sum.outer * sum.size * sum.inner, [=](std::int64_t i) {
    const std::int64_t position = i / sum.inner % sum.size;
    double total = 0;
    for (std::int64_t j = 0; j < sum.size; ++j) {
      if (j == position ? !sum.exclusive : (j > position) == sum.reverse)
        total += at(x, i + (j - position) * sum.inner);
    }
    return total;
  });
}

Problem pick_problem(std::int64_t size, std::int64_t count) {
  const Tensor x = models::Random(1).tensor(f32, {size});
  const Tensor indices =
      models::Random(2).tensor(i32, {count}, static_cast<double>(-2 * size), static_cast<double>(2 * size));
  const selector::Pick pick{{f32, i32, {{count}, {{0, {0}}, {0, {1}}, {0, {1}}}}, {size}, {1}}};
  return checked(pick, {x, indices}, f32, count, [=](std::int64_t i) {
    const std::int64_t index = std::lround(at(indices, i));
    return index < -size || index >= size ? 0 : at(x, (index + size) % size);
  });
}

}  // namespace nibble::bench
