#pragma once

#include <deque>
#include <map>

#include "graph/exec/command.hpp"
#include "graph/exec/program.hpp"
#include "graph/primitives/remote_experts.hpp"

namespace nibble::ranks {

/// Runs this rank's share of a layer's experts on whatever rows arrive. Their number changes from round to round, so it
/// is no part of a network's recording. The commands for each bucket of rows are kept here, and share their buffers.
class OwnExperts {
 public:
  /// The program is loaded, and outlasts every call.
  OwnExperts(const graph::Program& program, ocl::Stream& stream);

  const graph::RemoteExperts& layer(std::int64_t layer) const;
  /// The device's memory for their weights and biases.
  std::int64_t byte_size() const;

  /// Makes room for so many rows, and gives the buffer that they go into.
  const ocl::Buffer& prepare(std::int64_t layer, std::int64_t rows);
  /// After that: queues the products, with one of this rank's experts for each row, and gives their results.
  const ocl::Buffer& run(std::int64_t layer, std::span<const std::int32_t> experts);

 private:
  struct Products {
    std::vector<std::pair<ocl::Buffer*, std::size_t>> needs;
    std::vector<graph::Command> commands;
  };

  Products bind(const graph::Node& node, std::int64_t rows);

  const graph::Program& program_;
  graph::Launcher launcher_;
  std::map<std::int64_t, const graph::Node*> nodes_;
  /// The rows that arrive, and then each step's output.
  std::deque<ocl::Buffer> rows_;
  std::deque<ocl::Buffer> scratch_;
  ocl::Buffer experts_;
  /// By layer and rows.
  std::map<std::pair<std::int64_t, std::int64_t>, Products> bound_;
};

}  // namespace nibble::ranks
