#pragma once

#include "graph/onednn/engine.hpp"

namespace nibble::onednn {

/// The call for a product that may narrow x; none unless this CPU multiplies 16-bit integers faster than floats.
std::optional<Call> prepare_in_integers(const selector::WeightsProduct& product, const Context& context);

}  // namespace nibble::onednn
