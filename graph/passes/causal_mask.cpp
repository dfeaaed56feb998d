#include "graph/passes/causal_mask.hpp"

#include <algorithm>

#include "nibble/error.hpp"

namespace nibble::graph {
namespace {

/// The kernels count keys in 32 bits.
constexpr std::int64_t largest_window = 1 << 30;
constexpr std::size_t most_windows = 16;

/// An element of a mask, anywhere in it.
class MaskElement {
 public:
  MaskElement(Value mask, SymbolicGraph& graph)
      : graph_(graph), terms_(graph.terms), is_boolean_(mask.type() == DataType::boolean) {
    const TermList shape{graph.batch, terms_.integer(1), graph.tokens, graph.keys};
    const TermList at = graph.index(shape);
    sequence_ = at[0];
    query_ = terms_.add(graph.past, at[2]);
    key_ = at[3];
    element_ = graph.broadcast_element(mask, shape, at);
    if (is_boolean_) element_ = terms_.truth(element_);
  }

  bool reads_padding() const {
    return graph_.attention_mask() != nullptr && std::ranges::count(subterms(element_, [](Term) { return true; }),
                                                                    graph_.attention_mask(), &Expression::subject) > 0;
  }

  /// None, and each distance between the query and the key at which a comparison changes.
  std::set<std::int64_t> possible_windows() const {
    std::set<std::int64_t> windows{0};
    const Term distance = terms_.subtract(query_, key_);
    for (const Term term : subterms(element_, [](Term) { return true; })) {
      if (term->kind != Expression::Kind::nonnegative) continue;
      for (const std::int64_t window : {terms_.plus(terms_.add(term->operands[0], distance), 1)->integer().value_or(0),
                                        terms_.subtract(distance, term->operands[0])->integer().value_or(0)}) {
        if (window > 0 && window <= largest_window && windows.size() < most_windows) windows.insert(window);
      }
    }
    return windows;
  }

  bool follows(const CausalMask& rule) const {
    const Terms::Scope scope(terms_);
    // Exporters differ on a query that sees nothing, which is itself padding and whose result nothing uses.
    const Term seen_key = graph_.any_position(graph_.keys);
    for (const Term condition : conditions(rule, seen_key)) terms_.assume(condition);
    terms_.add_witness(seen_key);

    // The key fails the first condition, or the second but not the first, and so on; or it meets all.
    for (const Term condition : conditions(rule, key_)) {
      if (!is_hidden_unless(condition)) return false;
      if (!terms_.assume(condition)) return true;
    }
    return terms_.by_cases(element_)->integer() == (is_boolean_ ? 1 : 0);
  }

 private:
  TermList conditions(const CausalMask& rule, Term key) const {
    TermList all{terms_.at_most(key, query_)};
    if (rule.window > 0) all.push_back(terms_.less(query_, terms_.plus(key, rule.window)));
    if (rule.padding) all.push_back(terms_.opaque_boolean(graph_.attention_mask(), {sequence_, key}));
    return all;
  }

  bool is_hidden_unless(Term condition) const {
    const Terms::Scope scope(terms_);
    if (!terms_.assume(condition, false)) return true;
    return is_hiding(terms_.by_cases(element_));
  }

  /// Whether every case is a constant that hides.
  bool is_hiding(Term cases) const {
    std::set<Term> hiding;
    for (const Term term : subterms(cases, [](Term) { return true; })) {
      const bool is_case = term->kind == Expression::Kind::select;
      if (is_case       ? hiding.contains(term->operands[1]) && hiding.contains(term->operands[2])
          : is_boolean_ ? term->integer() == 0
                        : term->constant() && hides_key(term)) {
        hiding.insert(term);
      }
    }
    return hiding.contains(cases);
  }

  SymbolicGraph& graph_;
  Terms& terms_;
  bool is_boolean_;
  Term sequence_, query_, key_, element_;
};

}  // namespace

std::optional<CausalMask> prove_causal_mask(Value mask, SymbolicGraph& graph) try {
  const Term one = graph.terms.integer(1);
  TermList shape = graph.shape(mask);
  if (shape.size() < 4) shape.insert(shape.begin(), 4 - shape.size(), one);
  if (shape != TermList{shape[0] == one ? one : graph.batch, one, graph.tokens, graph.keys}) return std::nullopt;
  const MaskElement element(mask, graph);
  for (const std::int64_t window : element.possible_windows()) {
    const CausalMask rule{window, element.reads_padding()};
    if (element.follows(rule)) return rule;
  }
  return std::nullopt;
} catch (const Error&) {
  return std::nullopt;
}

}  // namespace nibble::graph
