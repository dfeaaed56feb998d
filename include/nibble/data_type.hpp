#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

namespace nibble {

/// Element types, spelled as in IR. The 4-bit ones pack the first element into the low nibble. The last three are
/// for weights only: mxfp4's codes, its scales, and the codes of the embedding and the head beside it.
enum class DataType : std::uint8_t {
  boolean,
  u4,
  i4,
  nf4,
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  u64,
  i64,
  f16,
  bf16,
  f32,
  f64,
  f4e2m1,
  f8e8m0,
  f8e4m3
};

namespace detail {

struct DataTypeInfo {
  std::string_view name;
  int bits;
};

inline constexpr std::array<DataTypeInfo, 19> data_types{{{"boolean", 8},
                                                          {"u4", 4},
                                                          {"i4", 4},
                                                          {"nf4", 4},
                                                          {"u8", 8},
                                                          {"i8", 8},
                                                          {"u16", 16},
                                                          {"i16", 16},
                                                          {"u32", 32},
                                                          {"i32", 32},
                                                          {"u64", 64},
                                                          {"i64", 64},
                                                          {"f16", 16},
                                                          {"bf16", 16},
                                                          {"f32", 32},
                                                          {"f64", 64},
                                                          {"f4e2m1", 4},
                                                          {"f8e8m0", 8},
                                                          {"f8e4m3", 8}}};

}  // namespace detail

constexpr std::string_view to_string(DataType type) { return detail::data_types[static_cast<std::size_t>(type)].name; }

constexpr int bit_width(DataType type) { return detail::data_types[static_cast<std::size_t>(type)].bits; }

constexpr bool is_floating(DataType type) { return type >= DataType::f16 || type == DataType::nf4; }

constexpr bool is_signed_integer(DataType type) {
  using enum DataType;
  return type == i4 || type == i8 || type == i16 || type == i32 || type == i64;
}

constexpr std::optional<DataType> parse_data_type(std::string_view name) {
  for (std::size_t i = 0; i < detail::data_types.size(); ++i) {
    if (detail::data_types[i].name == name) return static_cast<DataType>(i);
  }
  return std::nullopt;
}

}  // namespace nibble
