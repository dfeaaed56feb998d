// Primitives that read or write where a tensor of indices says.
#include <algorithm>

#include "base/fail.hpp"
#include "graph/analysis/rules.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/override.hpp"
#include "graph/primitives/scatter.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

TermList operator+(TermList a, const TermList& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

Term from_either_end(Terms& terms, Term index, Term size) {
  const Term exact = terms.without_wrapping(index);
  return terms.select(terms.less(exact, terms.integer(0)), terms.add(exact, size), exact);
}

/// The first input's element at `source`, in which the `count` entries from `first` on are a tensor's elements.
Term picked(SymbolicGraph& graph, const Node& node, TermList source, std::size_t first, std::size_t count) {
  Terms& terms = graph.terms;
  const TermList& from = graph.shape(node.inputs[0]);
  require(source.size() == from.size());
  TermList operands = part(source, first, first + count);
  const bool are_known = std::ranges::all_of(operands, &Expression::is_integer);
  Term inside = terms.integer(1);
  for (std::size_t axis = first; axis < first + count; ++axis) {
    source[axis] = are_known ? from_either_end(terms, source[axis], from[axis]) : nullptr;
    if (are_known) inside = terms.both(terms.within(source[axis], from[axis]), inside);
  }
  if (are_known) return terms.select(inside, graph.element(node.inputs[0], source), terms.integer(0));
  graph.take_in(operands, node.inputs[0], source);
  return terms.fold(&node, operands);
}

Rule gather_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& data = graph.shape(node.inputs[0]);
  const TermList& indices = graph.shape(node.inputs[1]);
  const std::size_t axis = axis_of(graph, node.inputs[2], data.size());
  const std::int64_t given = node.as<Gather>()->batch_dims;
  const auto shared = static_cast<std::size_t>(given < 0 ? given + std::ssize(indices) : given);
  const TermList own = part(indices, shared, indices.size());
  return {part(data, 0, axis) + own + part(data, axis + 1, data.size()),
          [&graph, &node, axis, shared, end = axis + own.size()](const TermList& at) {
            const Term index = graph.element(node.inputs[1], part(at, 0, shared) + part(at, axis, end));
            return picked(graph, node, part(at, 0, axis) + TermList{index} + part(at, end, at.size()), axis, 1);
          }};
}

Rule pick_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& data = graph.shape(node.inputs[0]);
  const TermList& indices = graph.shape(node.inputs[1]);
  if (node.as<Pick>()->kind != Scatter::Kind::tuples) {
    return {indices, [&graph, &node](TermList at) {
              const std::size_t axis = normalise_axis(node.as<Pick>()->axis, std::ssize(at));
              at[axis] = graph.element(node.inputs[1], at);
              return picked(graph, node, at, axis, 1);
            }};
  }
  if (indices.empty() || !indices.back()->integer()) fail("the length of its tuples is not known");
  const auto shared = static_cast<std::size_t>(node.as<Pick>()->axis);
  const auto length = static_cast<std::size_t>(*indices.back()->integer());
  const std::size_t outer = indices.size() - 1;
  return {part(indices, 0, outer) + part(data, shared + length, data.size()),
          [&graph, &node, shared, length, outer](const TermList& at) {
            TermList source = part(at, 0, shared);
            for (std::int64_t i = 0; std::cmp_less(i, length); ++i)
              source.push_back(graph.element(node.inputs[1], part(at, 0, outer) + graph.integers({i})));
            return picked(graph, node, source + part(at, outer, at.size()), shared, length);
          }};
}

/// Which of a scatter's indices, counted in order, names a position, and whether one does.
struct Writer {
  Term number, exists;
};

/// For indices that are an offset plus a stride for each axis, as those of a slice are.
Writer strided_writer(SymbolicGraph& graph, Value indices, Term position, Term size) {
  Terms& terms = graph.terms;
  while (indices->as<ViewPrimitive>() != nullptr || (indices->primitive->only_moves(0) && indices->inputs.size() == 1 &&
                                                     bit_width(indices.type()) >= 32 && !is_floating(indices.type()))) {
    indices = indices->inputs[0];
  }
  const TermList& shape = graph.shape(indices);
  TermList at;
  for (const Term length : shape) at.push_back(graph.any_position(length));
  const Term index = terms.without_wrapping(graph.element(indices, at));
  const auto is_size = [&](Term term) {
    return std::ranges::none_of(subterms(term, [](Term) { return true; }),
                                [&](Term inner) { return !inner->integer() && std::ranges::count(at, inner) > 0; });
  };
  if (!index->is_integer() || terms.within(index, size)->integer() != 1) fail("an index may be out of range");

  Term offset = index;
  TermList strides(shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (!at[axis]->integer()) std::tie(strides[axis], offset) = terms.split(offset, at[axis]);
  }
  Term reach = terms.integer(0);
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (strides[axis] == nullptr) continue;
    if (!is_size(strides[axis]) || terms.less(reach, strides[axis])->integer() != 1) fail("its indices may repeat");
    reach = terms.add(reach, terms.multiply(strides[axis], terms.plus(shape[axis], -1)));
  }
  if (!is_size(offset)) fail("its indices are not strided");

  Term rest = terms.subtract(position, offset);
  Term exists = terms.integer(1);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (strides[axis] == nullptr) continue;
    at[axis] = terms.quotient(rest, strides[axis]);
    rest = terms.subtract(rest, terms.multiply(at[axis], strides[axis]));
    exists = terms.both(terms.within(at[axis], shape[axis]), exists);
  }
  return {graph.flatten(shape, at), terms.both(terms.equal(rest, terms.integer(0)), exists)};
}

/// For a scatter whose every index names a slice along `axis`.
Term scattered_slices(SymbolicGraph& graph, const Node& node, std::size_t axis, const TermList& at) {
  Terms& terms = graph.terms;
  const TermList& data = graph.shape(node.inputs[0]);
  const TermList& indices = graph.shape(node.inputs[1]);
  const Term count = terms.product(indices);
  const auto update = [&](Term number) {
    TermList shape = data;
    TermList source = at;
    shape[axis] = count;
    source[axis] = number;
    return graph.element(node.inputs[2], graph.unflatten(graph.shape(node.inputs[2]), graph.flatten(shape, source)));
  };
  Term result = graph.element(node.inputs[0], at);
  if (count->integer().value_or(most_unrolled + 1) > most_unrolled) {
    const Writer writer = strided_writer(graph, node.inputs[1], at[axis], data[axis]);
    return terms.select(writer.exists, update(writer.number), result);
  }
  for (std::int64_t i = 0; i < *count->integer(); ++i) {
    const Term index = graph.element(node.inputs[1], graph.unflatten(indices, terms.integer(i)));
    result = terms.select(terms.equal(from_either_end(terms, index, data[axis]), at[axis]), update(terms.integer(i)),
                          result);
  }
  return result;
}

/// Older exports of a mixture of experts find each expert's rows by NonZero, and scatter its results back to those
/// rows. Gives what the updates of one place depend on, if each depends on nothing but the index that NonZero has
/// found.
std::optional<TermList> updates_by_non_zeros(SymbolicGraph& graph, const Node& node, std::size_t axis, TermList at) {
  Terms& terms = graph.terms;
  const Term place = at[axis];
  const Term number = at[axis] = graph.any_position(graph.shape(node.inputs[1])[axis]);
  const Term index = terms.without_wrapping(graph.element(node.inputs[1], at));
  if (index->kind != Expression::Kind::opaque || index->high == nullptr || index->operands[0] != number)
    return std::nullopt;
  const Node& search = *static_cast<const Node*>(index->subject);
  const TermList& searched = graph.shape(search.inputs[0]);
  if (graph.shape(node.inputs[1])[axis] != graph.entry(search).shape->back() ||
      searched[index->number] != graph.shape(node.inputs[0])[axis])
    return std::nullopt;

  TermList operands;
  TermList found;
  Terms::Substitution substitution;
  for (const Term size : searched) {
    const bool is_place = std::ssize(found) == index->number;
    if (!is_place) operands.push_back(size);
    const Term coordinate = terms.opaque_index(&search, std::ssize(found), number, size);
    found.push_back(is_place ? place : graph.any_position(size));
    if (!coordinate->integer()) substitution[coordinate] = found.back();
  }
  const Term update = terms.rebuild(graph.element(node.inputs[2], at), substitution);
  if (std::ranges::count(subterms(update, [](Term) { return true; }), number) > 0) return std::nullopt;
  return operands + TermList{update, graph.element(search.inputs[0], found)};
}

Term scattered(SymbolicGraph& graph, const Node& node, const TermList& at) {
  const Scatter& scatter = *node.as<Scatter>();
  const TermList& data = graph.shape(node.inputs[0]);
  const TermList& indices = graph.shape(node.inputs[1]);
  const bool has_tuples = scatter.kind == Scatter::Kind::tuples;
  const std::size_t axis = has_tuples ? 0 : axis_of(graph, node.inputs[3], data.size());
  if (scatter.kind != Scatter::Kind::elements || data.size() == 1) {
    if (scatter.combine != nullptr || (has_tuples && (indices.empty() || indices.back()->integer() != 1)))
      fail("it has no rule");
    return scattered_slices(graph, node, axis, at);
  }
  TermList operands{at[axis], graph.element(node.inputs[0], at)};
  TermList line = at;
  for (std::size_t i = 0; i < line.size(); ++i) {
    if (i == axis || indices.size() != data.size() || indices[i] != data[i]) line[i] = nullptr;
  }
  if (std::ranges::count(line, nullptr) > 1) {
    operands = operands + at;
  } else if (const auto updates = updates_by_non_zeros(graph, node, axis, at)) {
    return graph.terms.fold(&node, TermList{operands[1]} + *updates);
  }
  graph.take_in(operands, node.inputs[1], line);
  graph.take_in(operands, node.inputs[2], line);
  return graph.terms.fold(&node, operands);
}

Rule override_rule(SymbolicGraph& graph, const Node& node) {
  const TermList shape = graph.shape(node.inputs[0]);
  return {shape, [&graph, &node, shape](const TermList& at) {
            TermList operands;
            for (const Value input : node.inputs) operands.push_back(graph.broadcast_element(input, shape, at));
            return graph.terms.opaque(&node, 0, operands);
          }};
}

}  // namespace

std::optional<Rule> indexing_rule(SymbolicGraph& graph, const Node& node) {
  if (node.as<Gather>() != nullptr) return gather_rule(graph, node);
  if (node.as<Pick>() != nullptr) return pick_rule(graph, node);
  if (node.as<Override>() != nullptr) return override_rule(graph, node);
  if (node.as<Scatter>() == nullptr) return std::nullopt;
  return Rule{graph.shape(node.inputs[0]), [&graph, &node](const TermList& at) { return scattered(graph, node, at); }};
}

}  // namespace nibble::graph
