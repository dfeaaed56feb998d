#pragma once

#include "graph/exec/region.hpp"
#include "graph/kv/kv_layout.hpp"
#include "graph/ocl/runtime.hpp"

namespace nibble::graph {

/// A device that may hold a part of a model.
struct Target {
  selector::DeviceCaps caps;
  /// By other models.
  std::int64_t used_bytes = 0;
  /// The user's limit, in bytes.
  std::optional<std::int64_t> most_weights = {};
  /// For a device that holds only a share of each layer: takes the rest out of the graph, after all other passes.
  std::function<void(Graph&)> keep_share = {};

  std::int64_t free_bytes() const { return std::max<std::int64_t>(caps.global_memory - used_bytes, 0); }
};

/// A model after all passes, for one kind of device or cut into parts for several. It needs no device, and does not
/// change.
class Program {
 public:
  /// `options` must have their defaults filled in.
  /// A loop's body is all in its loop's part.
  Program(Graph graph, std::vector<Target> targets, Options options, std::optional<std::size_t> body_in = {});
  Program(Graph graph, selector::DeviceCaps device, Options options)
      : Program(std::move(graph), std::vector{Target{std::move(device)}}, std::move(options)) {}
  Program(const Program&) = delete;
  Program& operator=(const Program&) = delete;

  const Graph& graph() const { return graph_; }
  const std::vector<Node*>& nodes() const { return nodes_; }
  std::size_t parts() const { return targets_.size(); }
  /// The one that has the inputs.
  std::size_t first_part() const { return body_in_.value_or(0); }
  const selector::DeviceCaps& device(std::size_t part = 0) const { return targets_[part].caps; }
  /// Of all parts, for reports.
  std::string device_names() const;
  const Options& options() const { return options_; }
  const Placement& placement(const Node& node) const { return placements_[node.index]; }

  const KvLayout& kv() const { return kv_; }
  /// The inputs that the model declares, without the preset ones behind them.
  std::span<const Port> declared_inputs() const;
  std::size_t input_of(const Node& parameter) const { return input_of_.at(&parameter); }
  /// Whether an inference's shapes follow from what the host has before it starts.
  bool can_replay() const { return can_replay_; }

  std::shared_ptr<const Program> body(const Node& loop) const { return bodies_.at(&loop); }

  /// Null unless the node is part of one.
  const Region* region_of(const Node& node) const { return region_of_[node.index]; }
  /// Whether the options name the node for dumps of its outputs.
  bool is_dumped(const Node& node) const;

  /// Whether the node may launch kernels.
  bool has_kernels(const Node& node) const;
  /// Among the node's own kernels; `offer_regions` adds those that serve it together with others.
  selector::Selection select(const Node& node, Operands in, const Shape& out) const;
  /// With the kernels that are forced on any of the nodes.
  SelectionContext context_for(std::span<const Node* const> nodes) const;

  /// Puts the weights and constants on the device. A Network needs this done.
  void load(const ocl::Runtimes& runtimes);
  const ocl::Runtimes& runtimes() const { return runtimes_; }
  const std::shared_ptr<const ocl::Runtime>& runtime(std::size_t part = 0) const { return runtimes_[part]; }
  const ocl::Buffer& constant(const Node& node) const { return constants_[node.index]; }
  /// Of one part, or of all. It needs no `load`.
  std::int64_t weight_bytes(std::optional<std::size_t> part = {}) const;

  /// Narrows the declared shapes of inputs, by name, to show what would be selected for them. Not for running.
  void assume_shapes(const std::map<std::string, Shape>& shapes);

 private:
  void parse_forced_kernels();
  void rewrite();
  void compile_bodies();
  void load(std::size_t part);
  bool runs_kernels_for(const std::string& name) const;

  Graph graph_;
  std::vector<Node*> nodes_;
  std::vector<Target> targets_;
  std::optional<std::size_t> body_in_;
  Options options_;
  std::vector<selector::Tuning> tunings_;
  std::vector<std::string> forced_everywhere_;
  std::multimap<std::string, std::string> forced_by_node_;
  KvLayout kv_;
  std::map<const Node*, std::size_t> input_of_;
  std::vector<Placement> placements_;
  bool can_replay_ = true;
  std::vector<Region> regions_;
  std::vector<const Region*> region_of_;
  std::map<const Node*, std::shared_ptr<Program>> bodies_;
  ocl::Runtimes runtimes_;
  std::vector<ocl::Buffer> constants_;
};

/// The position of the input or output with that name, or a failure that lists the names.
std::size_t find_port(std::span<const Port> ports, std::string_view name, std::string_view what);

/// Where a device's tuning results are kept; empty without a cache folder.
std::filesystem::path tuning_path(const selector::DeviceCaps& device, const Options& options);
selector::Tuning load_tuning(const selector::DeviceCaps& device, const Options& options);

}  // namespace nibble::graph
