#include "graph/exec/host_constants.hpp"

#include "graph/primitives/sources.hpp"
#include "graph/primitives/weights.hpp"

namespace nibble::graph {

void keep_only_host_constants(const Program& program) {
  // Reports print small constants, and shape inference follows them.
  constexpr std::size_t most_tracked_elements = 64;
  for (Node* node : program.nodes()) {
    const bool is_read =
        node->known && (node->known.get_size() <= most_tracked_elements || program.placement(*node).host);
    node->known = is_read ? node->known.clone() : Tensor{};
    if (node->as<Constant>() != nullptr) {
      node->primitive =
          std::make_shared<Constant>(is_read ? node->known : Tensor(node->types[0], *node->shape, nullptr));
    } else if (const auto* weights = node->as<Weights>(); weights != nullptr && !weights->parts.empty()) {
      node->primitive = std::make_shared<Weights>(weights->format, std::vector<WeightRows>{});
    }
  }
}

}  // namespace nibble::graph
