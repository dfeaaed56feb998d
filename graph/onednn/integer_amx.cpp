// The integer product on Intel's AMX, which multiplies tiles of bytes. x's 16 bits take two products, one for the high
// bytes and one for the low, so the sums are exactly those of the other instruction sets.
//
// A block is two tiles wide. The weights of a span are unpacked once for all its panels, and while the tile unit
// multiplies one panel, the vector units scale the sums of the one before.
#include "graph/onednn/integer_method.hpp"

#ifdef __x86_64__

#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <dnnl.hpp>

#include "base/arithmetic.hpp"

namespace nibble::onednn::integers {
namespace {

/// A tile of sums has so many rows, and as many outputs.
constexpr std::int64_t side = 16;
constexpr std::int64_t width = 2 * side;
constexpr std::int64_t most_block_rows = 11 * side;
constexpr std::int64_t tile_row_bytes = 64;
/// With a larger one, (code - zero point) would not fit in a byte.
constexpr std::int32_t largest_zero = 128;

using Words [[gnu::vector_size(64)]] = std::int32_t;
using Bytes [[gnu::vector_size(64)]] = std::int8_t;
using Floats [[gnu::vector_size(64)]] = float;

#define FOR_AMX gnu::target("avx512f,avx512bw,avx512vl,fma,amx-tile,amx-int8")

/// A panel's span is a matrix of the high bytes and then one of the low.
[[FOR_AMX]] void round_panel(const Operands& in, std::int64_t panel) {
  const std::int64_t k = in.format.k;
  const std::int64_t span = span_of(in.format);
  for (std::int64_t r = 0; r < side; ++r) {
    for (std::int64_t first = 0; first < k; first += span) {
      const float* __restrict x = in.x + std::min(panel * side + r, in.rows - 1) * k + first;
      const float factor = in.factors[(panel * k + first) / span * side + r] = factor_of(x, span);
      const float per_factor = 1 / factor;
      std::byte* __restrict high = in.rounded + 2 * (panel * k + first) * side + r * span;
      std::byte* __restrict low = high + side * span;
      for (std::int64_t i = 0; i < span; ++i) {
        const std::uint16_t rounded = round_to_16_bits(x[i] * per_factor);
        high[i] = static_cast<std::byte>(rounded >> 8);
        low[i] = static_cast<std::byte>(rounded);
      }
    }
  }
}

/// Tiles 0 to 3 are sums, 4 and 5 the bytes of x, and 6 and 7 weights, of `depth` columns.
[[FOR_AMX]] void configure_tiles(std::int64_t depth) {
  struct alignas(64) {
    std::array<std::uint8_t, 16> palette{1};
    std::array<std::uint16_t, 16> row_bytes{};
    std::array<std::uint8_t, 16> rows{};
  } shapes;
  for (std::size_t tile = 0; tile < 8; ++tile) {
    shapes.row_bytes[tile] = static_cast<std::uint16_t>(tile == 4 || tile == 5 ? depth : tile_row_bytes);
    shapes.rows[tile] = static_cast<std::uint8_t>(tile >= 6 ? depth / 4 : side);
  }
  // GCC does not tell its optimiser what memory the tile instructions touch.
  asm volatile("" ::"r"(&shapes) : "memory");
  _tile_loadconfig(&shapes);
}

[[FOR_AMX]] Words widen(const std::byte* bytes) {
  return Words(_mm512_maskz_cvtepu8_epi32(0xffff, _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes))));
}

/// One span of a tile's outputs.
struct Unpacked {
  /// Four columns in each word.
  std::array<Words, longest_span / 4> codes;
  Floats scales;
  /// What `codes` could not take of the zero points.
  Words excess;
};

/// Outputs past the matrix repeat others.
[[FOR_AMX]] void unpack(const Operands& in, std::int64_t first_n, std::int64_t first_k, Unpacked& to) {
  const selector::WeightsFormat& format = in.format;
  const std::int64_t tile = format.tile();
  const std::int64_t n = std::min(first_n, format.rows() - side);
  const std::int64_t entry = first_k / format.group * format.rows() + n;
  const std::byte* scales = in.weights + format.scales_at();
  to.scales =
      format.scale_type == DataType::f16
          ? _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(scales + 2 * entry)))
          : _mm512_loadu_ps(scales + 4 * entry);
  const Words zeros = format.zero_type ? widen(in.weights + format.zeros_at() + entry)
                                       : Words{} + static_cast<std::int32_t>(format.zero);
  to.excess = zeros > largest_zero ? zeros - largest_zero : Words{};
  const Words pair = (zeros - to.excess) * 0x101;
  const std::int32_t flip = format.code_bias() * 0x110011;
  const std::byte* codes = in.weights + (n / tile * format.columns() + first_k) / 2 * tile + n % tile;
  for (std::int64_t i = 0; i < span_of(format) / 4; ++i) {
    const Words four = (widen(codes + 2 * i * tile) | widen(codes + (2 * i + 1) * tile) << 16) ^ flip;
    to.codes[static_cast<std::size_t>(i)] = Words(Bytes((four | four << 4) & 0x0f0f0f0f) - Bytes(pair | pair << 16));
  }
}

/// Of the high and the low bytes, for each of the two tiles of outputs.
using PanelSums = std::array<std::array<Words, side>, 4>;

[[FOR_AMX]] void multiply_panel(const std::byte* x, const std::array<Unpacked, 2>& weights, std::int64_t span,
                                bool has_weights) {
  asm volatile("" ::"r"(&weights) : "memory");
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (std::int64_t k = 0; k < span; k += tile_row_bytes) {
    if (!has_weights) {
      _tile_loadd(6, weights[0].codes.data() + k / 4, tile_row_bytes);
      _tile_loadd(7, weights[1].codes.data() + k / 4, tile_row_bytes);
    }
    _tile_loadd(4, x + k, span);
    _tile_dpbssd(0, 4, 6);
    _tile_dpbssd(2, 4, 7);
    _tile_loadd(5, x + side * span + k, span);
    _tile_dpbusd(1, 5, 6);
    _tile_dpbusd(3, 5, 7);
  }
}

[[FOR_AMX]] void store_panel(PanelSums& sums) {
  _tile_stored(0, sums[0].data(), tile_row_bytes);
  _tile_stored(2, sums[2].data(), tile_row_bytes);
  _tile_stored(1, sums[1].data(), tile_row_bytes);
  _tile_stored(3, sums[3].data(), tile_row_bytes);
  asm volatile("" ::"r"(&sums) : "memory");
}

[[FOR_AMX]] void add_panel(const PanelSums& sums, const std::array<Unpacked, 2>& weights, const float* factors,
                           const std::byte* later, std::int64_t span, Floats* totals) {
  const std::array scales{weights[0].scales, weights[1].scales};
#pragma GCC unroll 32
  for (std::size_t i = 0; i < 2 * side; ++i) {
    // A tile's load is slow unless all its rows are in the first-level cache.
    __builtin_prefetch(later + static_cast<std::int64_t>(i) * span);
    if (span > tile_row_bytes) __builtin_prefetch(later + static_cast<std::int64_t>(i) * span + tile_row_bytes);
    const Words sum = sums[i % 2 * 2][i / 2] * 256 + sums[i % 2 * 2 + 1][i / 2];
    totals[i] += __builtin_convertvector(sum, Floats) * scales[i % 2] * factors[i / 2];
  }
}

/// No exporter writes such zero points, but the format has room for them.
[[FOR_AMX]] void subtract_excess(const Operands& in, Block block, std::int64_t first_k, const Unpacked& weights,
                                 Floats* totals) {
  if (_mm512_test_epi32_mask(__m512i(weights.excess), __m512i(weights.excess)) == 0) return;
  for (std::int64_t r = 0; r < block.rows; ++r) {
    const float* x = in.x + (block.first_row + r) * in.format.k + first_k;
    totals[2 * r] -= __builtin_convertvector(weights.excess, Floats) * weights.scales *
                     std::accumulate(x, x + span_of(in.format), 0.0F);
  }
}

/// A block's rows of y lie too far apart for the processor to foresee them, so each span asks for some of a panel's.
void prefetch_outputs(const Operands& in, Block block, std::int64_t panel, std::int64_t span_index,
                      std::int64_t spans) {
  for (std::int64_t r = panel * side + span_index; r < std::min(block.rows, (panel + 1) * side); r += spans) {
    for (const std::int64_t n : {block.first_n, std::min(block.first_n + width, in.format.n) - 1}) {
      const std::int64_t at = (block.first_row + r) * in.format.n + n;
      __builtin_prefetch(in.y + at, 0, 2);
      if (in.residual != nullptr) __builtin_prefetch(in.residual + at, 0, 2);
    }
  }
}

[[FOR_AMX, gnu::flatten]] void multiply(const Operands& in, Block block) {
  const std::int64_t span = span_of(in.format);
  const std::int64_t panels = ceil_div(block.rows, side);
  alignas(64) std::array<Unpacked, 2> weights;
  alignas(64) std::array<PanelSums, 2> sums;
  alignas(64) std::array<Floats, 2 * most_block_rows> totals;
  std::memset(totals.data(), 0, static_cast<std::size_t>(panels * side * width) * sizeof(float));
  configure_tiles(std::min(span, tile_row_bytes));
  const std::int64_t spans = in.format.k / span;
  // Where a panel's span starts in `factors`.
  const auto place = [&](std::int64_t p, std::int64_t s) { return ((block.first_row / side + p) * spans + s) * side; };
  for (std::int64_t s = 0; s < spans; ++s) {
    for (std::size_t t = 0; t < 2; ++t) {
      unpack(in, block.first_n + static_cast<std::int64_t>(t) * side, s * span, weights[t]);
      subtract_excess(in, block, s * span, weights[t], totals.data() + t);
    }
    for (std::int64_t p = 0; p <= panels; ++p) {
      const auto turn = static_cast<std::size_t>(p % 2);
      if (p < panels) {
        multiply_panel(in.rounded + 2 * span * place(p, s), weights, span, p > 0 && span <= tile_row_bytes);
        prefetch_outputs(in, block, p, s, spans);
      }
      if (p > 0) {
        const std::int64_t next =
            p + 1 < panels ? place(p + 1, s) : place(panels > 1 ? p + 1 - panels : 0, std::min(s + 1, spans - 1));
        add_panel(sums[1 - turn], weights, in.factors + place(p - 1, s), in.rounded + 2 * span * next, span,
                  totals.data() + 2 * side * (p - 1));
      }
      if (p < panels) store_panel(sums[turn]);
    }
  }
  _tile_release();
  store(in, block, reinterpret_cast<const float*>(totals.data()), width);
}

/// oneDNN's answer heeds ONEDNN_MAX_CPU_ISA. Linux gives a process the tile registers only on request.
bool may_use_amx() {
  constexpr auto amx = static_cast<unsigned>(dnnl::cpu_isa::avx512_core_amx);
  constexpr int request_permission = 0x1023;
  constexpr int tile_data = 18;
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & amx) == amx &&
         syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
}

}  // namespace

const Method* by_amx() {
  static const Method method{side, most_block_rows, width, round_panel, multiply};
  static const bool usable = may_use_amx();
  return usable ? &method : nullptr;
}

}  // namespace nibble::onednn::integers

#else

const nibble::onednn::integers::Method* nibble::onednn::integers::by_amx() { return nullptr; }

#endif
