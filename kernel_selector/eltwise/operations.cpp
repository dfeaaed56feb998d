#include "kernel_selector/eltwise/operations.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <unordered_map>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace nibble::selector {
namespace {

using std::int64_t;
using enum Operation::Result;

// These mirror cl_kernels/eltwise/functions.h and OpenCL's built-ins, so that one expression serves host and device.
using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atanh, std::ceil, std::cos, std::cosh;
using std::erf, std::exp, std::fabs, std::floor, std::fmod, std::expm1, std::isfinite, std::isinf, std::isnan, std::log;
using std::rint, std::round, std::sin, std::sinh, std::sqrt, std::tan, std::tanh;
using ulong = std::uint64_t;

double logistic(double x) { return 1 / (1 + exp(-x)); }
double softplus(double x) { return std::max(x, 0.0) + std::log1p(exp(-fabs(x))); }
double gelu_erf(double x) { return x * (1 + erf(x / std::numbers::sqrt2)) / 2; }
double gelu_tanh(double x) { return x * logistic(sqrt(8 / std::numbers::pi) * x * (1 + 0.044715 * x * x)); }
double hard_sigmoid(double x) { return std::clamp(x + 3, 0.0, 6.0) / 6; }
double float_power(double a, double b) { return std::pow(a, b); }

double quotient(double a, double b) { return a / b; }
double square_root(double a) { return sqrt(a); }
double float_floor_mod(double a, double b) {
  const double rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

ulong integer_divide(ulong a, ulong b, bool is_signed) {
  if (b == 0) return 0;
  return !is_signed ? a / b : int64_t(b) == -1 ? 0 - a : int64_t(a) / int64_t(b);
}

ulong integer_mod(ulong a, ulong b, bool is_signed) { return b == 0 ? 0 : a - integer_divide(a, b, is_signed) * b; }
bool rounds_up(ulong a, ulong b, bool is_signed) {
  return is_signed && int64_t(a ^ b) < 0 && integer_mod(a, b, true) != 0;
}

ulong integer_power(ulong a, ulong b, bool is_signed) {
  if (is_signed && int64_t(b) < 0 && a != 1 && int64_t(a) != -1) return 0;
  ulong result = 1;
  for (; b != 0; b >>= 1, a *= a) result *= (b & 1) != 0 ? a : 1;
  return result;
}

ulong nearest_root(ulong a) {
  auto root = static_cast<ulong>(sqrt(static_cast<long double>(a)));
  if (root > a / root) --root;
  return root + (a - root * root > root ? 1 : 0);
}

#define OPERANDS(Type) [[maybe_unused]] Type a, [[maybe_unused]] Type b, [[maybe_unused]] Type c
#define FLOATS(code) #code, [](OPERANDS(double)) { return static_cast<double>(code); }
#define ON(Type, code)                                                    \
  [](int64_t x, int64_t y, int64_t z) {                                   \
    return [](OPERANDS(auto)) {                                           \
      [[maybe_unused]] constexpr bool is_signed = std::is_signed_v<Type>; \
      return static_cast<int64_t>(code);                                  \
    }(Type(x), Type(y), Type(z));                                         \
  }
#define INTEGERS(code) #code, ON(int64_t, code), ON(ulong, code)
#define BOTH(code) FLOATS(code), INTEGERS(code)
// The specification does not say how these round, and OpenVINO's reference truncates them.
#define TRUNCATED(code) FLOATS(code), {}, nullptr, nullptr, true

// Integer sums and products are unsigned, so that they wrap.
// clang-format off
constexpr Operation table[]{
    {"Convert", 1, chosen, BOTH(a)},
    {"Select", 3, like_operands, BOTH(a != 0 ? b : c)},

    {"Add", 2, like_operands, FLOATS(a + b), INTEGERS((ulong)a + (ulong)b)},
    {"Subtract", 2, like_operands, FLOATS(a - b), INTEGERS((ulong)a - (ulong)b)},
    {"Multiply", 2, like_operands, FLOATS(a * b), INTEGERS((ulong)a * (ulong)b)},
    {"Divide", 2, like_operands, FLOATS(quotient(a, b)), INTEGERS(integer_divide(a, b, is_signed) - (rounds_up(a, b, is_signed) ? 1 : 0))},
    {"TruncatingDivide", 2, like_operands, FLOATS(quotient(a, b)), INTEGERS(integer_divide(a, b, is_signed))},
    {"Mod", 2, like_operands, FLOATS(fmod(a, b)), INTEGERS(integer_mod(a, b, is_signed))},
    {"FloorMod", 2, like_operands, FLOATS(float_floor_mod(a, b)), INTEGERS(integer_mod(a, b, is_signed) + (rounds_up(a, b, is_signed) ? b : 0))},
    {"Power", 2, like_operands, FLOATS(float_power(a, b)), INTEGERS(integer_power(a, b, is_signed))},
    {"Maximum", 2, like_operands, FLOATS(a > b || isnan(a) ? a : b), INTEGERS(a > b ? a : b)},
    {"Minimum", 2, like_operands, FLOATS(a < b || isnan(a) ? a : b), INTEGERS(a < b ? a : b)},
    {"SquaredDifference", 2, like_operands, FLOATS((a - b) * (a - b)), INTEGERS(((ulong)a - (ulong)b) * ((ulong)a - (ulong)b))},

    {"Equal", 2, boolean, BOTH(a == b)},
    {"NotEqual", 2, boolean, BOTH(a != b)},
    {"Less", 2, boolean, BOTH(a < b)},
    {"LessEqual", 2, boolean, BOTH(a <= b)},
    {"Greater", 2, boolean, BOTH(a > b)},
    {"GreaterEqual", 2, boolean, BOTH(a >= b)},
    {"IsNaN", 1, boolean, FLOATS(isnan(a))},
    {"IsFinite", 1, boolean, FLOATS(isfinite(a))},
    {"IsInf", 1, boolean, FLOATS(isinf(a))},
    {"LogicalAnd", 2, boolean, BOTH(a != 0 && b != 0)},
    {"LogicalOr", 2, boolean, BOTH(a != 0 || b != 0)},
    {"LogicalXor", 2, boolean, BOTH((a != 0) != (b != 0))},
    {"LogicalNot", 1, boolean, BOTH(a == 0)},
    {"BitwiseAnd", 2, like_operands, {}, nullptr, INTEGERS(a & b)},
    {"BitwiseOr", 2, like_operands, {}, nullptr, INTEGERS(a | b)},
    {"BitwiseXor", 2, like_operands, {}, nullptr, INTEGERS(a ^ b)},
    {"BitwiseNot", 1, like_operands, {}, nullptr, INTEGERS(~a)},
    {"BitwiseLeftShift", 2, like_operands, {}, nullptr, INTEGERS((ulong)a << (b & 63))},
    {"BitwiseRightShift", 2, like_operands, {}, nullptr, INTEGERS(a >> (b & 63))},

    {"Negative", 1, like_operands, FLOATS(-a), INTEGERS(0 - (ulong)a)},
    {"Abs", 1, like_operands, FLOATS(fabs(a)), INTEGERS(a < 0 ? 0 - (ulong)a : (ulong)a)},
    {"Sign", 1, like_operands, FLOATS(a > 0 ? 1 : a < 0 ? -1 : a), INTEGERS(a > 0 ? 1 : a < 0 ? -1 : 0)},
    {"Floor", 1, like_operands, FLOATS(floor(a)), INTEGERS(a)},
    {"Ceiling", 1, like_operands, FLOATS(ceil(a)), INTEGERS(a)},
    {"RoundHalfToEven", 1, like_operands, FLOATS(rint(a)), INTEGERS(a)},
    {"RoundHalfAwayFromZero", 1, like_operands, FLOATS(round(a)), INTEGERS(a)},
    {"Sqrt", 1, like_operands, FLOATS(square_root(a)), INTEGERS(a > 0 ? nearest_root(a) : 0)},
    {"Exp", 1, like_operands, TRUNCATED(exp(a))},
    {"Log", 1, like_operands, TRUNCATED(log(a))},
    {"Erf", 1, like_operands, FLOATS(erf(a))},
    {"Sin", 1, like_operands, TRUNCATED(sin(a))},
    {"Cos", 1, like_operands, FLOATS(cos(a))},
    {"Tan", 1, like_operands, FLOATS(tan(a))},
    {"Asin", 1, like_operands, TRUNCATED(asin(a))},
    {"Acos", 1, like_operands, FLOATS(acos(a))},
    {"Atan", 1, like_operands, FLOATS(atan(a))},
    {"Sinh", 1, like_operands, FLOATS(sinh(a))},
    {"Cosh", 1, like_operands, FLOATS(cosh(a))},
    {"Tanh", 1, like_operands, FLOATS(tanh(a))},
    {"Asinh", 1, like_operands, FLOATS(asinh(a))},
    {"Acosh", 1, like_operands, FLOATS(acosh(a))},
    {"Atanh", 1, like_operands, FLOATS(atanh(a))},

    {"ReLU", 1, like_operands, BOTH(a < 0 ? 0 : a)},
    {"PReLU", 2, like_operands, FLOATS(a < 0 ? a * b : a), INTEGERS(a < 0 ? (ulong)a * (ulong)b : (ulong)a)},
    {"ExponentialUnit", 2, like_operands, FLOATS(a > 0 ? a : b * expm1(a))},
    {"Sigmoid", 1, like_operands, FLOATS(logistic(a))},
    {"Silu", 1, like_operands, FLOATS(a * logistic(a))},
    {"GeluErf", 1, like_operands, FLOATS(gelu_erf(a))},
    {"GeluTanh", 1, like_operands, FLOATS(gelu_tanh(a))},
    {"SoftPlus", 1, like_operands, FLOATS(softplus(a))},
    {"SoftSign", 1, like_operands, FLOATS(a / (1 + fabs(a)))},
    {"Mish", 1, like_operands, FLOATS(a * tanh(softplus(a)))},
    {"HSigmoid", 1, like_operands, FLOATS(hard_sigmoid(a))},
    {"HSwish", 1, like_operands, FLOATS(a * hard_sigmoid(a))},
};
// clang-format on

}  // namespace

std::span<const Operation> operations() { return table; }

const Operation* find_operation(std::string_view name) {
  static const auto by_name = [] {
    std::unordered_map<std::string, const Operation*> map;
    for (const Operation& operation : table) map.emplace(lower_case(operation.name), &operation);
    return map;
  }();
  const auto found = by_name.find(lower_case(name));
  return found == by_name.end() ? nullptr : found->second;
}

const Operation& operation(std::string_view name) {
  const Operation* found = find_operation(name);
  if (found == nullptr) fail("there is no elementwise operation {}", name);
  return *found;
}

}  // namespace nibble::selector
