// The kernels that work on narrow tensors. A CPU takes seconds to build each, so it runs the first cases of each list.
#include "kernel_selector/dense/narrow.hpp"
#include "base/arithmetic.hpp"
#include "kernel_selector/dense/dense_attention.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/tensor_cores.hpp"

namespace nibble::test {
namespace {

using selector::Convolution;
using selector::DenseAttention;
using selector::Forms;
using selector::FullyConnected;
using selector::Knobs;
using selector::operation;
using selector::WideMatrix;
using selector::WindowAxis;
using enum selector::Layout;

constexpr Forms narrow_to_narrow{true, false, true}, narrow_to_both{true, true, true}, wide_to_both{false, true, true};

/// A narrow tensor's buffer on the host.
struct Narrow {
  explicit Narrow(WideMatrix matrix, const Tensor& bytes = {})
      : matrix(matrix),
        pieces(matrix.rows * ceil_div(matrix.width, 64)),
        buffer(bytes ? bytes : Tensor(u8, {selector::narrow_bytes(pieces)})),
        elements(f16, {64 * pieces}, buffer.data()),
        scales(f32, {pieces}, buffer.data() + 128 * pieces) {}

  /// Where the wide tensor's element `i` lies.
  std::size_t index(std::int64_t i) const {
    const std::int64_t column = i / matrix.positions % matrix.width;
    const std::int64_t row = i / matrix.positions / matrix.width * matrix.positions + i % matrix.positions;
    return (column / 64 * matrix.rows + row) * 64 + column % 64;
  }

  void set(const Tensor& wide) {
    const std::int64_t count = matrix.rows * matrix.width;
    for (std::int64_t i = 0; i < count; ++i) {
      const double scale = std::ldexp(1, std::max(std::ilogb(wide.get_float(i)), -100) - 10);
      scales.set_float(index(i) / 64, std::max(scale, scales.get_float(index(i) / 64)));
    }
    for (std::int64_t i = 0; i < count; ++i)
      elements.set_float(index(i), wide.get_float(i) / scales.get_float(index(i) / 64));
  }

  Tensor get() const {
    Tensor wide(f32, {matrix.rows * matrix.width});
    Floats padding = elements.to_floats();
    for (std::int64_t i = 0; i < matrix.rows * matrix.width; ++i)
      wide.set_float(i, std::exchange(padding[index(i)], 0) * scales.get_float(index(i) / 64));
    EXPECT_EQ(std::ranges::count(padding, 0.0), std::ssize(padding));
    return wide;
  }

  WideMatrix matrix;
  std::int64_t pieces;
  Tensor buffer, elements, scales;
};

void narrow_input(bench::Problem& problem, std::size_t input, WideMatrix matrix) {
  Narrow narrow(matrix);
  narrow.set(problem.inputs[input]);
  problem.inputs[input] = narrow.buffer;
}

/// The problem with its tensors in those forms. Each output must be right.
bench::Problem in_forms(bench::Problem problem, Forms forms, WideMatrix input, WideMatrix output) {
  if (forms.narrow_input) narrow_input(problem, 0, input);
  if (!forms.narrow_output) return problem;
  problem.outputs.resize(forms.narrow_port());
  problem.outputs.emplace_back(u8, Narrow(output).buffer.get_shape());
  problem.error = [=, error = problem.error](const std::vector<Tensor>& out) {
    return std::max(error({Narrow(output, out.back()).get()}), forms.wide_output ? error(out) : 0);
  };
  return problem;
}

/// Multiplies each run of that many elements by a power of two up to 2^spread either way.
void vary_sizes(Tensor tensor, std::size_t run, int spread) {
  Random random(5);
  int exponent = 0;
  for (std::size_t i = 0; i < tensor.get_size(); ++i) {
    if (i % run == 0) exponent = static_cast<int>(random.integer(-spread, spread));
    tensor.set_float(i, std::ldexp(tensor.get_float(i), exponent));
  }
}

bench::Problem problem_of(const FullyConnected& fc, double magnitude = 1) {
  const bench::Problem problem = bench::fc_problem(fc, magnitude);
  vary_sizes(problem.inputs[0], 50, 3);
  return in_forms(problem, fc.forms, {fc.rows, fc.weights.k}, {fc.rows, fc.weights.n});
}

bench::Problem problem_of(const Convolution& c, int spread = 6) {
  const auto matrix = [&](std::int64_t channels, std::int64_t WindowAxis::*side) {
    return WideMatrix{c.images * volume(c.window, side), channels, volume(c.window, side)};
  };
  bench::Problem problem = bench::convolution_problem(c);
  vary_sizes(problem.inputs[0], 1, spread);
  if (const auto& format = c.packed_filters) {
    Tensor filters = problem.inputs[1];
    const Tensor halves = Tensor::from_floats(f16, filters.get_shape(), filters.to_floats());
    problem.weights.emplace(1, graph::Weights(*format, {{{halves, format->k, 1}, {}, {}, 0, format->n, format->n}}));
  }
  return in_forms(problem, c.forms, matrix(c.input_channels, &WindowAxis::in),
                  matrix(c.output_channels, &WindowAxis::out));
}

Convolution packed(Convolution c, Forms forms) {
  const std::int64_t terms = c.input_channels * volume(c.window, &WindowAxis::size);
  c.packed_filters = {f16, c.output_channels, terms, 0, terms, {}, {}, 0, osv64};
  c.forms = forms;
  return c;
}

FullyConnected in(FullyConnected fc, Forms forms) {
  fc.forms = forms;
  return fc;
}

selector::WeightsFormat matrix(DataType type, std::int64_t n, std::int64_t k, selector::Layout layout = osv64) {
  return {type, n, k, 0, k, {}, {}, 0, layout};
}

Floats attention_row(const DenseAttention& a, const std::vector<Tensor>& in, std::int64_t batch, std::int64_t query,
                     std::int64_t head) {
  const auto at = [&](std::size_t input, std::int64_t token, std::int64_t i) {
    const DenseAttention::Source& s = a.sources[input];
    return in[input].get_float((batch * s.batch_rows + head * s.head_rows + token) * s.width +
                               (s.first_head + head * s.head_step) * a.head_dim + i);
  };
  Floats scores(a.keys);
  double top = -INFINITY;
  for (std::int64_t key = 0; key < a.keys; ++key) {
    for (std::int64_t i = 0; i < a.head_dim; ++i) scores[key] += at(0, query, i) * at(1, key, i) * a.scale;
    const auto& steps = a.mask_steps;
    const double entry =
        a.mask_type ? in[3].get_float(batch * steps[0] + head * steps[1] + query * steps[2] + key * steps[3]) : 0;
    const bool hidden = (a.mask_type == boolean && entry == 0) || (a.causal && key > query);
    scores[key] = hidden ? -INFINITY : scores[key] + (a.mask_type == f32 ? entry : 0);
    top = std::max(top, scores[key]);
  }
  Floats row(a.head_dim);
  double total = 0;
  for (const double score : scores) total += std::exp(score - top);
  for (std::int64_t key = 0; key < a.keys && std::isfinite(top); ++key) {
    for (std::int64_t i = 0; i < a.head_dim; ++i) row[i] += std::exp(scores[key] - top) / total * at(2, key, i);
  }
  return row;
}

/// `prepare` may change the inputs. A boolean mask hides all keys from the first query.
bench::Problem problem_of(const DenseAttention& a, const std::function<void(std::vector<Tensor>&)>& prepare = {}) {
  Random random(3);
  std::vector<Tensor> in;
  for (const DenseAttention::Source& source : a.sources) {
    in.push_back(source.repeats ? in.back() : random.tensor(f32, {source.rows, source.width}));
    if (!source.repeats) vary_sizes(in.back(), a.head_dim, 1);
  }
  const std::int64_t entries = a.batch * a.heads * a.queries * a.keys;
  in.push_back(!a.mask_type ? Tensor{} : random.tensor(*a.mask_type, {entries}, a.mask_type == f32 ? -3 : 0, 1));
  for (std::int64_t key = 0; key < a.keys && a.mask_type == boolean && a.mask_steps[2] > 0; ++key)
    in[3].set_float(key, 0);
  if (prepare) prepare(in);

  const WideMatrix output{a.batch * a.queries, a.heads * a.head_dim};
  bench::Problem problem{[a](const selector::Context& context) { return select(a, context); },
                         in,
                         {},
                         {{f32, {output.rows * output.width}}}};
  problem.error = [=](const std::vector<Tensor>& out) {
    bench::ErrorSum sum;
    for (const std::int64_t row : bench::sample_positions(output.rows * a.heads, 150)) {
      const Floats expected = attention_row(a, in, row / a.heads / a.queries, row / a.heads % a.queries, row % a.heads);
      for (std::int64_t i = 0; i < a.head_dim; ++i) sum.add(out[0].get_float(row * a.head_dim + i), expected[i]);
    }
    return sum.value();
  };
  for (std::size_t i = 0; i < a.sources.size(); ++i) {
    if (a.sources[i].narrow) narrow_input(problem, i, {a.sources[i].rows, a.sources[i].width});
  }
  return in_forms(problem, a.forms, {}, output);
}

/// q, k and v lie side by side in one tensor.
DenseAttention self_attention(std::int64_t batch, std::int64_t heads, std::int64_t tokens, std::int64_t dim,
                              bool narrow) {
  DenseAttention a{batch, heads, tokens, tokens, dim, 0.2F};
  for (std::int64_t i = 0; i < 3; ++i)
    a.sources[i] = {batch * tokens, 3 * heads * dim, tokens, 0, i * heads, 1, narrow, i > 0};
  a.forms.narrow_output = narrow;
  return a;
}

/// They lie by heads, and all heads share the keys.
DenseAttention cross_attention(std::int64_t queries, std::int64_t keys, std::int64_t dim) {
  DenseAttention a{2, 3, queries, keys, dim, 0.2F};
  a.sources = {{{6 * queries, dim, 3 * queries, queries}, {2 * keys, dim, keys}, {6 * keys, dim, 3 * keys, keys}}};
  return a;
}

DenseAttention masked(DenseAttention a, DataType type, bool by_query) {
  a.mask_type = type;
  a.mask_steps = {a.queries * a.keys, 0, by_query ? a.keys : 0, 1};
  return a;
}

DenseAttention causal(DenseAttention a) {
  a.causal = true;
  return a;
}

struct Case {
  std::function<bench::Problem()> problem;
  /// They replace the defaults.
  Knobs knobs = {};
};

template <class Params>
Case of(const Params& params, const Knobs& knobs = {}) {
  return {[params] { return problem_of(params); }, knobs};
}

Knobs tile(std::int64_t rows, std::int64_t columns, std::int64_t resident, std::int64_t splits) {
  return {{"rows", rows}, {"columns", columns}, {"resident", resident}, {"splits", splits}};
}

class NarrowKernels : public testing::Test {
 protected:
  void SetUp() override {
    const std::optional<Options> options = with_tensor_cores();
    if (!options) GTEST_SKIP() << no_tensor_cores;
    runtime_ = open_runtime("", *options);
  }

  /// Runs each twice, which must give the same bits, and where there is wgmma also without it.
  void check(const std::string& kernel, std::size_t emulated, const std::vector<Case>& cases,
             std::optional<double> allowed_error = {}) {
    const bool is_slow = runtime_->caps().ptx_emulated && std::getenv("NIBBLE_TEST_EMULATE_ALL") == nullptr;
    for (std::size_t i = 0; i < (is_slow ? emulated : cases.size()); ++i) {
      ocl::Stream stream(runtime_);
      bench::Rig rig(stream, cases[i].problem());
      const selector::Selection selection = rig.problem().select({runtime_->caps(), {kernel}});
      Knobs knobs = cases[i].knobs;
      knobs.merge(selection.knobs());
      do {
        SCOPED_TRACE(fmt::format("case {} with {}", i, selector::to_string(knobs)));
        const selector::Plan plan = selection.winner().plan(knobs);
        const std::vector<Tensor> first = rig.run(plan);
        EXPECT_LE(rig.problem().error(first), allowed_error.value_or(selection.winner().tolerance));
        EXPECT_EQ(relative_error(rig.run(plan)[0], first[0]), 0);
      } while (std::exchange(knobs["wgmma"], 0) != 0);
    }
  }

 private:
  std::shared_ptr<const ocl::Runtime> runtime_;
};

TEST_F(NarrowKernels, FullyConnected) {
  const selector::Epilogue gelu{true, &operation("GeluErf")}, all{true, &operation("ReLU"), false, true};
  const selector::Epilogue gated{true, &operation("Silu"), true, true};
  const auto sized = [](double magnitude) {
    return Case{[=] { return problem_of(in({matrix(f16, 70, 130), 21}, wide_to_both), magnitude); }};
  };
  check("fc_dense_mma", 1,
        {of(in({matrix(f16, 171, 331), 77, {}, {}, all}, narrow_to_both), tile(64, 128, 3, 3)),
         of(FullyConnected{matrix(bf16, 134, 204, osv16), 19, {}, {1e-5F}, gated}, tile(64, 64, 2, 1)),
         of(in({matrix(f16, 320, 448), 1100, {}, {}, gelu}, narrow_to_narrow), tile(128, 128, 2, 1)),
         of(FullyConnected{matrix(f16, 576, 1088, osv32), 131, {}, {}, all}, tile(128, 128, 2, 4)),
         of(FullyConnected{matrix(f16, 128, 2116, osv16), 9, {}, {1e-5F}, gated}, tile(64, 64, 4, 24)),
         of(FullyConnected{matrix(f32, 1, 1, oi), 1}), sized(1e30), sized(1e-25)});
}

// An axis is {in, out, size, stride, dilation, before, after}.
TEST_F(NarrowKernels, Convolution) {
  const auto* relu = &operation("ReLU");
  const selector::Window strided{{9, 5, 3, 2, 1, 1, 1}, {17, 16, 2, 1, 2, 0, 1}};
  std::vector<Case> cases{
      of(packed({2, 1, 70, 67, strided, false, true, true, relu}, narrow_to_both), tile(64, 64, 4, 2)),
      of(packed({3, 1, 3, 64, selector::Window(2, {23, 12, 7, 2, 1, 3, 3}), false, true, false, relu}, {})),
      of(Convolution{2, 2, 5, 17, {{4, 3, 2}, {9, 9, 3, 1, 2, 2, 2}, {5, 3, 3, 2, 1, 1, 1}}}),
      of(packed({5, 1, 128, 192, selector::Window(2, {7, 7}), false, true, true, relu}, narrow_to_both),
         tile(128, 128, 2, 1)),
      of(packed({2, 1, 64, 256, selector::Window(2, {13, 7, 1, 2})}, narrow_to_narrow), tile(64, 128, 3, 1)),
      of(
          Convolution{
              2, 3, 35, 9, {{4, 3, 2}, {3, 3, 1}, {5, 3, 3, 2, 1, 1, 1}}, false, true, true, &operation("HSwish")},
          tile(128, 128, 2, 6))};
  // Large sums would turn the bounded activations into steps.
  for (const std::string_view name : selector::convolution_activations) {
    const Convolution convolution{1, 1, 64, 64, {{37, 37}}, false, true, false, &operation(name)};
    cases.push_back({[=] { return problem_of(packed(convolution, {.narrow_input = true}), 0); }});
  }
  check("convolution_mma", 1, cases);
}

TEST_F(NarrowKernels, LayerNorm) {
  const auto norm = [](std::int64_t width, Forms forms) {
    return Case{[=] {
      return in_forms(bench::layer_norm_problem({7, width, 1e-3F, true, width > 4, forms}), forms, {}, {7, width});
    }};
  };
  check("layer_norm_mma", 1, {norm(204, {}), norm(4, {}), norm(4100, {})});
  check("layer_norm_mma", 1, {norm(204, wide_to_both), norm(768, {false, false, true}), norm(2116, wide_to_both)},
        6e-4);
}

TEST_F(NarrowKernels, Attention) {
  check("dense_attention_mma", 1,
        {of(masked(self_attention(2, 3, 80, 64, true), boolean, true)),
         of(masked(cross_attention(21, 67, 22), f32, true)), of(self_attention(2, 2, 197, 64, true)),
         of(causal(self_attention(1, 5, 150, 32, false))), of(causal(cross_attention(90, 70, 128))),
         of(masked(cross_attention(1, 333, 80), boolean, false)), of(masked(cross_attention(70, 48, 64), f32, false)),
         of(masked(cross_attention(5, 1, 2), boolean, true))});
}

TEST_F(NarrowKernels, AttentionKeepsTheRangeOfF32) {
  const DenseAttention attention = masked(cross_attention(21, 67, 22), f32, true);
  const auto scale = [](Tensor tensor, std::size_t first, std::size_t end, double factor) {
    for (std::size_t i = first; i < std::min(end, tensor.get_size()); ++i)
      tensor.set_float(i, tensor.get_float(i) * factor);
  };
  const auto huge_queries = [=](std::vector<Tensor>& in) {
    scale(in[0], 0, SIZE_MAX, 1e25), scale(in[1], 0, SIZE_MAX, 1e-25), scale(in[2], 0, SIZE_MAX, 1e35);
  };
  const auto huge_hidden_value = [=](std::vector<Tensor>& in) {
    scale(in[2], 0, 22, 1e30), scale(in[2], 22, 44, 0);
    for (std::size_t i = 0; i < in[3].get_size(); i += 67) in[3].set_float(i, std::numeric_limits<float>::lowest());
  };
  check("dense_attention_mma", 2, {{[&] { return problem_of(attention, huge_queries); }}, {[&] {
                                     return problem_of(attention, huge_hidden_value);
                                   }}});
}

}  // namespace
}  // namespace nibble::test
