#pragma once

#include "nibble/engine.hpp"

namespace nibble::llm {

/// Each fails, with the cause, on what a model with logits of this width cannot take.
void check_request(std::span<const std::int64_t> prompt, const GenerationOptions& options, std::int64_t vocabulary);
void check_mask(TokenMask mask, std::int64_t vocabulary);

}  // namespace nibble::llm
