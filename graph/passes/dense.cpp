#include "graph/passes/dense.hpp"

#include "kernel_selector/dense/narrow.hpp"

namespace nibble::graph {

bool is_dense_on_tensor_cores(const Graph& graph, const PassSettings& settings) {
  return graph.variables.empty() &&
         selector::narrow_refusal(settings.selection.device, settings.selection.precision).empty();
}

bool is_served_by(const Node& node, std::string_view kernel, const PassSettings& settings) {
  if (!node.computed || !node.shape) return false;
  const SelectionContext context{{settings.selection.device}, settings.selection.precision};
  const selector::Selection selection = node.primitive->select(node.operands(), *node.shape, context);
  return selection.winner().kernel == kernel && selection.winner().verdict.priority <= selector::Priority::tuned;
}

}  // namespace nibble::graph
