#include "kernel_selector/eltwise/operations.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using Build = std::function<Port(IrBuilder&, const std::vector<Port>&)>;

/// Runs the operation on the device, from parameters of unknown shape, and folded on the host, from constants.
void expect_gives(const std::vector<Tensor>& inputs, const Build& build, const Tensor& expected, double allowed = 0) {
  for (const bool folded : {false, true}) {
    const fs::path path = write_model([&](IrBuilder& ir) {
      std::vector<Port> ports;
      for (const Tensor& input : inputs)
        ports.push_back(folded ? ir.constant(input)
                               : ir.parameter(fmt::format("x{}", ports.size()), input.get_element_type(), "..."));
      return std::vector{build(ir, ports)};
    });
    const Tensor got = infer(path, folded ? std::vector<Tensor>{} : inputs, exact());
    EXPECT_EQ(got.get_element_type(), expected.get_element_type());
    EXPECT_LE(relative_error(got, expected), allowed)
        << (folded ? "folded: " : "on the device: ") << to_string(got.get_shape())
        << testing::PrintToString(got.to_floats());
  }
}

void expect_gives(const std::string& type, const std::vector<Tensor>& inputs, const IrBuilder::Attributes& attributes,
                  const Tensor& expected, double allowed = 0) {
  SCOPED_TRACE(type);
  expect_gives(
      inputs, [&](IrBuilder& ir, const std::vector<Port>& in) { return ir.op(type, in, attributes); }, expected,
      allowed);
}

Tensor list(const Integers& values) { return integers({std::ssize(values)}, values); }
Tensor one(std::int64_t value) { return integers({}, {value}); }

const Tensor six = floats({2, 3}, {1, 2, 3, 4, 5, 6});

TEST(Operations, Views) {
  expect_gives("Reshape", {six, list({0, -1, 1})}, {{"special_zero", "true"}}, six.reshaped({2, 3, 1}));
  expect_gives("Reshape", {Tensor(f32, {0, 6}), list({0, -1, 2})}, {{"special_zero", "true"}}, Tensor(f32, {0, 3, 2}));
  expect_gives("Unsqueeze", {six, list({-1, 0})}, {}, six.reshaped({1, 2, 3, 1}));
  expect_gives("Squeeze", {six.reshaped({1, 6, 1})}, {}, six.reshaped({6}));
  expect_gives("ShapeOf", {six}, {{"output_type", "i32"}}, integers({2}, {2, 3}, i32));
}

TEST(Operations, Copies) {
  expect_gives("Transpose", {six, list({1, 0})}, {}, floats({3, 2}, {1, 4, 2, 5, 3, 6}));
  expect_gives("Concat", {six, Tensor(f32, {2, 0}), floats({2, 1}, {7, 8})}, {{"axis", "-1"}},
               floats({2, 4}, {1, 2, 3, 7, 4, 5, 6, 8}));
  expect_gives("Tile", {floats({2}, {1, 2}), list({2, 2})}, {}, floats({2, 4}, {1, 2, 1, 2, 1, 2, 1, 2}));
  expect_gives("Broadcast", {floats({2, 1}, {1, 2}), list({1, 2})}, {{"mode", "bidirectional"}},
               floats({2, 2}, {1, 1, 2, 2}));
  expect_gives("Broadcast", {floats({2}, {1, 2}), list({2, 2}), list({0})}, {{"mode", "explicit"}},
               floats({2, 2}, {1, 1, 2, 2}));
  expect_gives("Slice", {six, list({-1}), list({INT64_MIN}), list({-2}), list({1})}, {}, floats({2, 2}, {3, 1, 6, 4}));
  expect_gives("StridedSlice", {six, list({0, 0, -1}), list({0, 0, 0}), list({1, 1, 1})},
               {{"new_axis_mask", "1"}, {"ellipsis_mask", "0,1"}, {"shrink_axis_mask", "0,0,1"}},
               floats({1, 2}, {3, 6}));
  expect_gives("StridedSlice", {six, list({1, 9}), list({0, 2}), list({1, 1})},
               {{"begin_mask", "0,1"}, {"end_mask", "1,0"}}, floats({1, 2}, {4, 5}));
  expect_gives(
      {six, one(1), list({1, -1})},
      [](IrBuilder& ir, const auto& in) { return ir.op("VariadicSplit", in, {}, 2).next(); },
      floats({2, 2}, {2, 3, 5, 6}));
  expect_gives(
      {six, one(0)},
      [](IrBuilder& ir, const auto& in) {
        return ir.op("Split", in, {{"num_splits", "2"}}, 2).next();
      },
      floats({1, 3}, {4, 5, 6}));
}

TEST(Operations, IndicesOutOfRangeTouchNothing) {
  expect_gives("Gather", {six, list({-1, 3, 0, INT64_MIN}), one(1)}, {}, floats({2, 4}, {3, 0, 1, 0, 6, 0, 4, 0}));
  expect_gives("Gather", {six, list({2, 0}), one(1)}, {{"batch_dims", "1"}}, floats({2}, {3, 4}));
  expect_gives("ScatterUpdate", {six, list({2, 77}), floats({2, 2}, {7, 8, 9, 10}), one(1)}, {},
               floats({2, 3}, {1, 2, 7, 4, 5, 9}));
  expect_gives("ScatterNDUpdate", {six, integers({3, 2}, {1, -1, 0, 0, 2, 0}), floats({3}, {7, 8, 9})}, {},
               floats({2, 3}, {8, 2, 3, 4, 5, 7}));
  expect_gives("ScatterElementsUpdate",
               {six, integers({2, 2}, {1, 1, 0, -9}), floats({2, 2}, {10, 20, 30, 40}), one(1)}, {{"reduction", "sum"}},
               floats({2, 3}, {1, 32, 3, 34, 5, 6}));
}

TEST(Operations, Arithmetic) {
  expect_gives("Range", {one(5), one(-2), one(-3)}, {{"output_type", "i32"}}, integers({3}, {5, 2, -1}, i32));
  expect_gives("Divide", {list({-7, 7, 7, INT64_MIN}), list({2, 2, 0, -1})}, {}, list({-4, 3, 0, INT64_MIN}));
  expect_gives("Select", {integers({2, 1}, {1, 0}, boolean), six, floats({}, {9})}, {},
               floats({2, 3}, {1, 2, 3, 9, 9, 9}));
  expect_gives("Convert", {floats({3}, {-1.9, 0.1, 70000})}, {{"destination_type", "i32"}},
               integers({3}, {-1, 0, 70000}, i32));
  expect_gives("MatMul", {six.reshaped({2, 3, 1}), floats({3, 2}, {1, 0, 0, 1, 1, 1})}, {{"transpose_a", "true"}},
               floats({2, 1, 2}, {4, 5, 10, 11}));
  expect_gives("MatMul", {floats({3}, {1, 1, 2}), six}, {{"transpose_b", "true"}}, floats({2}, {9, 21}));
  expect_gives("ReduceProd", {list({2, 3, 7}), one(0)}, {}, one(42));
  expect_gives("ReduceSum", {Tensor(f32, {3, 0}), one(1)}, {}, floats({3}, {0, 0, 0}));
  expect_gives("ReduceMean", {filled({70000}, 1, f16), one(0)}, {{"keep_dims", "true"}}, floats({1}, {1}, f16));
  expect_gives("SoftMax", {floats({2, 2}, {1000, 0, 1000, std::log(3)})}, {{"axis", "0"}},
               floats({2, 2}, {0.5, 0.25, 0.5, 0.75}), 1e-6);
  expect_gives("SoftMax", {filled({2, 37}, 5)}, {{"axis", "-1"}}, filled({2, 37}, 1.0 / 37), 1e-6);
  const auto argmax = [](IrBuilder& ir, const auto& in) {
    return ir.op("TopK", in, {{"axis", "1"}, {"mode", "max"}}, 2).next();
  };
  expect_gives({floats({2, 4}, {3, NAN, 1, 5, 2, 7, 7, 7}), one(1)}, argmax, integers({2, 1}, {1, 1}, i32));
}

TEST(Operations, PadsRollsAndBlocks) {
  const Tensor row = floats({3}, {1, 2, 3});
  const auto padded = [&](const char* mode, std::int64_t before, std::int64_t after, const Floats& expected) {
    expect_gives("Pad", {row, list({before}), list({after})}, {{"pad_mode", mode}},
                 floats({std::ssize(expected)}, expected));
  };
  padded("constant", -1, 1, {2, 3, 0});
  padded("edge", 2, -1, {1, 1, 1, 2});
  padded("reflect", 2, 1, {3, 2, 1, 2, 3, 2});
  padded("symmetric", 1, 3, {1, 1, 2, 3, 3, 2, 1});
  expect_gives("Roll", {six, list({-4}), list({1})}, {}, floats({2, 3}, {2, 3, 1, 5, 6, 4}));
  expect_gives("Reverse", {six, integers({2}, {1, 0}, boolean)}, {{"mode", "mask"}},
               floats({2, 3}, {4, 5, 6, 1, 2, 3}));
  expect_gives("SliceScatter", {row, floats({1}, {9}), list({1}), list({2}), list({1})}, {}, floats({3}, {1, 9, 3}));
  expect_gives("DepthToSpace", {six.reshaped({1, 2, 3})}, {{"block_size", "2"}}, floats({1, 1, 6}, {1, 4, 2, 5, 3, 6}));
  expect_gives("SpaceToDepth", {six.reshaped({1, 1, 6})}, {{"block_size", "2"}}, floats({1, 2, 3}, {1, 3, 5, 2, 4, 6}));
}

TEST(Operations, PicksAndCounts) {
  expect_gives("GatherElements", {six, integers({2, 2}, {-1, 3, 0, INT64_MIN})}, {{"axis", "1"}},
               floats({2, 2}, {3, 0, 4, 0}));
  expect_gives("GatherND", {six, integers({3, 2}, {1, 0, 2, 0, 0, -1})}, {}, floats({3}, {4, 0, 3}));
  expect_gives("OneHot", {list({1, 7}), one(2), floats({}, {5}), floats({}, {0})}, {{"axis", "-1"}},
               floats({2, 2}, {0, 5, 0, 0}));
  expect_gives("NonZero", {floats({2, 2}, {0, 0.5, NAN, 0})}, {}, integers({2, 2}, {0, 1, 1, 0}));
  expect_gives("NonZero", {Tensor(f32, {3})}, {}, Tensor(i64, {1, 0}));
  expect_gives("CumSum", {list({1, 2, 3})}, {{"exclusive", "true"}, {"reverse", "true"}}, list({5, 3, 0}));
}

TEST(Operations, NormalisesConvolvesPoolsAndResizes) {
  expect_gives("MVN", {floats({1, 2}, {1e4, 1e4 + 4}), list({-1})}, {{"eps", "5"}}, floats({1, 2}, {-2.0 / 3, 2.0 / 3}),
               1e-6);
  expect_gives("LogSoftmax", {floats({1, 2}, {0, -1000})}, {}, floats({1, 2}, {0, -1000}));
  const auto local_response = [](IrBuilder& ir, const auto& in) {
    return ir.op("LRN", {in[0], ir.integers({1})}, {{"size", "3"}, {"alpha", "3"}, {"beta", "1"}, {"bias", "0.5"}});
  };
  expect_gives({floats({1, 2}, {1, 2})}, local_response, floats({1, 2}, {1 / 5.5, 2 / 5.5}), 1e-6);
  expect_gives("Add", {six, floats({2}, {10, 20})},
               {{"auto_broadcast", "pdpd"}, {"auto_broadcast.auto_broadcast_axis", "0"}},
               floats({2, 3}, {11, 12, 13, 24, 25, 26}));
  const Tensor line = six.reshaped({1, 1, 6});
  expect_gives("Convolution", {line, floats({1, 1, 2}, {1, 10})}, {{"strides", "4"}, {"pads_begin", "1"}},
               floats({1, 1, 2}, {10, 54}));
  expect_gives("ConvolutionBackpropData", {floats({1, 1, 2}, {1, 2}), floats({1, 1, 3}, {1, 10, 100})},
               {{"strides", "2"}}, floats({1, 1, 5}, {1, 10, 102, 20, 200}));
  expect_gives("MaxPool", {line}, {{"kernel", "4"}, {"strides", "4"}, {"rounding_type", "ceil"}},
               floats({1, 1, 2}, {4, 6}));
  expect_gives("AdaptiveAvgPool", {line, list({4})}, {}, floats({1, 1, 4}, {1.5, 2.5, 4.5, 5.5}));
  expect_gives("Convolution", {Tensor(f32, {0, 1, 6}), floats({1, 1, 2}, {1, 10})}, {}, Tensor(f32, {0, 1, 5}));
  // Shrinking by half, the weights are 1, 3, 3, 1.
  const auto shrink = [](IrBuilder& ir, const auto& in) {
    return ir.op("Interpolate", {in[0], ir.integers({3}), ir.integers({-1})},
                 {{"mode", "linear"}, {"antialias", "true"}});
  };
  expect_gives({line}, shrink, floats({1, 1, 3}, {12.0 / 7, 3.5, 37.0 / 7}), 1e-6);
}

TEST(Operations, TheManualListsThemAsTheCodeDoes) {
  const Outcome table = nibble("operations");
  ASSERT_THAT(table.out, HasSubstr("Convolution"));
  EXPECT_THAT(read_file("docs/operations.md"), HasSubstr(table.out)) << "paste the output of `nibble operations` there";
}

TEST(Operations, ActivationsBuiltOnExpStayFinite) {
  expect_gives("Gelu", {floats({2}, {40, -40})}, {{"approximation_mode", "TANH"}}, floats({2}, {40, 0}), 1e-30);
  expect_gives("Swish", {floats({2}, {-100, 100})}, {}, floats({2}, {0, 100}), 1e-30);
  expect_gives("SoftPlus", {floats({1}, {100})}, {}, floats({1}, {100}));
  expect_gives("Gelu", {floats({3}, {40, -40, 1e30})}, {}, floats({3}, {40, 0, 1e30}));
  expect_gives("Sigmoid", {floats({2}, {-INFINITY, INFINITY})}, {}, floats({2}, {0, 1}));
}

TEST(Operations, AMaskOfMinusInfinityGivesNoNan) {
  const Tensor v = Random(1).tensor(f32, {1, 513, 8});
  Tensor mask = filled({1, 513}, -INFINITY);
  mask.set_float(0, 0);
  expect_gives("ScaledDotProductAttention",
               {Random(2).tensor(f32, {1, 1, 8}), Random(3).tensor(f32, {1, 513, 8}), v, mask}, {},
               Tensor(f32, {1, 1, 8}, v.data()), 1e-6);
}

TEST(Operations, ASinkTakesItsShareOfTheAttention) {
  expect_gives("ScaledDotProductAttention",
               {Tensor(f32, {1, 2, 4}), filled({1, 2, 4}, 1), floats({1, 2, 1}, {4, 6}), floats({}, {0}),
                floats({}, {1}), filled({1, 1, 1}, std::log(3))},
               {{"causal", "true"}}, floats({1, 2, 1}, {1, 2}), 1e-6);
  // One for each query.
  expect_gives("ScaledDotProductAttention",
               {Tensor(f32, {1, 2, 4}), filled({1, 2, 4}, 1), floats({1, 2, 1}, {4, 6}), floats({}, {0}),
                floats({}, {1}), floats({1, 2, 1}, {std::log(3), std::log(8)})},
               {{"causal", "true"}}, floats({1, 2, 1}, {1, 1}), 1e-6);
}

TEST(Operations, ErfInvUndoesErfIntoTheTails) {
  const Floats values = floats({7}, {-0.9999999, -0.999, -0.3, 0, 1e-5, 0.99, 0.99999}).to_floats();
  Floats roots;
  for (const double value : values) {
    double root = 0;
    for (int bit = 2; bit > -50; --bit) root += std::ldexp(std::erf(root) < value ? 1 : -1, bit);
    roots.push_back(root);
  }
  expect_gives("ErfInv", {floats({7}, values)}, {}, floats({7}, roots), 1e-6);
  const fs::path path =
      write_model([](IrBuilder& ir) { return std::vector{ir.op("ErfInv", {ir.parameter("x", f32, "?")})}; });
  EXPECT_THAT(infer(path, {floats({3}, {-1, 1, 2})}).to_floats(), ElementsAre(-INFINITY, INFINITY, testing::IsNan()));
}

TEST(Operations, SamplingReadsNothingOutsideItsPlanes) {
  const Tensor plane = six.reshaped({1, 1, 2, 3});
  const Tensor grid = floats({1, 1, 4, 2}, {0.5, 0, -1, 1, 1.5, -1, -1e30, 1e30});
  const auto expect_padded = [&](const char* mode, const Floats& expected) {
    expect_gives("GridSample", {plane, grid}, {{"align_corners", "true"}, {"padding_mode", mode}},
                 floats({1, 1, 1, 4}, expected));
  };
  expect_padded("zeros", {4, 4, 1.5, 0});
  expect_padded("border", {4, 4, 3, 4});
  // The first output's second tap moves down by half a row; the second's first moves out of the plane.
  const Tensor offsets = floats({1, 4, 2, 2}, {0, -9, 0, 0, 0, 0, 0, 0, 0.5, 0, 0, 0, 0, 0, 0, 0});
  expect_gives("DeformableConvolution", {plane, offsets, floats({1, 1, 1, 2}, {1, 10})}, {},
               floats({1, 1, 2, 2}, {36, 30, 54, 65}));
}

TEST(Operations, Searches) {
  const std::int64_t large = (std::int64_t{1} << 60) + 1;
  const auto expect_unique = [&](int output, const char* sorted, const Integers& expected) {
    expect_gives(
        {list({large, 3, large - 1, 3})},
        [&](IrBuilder& ir, const auto& in) {
          return ir.op("Unique", in, {{"sorted", sorted}}, 4).next(output);
        },
        list(expected));
  };
  expect_unique(1, "true", {1, 2, 0});
  expect_unique(2, "false", {0, 1, 2, 1});
  expect_unique(3, "true", {2, 1, 1});
  expect_gives("GatherTree",
               {integers({3, 1, 2}, {1, 2, 9, 4, 5, 6}), integers({3, 1, 2}, {0, 0, 1, 0, 1, 0}), list({3}), one(9)},
               {}, integers({3, 1, 2}, {1, 2, 4, 9, 5, 9}));
}

TEST(Operations, AShapeMayDependOnAResult) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port best = ir.op("TopK", {ir.parameter("x", f32, "?"), ir.scalar(1, i64)}, {{"axis", "0"}}, 2).next();
    return std::vector{
        ir.op("Range", {ir.scalar(0, i32), ir.op("Squeeze", {best}), ir.scalar(1, i32)}, {{"output_type", "i64"}})};
  });
  InferRequest request = Core().compile_model(path).create_infer_request();
  EXPECT_THAT(infer(request, {floats({4}, {0, 1, 0, 5})}).to_integers(), ElementsAre(0, 1, 2));
  EXPECT_THAT(infer(request, {floats({4}, {0, 9, 0, 5})}).to_integers(), ElementsAre(0));
}

class Elementwise : public testing::TestWithParam<DataType> {};

// The results are added up, so that the rows of the table fuse into few kernels.
TEST_P(Elementwise, EveryRowOfTheTableMatchesItsHostForm) {
  const DataType type = GetParam();
  const Tensor a = is_floating(type) ? Random(1).tensor(type, {67}, 0.1, 0.9) : Random(1).tensor(type, {67}, -9, 9);
  const Tensor b = is_floating(type) ? Random(2).tensor(type, {67}, -2, 2) : Random(2).tensor(type, {67}, 0, 4);
  Floats expected(a.get_size());
  const fs::path path = write_model([&](IrBuilder& ir) {
    const std::vector in{ir.parameter("a", type, "?"), ir.parameter("b", type, "?")};
    Port sum = ir.scalar(0, type);
    for (const selector::Operation& operation : selector::operations()) {
      const bool exists = is_floating(type) ? operation.on_floats != nullptr : operation.on_integers != nullptr;
      if (!exists || operation.arity == 3 || operation.name == "Convert") continue;
      const double shift = operation.name == "Acosh" ? 1 : 0;
      std::vector<Port> operands(in.begin(), in.begin() + operation.arity);
      if (shift != 0) operands[0] = ir.op("Add", {in[0], ir.scalar(shift)});
      sum = ir.op("Add", {sum, ir.convert(ir.op(std::string(operation.name), operands), type)});
      for (std::size_t i = 0; i < expected.size(); ++i) {
        expected[i] += is_floating(type)
                           ? operation.on_floats(a.get_float(i) + shift, b.get_float(i), 0)
                           : static_cast<double>(operation.on_integers(a.get_integer(i), b.get_integer(i), 0));
      }
    }
    return std::vector{sum};
  });
  EXPECT_LE(relative_error(infer(path, {a, b}), floats({67}, expected, f64)), is_floating(type) ? 1e-6 : 0);
}

INSTANTIATE_TEST_SUITE_P(, Elementwise, testing::Values(f32, i32),
                         [](const auto& entry) { return std::string(to_string(entry.param)); });

}  // namespace
}  // namespace nibble::test
