#include <map>

#include "graph/passes/dense.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/convolution.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {

void pack_filters(Graph& graph, const PassSettings& settings) {
  if (!is_dense_on_tensor_cores(graph, settings)) return;
  std::map<Node*, Value> packed;
  for (Node* node : graph.nodes()) {
    if (node->as<Convolution>() == nullptr || node->as<Convolution>()->grouped) continue;
    const Value filters = node->inputs[Convolution::filters_input];
    const Tensor values = constant_of(filters);
    if (!values || values.get_element_type() != DataType::f16 || values.get_size() == 0) continue;
    if (!is_served_by(*node, "convolution_mma", settings)) continue;

    Convolution convolution = *node->as<Convolution>();
    const Shape& shape = convolution.packed_filters.emplace(values.get_shape());
    const std::int64_t n = shape[0];
    const std::int64_t k = product(shape, 1, shape.size());
    Value& weights = packed[filters.node];
    if (!weights)
      weights = graph.add(filters->name, Weights({DataType::f16, n, k, 0, k}, {{{values, k, 1}, {}, {}, 0, n, n}}), {});
    node->primitive = std::make_shared<Convolution>(convolution);
    Graph::set_input(*node, Convolution::filters_input, weights);
  }
}

}  // namespace nibble::graph
