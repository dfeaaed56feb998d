#pragma once

#include "nibble/ranks.hpp"
#include "src/ranks/routes.hpp"

namespace nibble {

struct Dispatched::Routes {
  /// Among this process's dispatches, and so the same on every rank.
  std::int64_t number;
  /// A copy of the caller's, who may overwrite them before the combine.
  DeviceTensor experts;
  ranks::Departures departures;
  ranks::Arrivals arrivals;
};

}  // namespace nibble
