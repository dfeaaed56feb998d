#include "graph/primitives/spread.hpp"

#include <algorithm>

#include "kernel_selector/copy/strided_copy.hpp"

namespace nibble::graph {

void spread_input(selector::Selection& selection, Operands in, std::size_t index, const Shape& shape,
                  const SelectionContext& context) {
  using selector::Arg;
  const Operand& operand = in[index];
  if (!operand || operand.shape == shape || !is_static(shape) || !is_static(operand.shape)) return;
  const selector::Region region{index, shape, selector::dense_view(shape),
                                selector::broadcast_view(operand.shape, shape)};
  const selector::Launch copy = selector::plan_region(region, operand.type, context.device);
  const auto bytes = static_cast<std::int64_t>(byte_size(operand.type, shape));
  for (selector::Candidate& candidate : selection.candidates) {
    if (!candidate.plan) continue;
    candidate.plan = [=, inner = candidate.plan](const selector::Knobs& knobs) {
      selector::Plan plan = inner(knobs);
      const Arg spread = plan.add_scratch(bytes);
      for (selector::Item& item : plan.items) {
        std::ranges::replace_if(
            args_of(item), [&](const Arg& arg) { return arg.kind == Arg::Kind::input && arg.index == index; }, spread);
      }
      args_of(*plan.items.insert(plan.items.begin(), copy))[1] = spread;
      return plan;
    };
  }
}

}  // namespace nibble::graph
