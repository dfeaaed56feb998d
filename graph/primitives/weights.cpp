#include "graph/primitives/weights.hpp"

#include "graph/primitives/shapes.hpp"
#include "kernel_selector/weights/embedding.hpp"

namespace nibble::graph {

std::optional<Shape> Weights::output_shape(Operands /*in*/) const {
  return format.experts > 0 ? Shape{format.experts, format.n, format.k} : Shape{format.n, format.k};
}

bool Weights::can_join(const Weights& other) const {
  selector::WeightsFormat same_rows = other.format;
  same_rows.n = format.n;
  return same_rows == format && !interleaved && !other.interleaved && !stored_apart && !other.stored_apart;
}

Weights Weights::joined_with(const Weights& other, bool alternate) const {
  Weights result = *this;
  result.format.n += other.format.n;
  result.parts.insert(result.parts.end(), other.parts.begin(), other.parts.end());
  result.interleaved = alternate;
  return result;
}

Weights Weights::rows(std::int64_t first, std::int64_t count) const {
  Weights result = *this;
  result.format.n = count;
  result.parts[0].first += first;
  result.parts[0].count = count;
  return result;
}

Weights Weights::of_experts(std::int64_t first, std::int64_t count) const {
  Weights result = *this;
  result.format.experts = count;
  if (stored_apart) {
    const std::int64_t each = std::ssize(parts) / format.experts;
    result.parts.assign(parts.begin() + first * each, parts.begin() + (first + count) * each);
  } else {
    for (WeightRows& part : result.parts) part.first += first * part.matrix_rows;
  }
  return result;
}

Weights Weights::stack_of(const std::vector<Weights>& matrices) {
  Weights result = matrices.front();
  result.format.experts = std::ssize(matrices);
  result.stored_apart = true;
  for (const Weights& matrix : std::span(matrices).subspan(1))
    result.parts.insert(result.parts.end(), matrix.parts.begin(), matrix.parts.end());
  return result;
}

std::optional<Shape> Embedding::output_shape(Operands in) const {
  require_integers(in[1], "the indices");
  return joined(in[1].shape, {in[0].shape[1]});
}

selector::Selection Embedding::select(Operands in, const Shape& /*out*/, const SelectionContext& context) const {
  return selector::select(selector::Embedding{weights_of(in[0]).format, in[1].type, element_count(in[1].shape)},
                          context);
}

std::int64_t Embedding::traffic(Operands in, const Shape& out) const {
  const selector::WeightsFormat& format = weights_of(in[0]).format;
  return element_count(in[1].shape) * (format.payload_bytes() / format.n) + 4 * element_count(out);
}

}  // namespace nibble::graph
