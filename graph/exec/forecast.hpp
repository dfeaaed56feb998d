#pragma once

#include "graph/exec/recording.hpp"
#include "nibble/explanation.hpp"

/// What an inference would run, found without a device.
namespace nibble::graph {

/// One node that runs a kernel. Its task has no commands.
struct Foreseen {
  const Program* program;
  Task task;
  /// False while a shape is not known. The task's plan is then empty.
  bool planned;
  /// As in NodeReport.
  std::vector<std::size_t> inputs;
};

/// In order, with a loop's nodes once in its place.
using Forecast = std::vector<Foreseen>;

/// An inference's inputs, as far as shapes depend on them.
struct Assumptions {
  /// For each of the graph's inputs, the preset ones included. A value may be empty.
  std::vector<Shape> shapes;
  std::vector<Tensor> values;
  /// As in KvContext.
  std::int64_t batch = 0, length = 0;
  /// Of the plain variables that have a value.
  std::map<std::size_t, Shape> variables = {};
};

/// From what the graph knows before inference.
Forecast forecast(const Program& program);

/// As a Recorder would find it. None if a shape depends on elements that are not given. It updates the variables.
std::optional<Forecast> forecast(const Program& program, Assumptions& assumptions);

std::vector<const Task*> tasks_of(const Forecast& forecast);
std::vector<NodeReport> report_nodes(const Forecast& forecast);

}  // namespace nibble::graph
