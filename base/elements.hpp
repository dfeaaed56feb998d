#pragma once

#include "nibble/tensor.hpp"

/// Neither of Tensor's accessors holds every element: `get_float` rounds large integers, and `get_integer` gives a u64
/// of 2^63 or more as its bits, which read as a negative number.
namespace nibble {

/// Whether the type only serves to store weights, so that nothing computes in it.
constexpr bool is_packed(DataType type) {
  return bit_width(type) < 8 || type == DataType::f8e8m0 || type == DataType::f8e4m3;
}

/// A long double holds every value of every type.
inline long double exact_element(const Tensor& tensor, std::size_t index) {
  const DataType type = tensor.get_element_type();
  if (is_floating(type)) return tensor.get_float(index);
  const std::int64_t bits = tensor.get_integer(index);
  return type == DataType::u64 ? static_cast<long double>(static_cast<std::uint64_t>(bits)) : bits;
}

/// As Convert does it: fractions are dropped, and integers wrap.
inline void convert_element(const Tensor& from, std::size_t from_index, Tensor& to, std::size_t to_index) {
  if (!is_floating(from.get_element_type()) && !is_floating(to.get_element_type()))
    return to.set_integer(to_index, from.get_integer(from_index));
  const long double value = exact_element(from, from_index);
  to.set_float(to_index,
               to.get_element_type() == DataType::f32 ? static_cast<float>(value) : static_cast<double>(value));
}

}  // namespace nibble
