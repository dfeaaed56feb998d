#include "graph/primitives/dense_attention.hpp"

#include <algorithm>
#include <cmath>

#include "graph/primitives/attention.hpp"
#include "graph/primitives/narrowing.hpp"
#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

selector::DenseAttention::Source locate(const DenseAttention::Source& source, const Shape& input, const Shape& heads) {
  const auto step = [&](std::size_t axis, std::int64_t size) { return heads[axis] == 1 ? 0 : size; };
  selector::DenseAttention::Source result{product(input, 0, input.size() - 1), input.back()};
  result.batch_rows = step(0, source.first_head ? heads[2] : heads[1] * heads[2]);
  result.head_rows = source.first_head ? 0 : step(1, heads[2]);
  result.first_head = source.first_head.value_or(0);
  result.head_step = source.first_head ? step(1, 1) : 0;
  result.narrow = source.narrow;
  result.repeats = source.repeats;
  return result;
}

}  // namespace

std::string DenseAttention::details() const {
  selector::Forms all = forms;
  all.narrow_input = std::ranges::any_of(sources, &Source::narrow);
  return with_forms(causal ? "causal" : "", all);
}

std::vector<DataType> DenseAttention::output_types(Operands /*in*/) const { return output_types_of(forms); }

std::optional<Shape> DenseAttention::output_shape(Operands in) const {
  std::vector<Operand> own(in.begin() + first_shape_input, in.end());
  own.resize(Attention::scale_input + 1);
  own[Attention::mask_input] = in[mask_input];
  own[Attention::scale_input] = in[scale_input];
  Shape shape = *Attention(causal).output_shape(own);
  std::swap(shape[1], shape[2]);
  return shape;
}

selector::Selection DenseAttention::select(Operands in, const Shape& out, const SelectionContext& context) const {
  const Operands heads = in.subspan(first_shape_input);
  selector::DenseAttention attention{out[0], out[2], out[1], heads[k_input].shape[2], out[3]};
  attention.causal = causal;
  attention.forms = forms;
  attention.precision = context.precision;
  if (!is_concrete(*this, in, out)) return selector::select(attention, context);

  if (std::max(product(out, 0, 3), attention.keys) > 1 << 30)
    fail("{} queries and {} keys are beyond the limit of 2^30", product(out, 0, 3), attention.keys);
  const Operand& scale = in[scale_input];
  if (scale) single_integer(scale, "the scale");
  attention.scale = static_cast<float>(scale ? scale.value.get_float(0) : 1 / std::sqrt(attention.head_dim));
  for (std::size_t i = 0; i < sources.size(); ++i)
    attention.sources[i] = locate(sources[i], in[i].shape, heads[i].shape);
  if (const Operand& mask = in[mask_input]; mask && !causal) {
    attention.mask_type = mask.type;
    std::ranges::copy(selector::broadcast_view(mask.shape, out).strides, attention.mask_steps.begin());
  }
  return selector::select(attention, context);
}

std::int64_t DenseAttention::traffic(Operands in, const Shape& out) const {
  std::int64_t bytes = ((forms.wide_output ? 4 : 0) + (forms.narrow_output ? 2 : 0)) * element_count(out);
  for (std::size_t i = 0; i < sources.size(); ++i)
    bytes += (sources[i].narrow ? 2 : 4) * element_count(in[first_shape_input + i].shape);
  const Operand& mask = in[mask_input];
  return bytes + (mask ? static_cast<std::int64_t>(byte_size(mask.type, mask.shape)) : 0);
}

}  // namespace nibble::graph
