#include <array>
#include <future>

#include "src/plugin/impl.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

Tensor tokens(std::int64_t batch, std::int64_t count, std::uint64_t seed = 1) {
  return Random(seed).tensor(i64, {batch, count}, 0, 999);
}

InferRequest tiny_request(const Options& options = {}) {
  return Core().compile_model(tiny_model(), "", options).create_infer_request();
}

TEST(State, APlainVariableAccumulatesAndResets) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port old = ir.op("ReadValue", {ir.constant(floats({2}, {10, 20}))}, {{"variable_id", "total"}});
    ir.op("Assign", {ir.op("Add", {old, ir.parameter("x", f32, "2")})}, {{"variable_id", "total"}});
    return std::vector{old};
  });
  InferRequest request = Core().compile_model(path).create_infer_request();
  const Tensor x = floats({2}, {1, 2});
  for (const double calls : {0, 1, 2, 3})
    EXPECT_THAT(infer(request, {x}).to_floats(), ElementsAre(10 + calls, 20 + 2 * calls));
  VariableState state = request.query_state().at(0);
  EXPECT_EQ(state.get_name(), "total");
  EXPECT_THAT(state.get_state().to_floats(), ElementsAre(14, 28));
  state.set_state(floats({2}, {5, 6}));
  EXPECT_THAT(infer(request, {x}).to_floats(), ElementsAre(5, 6));
  EXPECT_THAT(error_of([&] { state.set_state(Tensor(f32, {3})); }), HasSubstr("must be f32 [2], not f32 [3]"));
  state.reset();
  EXPECT_THAT(infer(request, {x}).to_floats(), ElementsAre(10, 20));
}

/// A fused request beside an unfused one, whose variables are the plain tensors that the model spells.
class KvCache : public testing::TestWithParam<Precision> {
 protected:
  void expect_same(const Tensor& ids, std::int64_t past, const std::map<std::string, Tensor>& overrides = {}) {
    for (InferRequest* request : {&fused, &plain}) {
      bench::set_step(*request, ids, past);
      for (const auto& [name, tensor] : overrides) request->set_tensor(name, tensor);
      request->infer();
    }
    EXPECT_LE(relative_error(fused.get_output_tensor(), plain.get_output_tensor()), allowed) << "after " << past;
    for (std::size_t i = 0; i < 4; ++i)
      EXPECT_LE(relative_error(fused.query_state().at(i).get_state(), plain.query_state().at(i).get_state()), allowed);
  }

  const double allowed = GetParam() == Precision::f32 ? 1e-5 : 3e-3;
  InferRequest fused = tiny_request(GetParam() == Precision::f32 ? exact() : Options{});
  InferRequest plain = tiny_request(unfused());
};

TEST_P(KvCache, AppendsGrowsTrimsReordersAndTakesGivenState) {
  expect_same(tokens(1, 254), 0);
  for (std::int64_t past = 254; past < 258; ++past) expect_same(tokens(1, 1, past), past);
  for (InferRequest* request : {&fused, &plain}) request->trim_state(250);
  expect_same(tokens(3, 1), 8, {{"beam_idx", integers({3}, {0, 0, 0}, i32)}});
  expect_same(tokens(3, 1, 2), 9, {{"beam_idx", integers({3}, {2, 0, 0}, i32)}});
  expect_same(tokens(3, 1, 3), 10, {{"beam_idx", integers({3}, {1, 2, 0}, i32)}});

  for (std::size_t i = 0; i < 4; ++i) {
    for (InferRequest* request : {&fused, &plain})
      request->query_state()[i].set_state(Random(i).tensor(f32, {1, 2, 5, 64}));
  }
  expect_same(tokens(1, 1), 5);
  for (InferRequest* request : {&fused, &plain}) request->reset_state();
  expect_same(tokens(1, 1), 0);
}

TEST_P(KvCache, HonoursAPaddingMaskThatChanges) {
  Tensor mask = filled({3, 41}, 1, i64);
  for (const std::size_t key : {3, 4, 50, 100}) mask.set_integer(key, 0);
  expect_same(tokens(3, 41), 0, {{"attention_mask", mask}});
  mask = filled({3, 42}, 1, i64);
  mask.set_integer(45, 0);
  expect_same(tokens(3, 1), 41, {{"attention_mask", mask}});
  expect_same(tokens(3, 1), 42);
}

INSTANTIATE_TEST_SUITE_P(, KvCache, testing::Values(Precision::automatic, Precision::f32),
                         [](const auto& entry) { return entry.param == Precision::f32 ? "f32" : "auto"; });

TEST(State, ARefusedStepLosesNothing) {
  InferRequest request = tiny_request();
  step(request, tokens(1, 41), 0);
  const Tensor expected = step(request, tokens(1, 1), 41);
  request.trim_state(1);
  const auto error_with = [&](const std::string& name, const Tensor& tensor) {
    bench::set_step(request, tokens(1, 1), 41);
    request.set_tensor(name, tensor);
    return error_of([&] { request.infer(); });
  };
  EXPECT_THAT(error_with("attention_mask", filled({1, 7}, 1, i64)),
              HasSubstr("'attention_mask' must have shape [1,42]"));
  EXPECT_THAT(error_with("beam_idx", integers({1}, {4}, i32)), HasSubstr("beam 4 is out of range"));
  EXPECT_THAT(error_with("position_ids", filled({1, 3}, 1, i64)), HasSubstr("positions"));
  EXPECT_THAT(error_of([&] { request.trim_state(42); }), HasSubstr("cannot trim 42"));
  EXPECT_EQ(step(request, tokens(1, 1), 41).to_floats(), expected.to_floats());
  request.query_state()[1].reset();
  EXPECT_THAT(error_of([&] { request.trim_state(1); }), HasSubstr("which holds 0"));
  EXPECT_EQ(request.query_state()[0].get_state().get_shape()[2], 42);
  EXPECT_THAT(error_of([&] { step(request, tokens(1, 1), 42); }), HasSubstr("the KV caches differ"));
}

TEST(State, PositionsAreNotRoundedToF16) {
  InferRequest request = tiny_request();
  const auto first_key_pair = [&](std::int64_t position) {
    request.reset_state();
    bench::set_step(request, tokens(1, 1), 0);
    request.set_tensor("position_ids", integers({1, 1}, {position}));
    request.infer();
    const Tensor keys = request.query_state()[0].get_state();
    return std::pair(keys.get_float(0), keys.get_float(32));
  };
  const auto [x, y] = first_key_pair(0);
  const auto [u, v] = first_key_pair(2049);
  EXPECT_NEAR((x * u + y * v) / (x * x + y * y), 0.77657, 2e-3);
}

TEST(Replay, ASteadyTokenSelectsBuildsAndAllocatesNothing) {
  Generator generator(Core().compile_model(tiny_model()));
  const graph::Network& network = generator.request().impl().network;
  const ocl::Runtime& runtime = *network.program().runtime();
  // One prompt for each bucket of rows.
  for (const std::int64_t length : {2, 4, 8, 16, 24, 32, 48, 64})
    generator.reset(), generator.generate(tokens(1, length).to_integers(), {3});
  const std::int64_t programs = runtime.device().programs_built();
  for (std::int64_t length = 1; length <= 50; ++length)
    generator.generate(tokens(1, length, length).to_integers(), {1});

  // It has made the recordings of all these shapes already, so the second token is as quick as the later ones.
  std::vector<std::uint64_t> allocations;
  const std::int64_t recordings = network.counters().recordings;
  generator.generate(tokens(1, 9, 77).to_integers(), {512}, [&](std::int64_t) {
    allocations.push_back(runtime.allocate(1).id());
    return true;
  });
  EXPECT_EQ(network.counters().recordings, recordings);
  EXPECT_EQ(allocations.at(400) - allocations.at(2), 398U);
  EXPECT_EQ(runtime.device().programs_built(), programs);
}

TEST(Replay, ReusedBuffersChangeNoBit) {
  const auto logits = [](BufferReuse reuse, bool fusion) {
    Options options = fusion ? Options{} : unfused();
    options.buffer_reuse = reuse;
    return bench::forced_logits(Core().compile_model(tiny_model(), "", options), tokens(1, 44).to_integers(), 41)
        .to_floats();
  };
  for (const bool fusion : {true, false}) {
    EXPECT_EQ(logits(BufferReuse::poison, fusion), logits(BufferReuse::off, fusion));
    EXPECT_EQ(logits(BufferReuse::on, fusion), logits(BufferReuse::off, fusion));
  }
}

TEST(Requests, OnSeveralThreadsMatchSerialRuns) {
  const CompiledModel model = Core().compile_model(tiny_model());
  const auto converse = [&](std::uint64_t seed) {
    Generator generator(model);
    generator.generate(tokens(1, 41, seed + 9).to_integers(), {3});
    generator.reset();
    return generator.generate(tokens(1, 41, seed).to_integers(), {20}).tokens;
  };
  std::vector<std::future<Integers>> running;
  for (std::uint64_t seed = 0; seed < 4; ++seed) running.push_back(std::async(std::launch::async, converse, seed));
  for (std::uint64_t seed = 0; seed < 4; ++seed) EXPECT_EQ(running[seed].get(), converse(seed));
}

TEST(Requests, OnSeveralThreadsMapTheSameWeights) {
  const auto runtime = open_runtime("", {});
  const ocl::Buffer weights = runtime->allocate(4096);
  ocl::Queue first(runtime->device());
  first.fill(weights, 7);
  first.finish();
  const auto read = [&] {
    ocl::Queue queue(runtime->device());
    const std::array buffers{&weights};
    int sum = 0;
    for (int i = 0; i < 2000; ++i) {
      const std::vector<void*> pointers = queue.map(buffers, 1);
      sum += static_cast<const std::uint8_t*>(pointers[0])[i];
      queue.unmap(buffers, 1, pointers);
    }
    queue.finish();
    return sum;
  };
  std::array<std::future<int>, 4> running;
  for (auto& reader : running) reader = std::async(std::launch::async, read);
  for (auto& reader : running) EXPECT_EQ(reader.get(), 7 * 2000);
}

TEST(Requests, CancellingLeavesTheStateAsItWas) {
  std::optional<InferRequest> request;
  Options options;
  // With a dump folder every recording reports progress, in the middle of `infer`.
  options.dump_dir = scratch_folder();
  options.progress = [&](std::string_view, std::size_t, std::size_t) {
    if (request) request->cancel();
  };
  request = tiny_request(options);
  EXPECT_THROW(step(*request, tokens(1, 1), 0), Cancelled);
  EXPECT_EQ(request->query_state()[0].get_state().get_size(), 0U);
}

}  // namespace
}  // namespace nibble::test
