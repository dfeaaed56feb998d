#include "graph/primitives/range.hpp"

#include <cmath>

#include "base/elements.hpp"
#include "graph/primitives/shapes.hpp"
#include "kernel_selector/range/range.hpp"

namespace nibble::graph {

namespace {

/// An integer range's start or step, as the bits that are added up.
std::int64_t whole_part(const Tensor& number) {
  Tensor bits(DataType::u64, {});
  convert_element(number, 0, bits, 0);
  return bits.get_integer(0);
}

}  // namespace

// As the specification has it, the inputs keep their fractions for the count, and lose them for the elements.
std::optional<Shape> Range::output_shape(Operands in) const {
  std::array<long double, 3> values{};
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (single_integer(in[i], "each input") == unknown) return Shape{dynamic};
    values[i] = exact_element(in[i].value, 0);
  }
  const auto [start, stop, step] = values;
  const long double count = std::ceil((stop - start) / step);
  if (step == 0 || !(count <= max_elements))
    fail("the range from {} to {} in steps of {} is endless", start, stop, step);
  if (!is_floating(type) && std::trunc(step) == 0) fail("a step of {} is 0 as {}", step, to_string(type));
  return Shape{count > 0 ? static_cast<std::int64_t>(count) : 0};
}

void Range::evaluate(Operands in, Tensor& out) const {
  const auto start = static_cast<std::uint64_t>(whole_part(in[0].value));
  const auto step = static_cast<std::uint64_t>(whole_part(in[2].value));
  for (std::size_t i = 0; i < out.get_size(); ++i) {
    if (is_floating(type)) {
      out.set_float(i, in[0].value.get_float(0) + static_cast<double>(i) * in[2].value.get_float(0));
    } else {
      out.set_integer(i, static_cast<std::int64_t>(start + i * step));
    }
  }
}

selector::Selection Range::select(Operands in, const Shape& out, const SelectionContext& context) const {
  if (!is_concrete(*this, in, out)) return selector::select(selector::Range{type, dynamic}, context);
  const Tensor& start = in[0].value;
  const Tensor& step = in[2].value;
  return selector::select(
      selector::Range{type, out[0], whole_part(start), whole_part(step), static_cast<float>(start.get_float(0)),
                      static_cast<float>(step.get_float(0))},
      context);
}

}  // namespace nibble::graph
