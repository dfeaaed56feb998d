#include "graph/analysis/text_flow.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/gather.hpp"

#include "graph/primitives/host_table.hpp"
#include "graph/primitives/loop.hpp"
#include "graph/primitives/recurrent.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

constexpr const char* mixes_rows = "mixes the rows of a step";
constexpr const char* sees_later = "lets a query see later keys, or hides them by a rule that depends on the step";
constexpr const char* reads_step = "depends on the step's size, or on a row's place in the step";

/// Whether it gives each element of its first input once at most, and nothing else.
bool only_rearranges(const Node& node) {
  return node.as<ViewPrimitive>() != nullptr || node.as<Gather>() != nullptr || node.as<Assign>() != nullptr ||
         (node.as<CopyPrimitive>() != nullptr && node.as<Concat>() == nullptr) ||
         (node.as<Eltwise>() != nullptr && node.as<Eltwise>()->is("Convert"));
}

const Node* origin(const Node* node) {
  while (only_rearranges(*node)) node = node->inputs[0].node;
  return node;
}

bool has_unknown_size(const SymbolicGraph::Entry& entry) {
  return !entry.shape || std::ranges::any_of(*entry.shape, [](Term size) { return size->has(mentions::unknown_size); });
}

/// The parts of a tensor that a loop takes in turn are judged with the loop.
bool is_cut_for_loop(const Node& node) {
  return node.as<Gather>() != nullptr && node.inputs[1]->as<HostTable>() != nullptr &&
         std::ranges::all_of(node.users, [](const Node* user) { return user->as<Loop>() != nullptr; });
}

bool reads_earlier_rows(const Node& node) {
  return node.as<Attention>() != nullptr || node.as<CachedAttention>() != nullptr ||
         node.as<RecurrentLayer>() != nullptr;
}

}  // namespace

const Node* find_input(const Graph& graph, std::string_view name) {
  for (const Port& port : graph.inputs) {
    if (std::ranges::count(port.names, name) > 0) return port.node;
  }
  return nullptr;
}

std::string describe(const Node& node) { return fmt::format("{} '{}'", node.primitive->name(), node.name); }

TextFlow::TextFlow(const Graph& graph, const TextInputs& inputs, Steps steps, std::optional<std::int64_t> longest)
    : SymbolicGraph(graph, inputs.attention_mask, {steps == Steps::shared}),
      inputs_(inputs),
      steps_(steps),
      blames_(graph.size()),
      looks_ahead_(graph.size()),
      feeds_variable_(graph.size()) {
  const std::vector<Node*> nodes = graph.nodes();
  std::for_each(nodes.rbegin(), nodes.rend(), [&](const Node* node) {
    const bool passes = feeds_variable_[node->index] && (only_rearranges(*node) || node->as<Eltwise>() != nullptr);
    for (std::size_t i = 0; i < node->inputs.size() && (passes || node->as<Assign>() != nullptr); ++i) {
      if (passes_elements(*node, i)) feeds_variable_[node->inputs[i]->index] = true;
    }
  });
  if (longest) terms.assume(terms.at_most(keys, terms.integer(*longest)));
  run();
}

Term TextFlow::input_element(const Node& parameter, const TermList& at) {
  const bool is_shared = steps_ == Steps::shared;
  if (&parameter == inputs_.text_length)
    return terms.variable(-1, terms.integer(1), nullptr, mentions::text_length, *keys->magnitude);
  if (&parameter == inputs_.beams) return terms.integer(0);
  if (&parameter == inputs_.attention_mask) return terms.integer(1);
  TermList in_text = at;
  for (std::size_t axis = 0; axis < at.size(); ++axis) {
    if ((*entry(parameter).shape)[axis] != tokens) continue;
    in_text[axis] = terms.add(first_row_, at[axis]);
    if (&parameter == inputs_.positions && !is_shared) return in_text[axis];
  }
  return terms.opaque(&parameter, 0, in_text, mentions::data);
}

/// Whether it is the keys or values of the whole text: a variable with the step's rows appended, and kept as that.
bool TextFlow::appends_to_cache(const Node& node) const {
  if (node.as<Concat>() == nullptr || node.inputs.size() != 2 || !entry(node).shape) return false;
  const auto* read = origin(node.inputs[0].node)->as<ReadValue>();
  if (read == nullptr || std::ranges::count(*entry(node).shape, keys) != 1 || !has_rows(entry(*node.inputs[1].node)))
    return false;
  return std::ranges::any_of(graph_.sinks, [&](const Node* sink) {
    return sink->as<Assign>() != nullptr && sink->as<Assign>()->variable == read->variable && origin(sink) == &node;
  });
}

bool TextFlow::has_rows(const Entry& entry) const {
  return entry.shape && std::ranges::count(*entry.shape, tokens) == 1 &&
         std::ranges::all_of(*entry.shape, [&](Term size) { return size == tokens || size->integer(); });
}

TextFlow::Blame TextFlow::inherited_blame(const Node& node) const {
  Blame blame;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (!passes_elements(node, i)) continue;
    const Blame& other = blames_[node.inputs[i]->index];
    if (other.node != nullptr && (blame.node == nullptr || (blame.may_be_carried && !other.may_be_carried)))
      blame = other;
  }
  blame.may_be_carried = blame.may_be_carried && (only_rearranges(node) || node.as<Eltwise>() != nullptr);
  return blame;
}

Term TextFlow::unsettled(const Node& node) {
  return terms.opaque(&node, 0, index(entry(node).shape.value_or(TermList{})), mentions::step | mentions::data);
}

Term TextFlow::settle(const Node& node, Term element) {
  blames_[node.index] = {};
  trusts_state_ = trusts_state_ || element->has(mentions::state);
  if (element->has(mentions::text_length)) length_readers_.push_back(element);
  const TermList& shape = *entry(node).shape;
  TermList in_text = index(shape);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == tokens) in_text[axis] = terms.add(first_row_, in_text[axis]);
  }
  return terms.opaque(&node, 0, in_text, mentions::data);
}

Term TextFlow::summarise(const Node& node, const Entry& entry) {
  Blame& blame = blames_[node.index] = inherited_blame(node);
  const auto condemn = [&](const Node& culprit, const char* what) {
    blame = blame.node != nullptr ? Blame{blame.node, blame.what} : Blame{&culprit, what};
  };
  const Node*& ahead = looks_ahead_[node.index] = nullptr;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (passes_elements(node, i) && ahead == nullptr && entry.element->has(mentions::data | mentions::state))
      ahead = looks_ahead_[node.inputs[i]->index];
  }

  if (is_cut_for_loop(node)) return entry.element;
  const bool appends = appends_to_cache(node);
  Term element = appends ? this->entry(*node.inputs[1].node).element : entry.element;
  const bool has_state = element->has(mentions::state);
  if (ahead != nullptr && (appends || entry.mixes || reads_earlier_rows(node))) {
    condemn(*ahead, mixes_rows);
    return unsettled(node);
  }
  if (entry.sees_later) condemn(node, sees_later);
  if (entry.mixes && !has_state && blame.node == nullptr) {
    const auto* reduce = node.as<Reduce>();
    blame = {&node, mixes_rows,
             feeds_variable_[node.index] && (reduce == nullptr || reduce->reduction != Reduction::mean)};
    if (reduce != nullptr) ahead = &node;
  }

  if ((appends || has_rows(entry)) && element->has(mentions::step) && !has_state && blame.node == nullptr)
    element = terms.by_cases(element, mentions::step);
  const bool is_data = element->has(mentions::data | mentions::state) || node.as<Result>() != nullptr;
  if (!appends && !(is_data && has_rows(entry))) {
    if (!element->has(mentions::step | mentions::state)) blame = {};
    return element;
  }
  if (has_state && (blame.node == nullptr || blame.may_be_carried)) return settle(node, element);

  if (!element->has(mentions::step | mentions::state)) return settle(node, element);
  if (blame.node == nullptr) condemn(node, reads_step);
  return appends ? unsettled(node) : element;
}

std::string TextFlow::fault() const {
  const Node& logits = *graph_.outputs[0].node;
  Blame blame = blames_[logits.index];
  if (blame.node == nullptr && !has_rows(entry(logits))) {
    const std::vector<Node*> nodes = graph_.nodes();
    const auto lost = std::ranges::find_if(nodes, [&](const Node* node) { return has_unknown_size(entry(*node)); });
    blame = {lost != nodes.end() ? *lost : &logits, "is not known to have a row for each token"};
  }
  for (const Node* sink : graph_.sinks) {
    const Blame& kept = blames_[sink->index];
    const bool is_carried = kept.may_be_carried && entry(*sink).element->has(mentions::state);
    if (blame.node == nullptr && trusts_state_ && sink->as<Assign>() != nullptr && !is_carried) blame = kept;
  }
  return blame.node == nullptr ? "" : describe(*blame.node) + " " + blame.what;
}

}  // namespace nibble::graph
