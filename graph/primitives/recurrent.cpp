#include "graph/primitives/recurrent.hpp"

#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

/// A step seldom has more prompts, and those of one that has take turns.
constexpr std::int64_t usual_prompts = 8;

std::int64_t row_count(const Shape& out) {
  const std::int64_t rows = product(out, 0, 2);
  if (rows > 1 << 28) fail("{} rows are beyond the limit of 2^28", rows);
  return rows;
}

template <class Params>
Params with_operands(Params params, const RecurrentLayer& layer, Operands in, const Shape& out) {
  params.rows = row_count(out);
  for (std::size_t i = 0; i < params.sources.size(); ++i) {
    const std::int64_t width = in[i] ? product(in[i].shape, 2, in[i].shape.size()) : 0;
    if (width > 1 << 30) fail("rows of {} elements are beyond the limit of 2^30", width);
    params.sources[i] = {static_cast<std::int32_t>(layer.starts[i]), static_cast<std::int32_t>(width)};
  }
  return params;
}

}  // namespace

std::optional<Shape> StateSlots::output_shape(Operands /*in*/) const { return joined({dynamic}, sizes); }

std::optional<Shape> RecurrentLayer::output_shape(Operands in) const {
  Shape out{in[slots_input].shape[0], dynamic, width};
  for (const Operand& operand : in.first(starts.size())) {
    if (!operand) continue;
    out[0] = same_size(operand.shape[0], out[0], "the batch sizes of the input and of the state");
    out[1] = same_size(operand.shape[1], out[1], "the lengths of its operands");
  }
  return out;
}

std::int64_t RecurrentLayer::traffic(Operands in, const Shape& out) const {
  return 8 * (element_count(in[slots_input].shape) + element_count(out));
}

std::string ShortConvolution::details() const {
  return fmt::format("{} taps{}{}", fixed.taps, fixed.silu ? ", Silu" : "",
                     fixed.before || fixed.after ? ", gated" : "");
}

selector::Selection ShortConvolution::select(Operands in, const Shape& out, const SelectionContext& context) const {
  return selector::select(with_operands(fixed, *this, in, out), context);
}

std::string DeltaRule::details() const {
  return fmt::format("{} heads of {}x{}, gated RMSNorm", fixed.heads, fixed.key_dim, fixed.value_dim);
}

selector::Selection DeltaRule::select(Operands in, const Shape& out, const SelectionContext& context) const {
  selector::DeltaRule rule = with_operands(fixed, *this, in, out);
  const std::vector<std::int64_t> sizes = in[sizes_input].integers().value_or(std::vector<std::int64_t>(2));
  rule.short_runs = sizes[0];
  rule.long_runs = std::min(sizes[1], usual_prompts);
  if (sizes[0] == 0 && sizes[1] == 0)
    (out[1] == 1 ? rule.short_runs : rule.long_runs) = std::max<std::int64_t>(out[0], 1);
  return selector::select(rule, context);
}

selector::Selection TokenPositions::select(Operands /*in*/, const Shape& out, const SelectionContext& context) const {
  return selector::select(selector::TokenPositions{type, row_count(out)}, context);
}

}  // namespace nibble::graph
