// Graphs that differ in one detail from a pattern that is fused, and inputs that differ so from a recording's.
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

TEST(NearMisses, ANormOfAnotherReductionOrPowerIsNoRmsNorm) {
  for (const auto& [reduction, power, divisor] :
       {std::tuple{"ReduceSum", 2, 5.0}, {"ReduceMax", 2, 4.0}, {"ReduceMean", 3, std::sqrt(45.5)}}) {
    const fs::path path = write_model([&, reduction = reduction, power = power](IrBuilder& ir) {
      const Port x = ir.parameter("x", f32, "?,2");
      const Port size =
          ir.op(reduction, {ir.op("Power", {x, ir.scalar(power)}), ir.integers({-1})}, {{"keep_dims", "true"}});
      return std::vector{ir.op("Divide", {x, ir.op("Sqrt", {ir.op("Add", {size, ir.scalar(1e-12)})})})};
    });
    EXPECT_LE(relative_error(infer(path, {floats({1, 2}, {3, 4})}), floats({1, 2}, {3 / divisor, 4 / divisor})), 2e-6)
        << reduction;
  }
}

TEST(NearMisses, AProductKeepsBothOfTwoResiduals) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port y = product(ir, ir.parameter("x", f32, "?,2"), ir.constant(floats({2, 2}, {1, 2, 3, 4})));
    const Port once = ir.op("Add", {y, ir.parameter("first", f32, "?,2")});
    return std::vector{ir.op("Add", {once, ir.parameter("second", f32, "?,2")})};
  });
  EXPECT_THAT(infer(path, {filled({1, 2}, 1), filled({1, 2}, 10), filled({1, 2}, 100)}).to_floats(),
              ElementsAre(113, 117));
}

TEST(NearMisses, AReplayNoticesThatAnInputWhichGivesAShapeHasChanged) {
  const fs::path path = write_model([](IrBuilder& ir) {
    return std::vector{ir.op("Broadcast", {ir.parameter("x", f32, "1"), ir.parameter("shape", i64, "1")})};
  });
  InferRequest request = Core().compile_model(path).create_infer_request();
  for (const std::int64_t size : {2, 2, 3})
    EXPECT_EQ(infer(request, {filled({1}, 7), integers({1}, {size})}).to_floats(), Floats(size, 7));
}

}  // namespace
}  // namespace nibble::test
