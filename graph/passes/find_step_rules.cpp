#include <algorithm>

#include "graph/analysis/text_flow.hpp"
#include "graph/passes/passes.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/copies.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/sources.hpp"
#include "nibble/error.hpp"

namespace nibble::graph {
namespace {

using Kind = Expression::Kind;

/// An input of a node whose every element is factor * (past + tokens) + offset.
struct LengthUse {
  Node* reader;
  std::size_t input;
  std::int64_t factor, offset;
};

/// Whether the term stays the same when the step starts later and ends where it did.
bool depends_on_end_alone(TextFlow& flow, Term term) try {
  Terms& terms = flow.terms;
  return term->has(mentions::step) && terms.rebuild(term, {{flow.past, terms.plus(flow.past, 1)},
                                                           {flow.tokens, terms.plus(flow.tokens, -1)}}) == term;
} catch (const Error&) {
  return false;
}

/// Where the length of the text so far, however the graph finds it, goes into data.
std::vector<LengthUse> find_length_uses(const Graph& graph, TextFlow& flow) {
  std::vector<LengthUse> uses;
  std::vector<bool> reaches_data(graph.size());
  const std::vector<Node*> nodes = graph.nodes();
  std::for_each(nodes.rbegin(), nodes.rend(), [&](Node* node) {
    if (!node->computed || !(reaches_data[node->index] || flow.entry(*node).element->has(mentions::data))) return;
    for (std::size_t i = 0; i < node->inputs.size(); ++i) {
      if (!node->inputs[i] || (node->primitive->use_of(i) != Primitive::Use::data && node->as<Choose>() == nullptr))
        continue;
      const Term element = flow.entry(*node->inputs[i].node).element;
      if (element->has(mentions::data) || !depends_on_end_alone(flow, element)) continue;
      const auto factor = element->is_integer() ? flow.terms.split(element, flow.past).first->integer() : std::nullopt;
      const auto offset = factor ? flow.terms.add(element, flow.keys, -*factor)->integer() : std::nullopt;
      if (offset) uses.push_back({node, i, *factor, *offset});
      if (!offset) reaches_data[node->inputs[i]->index] = true;
    }
  });
  return uses;
}

/// Adds the input, whose preset of 0 leaves the model as it is.
const Node* add_text_length(Graph& graph, const std::vector<LengthUse>& uses) {
  const Value length = graph.add("text_length", Parameter(DataType::i64, Shape{}), {});
  graph.step_rules.text_length_input = graph.inputs.size();
  graph.inputs.push_back({{"text_length"}, DataType::i64, length.node, Tensor(DataType::i64, {})});
  std::map<const Node*, Value> replacements;
  for (const LengthUse& use : uses) {
    const Value old = use.reader->inputs[use.input];
    const std::string name = old->name + "/of_whole_text";
    const auto with = [&](std::string_view operation, Value x, std::int64_t constant) {
      return graph.add(name, Eltwise::single(operation, {x.type(), x.type()}),
                       {x, graph.constant(Tensor::from_integers(x.type(), {}, {&constant, 1}))});
    };
    Value& replacement = replacements[old.node];
    if (!replacement) {
      Value given = use.factor == 1 ? length : with("Multiply", length, use.factor);
      if (use.offset != 0) given = with("Add", given, use.offset);
      if (given.type() != old.type()) given = graph.add(name, Eltwise::convert(old.type()), {given});
      replacement =
          graph.add(name, Eltwise::single("Select", {length.type(), old.type(), old.type()}), {length, given, old});
    }
    Graph::set_input(*use.reader, use.input, replacement);
  }
  graph.tidy();
  return length.node;
}

/// Integer terms of nothing but the text's length, in a form that outlives the analysis.
class Regime {
 public:
  /// Takes the largest such terms inside the readers: all else about them is the same at every length.
  explicit Regime(const TermList& readers) {
    std::map<Term, std::size_t> places;
    std::set<std::size_t> keys;
    for (const Term reader : readers) {
      for (const Term term : subterms(reader, [](Term) { return true; })) {
        Step step{term->kind, term->number, term->factors, {}};
        for (const Term operand : term->operands) {
          if (places.contains(operand)) step.operands.push_back(places[operand]);
        }
        if (step.operands.size() == term->operands.size() && is_computable(term)) {
          if (places.try_emplace(term, steps_.size()).second) steps_.push_back(step);
          if (term == reader) keys.insert(places[term]);
          continue;
        }
        for (const Term operand : term->operands) {
          if (places.contains(operand) && operand->has(mentions::text_length)) keys.insert(places[operand]);
        }
      }
    }
    keys_.assign(keys.begin(), keys.end());
  }

  std::int64_t operator()(std::int64_t length) const {
    std::vector<std::uint64_t> values;
    values.reserve(steps_.size());
    for (const Step& step : steps_) values.push_back(evaluate(step, values, length));
    constexpr std::uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    std::uint64_t regime = 0;
    for (const std::size_t key : keys_) regime = regime * golden_ratio + values[key];
    return static_cast<std::int64_t>(regime);
  }

 private:
  struct Step {
    Kind kind;
    std::int64_t number;
    std::vector<std::int64_t> factors;
    std::vector<std::size_t> operands;
  };

  static bool is_computable(Term term) {
    if (term->kind == Kind::variable) return term->has(mentions::text_length);
    if (term->kind == Kind::quotient) return term->operands[1]->integer().has_value();
    return term->kind == Kind::sum || term->kind == Kind::product || term->kind == Kind::nonnegative ||
           term->kind == Kind::select;
  }

  /// Unsigned, so that it wraps as the model's arithmetic does.
  static std::uint64_t evaluate(const Step& step, const std::vector<std::uint64_t>& values, std::int64_t length) {
    const auto operand = [&](std::size_t i) { return values[step.operands[i]]; };
    const auto with_sign = [&](std::size_t i) { return static_cast<std::int64_t>(operand(i)); };
    std::uint64_t result = step.kind == Kind::product ? 1 : step.number;
    switch (step.kind) {
      case Kind::variable: return length;
      case Kind::nonnegative: return with_sign(0) >= 0 ? 1 : 0;
      case Kind::select: return operand(operand(0) != 0 ? 1 : 2);
      case Kind::quotient: return with_sign(0) / with_sign(1) - (with_sign(0) % with_sign(1) < 0 ? 1 : 0);
      default:
        for (std::size_t i = 0; i < step.operands.size(); ++i)
          result = step.kind == Kind::product ? result * operand(i) : result + operand(i) * step.factors[i];
        return result;
    }
  }

  std::vector<Step> steps_;
  std::vector<std::size_t> keys_;
};

/// For a model that cannot be cut at every length. Gemma 2's exports of 2024 count their window from the start of the
/// step, which shows only in a text that is longer than the window.
std::int64_t longest_cut_text(const Graph& graph, const TextInputs& inputs) {
  constexpr std::int64_t shortest = 16, longest = 1 << 20;
  const auto can_cut = [&](std::int64_t length) {
    return TextFlow(graph, inputs, TextFlow::Steps::own, length).fault().empty();
  };
  if (!can_cut(shortest)) return 0;
  std::int64_t proved = shortest;
  for (std::int64_t stride = longest / 2; stride > 0; stride /= 2) proved += can_cut(proved + stride) ? stride : 0;
  return proved;
}

std::string why_not_shared(const Graph& graph, const TextInputs& inputs) {
  const std::vector<Node*> nodes = graph.nodes();
  for (const Node* node : nodes) {
    if (node->as<ReadValue>() != nullptr || node->as<Assign>() != nullptr)
      return describe(*node) +
             " keeps state that is neither a fused attention's KV cache nor a fused recurrent layer's";
    if (node->as<CachedAttention>() != nullptr && !node->as<CachedAttention>()->fixed.causal)
      return describe(*node) + " has a mask that is not shown to be causal with padding and a window";
  }
  const TextFlow flow(graph, inputs, TextFlow::Steps::shared);
  for (const Node* node : nodes) {
    const bool holds_past = node->as<KvCache>() != nullptr || node->as<KeyPadding>() != nullptr ||
                            node->as<ShapeOf>() != nullptr || node == inputs.attention_mask;
    TermList terms = flow.entry(*node).shape.value_or(TermList{});
    terms.push_back(flow.entry(*node).element);
    if (!holds_past && std::ranges::any_of(terms, [](Term term) { return term->has(mentions::past); })) {
      return describe(*node) + " reads attention_mask or the KV cache's length" +
             (inputs.positions == nullptr ? ", and the model has no input position_ids" : "");
    }
  }
  return flow.fault();
}

}  // namespace

void find_step_rules(Graph& graph, const PassSettings& /*settings*/) {
  if (graph.first_position == nullptr) return;
  TextInputs inputs{find_input(graph, "attention_mask"), find_input(graph, "position_ids"),
                    find_input(graph, "beam_idx")};
  StepRules& rules = graph.step_rules;
  std::optional<TextFlow> flow(std::in_place, graph, inputs, TextFlow::Steps::own);
  rules.cannot_cut = flow->fault();
  if (const auto uses = rules.cannot_cut.empty() ? std::vector<LengthUse>{} : find_length_uses(graph, *flow);
      !uses.empty()) {
    inputs.text_length = add_text_length(graph, uses);
    rules.cannot_cut = flow.emplace(graph, inputs, TextFlow::Steps::own).fault();
  }
  if (!rules.cannot_cut.empty()) rules.cuts_up_to = longest_cut_text(graph, inputs);
  if (rules.cuts_up_to > 0) flow.emplace(graph, inputs, TextFlow::Steps::own, rules.cuts_up_to);
  rules.regime = Regime(flow->length_readers());
  rules.cannot_share = rules.cannot_cut.empty() ? why_not_shared(graph, inputs) : rules.cannot_cut;
}

}  // namespace nibble::graph
