#pragma once

#include "graph/exec/network.hpp"

namespace nibble::graph {

/// Runs a Loop for one request. Its body is a network on the same queue, so every turn after the first is a replay.
class LoopRunner {
 public:
  LoopRunner(const Node& loop, Network& outer);

  /// Queues all turns.
  void run(const Task& task);
  /// For a node that has one of its results as its source. The buffer stays at one address.
  Placed result(const Needs& wanted);

  /// Null if the last `run` took no turn.
  Network* last_turn() { return turns_ > 0 ? &body_ : nullptr; }

 private:
  struct Stack {
    ocl::Buffer buffer;
    Shape entry;
  };

  void begin(const Task& task);
  void take_turn();
  /// `expected` is how many turns to make room for.
  void collect(std::int64_t expected);

  const Node& node_;
  bool has_condition_;
  Network body_;
  std::vector<Stack> stacks_;
  std::int64_t turns_ = 0;
};

}  // namespace nibble::graph
