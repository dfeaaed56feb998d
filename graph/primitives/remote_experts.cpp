#include "graph/primitives/remote_experts.hpp"

#include <algorithm>

#include "graph/onednn/call.hpp"
#include "graph/primitives/weights.hpp"
#include "kernel_selector/library.hpp"

namespace nibble::graph {

std::string RemoteExperts::details() const { return fmt::format("{} of {} experts here", own_experts, experts); }

selector::Selection RemoteExperts::select(Operands /*in*/, const Shape& out, const SelectionContext& context) const {
  using selector::Arg;
  selector::LibraryWork work;
  work.prepared = onednn::Call([this, out](ocl::Queue& queue, onednn::Buffers buffers) {
    service->compute(queue, {layer, out[0], out[1], *buffers[0], *buffers[1], *buffers[2]});
  });
  const selector::Plan plan{{library_call(work, {Arg::input(rows_input), Arg::input(experts_input), Arg::output()})}};
  selector::Candidate only{"experts_mpi", accept(selector::Priority::tuned)};
  only.variants = [] { return std::vector<selector::Knobs>(1); };
  only.plan = [plan](const selector::Knobs& /*knobs*/) { return selector::Plan(plan); };
  return selector::rank({only}, {}, context);
}

/// As if the slots that arrive were this share's part of those that leave.
std::int64_t RemoteExperts::traffic(Operands in, const Shape& out) const {
  std::int64_t bytes = 4 * (element_count(in[rows_input].shape) + element_count(out));
  for (const std::size_t i : shares) {
    if (const auto* weights = dynamic_cast<const Weights*>(in[i].producer))
      bytes += std::min(experts, out[0] * out[1]) * weights->format.payload_bytes() * own_experts / experts;
  }
  return bytes;
}

}  // namespace nibble::graph
