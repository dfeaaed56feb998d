#pragma once

#include "tests/support/support.hpp"

namespace nibble::test {

/// On an H200 without the persistent decoder, a token takes at most twelve launches a layer, and the weights at most
/// 1.3 times their files.
void expect_lean_layers(const fs::path& folder);

}  // namespace nibble::test
