#pragma once

#include "kernel_selector/decoder/decoder.hpp"

namespace nibble::selector {

/// What the list needs to know of a node of the region. cl_kernels/decoder/stages.h has the terms.
struct Stage {
  enum Type : std::uint8_t { product, attention, norm, eltwise, routing, combine };

  Type type = product;
  std::size_t kind = 0;
  std::int64_t jobs = 0;
  /// The floats of its two outputs, and those that its jobs pass to each other.
  std::array<std::int64_t, 2> output_words = {};
  std::int64_t partial_words = 0;
};

/// No work-group starts a stage before all have finished the one that lies so many back.
inline constexpr std::size_t stage_lag = 4;
inline constexpr std::int64_t roll_words = 32;

/// The stages as decoder_begin.cl reads them, with a place in the exchange for each result.
struct StageList {
  std::vector<std::uint32_t> words;
  /// The region's inputs whose addresses it needs.
  std::vector<std::uint32_t> inputs;
  std::int64_t exchange_words = 0;
};

StageList list_stages(const Decoder& region, const std::vector<Stage>& stages, std::int64_t compute_units);

}  // namespace nibble::selector
