#pragma once

#include "kernel_selector/decoder/product_cut.hpp"
#include "kernel_selector/decoder/stage_list.hpp"

namespace nibble::selector {

/// The stages of a region that the persistent decoder accepts, and the constants that their code is built with.
struct StageKinds {
  std::vector<Stage> stages;
  Defines defines;
  std::int64_t product_kinds = 0;
  /// Of local memory: what the stages need besides the ring, the largest round, and what may be read past the ring.
  std::int64_t local_bytes = 0, round_bytes = 0, slack = 0;
};

StageKinds find_stage_kinds(const Decoder& region, const CutLimits& limits);

}  // namespace nibble::selector
