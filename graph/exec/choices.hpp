#pragma once

#include "graph/exec/program.hpp"

namespace nibble::graph {

/// The selector's answer for one node at one set of shapes.
struct Choice {
  selector::Selection selection;
  selector::Plan plan;
  /// The plan is known to build. Until then the winner may still give way.
  bool built = false;
  /// Of a region's second output.
  std::int64_t trace_bytes = 0;
};

/// Choices of one program, in the order of its nodes.
using NodeChoices = std::vector<std::pair<const Node*, std::shared_ptr<Choice>>>;

/// Remembers each node's last few choices, so that shapes which come back are not selected for again.
class Choices {
 public:
  explicit Choices(const Program& program) : program_(program), recent_(program.nodes().size()) {}

  std::shared_ptr<Choice> get(const Node& node, Operands in, const Shape& out);

 private:
  const Program& program_;
  /// For each node, the latest first.
  std::vector<std::vector<std::pair<std::vector<std::int64_t>, std::shared_ptr<Choice>>>> recent_;
};

/// Adds a shape, and the bytes of a value if there is one, to a key.
void append_to_key(std::vector<std::int64_t>& key, const Shape& shape, const Tensor& value = {});

}  // namespace nibble::graph
