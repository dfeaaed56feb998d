#include "graph/onednn/unpack.hpp"

#include <algorithm>
#include <cstring>

#ifdef __x86_64__
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("arch=x86-64-v3", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

namespace nibble::onednn {
namespace {

using enum DataType;

constexpr std::size_t lanes = 8;
/// Every osv tile is a multiple of this many outputs, which make one cache line as f32.
constexpr std::int64_t strip = 16;

using Floats [[gnu::vector_size(4 * lanes)]] = float;
using Words [[gnu::vector_size(4 * lanes)]] = std::int32_t;

// Vectors go by reference, since the way to pass them by value depends on the instruction set.
template <class T>
[[gnu::always_inline]] inline void load(const std::byte* from, std::int64_t at, Words& to) {
  const T* elements = reinterpret_cast<const T*>(from) + at;
  to = Words{elements[0], elements[1], elements[2], elements[3], elements[4], elements[5], elements[6], elements[7]};
}

/// Neighbouring elements of a type of 8 bits or more.
[[gnu::always_inline]] inline void read(DataType type, const std::byte* from, std::int64_t at, int flip, Floats& to) {
  Words bits;
  if (type == f32) {
    std::memcpy(&to, from + 4 * at, sizeof(to));
  } else if (type == bf16) {
    load<std::uint16_t>(from, at, bits);
    to = reinterpret_cast<Floats>(bits << 16);
  } else if (type == f16) {
    load<std::uint16_t>(from, at, bits);
    const Words rest = bits & 0x7fff;
    const Words normal = (rest << 13) + (112 << 23) + ((rest >= 0x7c00) & (112 << 23));
    const auto subnormal = reinterpret_cast<Words>(__builtin_convertvector(rest, Floats) * 0x1p-24F);
    to = reinterpret_cast<Floats>((rest < 0x400 ? subnormal : normal) | (bits ^ rest) << 16);
  } else if (type == f8e4m3) {
    load<std::uint8_t>(from, at, bits);
    const Words rest = bits & 0x7f;
    const auto subnormal = reinterpret_cast<Words>(__builtin_convertvector(rest, Floats) * 0x1p-9F);
    to = reinterpret_cast<Floats>((rest < 8 ? subnormal : (rest << 20) + (120 << 23)) | (bits ^ rest) << 24);
  } else {
    load<std::uint8_t>(from, at, bits);
    to = __builtin_convertvector(bits ^ flip, Floats);
  }
}

/// The low or the high codes of neighbouring bytes.
[[gnu::always_inline]] inline void read_nibbles(const std::byte* from, std::int64_t at, int shift, int flip,
                                                const double* table, Floats& to) {
  Words bits;
  load<std::uint8_t>(from, at, bits);
  bits = (bits >> shift & 15) ^ flip;
  to = __builtin_convertvector(bits, Floats);
  for (std::size_t i = 0; table != nullptr && i < lanes; ++i) to[i] = static_cast<float>(table[bits[i]]);
}

/// Outputs [n, n + strip) of the patch.
FOR_EACH_VECTOR_WIDTH void unpack_strip(const selector::WeightsFormat& format, const std::byte* weights, Patch patch,
                                        std::int64_t n, float* to) {
  static const std::vector<double> nf4_table = selector::code_values(nf4);
  static const std::vector<double> e2m1_table = selector::code_values(f4e2m1);
  const DataType type = format.type;
  const double* table = type == nf4 ? nf4_table.data() : type == f4e2m1 ? e2m1_table.data() : nullptr;
  const bool paired = bit_width(type) == 4;
  const std::int64_t tile = format.tile();
  const std::int64_t start = n / tile * tile * format.columns() / (paired ? 2 : 1) + n % tile;
  const int flip = format.code_bias();
  for (std::int64_t k = patch.first_k, end = k + patch.k; k < end;) {
    const std::int64_t group = k / format.group;
    Floats scales[2]{Floats{} + 1, Floats{} + 1};
    Floats zeros[2]{Floats{} + format.zero, Floats{} + format.zero};
    for (const std::int64_t half : {0, 1}) {
      const std::int64_t entry = group * format.rows() + n + half * strip / 2;
      if (format.scale_type) read(*format.scale_type, weights + format.scales_at(), entry, 0, scales[half]);
      if (format.zero_type) read(*format.zero_type, weights + format.zeros_at(), entry, 0, zeros[half]);
    }
    for (const std::int64_t stop = std::min(end, (group + 1) * format.group); k < stop; ++k, to += patch.n) {
#pragma GCC unroll 2
      for (std::int64_t half = 0; half < 2; ++half) {
        Floats values;
        if (paired) {
          read_nibbles(weights, start + (k >> 1) * tile + half * strip / 2, (k & 1) != 0 ? 4 : 0, flip, table, values);
        } else {
          read(type, weights, start + k * tile + half * strip / 2, flip, values);
        }
        values = (values - zeros[half]) * scales[half];
        std::memcpy(to + half * strip / 2, &values, sizeof(values));
      }
    }
  }
}

}  // namespace

void unpack(const selector::WeightsFormat& format, const std::byte* weights, const Patch& patch, float* to) {
  for (std::int64_t n = 0; n < patch.n; n += strip) unpack_strip(format, weights, patch, patch.first_n + n, to + n);
}

}  // namespace nibble::onednn
