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
  /// The NAME of each `kernels/NAME.cl` under Options::dump_dir that it runs. They too need known shapes.
  std::vector<std::string> sources = {};
  /// What it must read and write. Only Core's explanations have it.
  std::int64_t bytes = 0;
  /// Its device, as a position in InferenceSummary::parts.
  std::size_t part = 0;
};

/// A step of an Engine with one request: one token decodes, and more are a prefill.
struct ExplainedStep {
  std::int64_t tokens = 1;
  /// The tokens that the KV cache holds already.
  std::int64_t past = 0;
};

/// Something that runs on a slower kernel, or in more launches, than the device allows.
struct SlowPath {
  std::string what, why;
  /// The option of the exporter or of Nibble that would change it; empty if there is none.
  std::string remedy;
  /// Empty if it concerns the whole model.
  std::vector<std::string> nodes = {};
};

/// One device's share of a model that is cut among several.
struct PartSummary {
  /// The id, or the path of the description; and the device's own name.
  std::string device, name, tier;
  /// A language model's head counts as a layer.
  std::int64_t layers = 0;
  std::int64_t weight_bytes = 0, kv_bytes_per_token = 0;
};

/// What Core's explanations know of the inference as a whole.
struct InferenceSummary {
  /// Its step or its input shapes, in words.
  std::string inference;
  std::string tier;
  /// Nodes whose shapes are not known have no launches or bytes, and a loop's body counts once.
  std::int64_t unplanned_nodes = 0;
  bool has_loops = false;
  std::int64_t weight_bytes = 0, kv_bytes_per_token = 0;
  /// The most intermediate results at one time; 0 unless all shapes are known.
  std::int64_t working_bytes = 0;
  std::vector<SlowPath> slow_paths;
  /// Empty unless the model is cut.
  std::vector<PartSummary> parts = {};
};

/// The nodes that run kernels, in order.
struct Explanation {
  std::string device;
  std::vector<NodeReport> nodes;
  /// For a language model: whether an Engine's requests share steps or take turns, and why.
  std::string batching = {};
  InferenceSummary summary = {};

  /// One screen: the totals, what is off the tuned path, and the nodes with those of one kind folded.
  std::string to_summary() const;
  /// Every node with all its candidates.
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
