#include <future>

#include "tests/support/support.hpp"
#include "tools/references/region_problem.hpp"

namespace nibble::test {
namespace {

using namespace selector;
using bench::RegionBuilder;
using Value = RegionBuilder::Value;
using Sequences = std::vector<std::pair<int, std::int64_t>>;

/// A group of 0 is the whole row.
WeightsFormat format_of(DataType type, std::int64_t group, Layout layout = Layout::mma) {
  WeightsFormat format{type, 0, 0, 0, group};
  format.layout = layout;
  if (bit_width(type) <= 8) format.scale_type = f16;
  if (type == u4 || type == u8) format.zero_type = u8;
  format.zero = static_cast<float>(format.code_bias());
  return format;
}

Attention heads_of(std::int64_t heads, std::int64_t kv_heads, std::int64_t dim) {
  Attention attention{1, heads, kv_heads, dim, dim, {}, f16, dim};
  attention.causal = true;
  return attention;
}

bench::Problem plain_layers(const Sequences& sequences, int layers, std::int64_t hidden, std::int64_t intermediate,
                            const Attention& attention, const WeightsFormat& format, double magnitude = 1) {
  RegionBuilder region(sequences);
  Value x = region.input(hidden, magnitude);
  for (int layer = 0; layer < layers; ++layer)
    x = add_mlp_block(region, add_attention_block(region, x, attention, format), intermediate, format);
  return region.problem();
}

/// No warp's piece is whole, and there are enough stages to use each area of the exchange three times.
bench::Problem awkward(const Sequences& sequences, double magnitude = 1) {
  Attention attention = heads_of(6, 2, 32);
  attention.padding = true;
  return plain_layers(sequences, 5, 128, 320, attention, format_of(u4, 64), magnitude);
}

/// Experts with biases and a clamped gate in mxfp4, whose result is multiplied by another product's of another type.
Value mixture_of_mixed_types(RegionBuilder& region, const Value& x, const Value& scores) {
  const auto [weights, chosen] = region.routing(scores, 3, false);
  const auto multiply = [&, &chosen = chosen](const Value& rows, WeightsFormat format, std::int64_t n,
                                              Epilogue epilogue) {
    format.n = n, format.k = rows.width(), format.experts = scores.width();
    return region.multiply(rows, {format, 1, {}, {}, epilogue}, {}, chosen);
  };
  const Value gated =
      multiply(x, format_of(f4e2m1, 32), 64, {true, &operation("Silu"), true, false, GateClamp{1, 1.702F, 1}});
  const Value both = region.eltwise("Multiply", {gated, multiply(x, format_of(i8, 32), 32, {true})});
  return region.combine(multiply(both, format_of(i4, 32), x.width(), {true}), weights, {});
}

/// Two layers as Gemma, Granite, gpt-oss and Qwen's mixtures have them, in a different format for nearly each matrix.
bench::Problem every_stage(const Sequences& sequences) {
  RegionBuilder region(sequences);
  Value x = region.input(160);
  Attention attention = heads_of(3, 1, 32);
  attention.q_epsilon = attention.k_epsilon = attention.v_epsilon = 1e-6F;
  attention.sinks = true, attention.soft_cap = 1.5F;
  WeightsFormat experts = format_of(i4, 32);
  experts.experts = 37;
  for (const std::int64_t window : {0, 120}) {
    attention.window = window, attention.page_group = window > 0 ? 1 : 0, attention.geometry.v.start = 32;
    const Value q = region.product(x, format_of(u8, 0), 96, {1e-6F}, {true});
    const Value kv = region.product(x, format_of(nf4, 32, Layout::osv32), 64, {1e-6F}, {});
    const Value o = region.product(region.attention(attention, q, kv, kv), format_of(u4, 16), 160, {}, {});
    const Value scaled = region.eltwise("Multiply", {o, region.constant(1)});
    const auto [normalised, h] = region.norm(scaled, RmsNorm::Residual::before, x);
    const Value scores = region.product(normalised, format_of(f16, 0, Layout::osv16), experts.experts, {}, {true});
    const Value sum =
        window > 0 ? mixture_of_mixed_types(region, h, scores) : region.mixture(h, scores, 3, false, experts, 32, {});
    x = region.norm(sum, RmsNorm::Residual::after, h)[0];
  }
  return region.problem();
}

class DecoderKernels : public testing::Test {
 protected:
  void SetUp() override {
    for (const auto& view : device_views()) {
      if (view->caps().has_mma() && (view->caps().bulk_local_memory > 0 || view->caps().extended_local_memory > 0))
        runtime = view;
    }
    if (!runtime) GTEST_SKIP() << "SKIPPED: the device neither has mma.sync nor can emulate it";
    caps = runtime->caps();
  }

  Selection selection_of(const bench::Problem& problem) const {
    return problem.select({caps, {"decoder_persistent_mma"}});
  }

  /// `changed` are knobs that differ from the default.
  void expect_right(const bench::Problem& problem, Knobs changed = {}) const {
    ocl::Stream stream(runtime);
    const Selection selection = selection_of(problem);
    changed.merge(selection.knobs());
    const double error = bench::Rig(stream, problem).error(selection.winner().plan(changed));
    EXPECT_LE(error, selection.winner().tolerance);
  }

  /// As on a card of compute capability 8.
  void mask_bulk_copies() { caps.bulk_local_memory = 0, caps.extended_local_memory = 96 * 1024; }

  std::shared_ptr<const ocl::Runtime> runtime;
  DeviceCaps caps;
};

TEST_F(DecoderKernels, RightAtEveryKindOfLengthAndMagnitude) {
  for (const std::int64_t past : {0, 15, 111, 112, 300}) expect_right(awkward({{1, past}}));
  for (const double magnitude : {1e-20, 1e12}) expect_right(awkward({{1, 3}}, magnitude));
}

// Qwen2-7B's: u4 in groups of 128 with u8 zero points, and seven heads of 128 to a KV head. K is split and takes turns.
TEST_F(DecoderKernels, TheExportersDefaultFormatWithoutBulkCopies) {
  mask_bulk_copies();
  caps.compute_units = 40;
  expect_right(plain_layers({{2, 260}}, 1, 256, 4480, heads_of(7, 1, 128), format_of(u4, 128)),
               {{"exchange_kib", 0}, {"round_kib", 4}});
}

TEST_F(DecoderKernels, EveryTypeOfStageOnRowsOfSeveralSequences) {
  caps.compute_units = std::max<std::int64_t>(caps.compute_units, 12);
  // New rows lie across tiles, pages and splits, and one only fills the step up.
  expect_right(every_stage({{4, 110}, {1, 400}, {1, -1}, {1, 0}}));
  expect_right(every_stage({{7, 0}}));
  expect_right(every_stage({{2, 31}, {5, 222}}));
}

// An engine lists a prompt's last row among the decoding ones, and lays it behind those that fill the step up.
TEST_F(DecoderKernels, RowsOfOneTextMayLieApart) {
  caps.compute_units = std::max<std::int64_t>(caps.compute_units, 12);
  const bench::Problem whole = every_stage({{4, 30}, {3, -1}});
  const auto swap_rows = [](const Tensor& rows) {
    const std::size_t bytes = rows.get_byte_size() / 7;
    std::swap_ranges(rows.data() + 3 * bytes, rows.data() + 4 * bytes, rows.data() + 6 * bytes);
  };
  // The first attention comes after two products, and has the step and the rotation of both.
  const std::span attention = std::span(whole.inputs).subspan(2 * FullyConnected::inputs);
  for (const Tensor& rows : {whole.inputs[0], attention[Attention::cosines_input], attention[Attention::sines_input]})
    swap_rows(rows);
  // The filler's entry becomes that of the last row. The words are those of kv_pages.h's Sequence.
  std::int32_t* last = attention[Attention::step_input].data<std::int32_t>() + 8;
  std::int32_t* others = last + 8;
  std::copy_n(others, 8, last);
  last[0] = 6, last[1] = 1, last[3] = 33, others[1] = 3, others[4] = 33;
  bench::Problem apart = whole;
  apart.error = [&](const std::vector<Tensor>& out) {
    return swap_rows(out[0]), swap_rows(whole.inputs[0]), whole.error(out);
  };
  expect_right(apart);
}

// Nothing comes before the attention, so its new rows round to the same codes as the reference's.
TEST_F(DecoderKernels, LeaveRowsThatLookAheadToTheNodes) {
  Attention attention = heads_of(2, 1, 32);
  attention.looks_ahead = true;
  const bench::Problem problem = plain_layers({{4, 9}}, 1, 128, 128, attention, format_of(u4, 64));
  EXPECT_THAT(error_of([&] { selection_of(problem); }), HasSubstr("it is not causal"));
}

TEST_F(DecoderKernels, AU8CacheOfHeadsThatArePartlyRotated) {
  Attention attention = heads_of(2, 1, 96);
  attention.cache_type = u8, attention.rotary_dim = 24, attention.k_epsilon = 1e-6F;
  for (const std::int64_t past : {0, 14, 700}) {
    RegionBuilder region({{3, past}});
    const Value q = region.input(192), k = region.input(96), v = region.input(96);
    region.product(region.attention(attention, q, k, v), format_of(u4, 32), 64, {}, {});
    expect_right(region.problem());
  }
}

TEST_F(DecoderKernels, ANanReachesTheOutput) {
  bench::Problem problem = awkward({{1, 3}});
  // Of the last norm's weight, so that only the fixed-point activations carry it.
  problem.inputs[problem.inputs.size() - 2 * FullyConnected::inputs + FullyConnected::gamma_input].set_float(70, NAN);
  ocl::Stream stream(runtime);
  EXPECT_THAT(bench::Rig(stream, problem).run(selection_of(problem).plan())[0].to_floats(),
              testing::Each(testing::IsNan()));
}

TEST_F(DecoderKernels, AnyNumberOfWorkGroupsGivesTheSameBits) {
  caps.compute_units = std::max<std::int64_t>(caps.compute_units, 12);
  const bench::Problem problem = every_stage({{2, 250}, {5, 17}});
  const auto run = [&](std::int64_t groups, int times) {
    ocl::Stream stream(runtime);
    bench::Rig rig(stream, problem);
    Plan plan = selection_of(problem).plan();
    std::get<Launch>(plan.items.back()).groups[0] = groups;
    std::vector<Floats> results(times);
    for (Floats& result : results) result = rig.run(plan)[0].to_floats();
    return results;
  };
  const std::int64_t units = runtime->caps().compute_units;
  const Floats expected = run(units, 1)[0];
  // The last is more than the device can run at once.
  for (const std::int64_t groups : {1, 3, 1000}) EXPECT_EQ(run(groups, 1)[0], expected) << groups << " work-groups";
  std::array<std::future<std::vector<Floats>>, 3> rivals;
  for (auto& rival : rivals) rival = std::async(std::launch::async, run, units, caps.ptx_emulated ? 1 : 200);
  for (auto& rival : rivals) EXPECT_THAT(rival.get(), testing::Each(expected));
}

/// Each builds a program of its own, which takes a CPU too long.
class DecoderVariety : public DecoderKernels, public testing::WithParamInterface<int> {
 protected:
  void SetUp() override {
    DecoderKernels::SetUp();
    if (caps.ptx_emulated) GTEST_SKIP() << "SKIPPED: a CPU takes too long to build these";
  }
};

TEST_P(DecoderVariety, RandomShapesFormatsAndRows) {
  Random random(static_cast<std::uint64_t>(GetParam()));
  if (GetParam() % 3 == 2) mask_bulk_copies();
  const auto pick = [&](const auto& choices) {
    return choices.at(static_cast<std::size_t>(random.integer(0, std::ssize(choices) - 1)));
  };
  const std::int64_t step = pick(std::array{32, 64, 96, 128, 256});
  const auto format = [&] {
    const DataType type = pick(std::array{u4, u4, i4, u8, i8, nf4, f4e2m1, f8e4m3, f16, bf16, f32});
    const bool integers = unpacks_by_bits(type);
    const Layout layout = integers ? pick(std::array{Layout::mma, Layout::mma, Layout::osv16}) : Layout::osv16;
    WeightsFormat result =
        format_of(type, integers || type == nf4 ? pick(std::array<std::int64_t, 4>{step, step, 0, 16}) : 0, layout);
    if (result.zero_type && random.integer(0, 3) == 0) result.scale_type = result.zero_type = f32;
    return result;
  };
  Sequences sequences;
  for (int left = 1 + GetParam() % 8; left > 0; left -= sequences.back().first)
    sequences.emplace_back(static_cast<int>(random.integer(1, left)),
                           random.integer(0, pick(std::array{40, 1500, 6000})));
  const std::int64_t kv_heads = random.integer(1, 3);
  Attention attention = heads_of(kv_heads * random.integer(1, 5), kv_heads, step);
  attention.window = pick(std::array{0, 300});
  attention.sinks = GetParam() % 4 == 1;
  if (GetParam() % 5 == 3) attention.rotary_dim = step / 4;
  const std::array formats{format(), format()};
  const std::int64_t intermediate = step * random.integer(1, 6000 / step);
  RegionBuilder region(sequences);
  Value x = region.input(step * random.integer(1, 1000 / step));
  for (int layer = 0; layer < 3; ++layer)
    x = add_mlp_block(region, add_attention_block(region, x, attention, formats[0]), intermediate, formats[1]);
  expect_right(region.problem());
}

INSTANTIATE_TEST_SUITE_P(Seeds, DecoderVariety, testing::Range(0, 16));

}  // namespace
}  // namespace nibble::test
