#pragma once

#include "kernel_selector/decoder/decoder.hpp"

namespace nibble::selector {

/// Attention needs nearly all of a lane's registers, and then a compute unit holds eight warps. One of them is the
/// producer, which fetches the weights for these consumers.
inline constexpr std::int64_t decoder_warps = 7;

/// A product of the persistent decoder: `copies` of `fc`, each by its own expert if `copies_of_row` share a row of x.
struct DecoderProduct {
  FullyConnected fc;
  std::int64_t copies = 1, copies_of_row = 0;
};

/// None if the node is no product.
std::optional<DecoderProduct> product_of(const Decoder::Params& params);

/// Why the decoder cannot multiply by these weights; empty if it can.
std::string product_refusal(const FullyConnected& fc);

/// Whether it multiplies by them in fixed point, which is several times as quick as in tf32.
bool takes_fixed_point(const WeightsFormat& weights);

/// What a cut is held to.
struct CutLimits {
  std::int64_t compute_units;
  /// The codes of one round.
  std::int64_t round_bytes;
  /// What a compute unit could read in the time that one more exchange takes.
  std::int64_t exchange_bytes;
};

/// How a product is shared among work-groups and warps. cl_kernels/decoder/matrices.h has the terms.
struct ProductCut {
  bool fixed;
  std::int64_t span, in_flight, piece, turns, range, splits, job_tiles, round_tiles, batch_tiles;
  std::int64_t round_columns, round_groups, round_scales_at, round_zeros_at, round_bytes;
  /// The vectors of x that a lane loads, and the parts that they make (product_parts.h).
  std::int64_t vectors, parts;
  /// The B operands that a lane keeps of them in fixed point.
  std::int64_t digits;
  /// How far a piece may be read past the end of a round.
  std::int64_t slack;
  std::int64_t jobs;
};

ProductCut cut_product(const DecoderProduct& product, const CutLimits& limits);

/// The kernel's Matrix, as an initialiser.
std::string matrix_text(const DecoderProduct& product, const ProductCut& cut);

}  // namespace nibble::selector
