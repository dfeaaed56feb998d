#include "kernel_selector/eltwise/eltwise.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

/// Runs an expression of OpenCL C on all pairs of a and b.
Floats on_device(std::string_view code, const Floats& a, const Floats& b) {
  selector::Operation operation = selector::operation("Divide");
  operation.float_code = code;
  const Shape shape{std::ssize(a), std::ssize(b)};
  const selector::Eltwise eltwise{{f32, f32}, {{shape[0], 1}, {shape[1]}}, {{&operation, {0, 1}, f32}}, shape};
  ocl::Stream stream(device_views()[0]);
  const bench::Problem problem{{}, {floats({shape[0]}, a), floats({shape[1]}, b)}, {}, {{f32, shape}}};
  return bench::Rig(stream, problem).run(select(eltwise, {stream.runtime().caps()}).plan())[0].to_floats();
}

// A CPU divides exactly, so these make the error that a GPU may.
TEST(DivisionKernels, FloorIsExactFromAQuotientOrRootThatIsThreeUlpOff) {
  Floats numbers;
  for (int i = 1; i <= 200; ++i) numbers.push_back(i);
  Floats quotients;
  Floats roots;
  for (const double a : numbers) {
    for (const double b : numbers)
      quotients.push_back(std::floor(a / b)), roots.push_back(std::floor(std::sqrt(a * b)));
  }
  EXPECT_NE(on_device("floor(as_float(as_int(a / b) - 3))", numbers, numbers), quotients);
  EXPECT_EQ(on_device("floor(refined_quotient(a, b, as_float(as_int(a / b) - 3)))", numbers, numbers), quotients);
  EXPECT_EQ(on_device("floor(refined_root(a * b, as_float(as_int(sqrt(a * b)) - 3)))", numbers, numbers), roots);
}

TEST(DivisionKernels, RefiningKeepsZerosAndInfinities) {
  const Floats edges{0.0, -0.0, 2, -3e38, INFINITY, NAN};
  const Floats refined = on_device("refined_quotient(a, b, a / b)", edges, edges);
  const Floats plain = on_device("a / b", edges, edges);
  for (std::size_t i = 0; i < plain.size(); ++i) {
    EXPECT_THAT(static_cast<float>(refined[i]), testing::NanSensitiveFloatEq(static_cast<float>(plain[i]))) << i;
    EXPECT_TRUE(std::isnan(plain[i]) || std::signbit(refined[i]) == std::signbit(plain[i])) << i;
  }
}

}  // namespace
}  // namespace nibble::test
