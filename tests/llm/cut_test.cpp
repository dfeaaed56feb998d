#include <future>
#include <nlohmann/json.hpp>
#include <set>

#include "src/llm/engine.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/language_model.hpp"

namespace nibble::test {
namespace {

using testing::Not;

const fs::path& three_layers() {
  static const fs::path path = [] {
    models::Architecture architecture{200, 64, 128, 3, 2, 1, 32};
    architecture.group = 32;
    architecture.tied_embeddings = true;
    return models::write_synthetic(architecture, scratch_folder());
  }();
  return path;
}

/// The tests' device and then another, if there is one, with a limit in bytes on each but the last.
std::string cut_at(const Integers& limits) {
  const std::vector<std::string> all = Core().get_available_devices();
  const std::string own = find_device("").id();
  std::string list;
  for (const std::int64_t limit : limits) list += fmt::format("{}:{:.3f}kB,", own, static_cast<double>(limit) / 1000);
  return list + all.back();
}

std::int64_t weights_of(const fs::path& model) {
  return Core().explain(model, "tools/devices/nvidia-h200.json", exact()).summary.weight_bytes;
}

/// With `parts` parts, none of them empty.
CompiledModel cut(const fs::path& path, const Integers& percents, Options options = exact()) {
  options.buffer_reuse = BufferReuse::poison;
  Integers limits;
  for (const std::int64_t percent : percents) limits.push_back(weights_of(path) * percent / 100);
  CompiledModel model = Core().compile_model(path, cut_at(limits), options);
  EXPECT_EQ(model.impl().program->parts(), percents.size() + 1);
  return model;
}

/// Sequences that join one after another, with prompts of several chunks.
std::vector<Integers> answers_of(const CompiledModel& model) {
  Engine engine(model, {.step_rows = 16});
  std::vector<Integers> answers;
  const auto step = [&] {
    for (const EngineEvent& event : engine.step()) {
      if (event.error) std::rethrow_exception(event.error);
      if (event.token) answers.at(event.request - 1).push_back(*event.token);
    }
  };
  for (const std::int64_t length : {80, 1, 48}) {
    answers.emplace_back();
    engine.add(bench::random_tokens(model, length, 1), {9, {}, length == 1 ? 1.0F : 0.0F, 0, 1, 1, 3});
    for (int i = 0; i < 6; ++i) step();
  }
  while (!engine.idle()) step();
  EXPECT_EQ(engine.statistics().used_pages, 0);
  return answers;
}

TEST(Cuts, HaveTwoDevicesToTestOn) {
  if (Core().get_available_devices().size() < 2) GTEST_SKIP() << "SKIPPED: the other tests cut within the one device";
  const CompiledModel model = cut(three_layers(), {60});
  EXPECT_NE(&model.impl().program->runtime(0)->device(), &model.impl().program->runtime(1)->device());
  EXPECT_EQ(model.device(), find_device("").id() + "," + Core().get_available_devices().back());
  EXPECT_THAT(Core().get_device_info(model.device()).name, HasSubstr(" + "));
}

TEST(Cuts, GiveTheTokensOfOneDevice) {
  const std::vector<Integers> whole = answers_of(Core().compile_model(three_layers(), "", exact()));
  ASSERT_EQ(whole[0].size(), 9);
  EXPECT_EQ(answers_of(cut(three_layers(), {55})), whole);
  EXPECT_EQ(answers_of(cut(three_layers(), {55, 30})), whole);
}

TEST(Cuts, KeepARequestsStateAndProfile) {
  Options profiled = exact();
  profiled.profiling = true;
  const CompiledModel model = cut(three_layers(), {55}, profiled);
  InferRequest two = model.create_infer_request();
  InferRequest one = Core().compile_model(three_layers(), "", exact()).create_infer_request();
  const Tensor prompt = integers({1, 16}, bench::random_tokens(model, 16));
  EXPECT_LT(relative_error(step(two, prompt, 0), step(one, prompt, 0)), 1e-5);
  InferRequest copy = model.create_infer_request();
  for (std::size_t i = 0; i < two.query_state().size(); ++i)
    copy.query_state()[i].set_state(two.query_state()[i].get_state());
  const Tensor token = integers({1, 1}, {7});
  EXPECT_LT(relative_error(step(copy, token, 16), step(one, token, 16)), 1e-5);
  const std::vector<ProfilingInfo> profile = copy.get_profiling_info();
  EXPECT_EQ(profile.size(), one.get_profiling_info().size());
  EXPECT_TRUE(std::ranges::is_sorted(profile, {}, &ProfilingInfo::start_us));
}

TEST(Cuts, LetTheNextChunkRunWhileTheLaterDeviceIsBusy) {
  // On a CPU the host itself computes these products.
  Options options = exact();
  if (std::ranges::all_of(ocl::Device::all(), [](const auto* one) { return find_device(one->id()).caps().onednn; }))
    options.force_kernel = {"fc_onednn"};
  const CompiledModel model = cut(three_layers(), {55}, options);
  InferRequest request = model.create_infer_request();
  graph::Network& network = request.impl().network;
  Engine::Impl overlapping(request, {.step_rows = 16, .prefix_caching = false});
  const auto prefill = [&](auto& engine) {
    engine.add(bench::random_tokens(model, 48), {.max_new_tokens = 1, .logprobs = 0});
    std::vector<EngineEvent> events;
    while (!engine.idle()) std::ranges::move(engine.step(), back_inserter(events));
    return events.at(0).logprobs.value().logprob;
  };
  Engine whole(Core().compile_model(three_layers(), "", exact()), {.step_rows = 16});
  const double expected = prefill(whole);
  EXPECT_NEAR(prefill(overlapping), expected, 1e-5);

  std::promise<void> second_chunk_done;
  bool overlapped = false;
  ocl::Queue later = network.stream(1).queue();
  later.defers_host_work = true;
  later.on_host({}, 0, [&, done = second_chunk_done.get_future().share()](std::span<void* const>) {
    overlapped = done.wait_for(std::chrono::seconds(60)) == std::future_status::ready;
  });
  std::size_t part = 0;
  int arrivals = 0;
  network.observe([&](const graph::Task& task) {
    if (std::exchange(part, task.node->part) != 0 || part != 1 || ++arrivals != 2) return;
    network.stream(0).finish();
    second_chunk_done.set_value();
  });
  EXPECT_NEAR(prefill(overlapping), expected, 1e-5);
  network.finish();
  EXPECT_TRUE(overlapped);
}

TEST(Cuts, QueueRopesTablesWhileTheLastTokenIsStillToCome) {
  const CompiledModel model = cut(three_layers(), {55});
  InferRequest request = model.create_infer_request();
  graph::Network& network = request.impl().network;
  std::promise<void> tables_queued;
  bool ahead = false;
  int tables = 0;
  bool held = false;
  network.observe([&](const graph::Task& task) {
    if (task.node->primitive->name() == "rotation_tables" && ++tables == 2) tables_queued.set_value();
    if (task.node->part == 0 || std::exchange(held, true)) return;
    ocl::Queue later = network.stream(1).queue();
    later.defers_host_work = true;
    later.on_host({}, 0, [&, queued = tables_queued.get_future().share()](std::span<void* const>) {
      ahead = queued.wait_for(std::chrono::seconds(60)) == std::future_status::ready;
    });
  });
  Engine::Impl engine(request, {});
  engine.add(Integers{3}, {.max_new_tokens = 2});
  while (!engine.idle()) engine.step();
  EXPECT_TRUE(ahead);
}

TEST(Cuts, BringTheLastTokenToWhateverReadsIt) {
  const std::map<std::string, ModelBody> readers{
      {"the later part", [](LanguageModel& m) { return m.unsqueeze(m.op("Sin", {m.real(m.ids)}), {2}); }},
      {"the host", [](LanguageModel& m) {
         const Port last =
             m.op("Gather", {m.op("Gather", {m.ids, m.integer(0), m.integer(0)}), m.integer(-1), m.integer(0)});
         return m.op("Sin", {m.reduce("ReduceSum", m.real(m.range(m.integer(-1), last)), {0})});
       }}};
  for (const auto& [reader, of_ids] : readers) {
    IrBuilder ir(scratch_folder());
    LanguageModel m(ir);
    ir.result(m.op("Multiply", {m.project(m.layer(m.embedded), LanguageModel::vocabulary), of_ids(m)}), "logits");
    const fs::path path = ir.save();
    const Integers prompt{3, 1, 4};
    const GenerationOptions sampled{.max_new_tokens = 12, .temperature = 1, .seed = 3};
    const Integers whole = Generator(Core().compile_model(path, "", exact())).generate(prompt, sampled).tokens;
    EXPECT_GT(std::set(whole.begin(), whole.end()).size(), 2) << reader;
    EXPECT_EQ(Generator(cut(path, {70})).generate(prompt, sampled).tokens, whole) << reader;
  }
}

TEST(Cuts, KnowWhichLaunchesMustWaitForABuffer) {
  ocl::Stream stream(open_runtime("", {}));
  const ocl::Buffer listed = stream.runtime().allocate(16);
  const ocl::Buffer written = stream.runtime().allocate(16);
  selector::Launch launch("copy_bytes", stream.runtime().caps(), selector::Tier::portable, 64);
  launch.args = {selector::Arg::addresses(std::array{0U}), selector::Arg::output(), selector::Arg::int64(8)};
  for (const bool passes_on : {false, true}) {
    launch.passes_addresses_on = passes_on;
    const ocl::Stream::Bound bound = stream.bind(launch, {{&listed}, {&written}});
    EXPECT_TRUE(bound.touches(written));
    EXPECT_EQ(bound.touches(listed), !passes_on);
    EXPECT_FALSE(bound.touches(stream.runtime().allocate(16)));
    stream.finish();
  }
}

TEST(Cuts, ServeAModelWithPlainVariablesAndOneWithoutState) {
  const fs::path recurrent = write_language_model([](LanguageModel& m) {
    Port x = m.embedded;
    for (const std::string name : {"first", "second", "third"}) {
      const Port sums = m.op("Add", {m.op("CumSum", {m.project(x), m.integer(1)}), m.read(name, {1, 16})});
      m.assign(name, m.slice(sums, m.integer(-1), m.tokens, 1));
      x = m.op("Add", {x, m.op("Tanh", {sums})});
    }
    return x;
  });
  const Integers prompt{3, 1, 4, 1, 5};
  EXPECT_EQ(Generator(cut(recurrent, {60})).generate(prompt, {6}).tokens,
            Generator(Core().compile_model(recurrent, "", exact())).generate(prompt, {6}).tokens);

  Random random(1);
  const fs::path chain = write_model([&](IrBuilder& ir) {
    const Port input = ir.parameter("x", f32, "?,64");
    std::vector<Port> results{input};
    for (int i = 0; i < 4; ++i)
      results.push_back(product(ir, results.back(), ir.constant(random.tensor(f32, {64, 64}))));
    return std::vector{ir.op("Add", {results[4], input}), results[1]};
  });
  InferRequest two = cut(chain, {60}).create_infer_request();
  InferRequest one = Core().compile_model(chain, "", exact()).create_infer_request();
  const Tensor x = random.tensor(f32, {3, 64});
  EXPECT_LT(relative_error(infer(two, {x}), infer(one, {x})), 1e-5);
  EXPECT_LT(relative_error(two.get_output_tensor(1), one.get_output_tensor(1)), 1e-5);
  EXPECT_EQ(infer(two, {Tensor(f32, {0, 64})}).get_shape(), (Shape{0, 64}));
}

TEST(Cuts, CarryWhatWasLeftBesideTheSendersQueue) {
  ocl::Stream from(open_runtime("", {}));
  ocl::Stream to(open_runtime(Core().get_available_devices().back(), {}));
  const Tensor got(i64, {3});
  const ocl::Buffer arrived = to.runtime().allocate(got.get_byte_size());
  ocl::Crossing crossing;
  for (const std::int64_t round : {1, 2, 3, 4}) {
    const ocl::Buffer made = from.upload(integers({3}, {round, 5, -round}));
    crossing.leave(from, made, got.get_byte_size(), from.queue().marker());
    crossing.receive(to, arrived);
    to.download(arrived, got);
    EXPECT_THAT(got.to_integers(), ElementsAre(round, 5, -round));
  }
}

TEST(Cuts, TakeInRopesTablesBeforeTheRows) {
  const CompiledModel model = cut(three_layers(), {55});
  std::vector<std::string_view> sources;
  for (const graph::Node* node : model.impl().program->nodes()) {
    if (node->primitive->name() == "transfer" && node->types[0] == f32)
      sources.push_back(node->inputs[0]->primitive->name());
  }
  EXPECT_THAT(sources, ElementsAre("rotation_tables", "rotation_tables", "fully_connected"));
}

TEST(Cuts, ReportHostWorkThatFailsBehindTheCallersBack) {
  ocl::Queue queue(find_device(""));
  queue.defers_host_work = true;
  queue.on_host({}, 0, [](std::span<void* const>) { throw Error("it broke"); });
  EXPECT_EQ(error_of([&] { queue.marker().wait(); }), "it broke");
  EXPECT_EQ(error_of([&] { queue.finish(); }), "it broke");
}

fs::path with_memory(const std::string& device, std::int64_t bytes) {
  nlohmann::json description = nlohmann::json::parse(read_file("tools/devices/" + device + ".json"));
  description["global_memory"] = bytes;
  const fs::path path = scratch_folder() / (device + ".json");
  write_file(path, description.dump());
  return path;
}

TEST(Cuts, FollowTheMemoryOfEachDeviceWithItsOwnKernels) {
  const std::int64_t bytes = weights_of(three_layers());
  Options options;
  options.kv_cache_tokens = 1;
  const auto explain = [&](std::int64_t first, std::int64_t second) {
    const std::string list =
        with_memory("nvidia-h200", first).string() + "," + with_memory("intel-arc-a770", second).string();
    return Core().explain_step(three_layers(), {}, list, options);
  };
  const Explanation roomy = explain(2 * bytes, bytes);
  EXPECT_TRUE(roomy.summary.parts.empty());
  EXPECT_EQ(roomy.summary.tier, "ptx");

  const Explanation two = explain(bytes * 9 / 10, 2 * bytes);
  ASSERT_EQ(two.summary.parts.size(), 2);
  EXPECT_EQ(two.summary.parts[0].layers, 2);
  EXPECT_EQ(two.summary.parts[1].layers, 2);
  EXPECT_EQ(two.summary.parts[0].kv_bytes_per_token, 2 * two.summary.parts[1].kv_bytes_per_token);
  EXPECT_THAT(two.to_summary(), AllOf(HasSubstr("has layers 1 to 2,"), HasSubstr("has layer 3 and the head"),
                                      HasSubstr("ptx + subgroups"), Not(HasSubstr("not fit"))));
  for (const NodeReport& node : two.nodes) {
    if (node.primitive != "fully_connected") continue;
    EXPECT_EQ(node.kernel.ends_with("_mma"), node.part == 0) << node.name << " " << node.kernel;
  }
  EXPECT_EQ(nlohmann::json::parse(two.to_json())["summary"]["parts"][1]["tier"], "subgroups");

  // Room for the KV cache gives way before the model is refused.
  options.kv_cache_tokens = 1 << 20;
  EXPECT_THAT(explain(bytes * 9 / 10, bytes * 9 / 10).to_summary(),
              AllOf(HasSubstr("Cut:"), Not(HasSubstr("not fit"))));
  EXPECT_THAT(explain(bytes / 2, bytes / 2).to_summary(), HasSubstr("the model does not fit"));
}

TEST(Cuts, AreSuggestedBeforeAModelThatDoesNotFitLoads) {
  ocl::Device& device = find_device("");
  Options options;
  options.device_caps = fmt::format(R"({{"global_memory": {}}})", device.live_bytes() + 1000);
  device.reset_peak_bytes();
  EXPECT_THROW(Core().compile_model(three_layers(), "", options), OutOfMemory);
  EXPECT_THAT(error_of([&] { Core().compile_model(three_layers(), "", options); }),
              AllOf(testing::ContainsRegex("its weights need [0-9.]+ kB"), HasSubstr("has 1 kB free"),
                    HasSubstr("--device GPU,CPU")));
  EXPECT_EQ(device.peak_bytes(), device.live_bytes());
}

TEST(Cuts, RefuseBadLists) {
  const std::string id = find_device("").id();
  const auto refusal = [](const std::string& list) {
    return error_of([&] { Core().compile_model(three_layers(), list); });
  };
  EXPECT_THAT(refusal(id + "," + id), HasSubstr("twice"));
  EXPECT_THAT(refusal(id + ","), HasSubstr("an empty entry"));
  EXPECT_THAT(refusal(id + ",GPU.99"), HasSubstr("no OpenCL device GPU.99"));
  for (const char* size : {"", "6", "-1G", "G", "6 parsecs"})
    EXPECT_THAT(refusal(id + ":" + size), HasSubstr("such as 6G"));
  EXPECT_THAT(refusal(id + ":1KiB"), HasSubstr("is limited to 1.02 kB"));
  EXPECT_THAT(refusal(std::string(99, ',')), HasSubstr("at most 16"));
  EXPECT_THAT(error_of([&] { open_runtime(id + "," + id, {}); }), HasSubstr("takes one device"));
}

}  // namespace
}  // namespace nibble::test
