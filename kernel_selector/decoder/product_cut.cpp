#include "kernel_selector/decoder/product_cut.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "base/arithmetic.hpp"

namespace nibble::selector {
namespace {

/// An item waits for the sums of all splits at once.
constexpr std::int64_t most_splits = 16;
constexpr std::int64_t most_round_tiles = 4;
/// The vectors of x that a lane loads at once.
constexpr std::int64_t most_in_flight = 16;

std::int64_t band_tiles(const WeightsFormat& weights) { return weights.tile() / 16; }
std::int64_t tile_count(const WeightsFormat& weights) { return weights.expert_stride() / 16; }
std::int64_t entry_bytes(std::optional<DataType> type) { return type ? bit_width(*type) / 8 : 0; }

/// Everything about K: the ranges, the turns and the pieces, and what a lane then holds of x.
void cut_columns(ProductCut& cut, const FullyConnected& fc, std::int64_t splits, const CutLimits& limits) {
  const WeightsFormat& weights = fc.weights;
  cut.fixed = takes_fixed_point(weights);
  cut.span = cut.fixed ? weights.span(128) : 64;
  const std::int64_t step = std::max<std::int64_t>(cut.span, 64);
  cut.range = round_up(ceil_div(weights.k, splits), step);
  cut.splits = ceil_div(weights.k, cut.range);
  // A round may be a quarter larger than it should, which often saves a turn.
  const std::int64_t band_bytes = cut.range * 2 * bit_width(weights.type) * band_tiles(weights);
  const std::int64_t turns = ceil_div(band_bytes, limits.round_bytes * 5 / 4);
  cut.piece = round_up(ceil_div(cut.range, decoder_warps * turns), step);
  cut.turns = ceil_div(cut.range, decoder_warps * cut.piece);

  const std::int64_t spans_of_set = fc.rows > 2 ? 1 : 4 / fc.rows;
  const std::int64_t units_of_span = cut.span / 32;
  cut.parts = cut.turns * ceil_div(cut.piece, spans_of_set * cut.span) * ceil_div(fc.rows, 4);
  cut.vectors = cut.parts * units_of_span;
  cut.digits = cut.vectors * spans_of_set;
  // Those that a lane has kept already leave it fewer registers for the next.
  const std::int64_t most = cut.vectors > most_in_flight ? most_in_flight / 2 : most_in_flight;
  cut.in_flight = round_up(ceil_div(cut.vectors, ceil_div(cut.vectors, most)), units_of_span);
}

/// Everything about N.
void cut_tiles(ProductCut& cut, const DecoderProduct& product, const CutLimits& limits) {
  const WeightsFormat& weights = product.fc.weights;
  const std::int64_t band = band_tiles(weights);
  const std::int64_t sharers = std::max<std::int64_t>(1, limits.compute_units / (product.copies * cut.splits));
  cut.job_tiles = round_up(ceil_div(tile_count(weights), sharers), band);
  cut.jobs = product.copies * cut.splits * ceil_div(tile_count(weights), cut.job_tiles);

  // Each pass of each tile of a batch has a warp to finish it.
  const std::int64_t most_batch_tiles = decoder_warps / ceil_div(product.fc.rows, 4);
  cut.round_columns = std::min(decoder_warps * cut.piece, cut.range);
  const std::int64_t tile_bytes = 2 * bit_width(weights.type) * cut.round_columns;
  const std::int64_t most_bands =
      std::max<std::int64_t>(1, std::min({limits.round_bytes / tile_bytes, most_round_tiles, most_batch_tiles}) / band);
  cut.round_tiles = band * ceil_div(cut.job_tiles / band, ceil_div(cut.job_tiles / band, most_bands));
  cut.batch_tiles =
      std::min(round_up(cut.job_tiles, cut.round_tiles), most_batch_tiles / cut.round_tiles * cut.round_tiles);

  const std::int64_t stretch = decoder_warps * cut.piece;
  const bool whole_groups = stretch % weights.group == 0 && cut.range % weights.group == 0;
  cut.round_groups = std::min(weights.groups(), cut.round_columns / weights.group + (whole_groups ? 0 : 2));
  const std::int64_t entries = 16 * cut.round_tiles * cut.round_groups;
  cut.round_scales_at = cut.round_tiles * tile_bytes;
  cut.round_zeros_at = cut.round_scales_at + round_up(entries * entry_bytes(weights.scale_type), 128);
  cut.round_bytes = cut.round_zeros_at + round_up(entries * entry_bytes(weights.zero_type), 128);
  cut.slack = cut.fixed ? std::max<std::int64_t>(0, (stretch - cut.round_columns) * 2 * bit_width(weights.type) * band -
                                                        (cut.round_bytes - cut.round_scales_at))
                        : 0;
}

/// Whether a lane's part of x leaves it registers to load and multiply with.
bool fits_registers(const ProductCut& cut, const FullyConnected& fc) {
  const std::int64_t passes = ceil_div(fc.rows, 4);
  const std::int64_t kept = cut.fixed ? 2 * (passes * cut.turns * cut.piece / 32 + cut.parts) : 4 * cut.vectors;
  return kept <= (passes == 1 ? 140 : 112);
}

/// The time of a product beyond that of reading its weights, in bytes that a compute unit could read meanwhile.
std::int64_t cost(const ProductCut& cut, const FullyConnected& fc, const CutLimits& limits) {
  // A compute unit can go about twice as fast as its share of memory's speed, so an uneven share counts half.
  // Several rows are limited by arithmetic, and take as long as if every warp's piece were whole.
  const std::int64_t columns = fc.rows > 2 ? cut.turns * decoder_warps * cut.piece : cut.range;
  const std::int64_t weight_bytes = cut.job_tiles * columns * bit_width(fc.weights.type);
  const std::int64_t x_bytes = 4 * fc.rows * cut.range;
  const std::int64_t partial_bytes = cut.splits > 1 ? 2 * cut.job_tiles * 8 * fc.rows * 16 : 0;
  const std::int64_t waves = ceil_div(cut.jobs, limits.compute_units);
  return waves * (weight_bytes + x_bytes + partial_bytes) + (cut.splits > 1 ? limits.exchange_bytes : 0);
}

int codes_of(DataType type) {
  constexpr std::array others{DataType::nf4, DataType::f16,    DataType::bf16,
                              DataType::f32, DataType::f4e2m1, DataType::f8e4m3};
  return !is_floating(type) ? 0 : 1 + static_cast<int>(std::ranges::find(others, type) - others.begin());
}

}  // namespace

std::optional<DecoderProduct> product_of(const Decoder::Params& params) {
  if (const auto* fc = std::get_if<FullyConnected>(&params)) return DecoderProduct{*fc};
  const auto* product = std::get_if<ExpertProduct>(&params);
  if (product == nullptr) return std::nullopt;
  return DecoderProduct{product->each, product->rows, product->routed};
}

std::string product_refusal(const FullyConnected& fc) {
  const WeightsFormat& weights = fc.weights;
  if (fc.precision == Precision::f32) return "it narrows its operands, and the precision is f32";
  if (weights.layout == Layout::oi || weights.tile() > 32)
    return fmt::format("it cannot read weights in {}", to_string(weights.layout));
  if (weights.k % 32 != 0 || weights.k > 65536)
    return fmt::format("it takes rows of a multiple of 32 elements, up to 65536, not {}", weights.key());
  if (weights.span(16) != 16) return fmt::format("the group size {} is not a multiple of 16", weights.group);
  if (weights.n > 1 << 22) return fmt::format("{} has too many outputs", weights.key());
  return {};
}

bool takes_fixed_point(const WeightsFormat& weights) {
  return unpacks_by_bits(weights.type) && weights.type != DataType::f8e4m3 && weights.span(128) >= 32;
}

ProductCut cut_product(const DecoderProduct& product, const CutLimits& limits) {
  ProductCut best{};
  bool found = false;
  for (std::int64_t splits = 1; splits <= most_splits || !found; ++splits) {
    ProductCut cut{};
    cut_columns(cut, product.fc, splits, limits);
    cut_tiles(cut, product, limits);
    if (!fits_registers(cut, product.fc) || (found && cost(cut, product.fc, limits) >= cost(best, product.fc, limits)))
      continue;
    best = cut, found = true;
  }
  return best;
}

std::string matrix_text(const DecoderProduct& product, const ProductCut& cut) {
  const FullyConnected& fc = product.fc;
  const WeightsFormat& w = fc.weights;
  const auto list = [](std::initializer_list<std::int64_t> numbers) {
    return fmt::format("{}", fmt::join(numbers, ", "));
  };
  return fmt::format(
      "{{{}, {}, {}, {}, {}}}",
      list({w.n, w.k, tile_count(w), w.columns(), w.group, w.groups(), codes_of(w.type), bit_width(w.type),
            w.code_bias(), entry_bytes(w.scale_type), entry_bytes(w.zero_type),
            w.layout == Layout::mma ? 0 : band_tiles(w), w.rows() / 16, w.scales_at(), w.zeros_at()}),
      float_literal(w.zero), float_literal(fc.prologue.norm_epsilon.value_or(-1)),
      fc.epilogue.clamp.value_or(GateClamp{0, 0}).arguments(),
      list({fc.epilogue.gated ? 1 : 0, fc.rows, product.copies, product.copies_of_row, cut.fixed ? 1 : 0, cut.span,
            cut.in_flight, cut.piece, cut.turns, cut.range, cut.splits, cut.job_tiles, cut.round_tiles, cut.batch_tiles,
            cut.round_columns, cut.round_groups, cut.round_scales_at, cut.round_zeros_at, cut.round_bytes}));
}

}  // namespace nibble::selector
