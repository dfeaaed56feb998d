#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "nibble/shape.hpp"

namespace nibble {

struct CandidateReport {
  std::string kernel;
  /// 1 is the best; 0 if the kernel refused.
  int priority = 0;
  /// Why it does not run; empty for the one that does.
  std::string rejected;
};

/// What the kernel selector chose for one node.
struct NodeReport {
  std::string name;
  std::string primitive;
  /// What was fused into it, and its weights' format.
  std::string details;
  Shape shape;
  /// The positions, in the same list, of the nodes whose results it reads.
  std::vector<std::size_t> inputs;
  std::string kernel;
  /// Empty for a node without weights.
  std::string weights_layout;
  /// The kernel's tunable parameters, and its launches. Both need known shapes.
  std::string knobs;
  std::int64_t launches = 0;
  std::vector<CandidateReport> candidates;
};

/// The nodes that run kernels, in order.
struct Explanation {
  std::string device;
  std::vector<NodeReport> nodes;
  /// For a language model: whether an Engine's requests share steps or take turns, and why.
  std::string batching = {};

  std::string to_table() const;
  /// The format of Options::dump_selection, with one inference.
  std::string to_json() const;
  std::string to_dot() const;
};

/// One node's part in the last inference.
struct ProfilingInfo {
  std::string node_name;
  std::string primitive;
  std::string kernel;
  /// What it must read and write.
  std::int64_t bytes = 0;
  std::int64_t launches = 0;
  /// On the device's clock, from the inference's first launch. Both are 0 without Options::profiling.
  double start_us = 0;
  double duration_us = 0;
};

}  // namespace nibble
