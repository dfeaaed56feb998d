#include <future>

#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using namespace selector;

Decoder decoder_of(std::int64_t layers, std::int64_t hidden, std::int64_t intermediate, Attention attention,
                   WeightsFormat format = {u4, 0, 0, 0, 128, f16, u8}) {
  const std::int64_t dim = attention.head_dim;
  attention.cache_type = f16;
  attention.causal = true;
  attention.geometry.k.start = attention.heads * dim;
  attention.geometry.v.start = (attention.heads + attention.kv_heads) * dim;
  const auto matrix = [&](std::int64_t n, std::int64_t k) {
    format.n = n, format.k = k, format.layout = Layout::mma;
    return format;
  };
  return {layers,
          {FullyConnected{matrix((attention.heads + 2 * attention.kv_heads) * dim, hidden), 1, {}, {1e-6F}, {true}},
           {matrix(hidden, attention.heads * dim), 1, {}, {}, {true, nullptr, false, true}},
           {matrix(2 * intermediate, hidden), 1, {}, {1e-5F}, {false, &operation("Silu"), true}},
           {matrix(hidden, intermediate), 1, {}, {}, {false, nullptr, false, true}}},
          attention};
}

/// Its rows end in pieces of one, two and three groups.
Decoder awkward() {
  Attention attention{1, 6, 2, 32, 32, {}, {}, 32};
  attention.padding = true;
  return decoder_of(3, 128, 320, attention, {u4, 0, 0, 0, 64, f16, u8});
}

class DecoderKernels : public testing::Test {
 protected:
  void SetUp() override {
    for (const auto& view : device_views()) {
      if (view->caps().bulk_local_memory > 0 && view->caps().has_mma()) runtime = view;
    }
    if (!runtime) GTEST_SKIP() << "SKIPPED: the device neither has bulk copies nor can emulate them";
  }

  Selection selection_of(const bench::Problem& problem) const {
    return problem.select({runtime->caps(), {"decoder_persistent_mma"}});
  }

  Plan plan_of(const bench::Problem& problem) const { return selection_of(problem).plan(); }

  void expect_right(const Decoder& decoder, std::int64_t past, double magnitude = 1) const {
    ocl::Stream stream(runtime);
    bench::Rig rig(stream, bench::decoder_problem(decoder, past, magnitude));
    const Selection selection = selection_of(rig.problem());
    EXPECT_LE(rig.error(selection.plan()), selection.winner().tolerance) << "after " << past;
  }

  std::shared_ptr<const ocl::Runtime> runtime;
};

TEST_F(DecoderKernels, RightAtEveryKindOfLengthAndMagnitude) {
  for (const std::int64_t past : {0, 15, 111, 112, 300}) expect_right(awkward(), past);
  for (const double magnitude : {1e-20, 1e12}) expect_right(awkward(), 3, magnitude);
}

// Qwen2-7B's: u4 in groups of 128 with u8 zero points, seven heads of 128 to a KV head, and a product whose rows give
// each warp one piece.
TEST_F(DecoderKernels, TheExportersDefaultFormat) {
  for (const std::int64_t past : {2, 260})
    expect_right(decoder_of(2, 256, 3584, {1, 7, 1, 128, 128, {}, {}, 128}), past);
}

TEST_F(DecoderKernels, ANanReachesTheOutput) {
  bench::Problem problem = bench::decoder_problem(awkward(), 3);
  // Of the feed-forward norm's weight, so that only the fixed-point activations carry it.
  problem.inputs[2 * Decoder::layer_inputs + Decoder::input_of(Decoder::gate_up, FullyConnected::gamma_input)]
      .set_float(70, NAN);
  ocl::Stream stream(runtime);
  EXPECT_THAT(bench::Rig(stream, problem).run(plan_of(problem))[0].to_floats(), testing::Each(testing::IsNan()));
}

TEST_F(DecoderKernels, AnyNumberOfWorkGroupsGivesTheSameBits) {
  const bench::Problem problem = bench::decoder_problem(awkward(), 250);
  const auto run = [&](std::int64_t groups, int times) {
    ocl::Stream stream(runtime);
    bench::Rig rig(stream, problem);
    Plan plan = plan_of(problem);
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
  for (auto& rival : rivals) rival = std::async(std::launch::async, run, units, runtime->caps().ptx_emulated ? 1 : 200);
  for (auto& rival : rivals) EXPECT_THAT(rival.get(), testing::Each(expected));
}

TEST_F(DecoderKernels, OtherHeadsAndWeights) {
  if (runtime->caps().ptx_emulated) GTEST_SKIP() << "SKIPPED: a CPU takes too long to build these";
  Attention normalised{1, 16, 1, 128, 128, {}, {}, 64, 1e-6F, 1e-6F};
  for (const std::int64_t past : {1, 1000, 9000})
    expect_right(decoder_of(2, 896, 3968, normalised, {i4, 0, 0, 0, 128, f16, {}, 8}), past);
  Attention windowed{1, 8, 8, 96, 96, {}, {}, 96};
  windowed.window = 300;
  for (const std::int64_t past : {7, 700}) expect_right(decoder_of(1, 384, 12416, windowed), past);
  expect_right(decoder_of(Decoder::most_layers, 128, 128, {1, 2, 1, 256, 256}), 130, 30);
}

TEST_F(DecoderKernels, RandomShapes) {
  if (runtime->caps().ptx_emulated) GTEST_SKIP() << "SKIPPED: a CPU takes too long to build these";
  Random random(3);
  for (int round = 0; round < 8; ++round) {
    const std::int64_t group = 64 * random.integer(1, 2);
    const std::int64_t kv_heads = 2 * random.integer(1, 3);
    const std::int64_t dim = group / 2 * random.integer(1, 3);
    const Attention attention{1, kv_heads * random.integer(1, 5), kv_heads, dim, dim, {}, {}, dim};
    const std::int64_t hidden = group * random.integer(1, 11);
    const std::int64_t intermediate = group * random.integer(1, 45);
    SCOPED_TRACE(fmt::format("round {}", round));
    expect_right(decoder_of(3, hidden, intermediate, attention, {u4, 0, 0, 0, group, f16, u8}),
                 random.integer(0, 1500));
  }
}

}  // namespace
}  // namespace nibble::test
