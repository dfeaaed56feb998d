#pragma once

#include "graph/graph.hpp"
#include "kernel_selector/decoder/decoder.hpp"

namespace nibble::graph {

/// The nodes of a selector::Decoder. Nothing else reads what they compute, but for the last one's output, so one
/// kernel may serve them all. It is then launched in the last node's place.
struct LayerStack {
  std::vector<const Node*> nodes;

  selector::Decoder describe(std::int64_t rows, Precision precision) const;

  /// Adds the kernel for the whole stack to the candidates of one of its nodes, as the winner if it is to run.
  /// `context` names what is forced on any of the nodes.
  void offer(selector::Selection& selection, const Node& node, selector::Decoder decoder,
             const selector::Context& context) const;
};

/// It fails if a kernel for whole stacks is `forced` on the model, and a layer of it is in none.
std::vector<LayerStack> find_layer_stacks(const std::vector<Node*>& nodes, const std::vector<std::string>& forced);

}  // namespace nibble::graph
