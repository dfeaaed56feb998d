#include "graph/primitives/attention.hpp"

#include <cmath>

#include "graph/primitives/shapes.hpp"
#include "kernel_selector/walk.hpp"

namespace nibble::graph {
namespace {

using Strides = selector::Attention::Strides;

/// The shape as [batch, heads, tokens, last].
Shape as_rank_4(const Shape& shape) {
  const std::size_t rank = shape.size();
  if (rank <= 4) return joined(Shape(4 - rank, 1), shape);
  return joined({product(shape, 0, rank - 3)}, sizes(shape, rank - 3, rank));
}

Strides strides_of(const Shape& shape) {
  const Shape four = as_rank_4(shape);
  const Shape strides = selector::broadcast_view(four, four).strides;
  return {0, strides[0], strides[1], strides[2]};
}

void describe_mask(selector::Attention& attention, const Operand& mask) {
  attention.mask_type = mask.type;
  if (!is_static(mask.shape)) return;
  attention.geometry.mask = strides_of(mask.shape);
  attention.geometry.mask_key_stride = as_rank_4(mask.shape)[3] == 1 ? 0 : 1;
}

void check_mask(const Operand& mask, const Shape& scores) {
  if (mask.type != DataType::boolean) require_type(mask, DataType::f32, "a mask that is not boolean");
  check_broadcasts_to(mask.shape, scores, "the mask");
}

std::int32_t token_count(std::int64_t tokens, std::int64_t heads) {
  if (element_count({tokens, std::max<std::int64_t>(heads, 1)}) > 1 << 30)
    fail("{} tokens of {} heads are beyond the limit of 2^30 rows", tokens, heads);
  return static_cast<std::int32_t>(tokens);
}

}  // namespace

std::optional<Shape> Attention::output_shape(Operands in) const {
  Shape batch;
  for (const Operand& operand : in.first(3)) {
    require_type(operand, DataType::f32, "q, k and v");
    if (operand.rank() < 2) fail("q, k and v need two axes at least, and one has shape {}", to_string(operand.shape));
    batch = broadcast_shapes(batch, sizes(operand.shape, 0, operand.shape.size() - 2));
  }
  const Shape q = as_rank_4(in[0].shape);
  const Shape k = as_rank_4(in[1].shape);
  const Shape v = as_rank_4(in[2].shape);
  same_size(q[3], k[3], "the widths of q and k");
  const std::int64_t keys = same_size(k[2], v[2], "the lengths of k and v");
  if (in[mask_input]) check_mask(in[mask_input], joined(batch, {q[2], keys}));
  Shape result = joined(batch, {q[2], v[3]});
  for (const Operand& operand : in.first(scale_input)) {
    const std::int64_t outer = as_rank_4(operand.shape)[0];
    if (outer != 1) same_size(outer, as_rank_4(result)[0], "the outer batch sizes");
  }
  return result;
}

selector::Selection Attention::select(Operands in, const Shape& out, const SelectionContext& context) const {
  const Shape result = as_rank_4(out);
  const Shape k = as_rank_4(in[1].shape);
  const bool shared_keys = k[1] == 1 && as_rank_4(in[2].shape)[1] == 1;
  selector::Attention attention{result[0], result[1], shared_keys ? 1 : result[1], k[3], result[3]};
  attention.causal = causal;
  attention.sinks = in.size() > sinks_input && in[sinks_input];
  if (in[mask_input] && !causal) describe_mask(attention, in[mask_input]);
  selector::Attention::Geometry& geometry = attention.geometry;
  geometry.queries = token_count(result[2], result[1]);
  if (is_concrete(*this, in, out)) {
    if (k[3] == 0) fail("q and k have no elements");
    geometry.q = strides_of(in[0].shape);
    geometry.k = strides_of(in[1].shape);
    geometry.v = strides_of(in[2].shape);
    geometry.output = strides_of(out);
    geometry.keys = token_count(k[2], 1);
    const Operand& scale = in[scale_input];
    if (scale) single_integer(scale, "the scale");
    geometry.scale = static_cast<float>(scale ? scale.value.get_float(0) : 1 / std::sqrt(k[3]));
  }
  return selector::select(attention, context);
}

std::string CachedAttention::details() const {
  std::string text = fmt::format("{} heads on {}", fixed.heads, fixed.kv_heads);
  if (fixed.q_epsilon || fixed.k_epsilon || fixed.v_epsilon) text += ", RMSNorm";
  if (fixed.rotary_dim > 0) text += ", RoPE";
  if (fixed.causal) text += ", causal";
  if (fixed.window > 0) text += fmt::format(", window {}", fixed.window);
  if (fixed.padding) text += ", padding";
  if (fixed.gate_offset) text += ", gated";
  if (fixed.sinks) text += ", sinks";
  if (fixed.soft_cap > 0) text += fmt::format(", soft cap {}", fixed.soft_cap);
  return text;
}

std::optional<Shape> CachedAttention::output_shape(Operands in) const {
  std::int64_t batch = in[k_cache_input].shape[0];
  std::int64_t tokens = dynamic;
  for (const Operand& operand : in.first(3)) {
    batch = same_size(operand.shape[0], batch, "the batch sizes of the input and of the KV cache");
    tokens = same_size(operand.shape[1], tokens, "the lengths of q, k and v");
  }
  if (fixed.rotary_dim > 0) {
    check_broadcasts_to(in[cosines_input].shape, {batch, 1, tokens, fixed.rotary_dim},
                        "the rotation that the positions give");
    if (is_static(in[cosines_input].shape) && in[sines_input].shape != in[cosines_input].shape)
      fail("its sines and cosines differ in shape");
  }
  const std::int64_t past = in[k_cache_input].shape[2];
  if (in[mask_input] && !fixed.padding) {
    check_mask(in[mask_input],
               {batch, fixed.heads, tokens, past == dynamic || tokens == dynamic ? dynamic : past + tokens});
  }
  return Shape{batch, tokens, fixed.heads, fixed.value_dim};
}

selector::Selection CachedAttention::select(Operands in, const Shape& out, const SelectionContext& context) const {
  selector::Attention attention = fixed;
  selector::Attention::Geometry& geometry = attention.geometry;
  attention.batch = out[0];
  geometry.queries = token_count(out[1], fixed.heads * std::max<std::int64_t>(out[0], 1));
  if (const auto sizes = in[sizes_input].integers())
    attention.decoding = (*sizes)[0], attention.prompts = (*sizes)[1], attention.looks_ahead = (*sizes)[2] != 0;
  const auto side_by_side = [&](const Strides& given, std::int64_t width, std::int64_t dim) {
    return Strides{given.start, out[1] * width, std::max(given.head, dim), width};
  };
  geometry.q = side_by_side(geometry.q, in[q_input].shape[2], fixed.head_dim);
  geometry.k = side_by_side(geometry.k, in[k_input].shape[2], fixed.head_dim);
  geometry.v = side_by_side(geometry.v, in[v_input].shape[2], fixed.value_dim);
  geometry.output = side_by_side({}, fixed.heads * fixed.value_dim, fixed.value_dim);
  if (fixed.rotary_dim > 0 && is_static(in[cosines_input].shape))
    geometry.rotation = strides_of(in[cosines_input].shape);
  if (in[mask_input]) describe_mask(attention, in[mask_input]);
  return selector::select(attention, context);
}

std::int64_t CachedAttention::traffic(Operands in, const Shape& out) const {
  const std::int64_t past = in[k_cache_input].shape[2];
  const std::int64_t rows =
      out[0] * fixed.kv_heads * ((fixed.window > 0 ? std::min(past, fixed.window - 1) : past) + out[1]);
  return rows * (fixed.head_dim + fixed.value_dim) * bit_width(*fixed.cache_type) / 8 + 8 * element_count(out);
}

}  // namespace nibble::graph
