#include "nibble/tensor.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "base/fail.hpp"
#include "nibble/float16.hpp"

namespace nibble {
namespace {

constexpr std::array<float, 16> nf4_values{-1.0F,
                                           -0.6961928009986877F,
                                           -0.5250730514526367F,
                                           -0.39491748809814453F,
                                           -0.28444138169288635F,
                                           -0.18477343022823334F,
                                           -0.09105003625154495F,
                                           0.0F,
                                           0.07958029955625534F,
                                           0.16093020141124725F,
                                           0.24611230194568634F,
                                           0.33791524171829224F,
                                           0.44070982933044434F,
                                           0.5626170039176941F,
                                           0.7229568362236023F,
                                           1.0F};

/// The low three bits of an f4e2m1. The fourth is its sign.
constexpr std::array<double, 8> e2m1_magnitudes{0, 0.5, 1, 1.5, 2, 3, 4, 6};

/// To the nearest, and of two to the even code. The type has no infinity and no NaN.
std::int64_t to_e2m1(double value) {
  std::size_t code = 0;
  for (; code + 1 < e2m1_magnitudes.size(); ++code) {
    const double middle = (e2m1_magnitudes[code] + e2m1_magnitudes[code + 1]) / 2;
    if (std::abs(value) < middle || (std::abs(value) == middle && code % 2 == 0)) break;
  }
  return static_cast<std::int64_t>(code) + (std::signbit(value) ? 8 : 0);
}

/// The low seven bits of an f8e4m3, of which the largest is NaN. The eighth is its sign.
constexpr int e4m3_nan = 127;

double e4m3_magnitude(int code) {
  if (code == e4m3_nan) return std::numeric_limits<double>::quiet_NaN();
  return code < 8 ? std::ldexp(code, -9) : std::ldexp(8 + code % 8, code / 8 - 10);
}

/// To the nearest, and of two to the even code. The type has no infinity.
int to_e4m3(double value) {
  if (std::isnan(value)) return e4m3_nan;
  const double magnitude = std::min(std::abs(value), e4m3_magnitude(e4m3_nan - 1));
  const int exponent = std::ilogb(std::max(magnitude, 0x1p-6));
  const auto steps = static_cast<int>(std::rint(std::ldexp(magnitude, 3 - exponent)));
  return 8 * (exponent + 6) + steps + (std::signbit(value) ? 128 : 0);
}

/// An f8e8m0 is 2^(code - 127). It has no sign and no zero.
constexpr int e8m0_bias = 127, e8m0_nan = 255;

int to_e8m0(double value) {
  if (std::isnan(value)) return e8m0_nan;
  const double bounded = std::clamp(value, 0x1p-127, 0x1p127);
  const int exponent = std::ilogb(bounded);
  return exponent + e8m0_bias + (bounded >= std::ldexp(1.5, exponent) ? 1 : 0);
}

template <class T>
T read(const std::byte* data, std::size_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <class T, class From>
void write(std::byte* data, std::size_t index, From value) {
  const auto converted = static_cast<T>(value);
  std::memcpy(data + index * sizeof(T), &converted, sizeof(T));
}

int read_nibble(const std::byte* data, std::size_t index) {
  return read<std::uint8_t>(data, index / 2) >> (index % 2 * 4) & 15;
}

void write_nibble(std::byte* data, std::size_t index, std::int64_t value) {
  const std::size_t shift = index % 2 * 4;
  write<std::uint8_t>(data, index / 2, (read<std::uint8_t>(data, index / 2) & ~(15 << shift)) | (value & 15) << shift);
}

std::int64_t truncate(double value) {
  if (std::isnan(value)) return 0;
  if (value >= 0x1p63) return std::numeric_limits<std::int64_t>::max();
  return static_cast<std::int64_t>(std::max(value, -0x1p63));
}

void check_count(const Tensor& tensor, std::size_t count) {
  if (count != tensor.get_size()) fail("{} values do not fill shape {}", count, to_string(tensor.get_shape()));
}

}  // namespace

Tensor::Tensor(DataType type, Shape shape) : Tensor(type, std::move(shape), nullptr) {
  data_.reset(std::calloc(get_byte_size() + 1, 1), std::free);
  if (!data_) {
    throw OutOfMemory(
        fmt::format("out of host memory: {} {} needs {} bytes", to_string(type), to_string(shape_), get_byte_size()));
  }
}

Tensor::Tensor(DataType type, Shape shape, void* data, const std::shared_ptr<const void>& owner)
    : type_(type), shape_(std::move(shape)), data_(owner, data), valid_(true) {
  if (!is_static(shape_)) fail("a tensor cannot have shape {}", to_string(shape_));
  size_ = static_cast<std::size_t>(element_count(shape_));
}

Tensor Tensor::from_floats(DataType type, Shape shape, std::span<const double> values) {
  Tensor tensor(type, std::move(shape));
  check_count(tensor, values.size());
  for (std::size_t i = 0; i < values.size(); ++i) tensor.set_float(i, values[i]);
  return tensor;
}

Tensor Tensor::from_integers(DataType type, Shape shape, std::span<const std::int64_t> values) {
  Tensor tensor(type, std::move(shape));
  check_count(tensor, values.size());
  for (std::size_t i = 0; i < values.size(); ++i) tensor.set_integer(i, values[i]);
  return tensor;
}

double Tensor::get_float(std::size_t index) const {
  switch (type_) {
    case DataType::nf4: return nf4_values[static_cast<std::size_t>(read_nibble(data(), index))];
    case DataType::f4e2m1: {
      const auto code = static_cast<std::size_t>(read_nibble(data(), index));
      return code < 8 ? e2m1_magnitudes[code] : -e2m1_magnitudes[code - 8];
    }
    case DataType::f8e4m3: {
      const int code = read<std::uint8_t>(data(), index);
      return code < 128 ? e4m3_magnitude(code) : -e4m3_magnitude(code - 128);
    }
    case DataType::f8e8m0: {
      const int code = read<std::uint8_t>(data(), index);
      return code == e8m0_nan ? std::numeric_limits<double>::quiet_NaN() : std::ldexp(1.0, code - e8m0_bias);
    }
    case DataType::f16: return f16_to_float(read<std::uint16_t>(data(), index));
    case DataType::bf16: return bf16_to_float(read<std::uint16_t>(data(), index));
    case DataType::f32: return read<float>(data(), index);
    case DataType::f64: return read<double>(data(), index);
    case DataType::u64: return static_cast<double>(read<std::uint64_t>(data(), index));
    default: return static_cast<double>(get_integer(index));
  }
}

std::int64_t Tensor::get_integer(std::size_t index) const {
  switch (type_) {
    case DataType::boolean: return read<std::uint8_t>(data(), index) != 0 ? 1 : 0;
    case DataType::u4: return read_nibble(data(), index);
    case DataType::i4: return (read_nibble(data(), index) ^ 8) - 8;
    case DataType::u8: return read<std::uint8_t>(data(), index);
    case DataType::i8: return read<std::int8_t>(data(), index);
    case DataType::u16: return read<std::uint16_t>(data(), index);
    case DataType::i16: return read<std::int16_t>(data(), index);
    case DataType::u32: return read<std::uint32_t>(data(), index);
    case DataType::i32: return read<std::int32_t>(data(), index);
    case DataType::u64:
    case DataType::i64: return read<std::int64_t>(data(), index);
    default: return truncate(get_float(index));
  }
}

void Tensor::set_float(std::size_t index, double value) {
  switch (type_) {
    case DataType::boolean: return write<std::uint8_t>(data(), index, value != 0);
    case DataType::nf4: {
      const auto* nearest = std::ranges::min_element(nf4_values, {}, [&](float x) { return std::abs(x - value); });
      return write_nibble(data(), index, nearest - nf4_values.begin());
    }
    case DataType::f4e2m1: return write_nibble(data(), index, to_e2m1(value));
    case DataType::f8e4m3: return write<std::uint8_t>(data(), index, to_e4m3(value));
    case DataType::f8e8m0: return write<std::uint8_t>(data(), index, to_e8m0(value));
    case DataType::f16: return write<std::uint16_t>(data(), index, float_to_f16(static_cast<float>(value)));
    case DataType::bf16: return write<std::uint16_t>(data(), index, float_to_bf16(static_cast<float>(value)));
    case DataType::f32: return write<float>(data(), index, value);
    case DataType::f64: return write<double>(data(), index, value);
    case DataType::u64:
      if (value >= 0x1p64) return set_integer(index, -1);
      if (value >= 0x1p63) return write<std::uint64_t>(data(), index, value);
      [[fallthrough]];
    default: return set_integer(index, truncate(value));
  }
}

void Tensor::set_integer(std::size_t index, std::int64_t value) {
  if (type_ == DataType::f32) return write<float>(data(), index, value);  // By way of a double it would round twice.
  if (is_floating(type_) || type_ == DataType::boolean) return set_float(index, static_cast<double>(value));
  switch (bit_width(type_)) {
    case 4: return write_nibble(data(), index, value);
    case 8: return write<std::uint8_t>(data(), index, value);
    case 16: return write<std::uint16_t>(data(), index, value);
    case 32: return write<std::uint32_t>(data(), index, value);
    default: return write<std::int64_t>(data(), index, value);
  }
}

std::vector<double> Tensor::to_floats() const {
  std::vector<double> values(size_);
  for (std::size_t i = 0; i < size_; ++i) values[i] = get_float(i);
  return values;
}

std::vector<std::int64_t> Tensor::to_integers() const {
  std::vector<std::int64_t> values(size_);
  for (std::size_t i = 0; i < size_; ++i) values[i] = get_integer(i);
  return values;
}

Tensor Tensor::reshaped(Shape shape) const {
  Tensor result(type_, std::move(shape), data_.get(), data_);
  check_count(result, size_);
  return result;
}

Tensor Tensor::clone() const {
  Tensor copy(type_, shape_);
  if (size_ > 0) std::memcpy(copy.data(), data(), get_byte_size());
  return copy;
}

}  // namespace nibble
