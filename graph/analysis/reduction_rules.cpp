// Primitives that take in a whole axis. Where that is the keys, a rule tells whether the later ones count for nothing.
#include <algorithm>
#include <cmath>

#include "graph/analysis/rules.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/cumulative_sum.hpp"
#include "graph/primitives/matmul.hpp"
#include "graph/primitives/reduce.hpp"

namespace nibble::graph {
namespace {

constexpr double hidden_below = -1e4;
constexpr double infinity = std::numeric_limits<double>::infinity();

/// The range of a score, if all that is not known of it is negligible beside a mask.
struct Scores {
  double low = 0, high = 0;
};

Scores scores_of(Term score) {
  std::map<Term, Scores> found;
  for (const Term term : subterms(score, [](Term) { return true; })) {
    const auto operand = [&](std::size_t i) { return found[term->operands[i]]; };
    const auto scaled = [](Scores x, double by) {
      return by < 0 ? Scores{x.high * by, x.low * by} : Scores{x.low * by, x.high * by};
    };
    const auto sum = [](Scores a, Scores b) { return Scores{a.low + b.low, a.high + b.high}; };
    const std::string_view operation = term->operation();
    Scores& own = found[term];
    if (const auto value = term->constant()) {
      own = {*value, *value};
    } else if (term->kind == Expression::Kind::select) {
      own = {std::min(operand(1).low, operand(2).low), std::max(operand(1).high, operand(2).high)};
    } else if (term->boolean) {
      own = {0, 1};
    } else if (term->kind == Expression::Kind::sum) {
      own = {static_cast<double>(term->number), static_cast<double>(term->number)};
      for (std::size_t i = 0; i < term->operands.size(); ++i)
        own = sum(own, scaled(operand(i), static_cast<double>(term->factors[i])));
    } else if (operation == "Convert") {
      own = operand(0);
    } else if (operation == "Add" || operation == "Subtract") {
      own = sum(operand(0), scaled(operand(1), operation == "Add" ? 1 : -1));
    } else if (operation == "Maximum") {
      own = {std::max(operand(0).low, operand(1).low), std::max(operand(0).high, operand(1).high)};
    } else if ((operation == "Multiply" || operation == "Divide") && term->operands[1]->constant().value_or(0) != 0) {
      own = scaled(operand(0), operation == "Divide" ? 1 / operand(1).low : operand(1).low);
    } else if (operation == "Multiply" && term->operands[0]->constant().value_or(0) != 0) {
      own = scaled(operand(1), operand(0).low);
    }
  }
  return found[score];
}

bool is_zero(Term product) {
  std::set<Term> zeros;
  for (const Term term : subterms(product, [](Term) { return true; })) {
    const std::string_view operation = term->operation();
    const auto has_zero = [&](std::size_t i) { return zeros.contains(term->operands[i]); };
    if (term->integer() == 0 || (operation == "Multiply" && (has_zero(0) || has_zero(1))) ||
        ((operation == "Divide" || operation == "Convert") && has_zero(0)) ||
        (operation == "Exp" && hides_key(term->operands[0]))) {
      zeros.insert(term);
    }
  }
  return zeros.contains(product);
}

/// What makes an element along an axis count for nothing.
enum class Neutral : std::uint8_t { none, zero, hidden };

/// One term, or after it others that matter only where it is not neutral, for a position along an axis.
using Line = std::function<TermList(Term position)>;

struct Taken {
  TermList operands;
  /// The axis is the keys, and those after the query count for nothing.
  bool is_causal = false;
};

/// The query's position in the text, if just one axis is the tokens; else null.
Term query_of(SymbolicGraph& graph, const TermList& shape, const TermList& at) {
  if (std::ranges::count(shape, graph.tokens) != 1) return nullptr;
  return graph.terms.add(graph.past, at[std::ranges::find(shape, graph.tokens) - shape.begin()]);
}

/// What `term` is for a key after `query` and before `end`.
Term for_later_keys(Terms& terms, Term term, Term key, Term query, Term end) {
  const Terms::Scope scope(terms);
  terms.assume(terms.less(query, key));
  terms.assume(terms.less(key, end));
  return terms.by_cases(term);
}

/// What a reduction over an axis depends on. The axis may be the keys, with a few more entries behind them (sinks).
Taken take_axis(SymbolicGraph& graph, Term size, Term query, Neutral neutral, const Line& line) {
  Terms& terms = graph.terms;
  const Term key = graph.any_position(size);
  Taken taken{line(key)};
  const std::int64_t sinks = terms.subtract(size, graph.keys)->integer().value_or(-1);
  if (query != nullptr && neutral != Neutral::none && sinks >= 0 && sinks <= most_unrolled) {
    const Term later = for_later_keys(terms, taken.operands[0], key, query, graph.keys);
    // A row that hides all its keys by a finite amount takes in all of them.
    const auto shows = [&](Term position) { return scores_of(terms.by_cases(line(position)[0])).low > hidden_below; };
    taken.is_causal = neutral == Neutral::zero
                          ? is_zero(later)
                          : hides_key(later) && (scores_of(later).high == -infinity || shows(query) ||
                                                 shows(terms.integer(0)) || (sinks > 0 && shows(graph.keys)));
  }
  if (!taken.is_causal) {
    taken.operands.push_back(size);
    graph.current().mixes = graph.current().mixes || size->has(mentions::step);
    return taken;
  }
  {
    const Terms::Scope scope(terms);
    terms.assume(terms.at_most(key, query));
    for (Term& operand : taken.operands) operand = terms.by_cases(operand, mentions::step);
  }
  taken.operands.push_back(query);
  for (std::int64_t i = 0; i < sinks; ++i) {
    for (const Term operand : line(terms.plus(graph.keys, i)))
      taken.operands.push_back(terms.by_cases(operand, mentions::step));
  }
  return taken;
}

Line line_of(SymbolicGraph& graph, Value value, const TermList& at, std::size_t axis) {
  return [&graph, value, at, axis](Term position) {
    TermList source = at;
    source[axis] = position;
    return TermList{graph.element(value, source)};
  };
}

/// A reduction over one axis in closed form; null if there is none.
Term reduced_exactly(SymbolicGraph& graph, const Node& node, Term body, Term position, Term size) {
  Terms& terms = graph.terms;
  const Reduction reduction = node.as<Reduce>()->reduction;
  const DataType type = node.types[0];
  const auto at = [&](Term value) { return terms.rebuild(body, {{position, value}}); };
  const auto combine = [&](std::string_view operation, Term a, Term b) {
    return terms.apply(selector::operation(operation), type, type, {a, b});
  };
  if (!body->is_integer() || !terms.is_nonnegative(terms.plus(size, -1))) return nullptr;
  if (reduction != Reduction::mean && size->integer().value_or(most_unrolled + 1) <= most_unrolled) {
    const char* operation =
        std::array{"Add", "", "Multiply", "Maximum", "Minimum"}.at(static_cast<std::size_t>(reduction));
    Term result = at(terms.integer(0));
    for (std::int64_t i = 1; i < *size->integer(); ++i) result = combine(operation, result, at(terms.integer(i)));
    return result;
  }
  const auto [slope, rest] = terms.split(body, position);
  const bool is_linear =
      slope->integer() && std::ranges::count(subterms(rest, [](Term) { return true; }), position) == 0;
  if (reduction == Reduction::sum && is_linear && slope->integer() == 0) return combine("Multiply", body, size);
  if (reduction != Reduction::max && reduction != Reduction::min) return nullptr;
  const bool largest = reduction == Reduction::max;
  if (is_linear) return at((*slope->integer() > 0) == largest ? terms.plus(size, -1) : terms.integer(0));
  if (!body->boolean) return nullptr;
  return largest ? terms.any(body, position) : terms.negation(terms.any(terms.negation(body), position));
}

Term reduced(SymbolicGraph& graph, const Node& node, const std::vector<bool>& gone, TermList source, Term query) {
  const TermList& from = graph.shape(node.inputs[0]);
  std::vector<std::size_t> axes;
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    if (gone[axis]) source[axis] = graph.any_position(from[axis]);
    if (gone[axis] && from[axis]->integer() != 1) axes.push_back(axis);
  }
  Term exact = graph.element(node.inputs[0], source);
  for (const std::size_t axis : axes)
    exact = exact != nullptr ? reduced_exactly(graph, node, exact, source[axis], from[axis]) : nullptr;
  if (exact != nullptr) return exact;

  const Reduction reduction = node.as<Reduce>()->reduction;
  const Neutral neutral = reduction == Reduction::sum   ? Neutral::zero
                          : reduction == Reduction::max ? Neutral::hidden
                                                        : Neutral::none;
  TermList operands =
      take_axis(graph, from[axes.back()], query, neutral, line_of(graph, node.inputs[0], source, axes.back())).operands;
  axes.pop_back();
  for (const std::size_t axis : axes) {
    operands.push_back(from[axis]);
    graph.current().mixes = graph.current().mixes || from[axis]->has(mentions::step);
  }
  return graph.terms.fold(&node, operands);
}

Rule reduce_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& from = graph.shape(node.inputs[0]);
  const std::vector<bool> gone = axis_mask(graph.constants(node.inputs[1]), std::ssize(from));
  const bool keeps = node.as<Reduce>()->keep_dims;
  TermList shape;
  for (std::size_t axis = 0; axis < from.size(); ++axis) {
    if (!gone[axis] || keeps) shape.push_back(gone[axis] ? graph.terms.integer(1) : from[axis]);
  }
  return {shape, [&graph, &node, gone, keeps, shape](const TermList& at) {
            TermList source;
            auto next = at.begin();
            for (const bool is_gone : gone) source.push_back(!is_gone || keeps ? *next++ : nullptr);
            return reduced(graph, node, gone, source, query_of(graph, shape, at));
          }};
}

Rule cumulative_sum_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& shape = graph.shape(node.inputs[0]);
  return {shape, [&](const TermList& at) {
            Terms& terms = graph.terms;
            const CumulativeSum& sum = *node.as<CumulativeSum>();
            const std::size_t axis = axis_of(graph, node.inputs[1], shape.size());
            const Term count = terms.plus(
                sum.reverse ? terms.subtract(terms.plus(shape[axis], -1), at[axis]) : at[axis], sum.exclusive ? 0 : 1);
            const Term body = line_of(graph, node.inputs[0], at, axis)(graph.any_position(shape[axis]))[0];
            if (body->integer())
              return terms.apply(selector::operation("Multiply"), node.types[0], node.types[0], {body, count});
            graph.current().mixes = count->has(mentions::step);
            return terms.fold(&node, {body, count, at[axis]});
          }};
}

Rule softmax_rule(SymbolicGraph& graph, const Node& node) {
  const TermList& shape = graph.shape(node.inputs[0]);
  return {shape, [&](const TermList& at) {
            Terms& terms = graph.terms;
            const std::size_t axis = normalise_axis(node.as<Softmax>()->axis, std::ssize(shape));
            const Term query = query_of(graph, shape, at);
            const Taken taken =
                take_axis(graph, shape[axis], query, Neutral::hidden, line_of(graph, node.inputs[0], at, axis));
            const Term all = terms.fold(&node, taken.operands);
            const Term weight = terms.opaque(&node, 0, {all, at[axis]});
            if (!taken.is_causal) return weight;
            const Term of_sink = terms.opaque(&node, 1, {all, terms.subtract(at[axis], graph.keys)});
            return terms.select(terms.at_most(at[axis], query), weight,
                                terms.select(terms.less(at[axis], graph.keys), terms.integer(0), of_sink));
          }};
}

/// An element of the matrix in a stack that broadcasting to `batch` puts at the start of `at`.
Term matrix_element(SymbolicGraph& graph, Value value, TermList batch, const TermList& at, const TermList& inner) {
  const TermList& own = graph.shape(value);
  TermList source = first_of(at, batch.size());
  batch.insert(batch.end(), own.end() - std::ssize(inner), own.end());
  source.insert(source.end(), inner.begin(), inner.end());
  return graph.broadcast_element(value, batch, source);
}

TermList batch_of(SymbolicGraph& graph, Value value) {
  const TermList& shape = graph.shape(value);
  return first_of(shape, shape.size() - std::min<std::size_t>(shape.size(), 2));
}

Rule matmul_rule(SymbolicGraph& graph, const Node& node) {
  struct Side {
    Value value;
    bool depth_last;
    /// The axis of the output that its lines become; none for a vector.
    std::optional<std::size_t> axis = {};
  };
  std::array sides{Side{node.inputs[0], !node.as<MatMul>()->transpose_a},
                   Side{node.inputs[1], node.as<MatMul>()->transpose_b}};
  const TermList batch = graph.broadcast_shapes(batch_of(graph, node.inputs[0]), batch_of(graph, node.inputs[1]));
  TermList shape = batch;
  Term depth = nullptr;
  for (Side& side : sides) {
    const TermList& own = graph.shape(side.value);
    require(!own.empty());
    const Term size = own.rbegin()[own.size() == 1 || side.depth_last ? 0 : 1];
    depth = depth == nullptr ? size : graph.same_size(depth, size);
    if (own.size() == 1) continue;
    side.axis = shape.size();
    shape.push_back(own.rbegin()[side.depth_last ? 1 : 0]);
  }
  return {
      shape, [&graph, &node, sides, batch, shape, depth](const TermList& at) {
        const Line products = [&](Term position) {
          TermList factors;
          for (const Side& side : sides) {
            const TermList inner = !side.axis        ? TermList{position}
                                   : side.depth_last ? TermList{at[*side.axis], position}
                                                     : TermList{position, at[*side.axis]};
            factors.push_back(matrix_element(graph, side.value, batch, at, inner));
          }
          return TermList{graph.terms.apply(selector::operation("Multiply"), node.types[0], node.types[0], factors)};
        };
        if (depth->integer() == 1) return products(graph.terms.integer(0))[0];
        return graph.terms.fold(&node,
                                take_axis(graph, depth, query_of(graph, shape, at), Neutral::zero, products).operands);
      }};
}

/// What a mask adds to the score at `at` of all `scores`.
Term mask_addend(SymbolicGraph& graph, Value mask, const TermList& scores, const TermList& at) {
  Terms& terms = graph.terms;
  if (!mask) return terms.integer(0);
  const Term entry = graph.broadcast_element(mask, scores, at);
  if (mask.type() != DataType::boolean) return entry;
  return terms.select(terms.truth(entry), terms.integer(0), terms.constant(-infinity));
}

Rule attention_rule(SymbolicGraph& graph, const Node& node) {
  TermList batch;
  for (std::size_t i = 0; i < 3; ++i) {
    require(graph.shape(node.inputs[i]).size() >= 2);
    batch = graph.broadcast_shapes(batch, batch_of(graph, node.inputs[i]));
  }
  const Value mask = node.as<Attention>()->causal ? Value{} : node.inputs[Attention::mask_input];
  TermList scores = batch;
  scores.insert(scores.end(), {graph.shape(node.inputs[0]).rbegin()[1], graph.shape(node.inputs[1]).rbegin()[1]});
  // It may show a limit on the model's length.
  if (mask) graph.broadcast_shapes(scores, graph.shape(mask));
  TermList shape = scores;
  shape.back() = graph.shape(node.inputs[2]).back();
  return {shape, [&graph, &node, batch, mask, scores](const TermList& at) {
            Terms& terms = graph.terms;
            const Term row = at[batch.size()];
            const Term width = graph.shape(node.inputs[0]).back();
            const Term column = graph.any_position(width);
            const Line line = [&](Term key) {
              TermList of_score = at;
              of_score.back() = key;
              const Term addend = node.as<Attention>()->causal ? terms.select(terms.at_most(key, row), terms.integer(0),
                                                                              terms.constant(-infinity))
                                                               : mask_addend(graph, mask, scores, of_score);
              return TermList{addend, matrix_element(graph, node.inputs[1], batch, at, {key, column}),
                              matrix_element(graph, node.inputs[2], batch, at, {key, at.back()})};
            };
            const Term count = scores.back();
            const Term query = scores.rbegin()[1] == graph.tokens ? terms.add(graph.past, row) : nullptr;
            TermList operands = take_axis(graph, count, query, Neutral::hidden, line).operands;
            if (graph.current().mixes && query != nullptr) {
              const Term key = graph.any_position(count);
              const Term later =
                  for_later_keys(terms, line(key)[0], key, terms.add(terms.subtract(count, graph.tokens), row), count);
              graph.current().sees_later = !hides_key(later) && !later->has(mentions::unknown_size | mentions::state);
            }
            operands.insert(operands.end(), {width, matrix_element(graph, node.inputs[0], batch, at, {row, column})});
            if (const Value scale = node.input(Attention::scale_input)) graph.take_in(operands, scale);
            if (const Value sinks = node.input(Attention::sinks_input)) graph.take_in(operands, sinks);
            return terms.fold(&node, operands);
          }};
}

/// The keys and values in the cache are earlier steps' rows of the same inputs, so the step's rows stand for them.
Rule cached_attention_rule(SymbolicGraph& graph, const Node& node) {
  using enum selector::Attention::Input;
  const selector::Attention& fixed = node.as<CachedAttention>()->fixed;
  const TermList rows = first_of(graph.shape(node.inputs[q_input]), 2);
  const TermList shape{rows[0], rows[1], graph.terms.integer(fixed.heads), graph.terms.integer(fixed.value_dim)};
  return {shape, [&graph, &node, &fixed, shape](const TermList& at) {
            require(shape[1] == graph.tokens);
            TermList operands{at[2], at[3]};
            if (!fixed.causal) {
              const Line line = [&](Term key) {
                return TermList{mask_addend(graph, node.inputs[mask_input], {shape[0], shape[2], shape[1], graph.keys},
                                            {at[0], at[2], at[1], key})};
              };
              const Taken taken =
                  take_axis(graph, graph.keys, graph.terms.add(graph.past, at[1]), Neutral::hidden, line);
              operands.push_back(graph.terms.fold(&node, taken.operands));
              graph.current().sees_later = !taken.is_causal;
            }
            for (const auto input : {q_input, k_input, v_input})
              graph.take_in(operands, node.inputs[input], {at[0], at[1]});
            for (const auto input : {cosines_input, sines_input}) {
              if (node.input(input)) graph.take_in(operands, node.inputs[input], {nullptr, nullptr, at[1]});
            }
            for (const auto input : {q_gamma_input, k_gamma_input, sinks_input}) {
              if (node.input(input)) graph.take_in(operands, node.inputs[input]);
            }
            return graph.terms.fold(&node, operands, mentions::data);
          }};
}

}  // namespace

bool hides_key(Term addend) { return scores_of(addend).high <= hidden_below; }

std::optional<Rule> reduction_rule(SymbolicGraph& graph, const Node& node) {
  if (node.as<Reduce>() != nullptr) return reduce_rule(graph, node);
  if (node.as<CumulativeSum>() != nullptr) return cumulative_sum_rule(graph, node);
  if (node.as<Softmax>() != nullptr) return softmax_rule(graph, node);
  if (node.as<MatMul>() != nullptr) return matmul_rule(graph, node);
  if (node.as<Attention>() != nullptr) return attention_rule(graph, node);
  if (node.as<CachedAttention>() != nullptr) return cached_attention_rule(graph, node);
  return std::nullopt;
}

}  // namespace nibble::graph
