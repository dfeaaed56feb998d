#pragma once

#include "kernel_selector/decoder/decoder.hpp"

namespace nibble::selector {

/// Names the first node of the region that cannot be a stage of the persistent decoder, and why; empty if all can.
std::string stage_refusal(const Decoder& region, const DeviceCaps& device);

}  // namespace nibble::selector
