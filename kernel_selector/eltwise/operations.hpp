#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "nibble/data_type.hpp"

namespace nibble::selector {

/// An elementwise operation of the operands a, b and c, for the device (OpenCL C) and for the host.
struct Operation {
  enum class Result : std::uint8_t {
    like_operands,  ///< The type of the last operand.
    boolean,
    chosen,  ///< Whatever the node says: a conversion.
  };

  using OnIntegers = std::int64_t (*)(std::int64_t a, std::int64_t b, std::int64_t c);

  /// IR's name for it, where IR has it without attributes.
  std::string_view name;
  int arity;
  Result result;
  std::string_view float_code;
  double (*on_floats)(double a, double b, double c);
  /// Integers go through the floating-point form if these are missing.
  std::string_view integer_code = {};
  OnIntegers on_integers = nullptr;
  /// The same code on the bits of u64, the one type that i64 does not hold.
  OnIntegers on_unsigned = nullptr;
  /// Whether integers that go that way lose the result's fraction. Otherwise it is rounded to the nearest.
  bool truncates = false;

  OnIntegers on(DataType type) const { return type == DataType::u64 ? on_unsigned : on_integers; }
};

/// The OpenCL type in which kernels compare and compute elements of `type`.
constexpr std::string_view number_type(DataType type) {
  return is_floating(type) ? "float" : type == DataType::u64 ? "ulong" : "long";
}

std::span<const Operation> operations();

/// Null if there is none. Case is ignored.
const Operation* find_operation(std::string_view name);

/// For names that are known to exist.
const Operation& operation(std::string_view name);

}  // namespace nibble::selector
