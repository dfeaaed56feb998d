// Models without state, whose tensors stay f16 between the kernels of tensor cores.
#include "tests/support/tensor_cores.hpp"

namespace nibble::test {
namespace {

struct Layers {
  Port weights(const Shape& shape) {
    const double size = std::sqrt(3.0 * static_cast<double>(shape[0]) / static_cast<double>(element_count(shape)));
    return ir.convert(ir.constant(random.tensor(f16, shape, -size, size)), f32);
  }

  Port convolution(Port x, std::int64_t inputs, std::int64_t outputs, std::int64_t size) {
    const std::string padding = fmt::format("{0},{0}", size / 2);
    return ir.op("Convolution", {x, weights({outputs, inputs, size, size})},
                 {{"strides", "1,1"}, {"dilations", "1,1"}, {"pads_begin", padding}, {"pads_end", padding}});
  }

  Port linear(Port x, std::int64_t inputs, std::int64_t outputs) { return product(ir, x, weights({outputs, inputs})); }
  Port reshape(Port x, const Integers& to) {
    return ir.op("Reshape", {x, ir.integers(to)}, {{"special_zero", "true"}});
  }
  Port swap_heads(Port x) { return ir.op("Transpose", {x, ir.integers({0, 2, 1, 3})}); }

  Port norm(Port x) {
    return ir.op("MVN", {x, ir.integers({-1})},
                 {{"eps", "1e-5"}, {"normalize_variance", "true"}, {"eps_mode", "INSIDE_SQRT"}});
  }

  IrBuilder& ir;
  Random random{1};
};

/// Its second input is added to the second convolution, and may broadcast or be broadcast.
fs::path convolutions() {
  return write_model([](IrBuilder& ir) {
    Layers layers{ir};
    const Port first = layers.convolution(ir.parameter("x", f32, "?,3,?,?"), 3, 40, 3);
    const Port second = ir.op("Add", {layers.convolution(first, 40, 40, 1), ir.parameter("addend", f32, "?,40,?,?")});
    return std::vector{ir.op("Add", {layers.convolution(second, 40, 40, 1), second})};
  });
}

fs::path encoder_layer() {
  return write_model([](IrBuilder& ir) {
    Layers layers{ir};
    const Port x = layers.norm(ir.parameter("x", f32, "?,?,128"));
    const auto heads = [&] { return layers.swap_heads(layers.reshape(layers.linear(x, 128, 128), {0, 0, 2, 64})); };
    const Port attended = ir.op("ScaledDotProductAttention", {heads(), heads(), heads()}, {{"causal", "false"}});
    const Port joined = layers.reshape(layers.swap_heads(attended), {0, 0, 128});
    return std::vector{ir.op("Add", {layers.linear(joined, 128, 128), x})};
  });
}

/// Its second input is added to the second product, as in `convolutions`.
fs::path products() {
  return write_model([](IrBuilder& ir) {
    Layers layers{ir};
    const Port first = layers.reshape(layers.linear(ir.parameter("x", f32, "?,40"), 40, 40), {1, -1, 40});
    const Port second =
        ir.op("Add", {layers.linear(layers.reshape(first, {-1, 40}), 40, 40), ir.parameter("addend", f32, "?,40")});
    return std::vector{layers.linear(second, 40, 40), first};
  });
}

std::vector<std::string> on_h200(const fs::path& model, const Options& options = {}) {
  std::vector<std::string> nodes;
  for (const NodeReport& node : Core().explain(model, "tools/devices/nvidia-h200.json", options).nodes)
    nodes.push_back(node.kernel + ": " + node.details);
  return nodes;
}

TEST(DenseModels, KeepF32OnlyWhereSomethingReadsIt) {
  EXPECT_THAT(on_h200(convolutions()), ElementsAre("convolution_mma: f16 40x27, to f16",
                                                   "convolution_mma: f16 40x40, from f16, to f32 and f16, residual",
                                                   "convolution_mma: f16 40x40, from f16, residual"));
  EXPECT_THAT(on_h200(encoder_layer()),
              ElementsAre("layer_norm_mma: to f32 and f16", "fc_dense_mma: f16 384x128, from f16, to f16",
                          "dense_attention_mma: from f16, to f16", "fc_dense_mma: f16 128x128, from f16, residual"));
  EXPECT_EQ(on_h200(products())[0], "fc_dense_mma: f16 40x40, to f32 and f16");
}

TEST(DenseModels, NarrowNothingInF32OrForReferenceKernels) {
  Options reference;
  reference.force_kernel = {"reference"};
  for (const fs::path& model : {convolutions(), encoder_layer()}) {
    for (const Options& options : {exact(), reference}) {
      using testing::Not;
      EXPECT_THAT(on_h200(model, options), testing::Each(AllOf(Not(HasSubstr("convolution_mma")),
                                                               Not(HasSubstr("dense")), Not(HasSubstr("to f")))));
    }
  }
}

TEST(DenseModels, DumpedTensorsAreF32) {
  Options options;
  options.dump_dir = scratch_folder();
  options.dump_tensors = {"Convolution"};
  EXPECT_THAT(on_h200(convolutions(), options), testing::Each(testing::Not(HasSubstr("to f"))));
}

TEST(DenseModels, OtherKernelsReadPackedFilters) {
  Options options = {};
  options.device_caps = R"({"ptx": 80, "local_memory": 49152, "onednn": false})";
  options.force_kernel = {"reference"};
  const std::vector inputs{Random(1).tensor(f32, {2, 3, 5, 7}), Random(2).tensor(f32, {2, 40, 5, 7})};
  EXPECT_LT(relative_error(infer(convolutions(), inputs, options), infer(convolutions(), inputs, unfused())), 2e-6);
}

class NarrowModelKernels : public testing::Test {
 protected:
  void SetUp() override {
    if (!options_) GTEST_SKIP() << no_tensor_cores;
  }

  /// A CPU takes long to build kernels, so it runs one model, with its first shapes only.
  static bool is_slow() { return !device_views()[0]->caps().gpu && std::getenv("NIBBLE_TEST_EMULATE_ALL") == nullptr; }

  void check(const fs::path& model, const std::vector<std::vector<Shape>>& inferences) {
    const CompiledModel compiled = Core().compile_model(model, "", *options_);
    InferRequest request = compiled.create_infer_request();
    for (const std::vector<Shape>& shapes : inferences) {
      std::vector<Tensor> inputs;
      for (const Shape& shape : shapes) inputs.push_back(Random(inputs.size()).tensor(f32, shape, -1e6, 1e6));
      EXPECT_LT(relative_error(infer(request, inputs), infer(model, inputs, unfused())), 1.5e-3)
          << to_string(shapes[0]);
      if (is_slow()) break;
    }
  }

 private:
  std::optional<Options> options_ = with_tensor_cores();
};

TEST_F(NarrowModelKernels, Convolutions) {
  if (is_slow()) GTEST_SKIP() << "SKIPPED: it needs an NVIDIA GPU, or NIBBLE_TEST_EMULATE_ALL=1";
  check(convolutions(),
        {{{1, 3, 5, 7}, {2, 40, 5, 7}}, {{2, 3, 9, 11}, {2, 40, 9, 11}}, {{2, 3, 9, 11}, {1, 40, 1, 1}}});
}

TEST_F(NarrowModelKernels, Products) {
  if (is_slow()) GTEST_SKIP() << "SKIPPED: it needs an NVIDIA GPU, or NIBBLE_TEST_EMULATE_ALL=1";
  check(products(), {{{1, 40}, {21, 40}}, {{70, 40}, {1, 40}}, {{1, 40}, {1, 40}}});
}

TEST_F(NarrowModelKernels, EncoderLayer) { check(encoder_layer(), {{{2, 37, 128}}, {{1, 1, 128}}}); }

TEST(LargeCopies, CarryEveryByteAndLeaveHeldOutputsAlone) {
  Options options;
  options.device_caps = R"({"gpu": true, "unified_memory": false})";
  const fs::path model = write_model([](IrBuilder& ir) { return std::vector{ir.parameter("x", u8, "?")}; });
  InferRequest request = Core().compile_model(model, "", options).create_infer_request();
  const auto same = [](const Tensor& a, const Tensor& b) {
    return a.get_shape() == b.get_shape() && std::memcmp(a.data(), b.data(), a.get_byte_size()) == 0;
  };
  const Tensor first = Random(0).codes(u8, {5'000'003});
  const Tensor held = infer(request, {first});
  for (const std::int64_t size : {5'000'003, 4'000'001, 70'000'001, 300'001, 7}) {
    const Tensor input = Random(size).codes(u8, {size});
    EXPECT_TRUE(same(infer(request, {input}), input)) << size;
  }
  EXPECT_TRUE(same(held, first));
}

}  // namespace
}  // namespace nibble::test
