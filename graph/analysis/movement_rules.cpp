// Primitives that put their inputs' elements in other places.
#include <algorithm>
#include <numeric>

#include "graph/analysis/rules.hpp"
#include "graph/primitives/shapes.hpp"
#include "graph/primitives/shifts.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

/// A bound of a slice that is this far out means the end of the axis.
constexpr std::int64_t open_end = std::numeric_limits<std::int32_t>::max();

/// Reads the first input at the index that `source` makes of the output's.
Rule moved(SymbolicGraph& graph, const Node& node, TermList shape, std::function<TermList(TermList)> source) {
  return {std::move(shape), [&graph, &node, source = std::move(source)](const TermList& at) {
            return graph.element(node.inputs[0], source(at));
          }};
}

TermList reshaped(SymbolicGraph& graph, const Node& node) {
  Terms& terms = graph.terms;
  const TermList& from = graph.shape(node.inputs[0]);
  TermList shape = graph.list(node.inputs[1]);
  const auto free_axis = std::ranges::find(shape, terms.integer(-1));
  if (free_axis != shape.end()) *free_axis = terms.integer(1);
  // Sizes that are kept cancel out, even if they are 0.
  TermList whole = from;
  TermList taken;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    Term& size = shape[axis] = graph.as_size(shape[axis]);
    if (node.as<Reshape>()->special_zero && axis < from.size())
      size = terms.select(terms.at_most(size, terms.integer(0)), from[axis], size);
    const auto same = std::ranges::find(whole, size);
    same != whole.end() ? void(whole.erase(same)) : taken.push_back(size);
  }
  if (free_axis != shape.end()) *free_axis = terms.quotient(terms.product(whole), terms.product(taken));
  return shape;
}

TermList view_shape(SymbolicGraph& graph, const Node& node) {
  if (node.as<Reshape>() != nullptr) return reshaped(graph, node);
  const TermList& from = graph.shape(node.inputs[0]);
  const std::vector<std::int64_t> axes = node.input(1) ? graph.constants(node.inputs[1]) : std::vector<std::int64_t>{};
  TermList shape;
  if (node.as<Unsqueeze>() != nullptr) {
    auto next = from.begin();
    const std::vector<bool> added = axis_mask(axes, std::ssize(from) + std::ssize(axes));
    require(std::count(added.begin(), added.end(), true) == std::ssize(axes));
    for (const bool is_added : added) shape.push_back(is_added ? graph.terms.integer(1) : *next++);
    return shape;
  }
  const std::vector<bool> named = from.empty() ? std::vector<bool>{} : axis_mask(axes, std::ssize(from));
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    const bool may_go = axes.empty() || named[axis];
    require(!may_go || from[axis]->integer());
    if (!may_go || from[axis]->integer() != 1) shape.push_back(from[axis]);
  }
  return shape;
}

/// The index in `from` of the element that lies at `at` in `shape`. Equal axes at both ends need no arithmetic.
TermList view_source(SymbolicGraph& graph, const TermList& from, const TermList& shape, const TermList& at) {
  TermList source(from.size(), graph.terms.integer(0));
  const auto long_axes = [](const TermList& sizes) {
    std::vector<std::size_t> axes;
    for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
      if (sizes[axis]->integer() != 1) axes.push_back(axis);
    }
    return axes;
  };
  std::vector<std::size_t> old_axes = long_axes(from);
  std::vector<std::size_t> new_axes = long_axes(shape);
  for (int end = 0; end < 2; ++end) {
    for (; !old_axes.empty() && !new_axes.empty() && from[old_axes.back()] == shape[new_axes.back()];
         old_axes.pop_back(), new_axes.pop_back()) {
      source[old_axes.back()] = at[new_axes.back()];
    }
    std::ranges::reverse(old_axes);
    std::ranges::reverse(new_axes);
  }
  const auto pick = [](const TermList& all, const std::vector<std::size_t>& axes) {
    TermList some;
    for (const std::size_t axis : axes) some.push_back(all[axis]);
    return some;
  };
  const TermList middle =
      graph.unflatten(pick(from, old_axes), graph.flatten(pick(shape, new_axes), pick(at, new_axes)));
  for (std::size_t i = 0; i < old_axes.size(); ++i) source[old_axes[i]] = middle[i];
  return source;
}

Rule transpose_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& from = graph.shape(node.inputs[0]);
  std::vector<std::int64_t> order = graph.constants(node.inputs[1]);
  for (auto axis = order.empty() ? std::ssize(from) : 0; axis-- > 0;) order.push_back(axis);
  const std::vector<bool> present = axis_mask(order, std::ssize(from));
  require(order.size() == from.size() && std::count(present.begin(), present.end(), false) == 0);
  TermList shape;
  for (const std::int64_t axis : order) shape.push_back(from[normalise_axis(axis, std::ssize(from))]);
  return moved(graph, node, shape, [order](const TermList& at) {
    TermList source(at.size());
    for (std::size_t i = 0; i < at.size(); ++i) source[normalise_axis(order[i], std::ssize(at))] = at[i];
    return source;
  });
}

Rule broadcast_rule(SymbolicGraph& graph, const Node& node) {
  TermList shape = graph.list(node.inputs[1]);
  for (Term& size : shape) size = graph.as_size(size);
  const Broadcast::Mode mode = node.as<Broadcast>()->mode;
  const bool is_mapped = mode == Broadcast::Mode::mapped;
  const TermList both = is_mapped ? shape : graph.broadcast_shapes(graph.shape(node.inputs[0]), shape);
  if (mode == Broadcast::Mode::bidirectional) shape = both;
  return {shape, [&graph, &node, shape, is_mapped](const TermList& at) {
            if (!is_mapped) return graph.broadcast_element(node.inputs[0], shape, at);
            TermList sizes;
            TermList source;
            for (const std::int64_t axis : graph.constants(node.input(2))) {
              sizes.push_back(shape[normalise_axis(axis, std::ssize(shape))]);
              source.push_back(at[normalise_axis(axis, std::ssize(shape))]);
            }
            return graph.broadcast_element(node.inputs[0], sizes, source);
          }};
}

Rule tile_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& from = graph.shape(node.inputs[0]);
  TermList shape = graph.list(node.inputs[1]);
  if (shape.size() < from.size()) shape.insert(shape.begin(), from.size() - shape.size(), graph.terms.integer(1));
  for (Term& size : shape) size = graph.as_size(size);
  const auto added = std::ssize(shape) - std::ssize(from);
  for (std::size_t axis = 0; axis < from.size(); ++axis)
    shape[added + axis] = graph.terms.multiply(shape[added + axis], from[axis]);
  return moved(graph, node, shape, [&graph, &from, added](TermList at) {
    at.erase(at.begin(), at.begin() + added);
    for (std::size_t axis = 0; axis < from.size(); ++axis) at[axis] = graph.terms.remainder(at[axis], from[axis]);
    return at;
  });
}

Rule concat_rule(SymbolicGraph& graph, const Node& node) {
  Terms& terms = graph.terms;
  TermList shape = graph.shape(node.inputs[0]);
  const std::size_t along = normalise_axis(node.as<Concat>()->axis, std::ssize(shape));
  TermList starts{terms.integer(0)};
  for (const Value part : node.inputs) {
    const TermList& sizes = graph.shape(part);
    require(sizes.size() == shape.size());
    starts.push_back(terms.add(starts.back(), sizes[along]));
    for (std::size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = graph.same_size(shape[axis], sizes[axis]);
  }
  shape[along] = starts.back();
  return {shape, [&, along, starts](const TermList& at) {
            Term result = nullptr;
            for (std::size_t i = node.inputs.size(); i-- > 0;) {
              if (starts[i] == starts[i + 1]) continue;
              TermList source = at;
              source[along] = terms.subtract(at[along], starts[i]);
              const Term part = graph.element(node.inputs[i], source);
              result = result == nullptr ? part : terms.select(terms.less(at[along], starts[i + 1]), part, result);
            }
            return result != nullptr ? result : terms.integer(0);
          }};
}

Rule choose_rule(SymbolicGraph& graph, const Node& node) {
  const Term condition = graph.terms.truth(
      graph.element(node.inputs[2], TermList(graph.shape(node.inputs[2]).size(), graph.terms.integer(0))));
  const std::size_t first = condition->integer() == 0 ? 1 : 0;
  const std::size_t second = condition->integer() == 1 ? 0 : 1;
  require(graph.shape(node.inputs[first]) == graph.shape(node.inputs[second]));
  return {graph.shape(node.inputs[first]), [&graph, &node, condition, first, second](const TermList& at) {
            return graph.terms.select(condition, graph.element(node.inputs[first], at),
                                      graph.element(node.inputs[second], at));
          }};
}

/// The positions that a slice takes along one axis of its input.
struct Stretch {
  Term start, count;
  std::int64_t step = 1;
  /// The axis of the output; none if it is dropped.
  std::optional<std::size_t> axis = {};
};

struct Cut {
  std::vector<Stretch> stretches;
  TermList shape;

  void keep(Stretch stretch) {
    stretch.axis = shape.size();
    shape.push_back(stretch.count);
    stretches.push_back(stretch);
  }
};

Term from_either_end(Terms& terms, Term position, Term size) {
  return terms.select(terms.less(position, terms.integer(0)), terms.add(position, size), position);
}

Stretch python_stretch(Terms& terms, Term size, Term start, Term stop, std::int64_t step) {
  require(step != 0 && step > -open_end && step < open_end);
  const Term lowest = terms.integer(step > 0 ? 0 : -1);
  const Term highest = terms.add(size, lowest);
  const auto clamped = [&](Term position) {
    if (position->integer().value_or(0) >= open_end) return highest;
    if (position->integer().value_or(0) <= -open_end) return lowest;
    return terms.minimum(terms.maximum(from_either_end(terms, position, size), lowest), highest);
  };
  const Term span = terms.scale(terms.subtract(clamped(stop), clamped(start)), step > 0 ? 1 : -1);
  const Term count = terms.quotient(terms.plus(span, std::abs(step) - 1), terms.integer(std::abs(step)));
  return {clamped(start), terms.maximum(count, terms.integer(0)), step};
}

/// For the operands of a Slice from the input `first` on.
Cut slice_cut(SymbolicGraph& graph, const Node& node, std::size_t first) {
  const TermList& from = graph.shape(node.inputs[0]);
  const TermList starts = graph.list(node.inputs[first]);
  const TermList stops = graph.list(node.inputs[first + 1]);
  const std::vector<std::int64_t> steps = graph.constants(node.inputs[first + 2]);
  std::vector<std::int64_t> axes(starts.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (node.input(first + 3)) axes = graph.constants(node.inputs[first + 3]);
  require(stops.size() == starts.size() && steps.size() == starts.size() && axes.size() == starts.size());
  std::vector<Stretch> stretches;
  for (const Term size : from) stretches.push_back({graph.terms.integer(0), size});
  for (std::size_t i = 0; i < axes.size(); ++i) {
    const std::size_t axis = normalise_axis(axes[i], std::ssize(from));
    // Nothing follows from two bounds that are not known, and their cases would multiply in a sum of many such sizes.
    const bool is_unknown = starts[i]->has(mentions::unknown_size) && stops[i]->has(mentions::unknown_size);
    stretches[axis] = is_unknown ? Stretch{graph.unknown_size(), graph.unknown_size(), steps[i]}
                                 : python_stretch(graph.terms, from[axis], starts[i], stops[i], steps[i]);
  }
  Cut cut;
  for (const Stretch& stretch : stretches) cut.keep(stretch);
  return cut;
}

Cut strided_cut(SymbolicGraph& graph, const Node& node) {
  Terms& terms = graph.terms;
  const StridedSlice::Masks& masks = node.as<StridedSlice>()->masks;
  const TermList& from = graph.shape(node.inputs[0]);
  const TermList begins = graph.list(node.inputs[1]);
  const TermList ends = graph.list(node.inputs[2]);
  const auto steps = node.input(3) ? graph.constants(node.inputs[3]) : std::vector<std::int64_t>(begins.size(), 1);
  require(ends.size() == begins.size() && steps.size() == begins.size());
  const auto marked = [](const std::vector<std::int64_t>& mask, std::size_t i) {
    return i < mask.size() && mask[i] != 0;
  };
  Cut cut;
  const auto keep_until = [&](std::size_t axes) {
    while (cut.stretches.size() < axes) cut.keep({terms.integer(0), from[cut.stretches.size()]});
  };
  for (std::size_t i = 0; i < begins.size(); ++i) {
    if (marked(masks.ellipsis, i)) {
      std::size_t later = 0;
      for (std::size_t j = i + 1; j < begins.size(); ++j) later += marked(masks.new_axis, j) ? 0 : 1;
      keep_until(from.size() - std::min(later, from.size()));
      continue;
    }
    if (marked(masks.new_axis, i)) {
      cut.shape.push_back(terms.integer(1));
      continue;
    }
    require(cut.stretches.size() < from.size());
    const Term size = from[cut.stretches.size()];
    const std::int64_t far = steps[i] > 0 ? open_end : -open_end;
    if (marked(masks.shrink_axis, i)) {
      const Term position = marked(masks.begin, i) ? terms.integer(0) : from_either_end(terms, begins[i], size);
      cut.stretches.push_back({position, terms.integer(1)});
    } else {
      cut.keep(python_stretch(terms, size, marked(masks.begin, i) ? terms.integer(-far) : begins[i],
                              marked(masks.end, i) ? terms.integer(far) : ends[i], steps[i]));
    }
  }
  keep_until(from.size());
  return cut;
}

Cut split_cut(SymbolicGraph& graph, const Node& node) {
  Terms& terms = graph.terms;
  const SplitPart& split = *node.as<SplitPart>();
  const TermList& from = graph.shape(node.inputs[0]);
  const std::vector<std::int64_t> axes = graph.constants(node.inputs[1]);
  require(axes.size() == 1);
  const std::size_t along = normalise_axis(axes[0], std::ssize(from));
  TermList lengths(split.parts, terms.quotient(from[along], terms.integer(static_cast<std::int64_t>(split.parts))));
  if (node.input(2)) lengths = graph.list(node.inputs[2]);
  for (std::size_t i = 0; split.fixed && i < lengths.size(); ++i) {
    require(i + 1 < split.fixed->starts.size());
    lengths[i] = terms.integer(split.fixed->rest == i ? -1 : split.fixed->starts[i + 1] - split.fixed->starts[i]);
  }
  require(lengths.size() == split.parts);
  Term rest = terms.plus(from[along], -1);
  for (const Term length : lengths) rest = terms.subtract(rest, length);
  for (Term& length : lengths) length = length->integer() == -1 ? rest : graph.as_size(length);
  Term start = terms.integer(0);
  for (std::size_t i = 0; i < split.part; ++i) start = terms.add(start, lengths[i]);
  Cut cut;
  for (std::size_t axis = 0; axis < from.size(); ++axis)
    cut.keep(axis == along ? Stretch{start, lengths[split.part]} : Stretch{terms.integer(0), from[axis]});
  return cut;
}

Rule slice_rule(SymbolicGraph& graph, const Node& node, const Cut& cut) {
  return moved(graph, node, cut.shape, [&graph, cut](const TermList& at) {
    TermList source;
    for (const Stretch& stretch : cut.stretches)
      source.push_back(stretch.axis ? graph.terms.add(stretch.start, at[*stretch.axis], stretch.step) : stretch.start);
    return source;
  });
}

Rule slice_scatter_rule(SymbolicGraph& graph, const Node& node) {
  return {graph.shape(node.inputs[0]), [&graph, &node](const TermList& at) {
            Terms& terms = graph.terms;
            Term inside = terms.integer(1);
            TermList source;
            for (const Stretch& stretch : slice_cut(graph, node, 2).stretches) {
              require(stretch.step == 1);
              source.push_back(terms.subtract(at[source.size()], stretch.start));
              inside = terms.both(terms.within(source.back(), stretch.count), inside);
            }
            return terms.select(inside, graph.element(node.inputs[1], source), graph.element(node.inputs[0], at));
          }};
}

Rule pad_rule(SymbolicGraph& graph, const Node& node) {
  Terms& terms = graph.terms;
  const TermList& from = graph.shape(node.inputs[0]);
  const TermList before = graph.list(node.inputs[1]);
  TermList shape = graph.list(node.inputs[2]);
  require(before.size() == from.size() && shape.size() == from.size());
  for (std::size_t axis = 0; axis < from.size(); ++axis)
    shape[axis] = graph.as_size(terms.add(terms.add(before[axis], from[axis]), shape[axis]));
  return {shape, [&, before](TermList at) {
            require(node.as<Pad>()->mode == Pad::Mode::constant);
            Term inside = terms.integer(1);
            for (std::size_t axis = 0; axis < from.size(); ++axis) {
              at[axis] = terms.subtract(at[axis], before[axis]);
              inside = terms.both(terms.within(at[axis], from[axis]), inside);
            }
            const Value fill = node.input(3);
            return terms.select(inside, graph.element(node.inputs[0], at),
                                graph.element(fill, TermList(graph.shape(fill).size(), terms.integer(0))));
          }};
}

Rule roll_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& shape = graph.shape(node.inputs[0]);
  return moved(graph, node, shape, [&](TermList at) {
    const TermList shifts = graph.list(node.inputs[1]);
    const std::vector<std::int64_t> axes = graph.constants(node.inputs[2]);
    require(shifts.size() == 1 || shifts.size() == axes.size());
    for (std::size_t i = 0; i < axes.size(); ++i) {
      const std::size_t axis = normalise_axis(axes[i], std::ssize(shape));
      at[axis] = graph.terms.remainder(graph.terms.subtract(at[axis], shifts[i % shifts.size()]), shape[axis]);
    }
    return at;
  });
}

Rule reverse_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& shape = graph.shape(node.inputs[0]);
  return moved(graph, node, shape, [&](TermList at) {
    const std::vector<std::int64_t> axes = graph.constants(node.inputs[1]);
    const std::vector<bool> reversed = node.inputs[1].type() == DataType::boolean
                                           ? std::vector<bool>(axes.begin(), axes.end())
                                           : axis_mask(axes, std::ssize(shape));
    require(reversed.size() == shape.size());
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (reversed[axis]) at[axis] = graph.terms.plus(graph.terms.subtract(shape[axis], at[axis]), -1);
    }
    return at;
  });
}

}  // namespace

std::optional<Rule> movement_rule(SymbolicGraph& graph, const Node& node) {
  if (node.as<Result>() != nullptr || node.as<Assign>() != nullptr)
    return moved(graph, node, graph.shape(node.inputs[0]), std::identity{});
  if (node.as<ViewPrimitive>() != nullptr) {
    const TermList shape = view_shape(graph, node);
    return moved(graph, node, shape, [&graph, &node, shape](const TermList& at) {
      return view_source(graph, graph.shape(node.inputs[0]), shape, at);
    });
  }
  if (node.as<Transpose>() != nullptr) return transpose_rule(graph, node);
  if (node.as<Broadcast>() != nullptr) return broadcast_rule(graph, node);
  if (node.as<Tile>() != nullptr) return tile_rule(graph, node);
  if (node.as<Concat>() != nullptr) return concat_rule(graph, node);
  if (node.as<Choose>() != nullptr) return choose_rule(graph, node);
  if (node.as<Slice>() != nullptr) return slice_rule(graph, node, slice_cut(graph, node, 1));
  if (node.as<StridedSlice>() != nullptr) return slice_rule(graph, node, strided_cut(graph, node));
  if (node.as<SplitPart>() != nullptr) return slice_rule(graph, node, split_cut(graph, node));
  if (node.as<SliceScatter>() != nullptr) return slice_scatter_rule(graph, node);
  if (node.as<Pad>() != nullptr) return pad_rule(graph, node);
  if (node.as<Roll>() != nullptr) return roll_rule(graph, node);
  if (node.as<Reverse>() != nullptr) return reverse_rule(graph, node);
  return std::nullopt;
}

}  // namespace nibble::graph
