// The integer product on x86's vectors. Each thread takes a block of y that is a few vectors wide. It unpacks
// (code - zero point) for a patch of columns, which stays in the first-level cache while all the block's rows pass.
#include "graph/onednn/integer_method.hpp"

#ifdef __x86_64__

#include <immintrin.h>

#include <cstring>

#include "base/arithmetic.hpp"

namespace nibble::onednn::integers {
namespace {

/// The rows whose sums are in registers at once, and the most of a block.
constexpr std::int64_t panel_rows = 6;
constexpr std::int64_t most_block_rows = 44 * panel_rows;
constexpr std::int64_t patch_columns = longest_span;

/// Two neighbouring columns, the even one in the low half.
using Pair = std::int32_t;

// Vectors go by reference, since the way to pass them by value depends on the instruction set. A function without that
// set would also build a vector of equal elements piece by piece in memory, even if it is inlined into one with it.
struct Avx512 {
  static constexpr std::int64_t lanes = 16, vectors = 4;
  using Words [[gnu::vector_size(64)]] = std::int32_t;
  using Halves [[gnu::vector_size(64)]] = std::int16_t;
  using Floats [[gnu::vector_size(64)]] = float;

  [[gnu::target("avx512f,avx512vnni")]] static void add_products(Words& sums, Pair a, const Words& b) {
    sums = Words(_mm512_dpwssd_epi32(__m512i(sums), _mm512_set1_epi32(a), __m512i(b)));
  }
  [[gnu::target("avx512f")]] static void add_scaled(Floats& total, const Words& sums, const Floats& scales,
                                                    float factor) {
    total += __builtin_convertvector(sums, Floats) * scales * factor;
  }
  [[gnu::target("avx512f")]] static void fill(Words& to, std::int32_t value) { to = Words(_mm512_set1_epi32(value)); }
  [[gnu::target("avx512f")]] static void widen(Words& to, const std::byte* bytes) {
    to = Words(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
  }
  [[gnu::target("avx512f")]] static void widen_f16(Floats& to, const std::byte* bytes) {
    to = _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes)));
  }
};

struct Avx2 {
  static constexpr std::int64_t lanes = 8, vectors = 2;
  using Words [[gnu::vector_size(32)]] = std::int32_t;
  using Halves [[gnu::vector_size(32)]] = std::int16_t;
  using Floats [[gnu::vector_size(32)]] = float;

  [[gnu::target("avx2")]] static void add_products(Words& sums, Pair a, const Words& b) {
    sums += Words(_mm256_madd_epi16(_mm256_set1_epi32(a), __m256i(b)));
  }
  [[gnu::target("avx2,fma")]] static void add_scaled(Floats& total, const Words& sums, const Floats& scales,
                                                     float factor) {
    total += __builtin_convertvector(sums, Floats) * scales * factor;
  }
  [[gnu::target("avx2")]] static void fill(Words& to, std::int32_t value) { to = Words(_mm256_set1_epi32(value)); }
  [[gnu::target("avx2")]] static void widen(Words& to, const std::byte* bytes) {
    to = Words(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
  }
  [[gnu::target("f16c")]] static void widen_f16(Floats& to, const std::byte* bytes) {
    to = _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes)));
  }
};

/// A panel is [k / 2][panel_rows] pairs.
[[gnu::target("avx2,fma")]] void round_panel(const Operands& in, std::int64_t panel) {
  const std::int64_t k = in.format.k;
  const std::int64_t span = span_of(in.format);
  for (std::int64_t first = 0; first < k; first += span) {
    for (std::int64_t r = 0; r < panel_rows; ++r) {
      const float* x = in.x + std::min(panel * panel_rows + r, in.rows - 1) * k + first;
      const float factor = in.factors[(panel * k + first) / span * panel_rows + r] = factor_of(x, span);
      const float per_factor = 1 / factor;
      const auto rounded = [&](std::int64_t i) { return std::uint32_t{round_to_16_bits(x[i] * per_factor)}; };
      Pair* to = reinterpret_cast<Pair*>(in.rounded) + (panel * k + first) / 2 * panel_rows + r;
      for (std::int64_t i = 0; i < span / 2; ++i)
        to[i * panel_rows] = static_cast<Pair>(rounded(2 * i) | rounded(2 * i + 1) << 16);
    }
  }
}

template <class Isa>
struct Multiplier {
  using Words = typename Isa::Words;
  using Floats = typename Isa::Floats;
  static constexpr std::int64_t lanes = Isa::lanes, vectors = Isa::vectors, width = lanes * vectors;

  /// Unpacks one span of the block's outputs. Those past the matrix repeat others.
  void unpack(std::int64_t first_k, std::int64_t span, Words (*pairs)[vectors], Floats* scales) const {
    const std::int64_t tile = format.tile();
    Words flip;
    Isa::fill(flip, format.code_bias() * 0x11);
    for (std::int64_t v = 0; v < vectors; ++v) {
      const std::int64_t n = std::min(block.first_n + v * lanes, format.rows() - lanes);
      const std::int64_t entry = first_k / format.group * format.rows() + n;
      if (format.scale_type == DataType::f16) {
        Isa::widen_f16(scales[v], in.weights + format.scales_at() + 2 * entry);
      } else {
        std::memcpy(&scales[v], in.weights + format.scales_at() + 4 * entry, sizeof(Floats));
      }
      Words zeros;
      Isa::fill(zeros, static_cast<std::int32_t>(format.zero));
      if (format.zero_type) Isa::widen(zeros, in.weights + format.zeros_at() + entry);
      zeros |= zeros << 16;
      const std::byte* codes = in.weights + (n / tile * format.columns() + first_k) / 2 * tile + n % tile;
      for (std::int64_t i = 0; i < span / 2; ++i) {
        Words both;
        Isa::widen(both, codes + i * tile);
        both ^= flip;
        pairs[i][v] = Words(typename Isa::Halves((both | both << 12) & 0x000f000f) - typename Isa::Halves(zeros));
      }
    }
  }

  /// Adds one span's products to the sums of a panel.
  static void add_span(const Pair* x, const float* factors, const Words (*pairs)[vectors], const Floats* scales,
                       std::int64_t span, Floats (*totals)[vectors]) {
    Words sums[panel_rows][vectors] = {};
    for (std::int64_t i = 0; i < span / 2; ++i) {
#pragma GCC unroll 6
      for (std::int64_t r = 0; r < panel_rows; ++r) {
#pragma GCC unroll 4
        for (std::int64_t v = 0; v < vectors; ++v) Isa::add_products(sums[r][v], x[i * panel_rows + r], pairs[i][v]);
      }
    }
#pragma GCC unroll 6
    for (std::int64_t r = 0; r < panel_rows; ++r) {
#pragma GCC unroll 4
      for (std::int64_t v = 0; v < vectors; ++v) Isa::add_scaled(totals[r][v], sums[r][v], scales[v], factors[r]);
    }
  }

  void run() const {
    constexpr std::int64_t shortest_span = 16;
    const std::int64_t span = span_of(format);
    const std::int64_t panels = ceil_div(block.rows, panel_rows);
    alignas(64) Words pairs[patch_columns / 2][vectors];
    alignas(64) Floats scales[patch_columns / shortest_span][vectors];
    alignas(64) Floats totals[most_block_rows][vectors];
    std::memset(totals, 0, static_cast<std::size_t>(panels * panel_rows) * sizeof(totals[0]));
    for (std::int64_t first_k = 0; first_k < format.k; first_k += patch_columns) {
      const std::int64_t spans = std::min(patch_columns, format.k - first_k) / span;
      for (std::int64_t s = 0; s < spans; ++s) unpack(first_k + s * span, span, pairs + s * span / 2, scales[s]);
      for (std::int64_t p = 0; p < panels; ++p) {
        const std::int64_t at = (block.first_row / panel_rows + p) * format.k + first_k;
        const float* factors = in.factors + at / span * panel_rows;
        for (std::int64_t s = 0; s < spans; ++s) {
          add_span(reinterpret_cast<const Pair*>(in.rounded) + (at + s * span) / 2 * panel_rows,
                   factors + s * panel_rows, pairs + s * span / 2, scales[s], span, totals + p * panel_rows);
        }
      }
    }
    store(in, block, reinterpret_cast<const float*>(totals), width);
  }

  const selector::WeightsFormat& format;
  const Operands& in;
  Block block;
};

[[gnu::target("avx512f,avx512bw,avx512vnni"), gnu::flatten]] void multiply_by_avx512(const Operands& in, Block block) {
  Multiplier<Avx512>{in.format, in, block}.run();
}

[[gnu::target("avx2,fma,f16c"), gnu::flatten]] void multiply_by_avx2(const Operands& in, Block block) {
  Multiplier<Avx2>{in.format, in, block}.run();
}

}  // namespace

const Method* by_avx512() {
  static const Method method{panel_rows, most_block_rows, Multiplier<Avx512>::width, round_panel, multiply_by_avx512};
  return __builtin_cpu_supports("avx512vnni") ? &method : nullptr;
}

const Method* by_avx2() {
  static const Method method{panel_rows, most_block_rows, Multiplier<Avx2>::width, round_panel, multiply_by_avx2};
  return __builtin_cpu_supports("avx2") ? &method : nullptr;
}

}  // namespace nibble::onednn::integers

#else

const nibble::onednn::integers::Method* nibble::onednn::integers::by_avx512() { return nullptr; }
const nibble::onednn::integers::Method* nibble::onednn::integers::by_avx2() { return nullptr; }

#endif
