#pragma once

#include "nibble/explanation.hpp"

namespace nibble {

/// The value of the key "summary" in Explanation::to_json.
std::string summary_json(const Explanation& explanation);

/// Such as "1.5 GB".
std::string size_text(double bytes);

}  // namespace nibble
