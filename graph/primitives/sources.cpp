#include "graph/primitives/sources.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "graph/primitives/shapes.hpp"

namespace nibble::graph {

bool fits_declaration(const Shape& shape, const std::optional<Shape>& declared) {
  return !declared || std::ranges::equal(shape, *declared, [](std::int64_t size, std::int64_t wanted) {
    return wanted == dynamic || size == wanted;
  });
}

void check_input_shape(std::string_view name, const Shape& given, const std::optional<Shape>& declared) {
  if (!fits_declaration(given, declared))
    fail("input '{}' must have shape {}, not {}", name, to_string(*declared), to_string(given));
}

std::string Constant::details() const {
  if (value.get_size() > 8) return {};
  std::vector<std::string> elements;
  for (const double element : value.to_floats()) elements.push_back(fmt::format("{:g}", element));
  return join(elements);
}

std::vector<DataType> ReadValue::output_types(Operands in) const {
  if (!in.empty()) require_type(in[0], type, "its initial value");
  return {type};
}

}  // namespace nibble::graph
