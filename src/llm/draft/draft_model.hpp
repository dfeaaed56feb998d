#pragma once

#include "src/llm/draft/drafter.hpp"

namespace nibble::llm {

/// Drafts with a small model, for one with logits of so many tokens. It fails if they cannot have one tokenizer.
std::unique_ptr<Drafter> make_draft_model(const CompiledModel& model, std::int64_t vocabulary);

}  // namespace nibble::llm
