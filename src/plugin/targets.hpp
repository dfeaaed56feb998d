#pragma once

#include "graph/exec/program.hpp"
#include "nibble/explanation.hpp"

/// From the text that names a model's devices to a program that is cut among them.
namespace nibble {

/// One entry of a list such as "GPU:6G,CPU".
struct NamedTarget {
  /// The device's id, or the path of its description.
  std::string name;
  /// Null for a description.
  ocl::Device* device;
  graph::Target target;
};

/// The fastest first. `options` must have their defaults filled in.
std::vector<NamedTarget> find_targets(const std::string& list, const Options& options, bool takes_descriptions = false);

ocl::Runtimes open_runtimes(std::span<const NamedTarget> targets, const Options& options);

/// Drops the targets that get no layer. `read` is then called again.
std::shared_ptr<graph::Program> compile_for(std::vector<NamedTarget>& targets, const Options& options,
                                            const std::function<graph::Graph()>& read);

/// Says what the weights need, if a device has no room for its share.
std::optional<SlowPath> find_shortage(const graph::Program& program, std::span<const NamedTarget> targets);

}  // namespace nibble
