#include "graph/primitives/search_sorted.hpp"

#include "base/elements.hpp"
#include "graph/primitives/shapes.hpp"
#include "kernel_selector/search_sorted/search_sorted.hpp"

namespace nibble::graph {
namespace {

/// The shape in which the lists of bounds are broadcast with the values.
Shape lists_of(Shape bounds) {
  if (bounds.empty()) fail("its bounds are a scalar");
  bounds.back() = 1;
  return bounds.size() == 1 ? Shape{} : bounds;
}

selector::SearchSorted describe(const SearchSorted& search, Operands in, const Shape& out) {
  selector::SearchSorted params{in[0].type, in[1].type, search.index_type, search.counts_equal};
  if (!is_concrete(search, in, out)) return params;
  params.size = in[0].shape.back();
  selector::View lists = selector::broadcast_view(lists_of(in[0].shape), out);
  for (std::int64_t& stride : lists.strides) stride *= params.size;
  params.walk = {out, {lists, selector::broadcast_view(in[1].shape, out)}};
  return params;
}

}  // namespace

std::optional<Shape> SearchSorted::output_shape(Operands in) const {
  return broadcast_shapes(lists_of(in[0].shape), in[1].shape);
}

void SearchSorted::evaluate(Operands in, Tensor& out) const {
  const selector::SearchSorted params = describe(*this, in, out.get_shape());
  const bool floats = is_floating(in[0].type) || is_floating(in[1].type);
  const auto element = [&](const Operand& operand, std::int64_t at) {
    const long double value = exact_element(operand.value, static_cast<std::size_t>(at));
    return floats ? static_cast<float>(value) : value;
  };
  std::size_t next = 0;
  params.walk.for_each([&](const auto& at) {
    const long double value = element(in[1], at[1]);
    std::int64_t low = 0;
    for (std::int64_t high = params.size; low < high;) {
      const std::int64_t middle = (low + high) / 2;
      const long double bound = element(in[0], at[0] + middle);
      if (bound < value || (counts_equal && bound == value)) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    out.set_integer(next++, low);
  });
}

selector::Selection SearchSorted::select(Operands in, const Shape& out, const SelectionContext& context) const {
  return selector::select(describe(*this, in, out), context);
}

}  // namespace nibble::graph
