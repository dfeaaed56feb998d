#pragma once

#include "graph/analysis/symbolic_graph.hpp"

namespace nibble::graph {

/// The inputs of a language model that the token loop fills. Any may be null.
struct TextInputs {
  const Node* attention_mask = nullptr;
  const Node* positions = nullptr;
  const Node* beams = nullptr;
  const Node* text_length = nullptr;
};

/// Follows a text through a language model as the token loop feeds it, to show that a row of the logits does not depend
/// on the step that it is computed in.
///
/// A tensor with a row for each token is *settled* once its element does not mention the step. It is then replaced by
/// an opaque term of its index, which keeps the terms small. What a variable other than a KV cache carries from step to
/// step is trusted: rows that take it in count as settled.
class TextFlow final : public SymbolicGraph {
 public:
  enum class Steps : std::uint8_t {
    own,     ///< A step holds consecutive tokens of one text.
    shared,  ///< A step holds rows of several texts, whose positions are unrelated.
  };

  /// With `longest`, only for texts up to that length.
  TextFlow(const Graph& graph, const TextInputs& inputs, Steps steps, std::optional<std::int64_t> longest = {});

  /// Why the logits depend on the step, with the node's name; empty if they do not.
  std::string fault() const;

  /// The terms that have been settled and mention the text's length.
  const TermList& length_readers() const { return length_readers_; }

 private:
  /// The first reason for which a node is not settled.
  struct Blame {
    const Node* node = nullptr;
    const char* what = "";
    /// It is a sum or the like over the step's tokens, which a variable may still complete.
    bool may_be_carried = false;
  };

  Term input_element(const Node& parameter, const TermList& index) override;
  Term summarise(const Node& node, const Entry& entry) override;
  Blame inherited_blame(const Node& node) const;
  bool appends_to_cache(const Node& node) const;
  bool has_rows(const Entry& entry) const;
  Term unsettled(const Node& node);
  Term settle(const Node& node, Term element);

  TextInputs inputs_;
  Steps steps_;
  std::vector<Blame> blames_;
  /// By node: a reduction over the step's tokens that has gone into its rows, of which only the last is then right.
  std::vector<const Node*> looks_ahead_;
  /// By node: its elements reach a variable through nothing but elementwise operations and copies.
  std::vector<bool> feeds_variable_;
  /// Some rows have taken in what a variable carries.
  bool trusts_state_ = false;
  TermList length_readers_;
};

/// Null if the model has no input of that name.
const Node* find_input(const Graph& graph, std::string_view name);

/// A node as messages name it.
std::string describe(const Node& node);

}  // namespace nibble::graph
