// Large cases of what could take quadratic time or memory.
#include "graph/ocl/device.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

/// 0 to count - 1, shuffled if `step` is not 1. It must share no factor with `count`.
Integers numbers(std::int64_t count, std::int64_t step = 1) {
  Integers values;
  for (std::int64_t i = 0; i < count; ++i) values.push_back(i * step % count);
  return values;
}

/// Of the device, beyond what was in use before.
std::int64_t peak_bytes_of(const std::function<void()>& action) {
  ocl::Device& device = find_device("");
  device.reset_peak_bytes();
  const std::int64_t before = device.live_bytes();
  action();
  return device.peak_bytes() - before;
}

TEST(Growth, SearchesTakeMemoryInProportionToTheirTensors) {
  constexpr std::int64_t count = 30000;
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port values = ir.parameter("values", f32, "?");
    const Port bounds = ir.parameter("bounds", f32, "?");
    return std::vector{ir.op("Bucketize", {values, bounds}), ir.op("SearchSorted", {bounds, values})};
  });
  InferRequest request = Core().compile_model(path).create_infer_request();
  const std::vector inputs{integers({count}, numbers(count, 7919), f32), integers({count}, numbers(count), f32)};
  EXPECT_LT(peak_bytes_of([&] { infer(request, inputs); }), 64 * count);
  for (const char* name : {"y", "y1"}) EXPECT_EQ(request.get_tensor(name).to_integers(), numbers(count, 7919));
  EXPECT_THAT(infer(request, {filled({2}, 1), Tensor(f32, {0})}).to_integers(), ElementsAre(0, 0));
}

TEST(Growth, TopKSortsForALargeK) {
  constexpr std::int64_t count = 300000;
  const Tensor shuffled = integers({count}, numbers(count, 7919), i32);
  for (const std::string order : {"value", "index"}) {
    const fs::path path = write_model([&](IrBuilder& ir) {
      return std::vector{ir.op("TopK", {ir.parameter("x", i32, "?"), ir.scalar(count, i64)},
                               {{"axis", "0"}, {"mode", "min"}, {"sort", order}}, 2)};
    });
    InferRequest request = Core().compile_model(path).create_infer_request();
    EXPECT_LT(peak_bytes_of([&] { infer(request, {shuffled}); }), 100 * count);
    EXPECT_TRUE(request.get_tensor("y").to_integers() == (order == "value" ? numbers(count) : shuffled.to_integers()));
    EXPECT_THAT(request.get_selection().to_json(), testing::ContainsRegex("top_k_(merge|tiles) ranks higher"));
  }
}

TEST(Growth, UniqueSortsManyValues) {
  constexpr std::int64_t count = 50000;
  Integers twice = numbers(2 * count, 7919);
  for (std::int64_t& value : twice) value /= 2;
  const fs::path path =
      write_model([](IrBuilder& ir) { return std::vector{ir.op("Unique", {ir.parameter("x", i64, "?")})}; });
  EXPECT_TRUE(infer(path, {integers({2 * count}, twice)}).to_integers() == numbers(count));
}

TEST(Growth, ThousandsOfProductsOnOneInputMergeInEights) {
  constexpr std::int64_t count = 4000;
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port x = ir.parameter("x", f32, "1,2");
    std::vector<Port> products;
    for (std::int64_t i = 0; i < count; ++i)
      products.push_back(product(ir, x, ir.constant(integers({1, 2}, {i, 1}, f32))));
    return std::vector{ir.op("Concat", products, {{"axis", "1"}})};
  });
  EXPECT_EQ(std::ranges::count(primitives_of(Core().explain(path)), "fully_connected"), count / 8);
  EXPECT_TRUE(infer(path, {floats({1, 2}, {1, 0})}, exact()).to_integers() == numbers(count));
  fs::remove_all(path);  // The fuzzer starts from the tests' models.
}

TEST(Growth, ThousandsOfPartsSplitAndJoin) {
  constexpr int count = 1000;
  Integers lengths(count, 1);
  lengths[300] = -1;
  const fs::path path = write_model([&](IrBuilder& ir) {
    const Port first =
        ir.op("VariadicSplit", {ir.parameter("x", i32, "?"), ir.scalar(0, i64), ir.integers(lengths)}, {}, count);
    std::vector<Port> parts;
    for (int i = 1; i <= count; ++i) parts.push_back(first.next(i % count));
    return std::vector{ir.op("Concat", parts, {{"axis", "0"}})};
  });
  Integers rotated = numbers(count + 5);
  const Tensor x = integers({count + 5}, rotated, i32);
  std::ranges::rotate(rotated, rotated.begin() + 1);
  EXPECT_TRUE(infer(path, {x}).to_integers() == rotated);
  EXPECT_THAT(error_of([&] { infer(path, {Tensor(i32, {count - 2})}); }), HasSubstr("cannot be split"));
  fs::remove_all(path);
}

}  // namespace
}  // namespace nibble::test
