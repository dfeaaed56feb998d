// Tensors that follow from nothing but shapes.
#include <algorithm>

#include "base/fail.hpp"
#include "graph/analysis/rules.hpp"
#include "graph/primitives/host_table.hpp"
#include "graph/primitives/loop.hpp"
#include "graph/primitives/range.hpp"
#include "graph/primitives/restride.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

constexpr std::size_t most_bands = 4;
constexpr std::int64_t most_axes = 32, most_classes = 1 << 12;

Term entry_of(Terms& terms, const TermList& entries, Term position) {
  Term result = entries.empty() ? terms.integer(0) : entries.back();
  for (auto i = std::ssize(entries) - 2; i >= 0; --i)
    result = terms.select(terms.at_most(position, terms.integer(i)), entries[i], result);
  return result;
}

/// For a list whose elements are integers in equal steps, or any tensor of one value; else null.
Term as_progression(Terms& terms, const Tensor& table, Term position, bool is_list) {
  const Term first = terms.lookup(table, terms.integer(0));
  const double start = table.get_float(0);
  const double step = table.get_size() > 1 && table.get_float(1) != start ? table.get_float(1) - start : 0;
  if (table.get_size() == 1) return first;
  // Beyond 2^53 a double cannot tell integers apart.
  if (!is_floating(table.get_element_type()) && std::max(std::abs(start), std::abs(step)) > 0x1p31) return nullptr;
  if (step != 0 && !(is_list && first->integer() && terms.constant(step)->integer())) return nullptr;
  for (std::size_t i = 1; i < table.get_size(); ++i) {
    if (table.get_float(i) != start + step * static_cast<double>(i)) return nullptr;
  }
  return step == 0 ? first : terms.add(first, position, *terms.constant(step)->integer());
}

/// For a matrix of a few diagonal bands, such as a triangle; else null.
Term as_bands(Terms& terms, const Tensor& table, std::int64_t columns, Term row, Term column) {
  const std::int64_t rows = static_cast<std::int64_t>(table.get_size()) / columns;
  const auto start_of = [&](std::int64_t diagonal) { return diagonal < 0 ? -diagonal * columns : diagonal; };
  Term result = terms.lookup(table, terms.integer(start_of(1 - rows)));
  std::size_t bands = 1;
  for (std::int64_t diagonal = 2 - rows; diagonal < columns; ++diagonal) {
    if (table.get_float(start_of(diagonal)) == table.get_float(start_of(diagonal - 1))) continue;
    if (++bands > most_bands) return nullptr;
    result = terms.select(terms.at_most(terms.plus(row, diagonal), column),
                          terms.lookup(table, terms.integer(start_of(diagonal))), result);
  }
  const std::int64_t width = bit_width(table.get_element_type()) / 8;
  for (const std::byte* above = table.data(); above + columns * width < table.data() + table.get_byte_size();
       above += columns * width) {
    if (!std::equal(above, above + (columns - 1) * width, above + (columns + 1) * width)) return nullptr;
  }
  return result;
}

Term constant_element(SymbolicGraph& graph, const Tensor& table, const TermList& at) {
  const Shape& shape = table.get_shape();
  if (table.get_size() == 0) return graph.terms.integer(0);
  std::vector<std::size_t> axes;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) axes.push_back(axis);
  }
  const Term position = graph.flatten(graph.integers(shape), at);
  Term result = as_progression(graph.terms, table, position, axes.size() == 1);
  if (result == nullptr && axes.size() == 2 && bit_width(table.get_element_type()) >= 8)
    result = as_bands(graph.terms, table, shape[axes[1]], at[axes[0]], at[axes[1]]);
  return result != nullptr ? result : graph.terms.lookup(table, position);
}

Rule range_rule(SymbolicGraph& graph, const Node& node) {
  Terms& terms = graph.terms;
  const auto bound = [&](std::size_t input) {
    const TermList one = graph.list(node.inputs[input]);
    if (one.size() != 1) fail("a range takes scalars");
    return one[0];
  };
  const Term start = bound(0);
  const std::int64_t step = bound(2)->integer().value_or(0);
  if (step == 0) fail("a range's step is not a constant integer");
  const Term span = terms.scale(terms.subtract(bound(1), start), step > 0 ? 1 : -1);
  const Term stride = terms.scale(terms.integer(step), step > 0 ? 1 : -1);
  const Term count = terms.quotient(terms.plus(terms.add(span, stride), -1), stride);
  return {{terms.maximum(count, terms.integer(0))}, [&, start, step](const TermList& at) {
            const Term exact = terms.add(start, at[0], step);
            if (!is_floating(node.types[0])) return terms.wrapped(exact, node.types[0]);
            return terms.apply(selector::operation("Convert"), node.types[0], DataType::i64, {exact});
          }};
}

using SizesOf = std::function<std::vector<std::int64_t>(Operands)>;

TermList factorised(SymbolicGraph& graph, const Node& node, const SizesOf& sizes_of,
                    const std::vector<std::int64_t>& primes) {
  TermList sizes;
  std::vector<Operand> in = node.operands();
  for (std::size_t i = 0; i < in.size(); ++i) {
    if (node.primitive->use_of(i) == Primitive::Use::host_value && node.inputs[i]->as<Constant>() == nullptr)
      fail("it takes values");
    in[i].shape.clear();
    for (const Term size : graph.shape(node.inputs[i])) {
      const auto place = static_cast<std::size_t>(std::ranges::find(sizes, size) - sizes.begin());
      if (!size->integer() && place == sizes.size()) sizes.push_back(size);
      if (sizes.size() > primes.size()) fail("a table takes too many sizes");
      in[i].shape.push_back(size->integer() ? *size->integer() : primes[place]);
    }
  }
  TermList entries;
  for (std::int64_t entry : sizes_of(in)) {
    TermList factors;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      for (; entry > 0 && entry % primes[i] == 0; entry /= primes[i]) factors.push_back(sizes[i]);
    }
    entries.push_back(graph.terms.scale(graph.terms.product(factors), entry));
  }
  return entries;
}

/// The importers' own functions multiply and rearrange their inputs' sizes. With a prime in place of each size that is
/// not constant, a result's factors tell which sizes it is the product of.
TermList as_products(SymbolicGraph& graph, const Node& node, const SizesOf& sizes_of) {
  TermList entries = factorised(graph, node, sizes_of, {101, 103, 107, 109});
  if (entries != factorised(graph, node, sizes_of, {10039, 10037, 10009, 10007})) fail("its sizes are not products");
  return entries;
}

Rule non_zeros_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& sizes = graph.shape(node.inputs[0]);
  return {{graph.terms.integer(std::ssize(sizes)), graph.unknown_size()}, [&](const TermList& at) {
            TermList index;
            for (const Term size : sizes)
              index.push_back(graph.terms.opaque_index(&node, std::ssize(index), at[1], size));
            return entry_of(graph.terms, index, at[0]);
          }};
}

/// What every turn of a loop gives, if it takes as many as it may.
TermList stacked_shape(SymbolicGraph& graph, const Node& node) {
  const Node& loop = *node.inputs[0].node;
  const TermList turns = graph.list(loop.inputs[Loop::turns_input]);
  const TermList starts = graph.list(loop.inputs[Loop::start_input]);
  if (!node.shape || turns.size() != 1 || starts != graph.integers({1}) || loop.as<Loop>()->has_condition)
    fail("its turns are not known");
  TermList shape = graph.integers(*node.shape);
  for (std::size_t axis = 1; axis < shape.size(); ++axis) {
    if ((*node.shape)[axis] == dynamic) shape[axis] = axis == 1 ? graph.batch : graph.unknown_size();
  }
  shape[0] = graph.as_size(turns[0]);
  return shape;
}

}  // namespace

std::optional<Rule> table_rule(SymbolicGraph& graph, const Node& node) {
  const auto listing = [&](const TermList& entries) {
    return Rule{{graph.terms.integer(std::ssize(entries))},
                [&graph, entries](const TermList& at) { return entry_of(graph.terms, entries, at[0]); }};
  };
  if (const auto* constant = node.as<Constant>()) {
    return Rule{graph.integers(constant->value.get_shape()),
                [&graph, constant](const TermList& at) { return constant_element(graph, constant->value, at); }};
  }
  if (node.as<ShapeOf>() != nullptr) return listing(graph.shape(node.inputs[0]));
  if (node.as<Range>() != nullptr) return range_rule(graph, node);
  const auto* table = node.as<HostTable>();
  if (table != nullptr && table->lists_non_zeros) return non_zeros_rule(graph, node);
  if (table != nullptr && table->type == DataType::i64 && table->outline && table->outline->size() == 1 &&
      table->outline->front() != dynamic && table->outline->front() <= most_axes) {
    return listing(as_products(graph, node, [&](Operands in) { return table->make(in).to_integers(); }));
  }
  // These shapes are likely and not proved. They only say where the rows are that a recurrent state has gone into.
  if (!graph.follows_data()) return std::nullopt;
  if (node.as<LoopResult>() != nullptr && node.as<LoopResult>()->stacked) return Rule{stacked_shape(graph, node), {}};
  if (table == nullptr && node.as<Restride>() == nullptr) return std::nullopt;
  TermList shape =
      as_products(graph, node, [&](Operands in) { return node.primitive->output_shape(in).value_or(Shape{}); });
  for (Term& size : shape) size = graph.as_size(size);
  const auto count = graph.terms.product(shape)->integer();
  if (table == nullptr || is_floating(table->type) || !count || *count > most_classes) return Rule{shape, {}};
  // A table such as OneHot's classes takes nothing from a shape but its rank.
  const TermList entries = as_products(graph, node, [&](Operands in) { return table->make(in).to_integers(); });
  if (!std::ranges::all_of(entries, [](Term entry) { return entry->integer().has_value(); })) return Rule{shape, {}};
  return Rule{shape, [&graph, &node](const TermList& at) { return graph.terms.opaque(&node, 0, at); }};
}

}  // namespace nibble::graph
