// Written against release 0.1.0 (commit 1ee4476), and never edited to follow a change: see README.md.
#include <atomic>
#include <nibble/compiled_model.hpp>
#include <nibble/core.hpp>
#include <nibble/data_type.hpp>
#include <nibble/error.hpp>
#include <nibble/explanation.hpp>
#include <nibble/float16.hpp>
#include <nibble/generator.hpp>
#include <nibble/infer_request.hpp>
#include <nibble/kernels.hpp>
#include <nibble/nibble.hpp>
#include <nibble/options.hpp>
#include <nibble/reduction.hpp>
#include <nibble/shape.hpp>
#include <nibble/tensor.hpp>
#include <sstream>

#include "fixtures.hpp"

namespace released {
namespace {

using namespace nibble;
using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;
using Floats = std::vector<double>;
using Integers = std::vector<std::int64_t>;

Tensor floats(const Shape& shape, const Floats& values) { return Tensor::from_floats(DataType::f32, shape, values); }

static_assert(std::is_same_v<Shape, std::vector<std::int64_t>>);
static_assert(std::is_base_of_v<std::runtime_error, Error> && std::is_base_of_v<Error, OutOfMemory> &&
              std::is_base_of_v<Error, Cancelled>);
static_assert(f16_to_float(0x3e00) == 1.5F && float_to_f16(1.5F) == 0x3e00);
static_assert(bf16_to_float(0x3fc0) == 1.5F && float_to_bf16(1.5F) == 0x3fc0);
static_assert(dynamic == -1 && max_elements == std::int64_t{1} << 48);
static_assert(bit_width(DataType::u4) == 4 && is_floating(DataType::f16) && is_signed_integer(DataType::i4) &&
              parse_data_type("u8") == DataType::u8 && to_string(DataType::u8) == "u8");

TEST(ReleasedApi, DataTypesAndShapes) {
  std::string listed;
  for (const DataType type : {DataType::boolean, DataType::u4, DataType::i4, DataType::nf4, DataType::u8, DataType::i8,
                              DataType::u16, DataType::i16, DataType::u32, DataType::i32, DataType::u64, DataType::i64,
                              DataType::f16, DataType::bf16, DataType::f32, DataType::f64}) {
    EXPECT_EQ(parse_data_type(to_string(type)), type);
    listed += std::string(to_string(type)) + ":" + std::to_string(bit_width(type));
    listed += is_floating(type) ? "f " : is_signed_integer(type) ? "s " : " ";
  }
  EXPECT_EQ(listed,
            "boolean:8 u4:4 i4:4s nf4:4f u8:8 i8:8s u16:16 i16:16s u32:32 i32:32s u64:64 i64:64s f16:16f bf16:16f "
            "f32:32f f64:64f ");
  EXPECT_FALSE(parse_data_type("text"));
  EXPECT_EQ(nibble::to_string(Shape{2, dynamic}), "[2,?]");
  EXPECT_FALSE(is_static({2, dynamic}));
  EXPECT_EQ(element_count({2, 3}), 6);
  EXPECT_EQ(element_count({2, dynamic}), dynamic);
  EXPECT_EQ(byte_size(DataType::u4, {3}), 2U);
  EXPECT_THROW(byte_size(DataType::u4, {dynamic}), Error);
  EXPECT_STREQ(OutOfMemory("a").what(), "a");
  EXPECT_STREQ(Cancelled(std::string("b")).what(), "b");
}

TEST(ReleasedApi, Tensors) {
  EXPECT_FALSE(Tensor());
  Tensor zeros(DataType::i32, {2, 2});
  EXPECT_TRUE(zeros);
  EXPECT_EQ(zeros.get_element_type(), DataType::i32);
  EXPECT_EQ(zeros.get_size(), 4U);
  EXPECT_EQ(zeros.get_byte_size(), 16U);
  const Tensor copy = zeros.clone();
  const Tensor view = zeros.reshaped({4});
  zeros.set_integer(1, 7);
  zeros.set_float(2, 3.0);
  EXPECT_THAT(view.get_shape(), ElementsAre(4));
  EXPECT_THAT(view.to_integers(), ElementsAre(0, 7, 3, 0));
  EXPECT_THAT(copy.to_floats(), ElementsAre(0, 0, 0, 0));
  EXPECT_EQ(view.data<std::int32_t>()[1], 7);

  const auto memory = std::make_shared<std::vector<float>>(2, 1.5F);
  const std::byte* bytes = Tensor(DataType::f32, {2}, memory->data()).data();
  EXPECT_EQ(static_cast<const void*>(bytes), memory->data());
  EXPECT_EQ(Tensor(DataType::f32, {2}, memory->data(), memory).get_float(1), 1.5);
  EXPECT_EQ(Tensor::from_integers(DataType::i4, {2}, Integers{1, -2}).get_integer(1), -2);
}

void expect_options(const Options& options) {
  EXPECT_EQ(options.precision, Precision::f32);
  EXPECT_EQ(options.fusion, false);
  EXPECT_TRUE(options.profiling);
  EXPECT_EQ(options.small_copies, SmallCopies::never);
  EXPECT_EQ(options.small_copy_limit, 9U);
  EXPECT_EQ(options.buffer_reuse, BufferReuse::poison);
  EXPECT_EQ(options.cache_dir.string(), "cache");
  EXPECT_THAT(options.force_kernel, ElementsAre("kernel"));
  EXPECT_EQ(options.force_layout, "layout");
  EXPECT_EQ(options.device_caps, "caps");
  EXPECT_EQ(options.dump_selection.string(), "selection");
  EXPECT_EQ(options.dump_dir.string(), "dumps");
  EXPECT_THAT(options.dump_tensors, ElementsAre("tensor"));
  EXPECT_TRUE(options.progress);
}

TEST(ReleasedApi, OptionsByNameAndByPosition) {
  const Progress progress = [](std::string_view /*stage*/, std::size_t /*done*/, std::size_t /*total*/) {};
  expect_options({Precision::f32,
                  false,
                  true,
                  SmallCopies::never,
                  9,
                  BufferReuse::poison,
                  "cache",
                  {"kernel"},
                  "layout",
                  "caps",
                  "selection",
                  "dumps",
                  {"tensor"},
                  progress});
  expect_options({.precision = Precision::f32,
                  .fusion = false,
                  .profiling = true,
                  .small_copies = SmallCopies::never,
                  .small_copy_limit = 9,
                  .buffer_reuse = BufferReuse::poison,
                  .cache_dir = "cache",
                  .force_kernel = {"kernel"},
                  .force_layout = "layout",
                  .device_caps = "caps",
                  .dump_selection = "selection",
                  .dump_dir = "dumps",
                  .dump_tensors = {"tensor"},
                  .progress = progress});
  const Options unset;
  EXPECT_FALSE(unset.precision || unset.fusion || unset.profiling || unset.small_copies || unset.small_copy_limit ||
               unset.buffer_reuse || unset.progress);
}

TEST(ReleasedApi, GenerationOptionsByNameAndByPosition) {
  const auto fields = [](const GenerationOptions& o) {
    return std::tuple(o.max_new_tokens, o.stop_tokens, o.temperature, o.top_k, o.top_p, o.repetition_penalty, o.seed,
                      o.prefill_chunk);
  };
  const auto given = std::tuple(1, Integers{2}, 3.0F, 4, 0.5F, 6.0F, 7U, 8);
  EXPECT_EQ(fields({1, {2}, 3, 4, 0.5F, 6, 7, 8}), given);
  EXPECT_EQ(fields({.max_new_tokens = 1,
                    .stop_tokens = {2},
                    .temperature = 3,
                    .top_k = 4,
                    .top_p = 0.5F,
                    .repetition_penalty = 6,
                    .seed = 7,
                    .prefill_chunk = 8}),
            given);
  EXPECT_EQ(fields({}), std::tuple(128, Integers{}, 0.0F, 0, 1.0F, 1.0F, 0U, 512));
}

// A user's own tests may build these.
TEST(ReleasedApi, ResultsByNameAndByPosition) {
  for (const DeviceInfo& d :
       {DeviceInfo{"a", "b", "c", "d"}, {.id = "a", .name = "b", .tier = "c", .description = "d"}})
    EXPECT_EQ(d.id + d.name + d.tier + d.description, "abcd");
  for (const PortInfo& p :
       {PortInfo{{"a"}, DataType::u8, Shape{1}}, {.names = {"a"}, .type = DataType::u8, .shape = Shape{1}}})
    EXPECT_EQ(std::tuple(p.names.at(0), p.type, p.shape), std::tuple("a", DataType::u8, Shape{1}));
  for (const CandidateReport& c : {CandidateReport{"a", 1, "b"}, {.kernel = "a", .priority = 1, .rejected = "b"}})
    EXPECT_EQ(std::tuple(c.kernel, c.priority, c.rejected), std::tuple("a", 1, "b"));
  for (const NodeReport& n : {NodeReport{"a", "b", "c", {1}, {2}, "d", "e", "f", 3, {CandidateReport{}}},
                              {.name = "a",
                              .primitive = "b",
                              .details = "c",
                              .shape = {1},
                              .inputs = {2},
                              .kernel = "d",
                              .weights_layout = "e",
                              .knobs = "f",
                              .launches = 3,
                              .candidates = {CandidateReport{}}}}) {
    EXPECT_EQ(n.name + n.primitive + n.details + n.kernel + n.weights_layout + n.knobs, "abcdef");
    EXPECT_EQ(std::tuple(n.shape.at(0), n.inputs.at(0), n.launches, n.candidates.size()), std::tuple(1, 2U, 3, 1U));
  }
  for (const Explanation& e : {Explanation{"a", {NodeReport{}}}, {.device = "a", .nodes = {NodeReport{}}}})
    EXPECT_EQ(std::tuple(e.device, e.nodes.size()), std::tuple("a", 1U));
  for (const ProfilingInfo& p : {ProfilingInfo{"a", "b", "c", 1, 2, 3, 4},
                                 {.node_name = "a",
                                 .primitive = "b",
                                 .kernel = "c",
                                 .bytes = 1,
                                 .launches = 2,
                                 .start_us = 3,
                                 .duration_us = 4}}) {
    EXPECT_EQ(std::tuple(p.node_name + p.primitive + p.kernel, p.bytes, p.launches, p.start_us, p.duration_us),
              std::tuple("abc", 1, 2, 3.0, 4.0));
  }
  for (const Generation& g : {Generation{{1}, Generation::End::callback, {2}, 3},
                              {.tokens = {1}, .end = Generation::End::callback, .times = {2}, .reused_tokens = 3}}) {
    EXPECT_EQ(std::tuple(g.tokens.at(0), g.end, g.times.at(0), g.reused_tokens),
              std::tuple(1, Generation::End::callback, 2.0, 3));
  }
}

TEST(ReleasedApi, DevicesAndPorts) {
  const Core core;
  const DeviceInfo device = core.get_device_info();
  EXPECT_THAT(core.get_available_devices(), testing::Contains(device.id));
  EXPECT_EQ(core.get_device_info(device.id).name, device.name);
  EXPECT_THAT(device.tier, testing::AnyOf("portable", "subgroups", "ptx"));

  const CompiledModel model = core.compile_model(product_model(), device.id, {.device_caps = device.description});
  EXPECT_EQ(model.device(), device.id);
  const PortInfo& input = model.inputs().at(0);
  EXPECT_THAT(input.names, testing::UnorderedElementsAre("x", "features"));
  EXPECT_EQ(input.type, DataType::f32);
  EXPECT_EQ(input.shape, (Shape{dynamic, 3}));
  EXPECT_EQ(model.outputs().at(0).get_any_name(), "y");
  const CompiledModel::Impl& shared = CompiledModel(model).impl();
  EXPECT_EQ(&shared, &model.impl());
  static_assert(std::is_constructible_v<CompiledModel, std::shared_ptr<const CompiledModel::Impl>>);
  static_assert(std::is_constructible_v<InferRequest, std::shared_ptr<InferRequest::Impl>>);
  EXPECT_THROW(core.compile_model("nowhere.xml"), Error);
}

TEST(ReleasedApi, InferenceWithEveryChoice) {
  for (const Options& options :
       {Options{
            .precision = Precision::automatic, .small_copies = SmallCopies::automatic, .buffer_reuse = BufferReuse::on},
        Options{.precision = Precision::f32, .small_copies = SmallCopies::always, .buffer_reuse = BufferReuse::off},
        Options{.fusion = false, .small_copies = SmallCopies::never, .buffer_reuse = BufferReuse::poison}}) {
    InferRequest request = Core().compile_model(product_model(), "", options).create_infer_request();
    Tensor x = floats({1, 3}, {1, 0, 1});
    request.set_tensor("features", x);
    request.infer();
    const Tensor first = request.get_tensor("y");
    // The request reads the caller's memory again, and leaves the earlier output alone.
    x.set_float(1, 1);
    request.infer();
    EXPECT_THAT(first.to_floats(), ElementsAre(4, 10));
    EXPECT_THAT(request.get_output_tensor().to_floats(), ElementsAre(6, 15));
    EXPECT_EQ(request.get_tensor("x").data(), x.data());
    EXPECT_THROW((request.set_input_tensor(0, floats({1}, {1})), request.infer()), Error);
    InferRequest::Impl& shared = InferRequest(request).impl();
    EXPECT_EQ(&shared, &request.impl());
  }
}

TEST(ReleasedApi, AsynchronousInference) {
  InferRequest request = Core().compile_model(product_model()).create_infer_request();
  std::atomic<int> successes = 0;
  request.set_callback([&](const std::exception_ptr& failure) { successes += failure ? 0 : 1; });
  request.set_input_tensor(0, floats({1, 3}, {1, 1, 1}));
  request.start_async();
  request.wait();
  request.cancel();
  request.start_async();
  EXPECT_TRUE(request.wait_for(std::chrono::minutes(10)));
  EXPECT_EQ(successes, 2);
  EXPECT_THAT(request.get_output_tensor(0).to_floats(), ElementsAre(6, 15));
}

TEST(ReleasedApi, ExplanationsAndProfiles) {
  std::size_t reports = 0;
  const Options options{.profiling = true,
                        .force_kernel = {"product=fc_ref"},
                        .progress = [&](std::string_view, std::size_t, std::size_t) { ++reports; }};
  InferRequest request = Core().compile_model(product_model(), "", options).create_infer_request();
  request.set_tensor("x", floats({1, 3}, {1, 1, 1}));
  request.infer();
  EXPECT_GT(reports, 0U);
  const ProfilingInfo timed = request.get_profiling_info().at(0);
  EXPECT_EQ(std::tuple(timed.node_name, timed.primitive, timed.kernel, timed.launches),
            std::tuple("product", "fully_connected", "fc_ref", 1));
  EXPECT_TRUE(timed.bytes > 0 && timed.start_us >= 0 && timed.duration_us > 0);

  for (const Explanation& explanation :
       {request.get_selection(), Core().explain(product_model(), "", options, {{"x", {1, 3}}})}) {
    const NodeReport& node = explanation.nodes.at(0);
    EXPECT_EQ(std::tuple(node.name, node.kernel, node.shape), std::tuple("product", "fc_ref", Shape{1, 2}));
    EXPECT_EQ(node.candidates.at(0).rejected, "");
    EXPECT_NE(node.candidates.at(1).rejected, "");
    EXPECT_THAT(explanation.to_table(), HasSubstr("fc_ref"));
    EXPECT_THAT(explanation.to_dot(), testing::StartsWith("digraph"));
    EXPECT_EQ(Json::parse(explanation.to_json()).at("inferences").at(0).at("nodes").at(0).at("kernel"), "fc_ref");
  }
  EXPECT_THAT(Core().explain(product_model()).nodes.at(0).shape, ElementsAre(dynamic, 2));
}

TEST(ReleasedApi, Generation) {
  Generator generator(Core().compile_model(language_model()));
  const Integers prompt{1, 2, 3};
  const Generation whole = generator.generate(prompt, {4});
  ASSERT_EQ(whole.tokens.size(), 4U);
  EXPECT_EQ(std::tuple(whole.end, whole.times.size(), whole.reused_tokens), std::tuple(Generation::End::length, 4U, 0));
  const Integers& context = generator.context();
  EXPECT_EQ(Integers(context.begin(), context.begin() + 4), (Integers{1, 2, 3, whole.tokens[0]}));

  const Generation stopped = generator.generate(prompt, {.stop_tokens = {whole.tokens[0]}});
  EXPECT_EQ(std::tuple(stopped.tokens, stopped.end),
            std::tuple(Integers{whole.tokens[0]}, Generation::End::stop_token));
  EXPECT_GT(stopped.reused_tokens, 0);
  const Generator::OnToken refuse = [](std::int64_t /*token*/) { return false; };
  EXPECT_EQ(generator.generate(prompt, {}, refuse).end, Generation::End::callback);
  EXPECT_EQ(generator.request().query_state().size(), 4U);

  const GenerationOptions sampling{4, {}, 0.8F, 20, 0.9F, 1.1F, 7, 2};
  generator.reset();
  EXPECT_TRUE(generator.context().empty());
  const Integers drawn = generator.generate(prompt, sampling).tokens;
  generator.reset();
  EXPECT_EQ(Generator(generator).generate(prompt, sampling).tokens, drawn);
  EXPECT_EQ(generator.generate(prompt).tokens.size(), 128U);
}

TEST(ReleasedApi, State) {
  InferRequest request = Core().compile_model(language_model()).create_infer_request();
  const auto step = [&] {
    request.set_tensor("input_ids", Tensor::from_integers(DataType::i64, {1, 3}, Integers{1, 2, 3}));
    request.set_tensor("attention_mask", Tensor::from_integers(DataType::i64, {1, 3}, Integers{1, 1, 1}));
    request.set_tensor("position_ids", Tensor::from_integers(DataType::i64, {1, 3}, Integers{0, 1, 2}));
    request.set_tensor("beam_idx", Tensor(DataType::i32, {1}));
    request.infer();
    return request.get_tensor("logits").to_floats();
  };
  const Floats logits = step();
  VariableState variable = request.query_state().at(1);
  EXPECT_EQ(VariableState(request, 1).get_name(), variable.get_name());
  const Tensor three = variable.get_state();
  EXPECT_THAT(three.get_shape(), ElementsAre(1, 2, 3, 64));
  request.trim_state(1);
  EXPECT_THAT(variable.get_state().get_shape(), ElementsAre(1, 2, 2, 64));
  variable.set_state(three);
  EXPECT_EQ(variable.get_state().to_floats(), three.to_floats());
  for (VariableState& each : request.query_state()) each.reset();
  EXPECT_EQ(step(), logits);
  request.reset_state();
  EXPECT_EQ(step(), logits);
}

TEST(ReleasedApi, NormsOnTheirOwn) {
  Kernels kernels("", {});
  const DeviceTensor x = kernels.allocate(DataType::f32, {1, 4});
  kernels.upload(floats({1, 4}, {1, -1, 1, -1}), x);
  const DeviceTensor residual = kernels.upload(floats({1, 4}, {2, -2, 2, -2}));
  const DeviceTensor weight = kernels.upload(floats({4}, {1, 2, 3, 4}));
  const auto expect_x = [&](const Floats& values) {
    EXPECT_THAT(kernels.download(x).to_floats(), Pointwise(DoubleNear(1e-4), values));
  };
  kernels.add_rms_norm(x, residual, weight, 1e-6F);
  expect_x({1, -2, 3, -4});
  EXPECT_THAT(kernels.download(residual).to_floats(), ElementsAre(3, -3, 3, -3));
  kernels.upload(floats({1, 4}, {1, -1, 1, -1}), x);
  kernels.add_rms_norm(x, residual, weight, 1e-6F, 1);
  expect_x({2, -3, 4, -5});
  kernels.upload(floats({1, 4}, {5, 5, 5, 5}), x);
  kernels.rms_norm(x, weight, 1e-6F);
  expect_x({1, 2, 3, 4});

  kernels.upload(floats({1, 4}, {5, 5, 7, 8}), x);
  const DeviceTensor left = x.columns(2);
  EXPECT_EQ(std::tuple(left.get_element_type(), left.get_shape(), left.row_stride()),
            std::tuple(DataType::f32, Shape{1, 2}, 4));
  kernels.rms_norm(left, kernels.upload(floats({2}, {1, 2})), 1e-6F, 1);
  kernels.finish();
  expect_x({2, 3, 7, 8});
  EXPECT_THAT(kernels.last_selection().kernel, testing::StartsWith("rms_norm"));
}

TEST(ReleasedApi, ReductionsAndCombinesOnTheirOwn) {
  Kernels kernels;
  const auto values = [&](const DeviceTensor& tensor) { return kernels.download(tensor).to_floats(); };
  const DeviceTensor x = kernels.upload(floats({2, 2}, {2, 4, 1, 3}));
  Floats results;
  for (const Reduction reduction : {Reduction::sum, Reduction::mean, Reduction::product, Reduction::max, Reduction::min,
                                    Reduction::argmax, Reduction::argmin})
    results.push_back(values(kernels.reduce(x, reduction)).at(0));
  EXPECT_THAT(results, ElementsAre(10, 2.5, 24, 4, 1, 1, 2));
  EXPECT_THAT(values(kernels.reduce(x, Reduction::sum, {{-1}})), ElementsAre(6, 4));
  EXPECT_THAT(kernels.reduce(x, Reduction::sum, Integers{0}, true).get_shape(), ElementsAre(1, 2));
  const auto [best, positions] = kernels.top_k(x, 1);
  EXPECT_THAT(values(best), ElementsAre(4, 3));
  EXPECT_THAT(values(positions), ElementsAre(1, 1));
  EXPECT_THAT(values(kernels.top_k(x, 1, 0, false).first), ElementsAre(1, 3));

  const Tensor rows = floats({1, 2, 2}, {1, 2, 3, 4});
  const DeviceTensor weights = kernels.upload(floats({1, 2}, {1, 10}));
  const DeviceTensor experts = kernels.upload(Tensor::from_integers(DataType::i32, {1, 2}, Integers{1, -1}));
  EXPECT_THAT(values(kernels.combine(kernels.upload(rows), weights)), ElementsAre(31, 42));
  EXPECT_THAT(values(kernels.combine(kernels.upload(rows), weights, experts)), ElementsAre(1, 2));
  EXPECT_THAT(values(kernels.combine_by_expert(kernels.upload(rows.reshaped({2, 1, 2})), weights, experts)),
              ElementsAre(3, 4));
}

TEST(ReleasedApi, KernelNames) {
  // A known kernel may still be unable to serve this model, or this device.
  const auto is_known = [](const std::string& name) {
    try {
      Core().explain(product_model(), "", {.force_kernel = {name}});
      return true;
    } catch (const Error& error) {
      return std::string(error.what()).find("there is no kernel") == std::string::npos;
    }
  };
  EXPECT_FALSE(is_known("fc_unheard_of"));
  std::istringstream names(
      "reference fc_gemv_mma fc_gemv_vector fc_gemv_subgroups fc_gemv_portable fc_few_rows_mma fc_few_rows_vector "
      "fc_few_rows_subgroups fc_few_rows_portable fc_onednn fc_tiled_mma fc_tiled_vector fc_tiled_subgroups fc_tiled "
      "fc_ref attention_mma attention_vector attention_tiled attention_ref rms_norm_one_pass rms_norm_two_pass "
      "rms_norm_ref reduce_group reduce_subgroup reduce_lane reduce_split reduce_ref top_k_rounds top_k_ranks "
      "expert_routing expert_combine expert_combine_ref embedding_ref eltwise strided_copy gather_ref scatter_ref "
      "range_ref softmax softmax_ref matmul_onednn matmul_tiled matmul_ref sample_shortlist sample_radix pick_ref "
      "convolution_onednn convolution_tiled convolution_ref pool_ref layer_norm layer_norm_ref cumulative_sum_ref "
      "decoder_persistent_mma decoder_separate");
  for (std::string name; names >> name;) EXPECT_TRUE(is_known(name)) << name;
}

TEST(ReleasedApi, LayoutNames) {
  for (const char* layout : {"oi", "os_iyx_osv16", "os_is_yx_osv32_isv2", "os_is_yx_osv64_isv2", "mma_osv16_isv64"}) {
    const Explanation explanation = Core().explain(language_model(), "", {.force_layout = layout},
                                                   {{"input_ids", {1, 1}}, {"position_ids", {1, 1}}});
    EXPECT_EQ(explanation.nodes.back().weights_layout, layout);
  }
}

}  // namespace
}  // namespace released
