#pragma once

#include "nibble/explanation.hpp"

namespace nibble {

/// The value of the key "summary" in Explanation::to_json.
std::string summary_json(const Explanation& explanation);

}  // namespace nibble
