// Integers at the ends of their ranges, and how operations round them. The expected values are worked out by hand from
// OpenVINO's specification, and where that is silent from its reference.
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

constexpr std::uint64_t half = std::uint64_t{1} << 63;
constexpr std::uint64_t top = UINT64_MAX;

Tensor naturals(const std::vector<std::uint64_t>& values, DataType type = u64) {
  return integers({std::ssize(values)}, {values.begin(), values.end()}, type);
}

Tensor list(const Integers& values, DataType type = i64) { return integers({std::ssize(values)}, values, type); }

struct Case {
  std::string type;
  std::vector<Tensor> inputs;
  Tensor expected;
  IrBuilder::Attributes attributes = {};
  /// Which of the layer's outputs is compared.
  int output = 0;
};

/// Runs the cases on the device, from parameters, and folded on the host, from constants. Every bit must be right.
void expect_exactly(const std::vector<Case>& cases) {
  for (const bool folded : {false, true}) {
    std::vector<Tensor> given;
    const fs::path path = write_model([&](IrBuilder& ir) {
      std::vector<Port> outputs;
      for (const Case& one : cases) {
        std::vector<Port> ports;
        for (const Tensor& input : one.inputs) {
          const std::string shape = to_string(input.get_shape());
          ports.push_back(folded ? ir.constant(input)
                                 : ir.parameter(fmt::format("x{}", given.size()), input.get_element_type(),
                                                shape.substr(1, shape.size() - 2)));
          if (!folded) given.push_back(input);
        }
        outputs.push_back(ir.op(one.type, ports, one.attributes, one.output + 1).next(one.output));
      }
      return outputs;
    });
    InferRequest request = Core().compile_model(path).create_infer_request();
    infer(request, given);
    for (std::size_t i = 0; i < cases.size(); ++i) {
      SCOPED_TRACE(fmt::format("case {}, {} {}", i, cases[i].type, folded ? "folded" : "on the device"));
      const Tensor got = request.get_output_tensor(i);
      EXPECT_EQ(got.get_element_type(), cases[i].expected.get_element_type());
      EXPECT_EQ(got.to_integers(), cases[i].expected.to_integers());
      EXPECT_EQ(got.to_floats(), cases[i].expected.to_floats());
    }
  }
}

TEST(UnsignedTypes, TensorsHoldTheirWholeRange) {
  const Tensor large = floats({4}, {0x1p63, 1e19, 1e30, 3.9}, u64);
  EXPECT_THAT(std::vector(large.data<std::uint64_t>(), large.data<std::uint64_t>() + 4),
              ElementsAre(half, 10'000'000'000'000'000'000U, top, 3));
  EXPECT_THAT(large.to_floats(), ElementsAre(0x1p63, 1e19, 0x1p64, 3));
  EXPECT_THAT(floats({1}, {4e9}, u32).to_integers(), ElementsAre(4'000'000'000));
}

TEST(UnsignedTypes, Convert) {
  const auto to = [](const char* type) { return IrBuilder::Attributes{{"destination_type", type}}; };
  // The third lies just above a tie between two floats, which a double would round onto.
  expect_exactly(
      {{"Convert",
        {naturals({half, top, half + (half >> 24) + 1})},
        floats({3}, {0x1p63, 0x1p64, 0x1.000002p63}),
        to("f32")},
       {"Convert", {floats({4}, {0x1p63, 0x1.8p63, 1e30, 2.7})}, naturals({half, half + half / 2, top, 2}), to("u64")},
       {"Convert", {naturals({4'000'000'000}, u32)}, floats({1}, {4e9}), to("f32")},
       {"Convert", {floats({1}, {4e9})}, naturals({4'000'000'000}, u32), to("u32")},
       {"Convert", {list({-1}, i32)}, naturals({top}), to("u64")}});
}

TEST(UnsignedTypes, CompareAndDivide) {
  const std::vector pair{naturals({half + 5, 7, top}), naturals({2, top, half})};
  expect_exactly(
      {{"Less", pair, list({0, 1, 0}, boolean)},
       {"GreaterEqual", pair, list({1, 0, 1}, boolean)},
       {"Maximum", pair, naturals({half + 5, top, top})},
       {"Minimum", pair, naturals({2, 7, half})},
       {"Divide", pair, naturals({half / 2 + 2, 0, 1})},
       {"Mod", pair, naturals({1, 7, half - 1})},
       {"FloorMod", pair, naturals({1, 7, half - 1})},
       {"Power", {naturals({3, top}), naturals({half, 2})}, naturals({1, 1})},
       {"BitwiseRightShift", {naturals({top}), naturals({60})}, naturals({15})},
       {"Abs", {pair[0]}, pair[0]},
       {"ReLU", {pair[0]}, pair[0]},
       {"Sign", {pair[0]}, naturals({1, 1, 1})},
       {"Clamp", {pair[0]}, naturals({half + 5, 10, 10'000'000'000'000'000'000U}), {{"min", "10"}, {"max", "1e19"}}},
       {"Divide", {naturals({UINT32_MAX}, u32), naturals({2}, u32)}, naturals({INT32_MAX}, u32)}});
}

TEST(UnsignedTypes, ReduceSortAndSearch) {
  const Tensor x = naturals({5, half + 1, 3, half});
  const Tensor first = list({0});
  expect_exactly(
      {{"ReduceMax", {x, first}, naturals({half + 1})},
       {"ReduceMin", {x, first}, naturals({3})},
       {"ReduceMean", {naturals({half, 6}), first}, naturals({half / 2 + 3})},
       {"TopK", {x, list({3})}, list({1, 3, 0}, i32), {{"axis", "0"}}, 1},
       {"MaxPool", {x.reshaped({1, 1, 4})}, naturals({half + 1, half}), {{"kernel", "2"}, {"strides", "2"}}},
       {"Unique", {x}, naturals({3, 5, half, half + 1})},
       {"Bucketize", {x, naturals({4, half})}, list({1, 2, 0, 1})},
       {"Bucketize", {x, list({-1, 4})}, list({2, 2, 1, 2})},
       {"ScatterElementsUpdate",
        {naturals({5, top}), list({0, 1}), naturals({half, 1}), first},
        naturals({half, top}),
        {{"reduction", "max"}}},
       {"ScatterElementsUpdate",
        {naturals({5}), first, naturals({top - 1}), first},
        naturals({top - 1}),
        {{"reduction", "min"}, {"use_init_val", "false"}}},
       {"GatherTree",
        {naturals({top - 1}).reshaped({1, 1, 1}), naturals({0}).reshaped({1, 1, 1}), naturals({1}), naturals({top})},
        naturals({top - 1})},
       {"Range", {naturals({half - 1}), naturals({half + 2}), naturals({1})}, naturals({half - 1, half, half + 1})}});
}

TEST(UnsignedTypes, PositionsNeverCountFromTheEnd) {
  const Tensor x = list({1, 2, 3, 4});
  const Tensor picks = naturals({top, 1});
  expect_exactly({{"Gather", {x, picks, list({0})}, list({0, 2})},
                  {"GatherElements", {x, picks}, list({0, 2}), {{"axis", "0"}}},
                  {"ScatterUpdate", {x, picks, list({8, 9}), list({0})}, list({1, 9, 3, 4})},
                  {"Slice", {x, naturals({1}), naturals({top}), naturals({1})}, list({2, 3, 4})},
                  {"BatchToSpace",
                   {x.reshaped({2, 2}), list({1, 2}, u32), list({0, 1}, u32), list({0, 0}, u32)},
                   list({3, 2, 4})}});
}

TEST(UnsignedTypes, AConversionChangesTheKnownPartOfAShape) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port mixed =
        ir.op("Concat", {ir.integers({-1}), ir.op("ShapeOf", {ir.parameter("x", f32, "?")})}, {{"axis", "0"}});
    return std::vector{ir.op("Gather", {ir.convert(ir.convert(mixed, u32), i64), ir.integers({0}), ir.integers({0})})};
  });
  EXPECT_THAT(infer(path, {Tensor(f32, {3})}).to_integers(), ElementsAre(UINT32_MAX));
}

TEST(IntegerRounding, RootsAreTheNearestWhateverTheirSize) {
  constexpr std::uint64_t root = UINT32_MAX;
  expect_exactly({{"Sqrt",
                   {list({0, 1, 2, 3, 6, 7, 46339 * 46340, 46339 * 46340 + 1}, i32)},
                   list({0, 1, 1, 2, 2, 3, 46339, 46340}, i32)},
                  {"Sqrt", {naturals({root * root - 1, root * root + root, top})}, naturals({root, root, root + 1})},
                  {"ReduceL2", {list({2, 2, -30, 40, 0, 0}, i8).reshaped({3, 2}), list({1})}, list({2, 50, 0}, i8)}});
}

TEST(IntegerRounding, FunctionsRoundAsTheReferenceDoes) {
  const Tensor x = list({-2, -1, 0, 1, 2}, i32);
  const auto gives = [&](const char* type, const Integers& values) { return Case{type, {x}, list(values, i32)}; };
  expect_exactly({gives("Tanh", {-1, -1, 0, 1, 1}), gives("Erf", {-1, -1, 0, 1, 1}), gives("Cos", {0, 1, 1, 1, 0}),
                  gives("Tan", {2, -2, 0, 2, -2}), gives("Atan", {-1, -1, 0, 1, 1}), gives("Sinh", {-4, -1, 0, 1, 4}),
                  gives("Cosh", {4, 2, 1, 2, 4}), gives("Asinh", {-1, -1, 0, 1, 1}), gives("Sigmoid", {0, 0, 0, 1, 1}),
                  gives("Atanh", {INT32_MIN, INT32_MIN, 0, INT32_MAX, INT32_MAX}), gives("Exp", {0, 0, 1, 2, 7}),
                  gives("Sin", {0, 0, 0, 0, 0})});
}

TEST(IntegerRounding, DivisionsKeepTheirSigns) {
  const std::vector pair{list({7, -7, 7, -7, INT64_MIN, 5}), list({2, 2, -2, -2, -1, 0})};
  expect_exactly({{"Divide", pair, list({3, -4, -4, 3, INT64_MIN, 0})},
                  {"Divide", pair, list({3, -3, -3, 3, INT64_MIN, 0}), {{"m_pythondiv", "false"}}},
                  {"Mod", pair, list({1, -1, 1, -1, 0, 0})},
                  {"FloorMod", pair, list({1, 1, -1, -1, 0, 0})},
                  {"Power", {list({-1, -1, 1, 2, -3}), list({-3, -2, -5, -1, 3})}, list({-1, 1, 1, 0, -27})}});
}

TEST(IntegerRounding, ARangeCountsBeforeItDropsFractions) {
  const auto range = [](double start, double stop, double step, const Integers& values) {
    return Case{
        "Range", {floats({}, {start}), floats({}, {stop}), floats({}, {step})}, list(values), {{"output_type", "i64"}}};
  };
  expect_exactly({range(0, 5.5, 1, {0, 1, 2, 3, 4, 5}), range(0, -2.5, -1, {0, -1, -2}), range(2.1, 2.9, 1, {2}),
                  range(0.5, 5.5, 1.5, {0, 1, 2, 3})});
  EXPECT_THAT(error_of([&] { expect_exactly({range(0, 3, 0.5, {})}); }), HasSubstr("a step of 0.5 is 0 as i64"));
}

TEST(IntegerRounding, InterpolationStaysWithinTheType) {
  const auto doubled = [](const char* mode, std::int64_t value, DataType type) {
    return Case{
        "Interpolate", {list({value}, type), list({2}), list({0})}, list({value, value}, type), {{"mode", mode}}};
  };
  expect_exactly(
      {doubled("nearest", (1 << 24) + 1, i32), doubled("linear", UINT32_MAX, u32), doubled("linear", INT32_MAX, i32)});
}

}  // namespace
}  // namespace nibble::test
