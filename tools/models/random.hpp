#pragma once

#include <cstdint>
#include <span>

#include "nibble/tensor.hpp"

namespace nibble::models {

/// Seeded numbers that are the same on every platform, and quick enough for gigabytes.
class Random {
 public:
  explicit Random(std::uint64_t seed) : state_(seed) {}

  /// SplitMix64.
  std::uint64_t bits() {
    std::uint64_t x = state_ += step;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9U;
    x = (x ^ x >> 27) * 0x94d049bb133111ebU;
    return x ^ x >> 31;
  }
  /// From `low` up to and including `high`.
  std::int64_t integer(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(bits() % static_cast<std::uint64_t>(high - low + 1));
  }
  double uniform(double low, double high) {
    return low + (high - low) * static_cast<double>(static_cast<std::int64_t>(bits() >> 11)) * 0x1p-53;
  }

  void fill(std::span<std::byte> bytes);
  /// Goes on as if it had filled so many bytes.
  void skip(std::size_t bytes) { state_ += step * (bytes / 8 + bytes % 8); }
  /// Sets the elements from `first` up to `end`, as `tensor` does.
  void fill(Tensor& tensor, std::size_t first, std::size_t end, double low, double high);
  /// A large tensor's stretches of this many elements each have a generator of their own, so threads can share it.
  static constexpr std::size_t stretch = 1 << 20;
  static Random for_stretch(std::uint64_t seed, std::size_t number) { return Random(Random(seed + number).bits()); }
  /// Any bit pattern.
  Tensor codes(DataType type, const Shape& shape);
  /// Uniform values; for an integer type, from `low` up to and including `high`.
  Tensor tensor(DataType type, const Shape& shape, double low = -1, double high = 1);

 private:
  static constexpr std::uint64_t step = 0x9e3779b97f4a7c15U;

  std::uint64_t state_;
};

}  // namespace nibble::models
