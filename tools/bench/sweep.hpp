#pragma once

#include "tools/bench/rig.hpp"

namespace nibble::bench {

struct Measurement {
  std::string kernel;
  selector::Knobs knobs;
  double microseconds;
  double error;
};

/// Checks and times what the selector chooses. It fails if the error is above the kernel's tolerance, or `allowed` if
/// that is given.
Measurement measure(Rig& rig, const selector::Selection& selection, std::optional<double> allowed = {});

/// The same for every setting of every kernel that ranks within `ranks` priorities of the winner, the fastest first.
std::vector<Measurement> sweep(Rig& rig, const ocl::Runtime& runtime, const selector::Selection& selection, int ranks,
                               std::optional<double> allowed = {});

}  // namespace nibble::bench
