#include "graph/primitives/scatter.hpp"

#include <cstring>

#include "graph/primitives/shapes.hpp"
#include "kernel_selector/scatter/scatter.hpp"

namespace nibble::graph {
namespace {

using selector::dense_view;
using Kind = Scatter::Kind;

/// How many of the data's axes a tuple names, after `shared` ones; `dynamic` if that is not known yet.
std::int64_t tuple_length(Operands in, std::int64_t shared) {
  const Shape& indices = in[1].shape;
  if (shared < 0 || shared >= in[1].rank() || shared + std::max<std::int64_t>(indices.back(), 0) > in[0].rank())
    fail("indices {} do not fit data {}", to_string(indices), to_string(in[0].shape));
  for (std::size_t i = 0; std::cmp_less(i, shared); ++i) same_size(in[0].shape[i], indices[i], "the batch sizes");
  return indices.back();
}

/// For static shapes. `given_axis` is as for Pick.
selector::Indexing indexing(Kind kind, std::int64_t given_axis, Operands in) {
  const Shape& data = in[0].shape;
  const Shape& indices = in[1].shape;
  const Shape strides = dense_view(data).strides;
  selector::Indexing result{in[0].type, in[1].type};
  Shape shape;
  Shape places;
  Shape index_strides = dense_view(indices).strides;

  if (kind == Kind::tuples) {
    const auto end = static_cast<std::size_t>(given_axis + tuple_length(in, given_axis));
    const auto shared = static_cast<std::size_t>(given_axis);
    shape = joined(sizes(indices, 0, indices.size() - 1), sizes(data, end, data.size()));
    places =
        joined(joined(sizes(strides, 0, shared), Shape(indices.size() - 1 - shared)), sizes(strides, end, data.size()));
    index_strides.pop_back();
    result.sizes = sizes(data, shared, end);
    result.strides = sizes(strides, shared, end);
  } else {
    const std::size_t axis = normalise_axis(given_axis, in[0].rank());
    result.sizes = {data[axis]};
    result.strides = {strides[axis]};
    if (kind == Kind::slices) {
      shape = joined(joined(sizes(data, 0, axis), indices), sizes(data, axis + 1, data.size()));
      places = joined(joined(sizes(strides, 0, axis), Shape(indices.size())), sizes(strides, axis + 1, data.size()));
      index_strides.insert(index_strides.begin(), axis, 0);
    } else {
      same_size(in[0].rank(), in[1].rank(), "the ranks of data and indices");
      for (std::size_t i = 0; i < data.size(); ++i) {
        if (i != axis && indices[i] > data[i])
          fail("indices {} do not fit data {}", to_string(indices), to_string(data));
      }
      shape = indices;
      places = strides;
      places[axis] = 0;
    }
  }
  index_strides.resize(shape.size());
  element_count(shape);
  result.walk = {shape, {{0, places}, {0, index_strides}, dense_view(shape)}};
  return result;
}

/// Calls `visit(place in the data, the element's own place)` for each element whose indices are in range.
template <class Visit>
void follow_indices(const selector::Indexing& indexing, const Tensor& indices, Visit visit) {
  indexing.walk.for_each([&](const auto& at) {
    std::int64_t place = at[0];
    for (std::size_t d = 0; d < indexing.sizes.size(); ++d) {
      std::int64_t index = indices.get_integer(static_cast<std::size_t>(at[1]) + d);
      if (index < 0) index += indexing.sizes[d];
      if (index < 0 || index >= indexing.sizes[d]) return;
      place += index * indexing.strides[d];
    }
    visit(static_cast<std::size_t>(place), static_cast<std::size_t>(at[2]));
  });
}

selector::Scatter describe(const Scatter& scatter, Operands in) {
  if (!is_concrete(scatter, in, {})) return {{in[0].type, in[1].type}};
  const std::int64_t axis = scatter.kind == Kind::tuples ? 0 : single_integer(in[3], "the axis");
  selector::Scatter result{indexing(scatter.kind, axis, in), scatter.combine, element_count(in[0].shape)};
  if (element_count(in[2].shape) != element_count(result.walk.shape))
    fail("the updates have shape {}, not {}", to_string(in[2].shape), to_string(result.walk.shape));
  return result;
}

}  // namespace

std::optional<Shape> Scatter::output_shape(Operands in) const {
  require_integers(in[1], "the indices");
  require_type(in[2], in[0].type, "the updates");
  describe(*this, in);
  return in[0].shape;
}

void Scatter::evaluate(Operands in, Tensor& out) const {
  out = in[0].value.clone();
  follow_indices(describe(*this, in), in[1].value, [&](std::size_t to, std::size_t from) {
    if (is_floating(out.get_element_type())) {
      const double update = in[2].value.get_float(from);
      out.set_float(to, combine != nullptr ? combine->on_floats(out.get_float(to), update, 0) : update);
    } else {
      const std::int64_t update = in[2].value.get_integer(from);
      out.set_integer(to, combine != nullptr ? combine->on(in[0].type)(out.get_integer(to), update, 0) : update);
    }
  });
}

selector::Selection Scatter::select(Operands in, const Shape& /*out*/, const SelectionContext& context) const {
  return selector::select(describe(*this, in), context);
}

std::optional<Shape> Pick::output_shape(Operands in) const {
  require_integers(in[1], "the indices");
  if (is_concrete(*this, in, {})) return indexing(kind, axis, in).walk.shape;
  if (kind != Kind::tuples) return in[1].shape;
  if (tuple_length(in, axis) == dynamic) return std::nullopt;
  return joined(sizes(in[1].shape, 0, in[1].shape.size() - 1),
                sizes(in[0].shape, static_cast<std::size_t>(axis + tuple_length(in, axis)), in[0].shape.size()));
}

void Pick::evaluate(Operands in, Tensor& out) const {
  const auto width = static_cast<std::size_t>(bit_width(in[0].type) / 8);
  follow_indices(indexing(kind, axis, in), in[1].value, [&](std::size_t from, std::size_t to) {
    std::memcpy(out.data() + to * width, in[0].value.data() + from * width, width);
  });
}

selector::Selection Pick::select(Operands in, const Shape& out, const SelectionContext& context) const {
  return selector::select(selector::Pick{is_concrete(*this, in, out) ? indexing(kind, axis, in)
                                                                     : selector::Indexing{in[0].type, in[1].type}},
                          context);
}

}  // namespace nibble::graph
