#pragma once

#include <functional>

#include "graph/analysis/terms.hpp"
#include "graph/graph.hpp"

namespace nibble::graph {

/// A language model's tensors in every step at once: sizes are terms in `batch`, `past` and `tokens`, and an element is
/// a term in those and its own index. What no rule covers becomes an opaque term of all that it may depend on.
///
/// An input's first axis is the batch and another dynamic one the tokens, except that the attention mask, whose
/// elements are 0 or 1, also spans the past. What a loop carries keeps its shape. The graph must not change while this
/// is in use.
class SymbolicGraph {
 public:
  /// How one node follows from its inputs.
  struct Rule {
    TermList shape;
    /// Empty if it may depend on all elements of all inputs.
    std::function<Term(const TermList& index)> element;
  };

  struct Entry {
    /// None if not even the rank is known.
    std::optional<TermList> shape;
    /// At `index(*shape)`.
    Term element = nullptr;
    /// An element takes in an axis whose size depends on the step.
    bool mixes = false;
    /// It is attention in which a query may see later keys, wherever the keys start.
    bool sees_later = false;
  };

  /// Follows shapes and the attention mask, which may be null, but not the elements of other inputs.
  SymbolicGraph(const Graph& graph, const Node* attention_mask);
  SymbolicGraph(const SymbolicGraph&) = delete;
  SymbolicGraph& operator=(const SymbolicGraph&) = delete;
  virtual ~SymbolicGraph() = default;

  Terms terms;
  Term batch, past, tokens;
  /// past + tokens.
  Term keys;

  bool follows_data() const { return follows_data_; }
  const Node* attention_mask() const { return attention_mask_; }
  const Entry& entry(const Node& node) const { return entries_[node.index]; }
  bool has_shape(Value value, const TermList& expected) const { return value && entry(*value.node).shape == expected; }

  /// These fail where the rank is not known.
  const TermList& shape(Value value) const;
  Term element(Value value, const TermList& index);
  /// The element that broadcasting to `shape` puts at `index`.
  Term broadcast_element(Value value, const TermList& shape, const TermList& index);

  /// A variable for each axis. Along the tokens it counts from the start of the text, so that a term that is the same
  /// however the text is cut does not mention the step.
  TermList index(const TermList& shape);
  TermList integers(const Shape& values);

  // For the rules.

  /// The elements of a small operand such as a shape, and the same where they must be constants.
  TermList list(Value value);
  std::vector<std::int64_t> constants(Value value);
  Term unknown_size();
  /// `value`, or if it may be negative a size that is not known.
  Term as_size(Term value);
  /// The size of two that must be equal, and of two that are broadcast together.
  Term same_size(Term a, Term b);
  TermList broadcast_shapes(TermList a, TermList b);
  Term flatten(const TermList& shape, const TermList& index);
  TermList unflatten(const TermList& shape, Term position);
  /// A new variable that ranges over an axis.
  Term any_position(Term size);
  /// Appends an element to `operands`, with the sizes of the axes that it ranges over: those where `index` is null or
  /// ends early.
  void take_in(TermList& operands, Value value, TermList index = {});
  /// The position in its text of a row of the step, which `node` gives.
  Term position(const Node& node, Term row);
  /// The entry of the node whose rule is being applied.
  Entry& current() { return *current_; }

 protected:
  struct Sequence {
    /// It lies among the rows of others, so the step's first row is not at `past`.
    bool shares_step;
  };
  /// For a batch of one, with the elements of all inputs. Nothing is known before `run`.
  SymbolicGraph(const Graph& graph, const Node* attention_mask, Sequence sequence);
  void run();

  virtual Term input_element(const Node& parameter, const TermList& index);
  /// May replace the element that the node's rule has given.
  virtual Term summarise(const Node& /*node*/, const Entry& entry) { return entry.element; }

  const Graph& graph_;
  /// The number of the step's first row.
  Term first_row_;

 private:
  void visit(const Node& node);
  std::optional<Rule> source_rule(const Node& node);
  TermList declared_shape(const Node& node, Term length);
  bool learn_limit(Term a, Term b);
  bool find_irregular_variables();

  const Node* attention_mask_;
  bool follows_data_ = false;
  std::vector<Entry> entries_;
  Entry* current_ = nullptr;
  /// Variables that neither keep their size nor grow by the step's tokens.
  std::set<std::size_t> irregular_;
  bool has_learned_ = false;
  std::int64_t next_name_;
};

/// Whether that input's elements, and not just its shape, reach the node's.
bool passes_elements(const Node& node, std::size_t input);

/// Whether adding this to a score leaves its key no weight, beside scores of a usual size.
bool hides_key(Term addend);

}  // namespace nibble::graph
