#include "graph/analysis/symbolic_graph.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "graph/analysis/rules.hpp"
#include "graph/primitives/loop.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

/// Arithmetic counts as exact if its type holds the result up to these sizes.
constexpr double usual_length = 1 << 20, usual_batch = 1 << 8;

constexpr std::int64_t most_listed = 64;
constexpr int most_rounds = 4;
constexpr std::size_t most_axes = 32;
/// Far more than exports take, and little enough to keep the time for any graph in proportion to its size.
constexpr std::int64_t spare_steps = 1 << 20, steps_a_node = 1 << 9;

/// The variables of an index are named after their axes.
enum Name : std::uint8_t { batch_name = 64, past_name, tokens_name, first_row_name, first_free_name };

/// The batch size, if all inputs of two axes declare the same.
std::optional<std::int64_t> declared_batch(const Graph& graph) {
  std::set<std::int64_t> sizes;
  for (const Port& port : graph.inputs) {
    if (port.node->shape && port.node->shape->size() == 2) sizes.insert(port.node->shape->front());
  }
  return sizes.size() == 1 && *sizes.begin() > 0 ? std::optional(*sizes.begin()) : std::nullopt;
}

}  // namespace

bool passes_elements(const Node& node, std::size_t input) {
  return node.inputs[input] &&
         (node.primitive->use_of(input) != Primitive::Use::shape || node.as<LoopResult>() != nullptr);
}

SymbolicGraph::SymbolicGraph(const Graph& graph, const Node* attention_mask, Sequence sequence)
    : terms(spare_steps + steps_a_node * static_cast<std::int64_t>(graph.size())),
      graph_(graph),
      attention_mask_(attention_mask),
      follows_data_(true),
      next_name_(first_free_name) {
  batch = terms.integer(1);
  past = terms.variable(past_name, terms.integer(0), nullptr, mentions::step | mentions::past, usual_length);
  tokens = terms.variable(tokens_name, terms.integer(1), nullptr, mentions::step, usual_length);
  keys = terms.add(past, tokens);
  first_row_ = sequence.shares_step ? terms.variable(first_row_name, nullptr, nullptr, mentions::step) : past;
}

SymbolicGraph::SymbolicGraph(const Graph& graph, const Node* attention_mask)
    : SymbolicGraph(graph, attention_mask, Sequence{false}) {
  const auto declared = declared_batch(graph);
  batch = declared ? terms.integer(*declared) : terms.variable(batch_name, terms.integer(1), nullptr, 0, usual_batch);
  follows_data_ = false;
  run();
}

void SymbolicGraph::run() {
  const std::vector<Node*> nodes = graph_.nodes();
  for (int round = 1;; ++round) {
    entries_.assign(nodes.size(), {});
    has_learned_ = false;
    for (const Node* node : nodes) visit(*node);
    if (!find_irregular_variables() && (!has_learned_ || round >= most_rounds)) return;
    for (std::size_t variable = 0; round >= most_rounds && variable < graph_.variables.size(); ++variable)
      irregular_.insert(variable);
  }
}

/// The induction step for the variables' shapes.
bool SymbolicGraph::find_irregular_variables() {
  std::map<std::size_t, std::optional<TermList>> assigned;
  for (const Node* sink : graph_.sinks) {
    if (const auto* assign = sink->as<Assign>()) assigned[assign->variable] = entry(*sink).shape;
  }
  const std::size_t before = irregular_.size();
  for (const Node* node : graph_.nodes()) {
    const auto* read = node->as<ReadValue>();
    if (read == nullptr || !entry(*node).shape) continue;
    TermList next = *entry(*node).shape;
    std::ranges::replace(next, past, keys);
    if (assigned.try_emplace(read->variable, entry(*node).shape).first->second != next)
      irregular_.insert(read->variable);
  }
  return irregular_.size() > before;
}

void SymbolicGraph::visit(const Node& node) {
  Entry& own = *(current_ = &entries_[node.index]);
  bool reads_data = false;
  unsigned inherited = 0;
  for (std::size_t i = 0; i < node.inputs.size(); ++i) {
    if (!passes_elements(node, i)) continue;
    inherited |= entry(*node.inputs[i].node).element->mentions;
    reads_data = !follows_data_ && (inherited & (mentions::data | mentions::state)) != 0;
  }

  try {
    std::optional<Rule> rule = source_rule(node);
    for (const auto family :
         {table_rule, computation_rule, reduction_rule, movement_rule, indexing_rule, recurrent_rule}) {
      if (!rule) rule = family(*this, node);
    }
    if (rule && (rule->shape.size() > most_axes || (node.shape && node.shape->size() != rule->shape.size())))
      fail("its rank is not the one that was inferred");
    if (rule) own.shape = rule->shape;
    if (rule && rule->element && !reads_data) own.element = rule->element(index(rule->shape));
  } catch (const Error&) {
    // The node is one of those that have no rule.
  }
  if (!own.shape && node.shape) own.shape = declared_shape(node, nullptr);

  try {
    if (own.element == nullptr && own.shape) {
      TermList operands = index(*own.shape);
      for (std::size_t i = 0; i < node.inputs.size() && !reads_data; ++i) {
        if (passes_elements(node, i)) take_in(operands, node.inputs[i]);
        if (node.inputs[i]) std::ranges::copy(shape(node.inputs[i]), std::back_inserter(operands));
      }
      own.element = terms.fold(&node, operands, reads_data ? mentions::data : 0);
    }
    if (own.element != nullptr) own.element = summarise(node, own);
  } catch (const Error&) {
    own.element = nullptr;
  }
  if (own.element != nullptr) return;
  own.mixes = true;
  own.element = terms.opaque(&node, 0, own.shape ? index(*own.shape) : TermList{}, inherited | mentions::step);
  own.element = summarise(node, own);
}

/// With `length` for the dynamic axes but the batch; without, no dynamic size is known.
TermList SymbolicGraph::declared_shape(const Node& node, Term length) {
  const Shape& declared = *node.shape;
  const auto first_dynamic = std::ranges::find(declared, dynamic) - declared.begin();
  const auto batch_axis = std::ranges::count(declared, dynamic) > 1 ? first_dynamic : 0;
  TermList shape = integers(declared);
  for (std::ptrdiff_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (declared[axis] == dynamic)
      shape[axis] = length == nullptr ? unknown_size() : axis == batch_axis ? batch : length;
  }
  return shape;
}

std::optional<SymbolicGraph::Rule> SymbolicGraph::source_rule(const Node& node) {
  const auto unseen = [this, &node](unsigned mentioned) {
    return [this, &node, mentioned](const TermList& at) { return terms.opaque(&node, 0, at, mentioned); };
  };
  // The rows that need logits are taken to be all rows.
  for (const Value input : node.inputs) {
    if (input && input.node == graph_.first_position)
      return Rule{shape(node.inputs[0]), [this, &node](const TermList& at) { return element(node.inputs[0], at); }};
  }
  if (node.as<Parameter>() != nullptr && node.shape) {
    return Rule{declared_shape(node, &node == attention_mask_ ? keys : tokens),
                [this, &node](const TermList& at) { return input_element(node, at); }};
  }
  if (node.as<KvCache>() != nullptr) return Rule{declared_shape(node, past), unseen(mentions::data)};
  if (node.as<KeyPadding>() != nullptr) return Rule{shape(node.inputs[0]), unseen(mentions::data)};

  const auto* read = node.as<ReadValue>();
  if (read == nullptr || !(node.shape || node.input(0))) return std::nullopt;
  TermList sizes = node.input(0) ? shape(node.inputs[0]) : declared_shape(node, terms.integer(0));
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (node.shape && (node.shape->size() != sizes.size() || (*node.shape)[axis] != dynamic)) continue;
    if (sizes[axis]->integer() == 0) sizes[axis] = past;
    if (irregular_.contains(read->variable) && (axis > 0 || sizes[axis] != batch)) sizes[axis] = unknown_size();
  }
  return Rule{sizes, unseen(mentions::state)};
}

Term SymbolicGraph::input_element(const Node& parameter, const TermList& index) {
  return &parameter == attention_mask_ ? terms.opaque_boolean(&parameter, index)
                                       : terms.opaque(&parameter, 0, index, mentions::data);
}

const TermList& SymbolicGraph::shape(Value value) const {
  if (!value || !entry(*value.node).shape) fail("a rank is not known");
  return *entry(*value.node).shape;
}

TermList SymbolicGraph::index(const TermList& shape) {
  TermList result;
  for (const Term size : shape) {
    const Term first = size == tokens ? first_row_ : terms.integer(0);
    result.push_back(
        terms.subtract(terms.variable(std::ssize(result), first, terms.plus(terms.add(first, size), -1)), first));
  }
  return result;
}

Term SymbolicGraph::element(Value value, const TermList& at) {
  const TermList& sizes = shape(value);
  if (at.size() != sizes.size()) fail("an index does not fit a shape");
  const TermList own = index(sizes);
  Terms::Substitution substitution;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (own[axis] == at[axis] || own[axis]->integer()) continue;
    const Term first = sizes[axis] == tokens ? first_row_ : terms.integer(0);
    substitution[terms.add(own[axis], first)] = terms.add(at[axis], first);
  }
  const Term stored = entry(*value.node).element;
  const Term result = substitution.empty() ? stored : terms.rebuild(stored, substitution);
  return value.port == 0 ? result : terms.opaque(value.node, static_cast<std::int64_t>(value.port), {result});
}

Term SymbolicGraph::broadcast_element(Value value, const TermList& target, const TermList& at) {
  const TermList& sizes = shape(value);
  if (sizes.size() > target.size()) fail("a shape cannot be broadcast");
  const std::size_t skipped = target.size() - sizes.size();
  TermList own(at.begin() + static_cast<std::ptrdiff_t>(skipped), at.end());
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] != target[skipped + axis])
      own[axis] = terms.select(terms.equal(sizes[axis], terms.integer(1)), terms.integer(0), own[axis]);
  }
  return element(value, own);
}

TermList SymbolicGraph::integers(const Shape& values) {
  TermList result;
  for (const std::int64_t value : values) result.push_back(terms.integer(value));
  return result;
}

TermList SymbolicGraph::list(Value value) {
  const auto count = terms.product(shape(value))->integer();
  if (!count || *count > most_listed) fail("an operand is not small");
  TermList result;
  for (std::int64_t i = 0; i < *count; ++i) {
    const Term one = terms.without_wrapping(element(value, unflatten(shape(value), terms.integer(i))));
    if (!one->is_integer() && is_floating(value.type())) fail("an operand may have a fraction");
    const bool is_known = one->is_integer() && !one->has(mentions::data | mentions::state | mentions::text_length);
    result.push_back(is_known ? one
                              : terms.variable(-1 - static_cast<std::int64_t>(one->id), nullptr, nullptr,
                                               mentions::step | mentions::unknown_size, usual_length));
  }
  return result;
}

std::vector<std::int64_t> SymbolicGraph::constants(Value value) {
  std::vector<std::int64_t> result;
  for (const Term one : list(value)) {
    if (!one->integer()) fail("an operand is not constant");
    result.push_back(*one->integer());
  }
  return result;
}

Term SymbolicGraph::unknown_size() {
  return terms.variable(next_name_++, terms.integer(0), nullptr, mentions::step | mentions::unknown_size, usual_length);
}

Term SymbolicGraph::as_size(Term value) { return terms.is_nonnegative(value) ? value : unknown_size(); }

Term SymbolicGraph::same_size(Term a, Term b) { return a->has(mentions::unknown_size) || b->integer() ? b : a; }

/// A slice of a constant table stops growing with the text, and from there on the model cannot run.
bool SymbolicGraph::learn_limit(Term a, Term b) {
  for (const Term condition : subterms(terms.subtract(a, b), [](Term) { return true; })) {
    if (condition->kind != Expression::Kind::nonnegative) continue;
    for (const bool holds : {true, false}) {
      const auto cannot_run = [&] {
        const Terms::Scope scope(terms);
        if (!terms.assume(condition, holds)) return false;
        const auto differ = [&](Term x, Term y) {
          return terms.equal(terms.rebuild(x), terms.rebuild(y))->integer() == 0;
        };
        return differ(a, b) && differ(a, terms.integer(1)) && differ(b, terms.integer(1));
      };
      if (terms.rebuild(condition) == condition && cannot_run()) return terms.assume(condition, !holds);
    }
  }
  return false;
}

TermList SymbolicGraph::broadcast_shapes(TermList a, TermList b) {
  if (a.size() < b.size()) std::swap(a, b);
  b.insert(b.begin(), a.size() - b.size(), terms.integer(1));
  for (std::size_t axis = 0; axis < a.size(); ++axis) {
    Term& x = a[axis];
    const Term y = b[axis];
    if (x == y || y->integer() == 1) continue;
    if (x->integer() == 1) {
      x = y;
    } else if (x->integer() || y->integer() || x->has(mentions::unknown_size) || y->has(mentions::unknown_size)) {
      x = x->integer() ? x : same_size(x, y);
    } else {
      has_learned_ = learn_limit(x, y) || has_learned_;
      x = terms.select(terms.equal(x, terms.integer(1)), y, x);
    }
  }
  return a;
}

Term SymbolicGraph::flatten(const TermList& shape, const TermList& at) {
  Term position = terms.integer(0);
  for (std::size_t axis = 0; axis < shape.size(); ++axis)
    position = terms.add(terms.multiply(position, shape[axis]), at[axis]);
  return position;
}

TermList SymbolicGraph::unflatten(const TermList& shape, Term position) {
  TermList at(shape.size(), terms.integer(0));
  const auto first = std::ranges::find_if(shape, [](Term size) { return size->integer() != 1; }) - shape.begin();
  for (auto axis = std::ssize(shape) - 1; axis >= first; --axis) {
    const Term outer = axis == first ? terms.integer(0) : terms.quotient(position, shape[axis]);
    at[axis] = terms.subtract(position, terms.multiply(outer, shape[axis]));
    position = outer;
  }
  return at;
}

Term SymbolicGraph::any_position(Term size) {
  return terms.variable(next_name_++, terms.integer(0), terms.plus(size, -1));
}

Term SymbolicGraph::position(const Node& node, Term row) {
  const Term in_text = terms.add(first_row_, row);
  return first_row_ == past ? in_text : terms.opaque(&node, 0, {in_text}, mentions::data);
}

void SymbolicGraph::take_in(TermList& operands, Value value, TermList at) {
  const TermList& sizes = shape(value);
  at.resize(sizes.size());
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    if (at[axis] != nullptr) continue;
    at[axis] = any_position(sizes[axis]);
    operands.push_back(sizes[axis]);
    current_->mixes = current_->mixes || sizes[axis]->has(mentions::step);
  }
  operands.push_back(element(value, at));
}

}  // namespace nibble::graph
