#include "graph/exec/region_offer.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

using selector::Candidate;
using selector::Decoder;
using Source = Needs::Source;

template <class... Kinds>
std::variant<Kinds...> params_of(const selector::Selection& selection,
                                 std::type_identity<std::variant<Kinds...>> /*kinds*/) {
  std::optional<std::variant<Kinds...>> found;
  const auto take = [&](const auto* params) {
    if (params != nullptr) found = **params;
  };
  (take(std::any_cast<std::shared_ptr<const Kinds>>(&selection.params)), ...);
  if (!found)
    fail("a node of a region has a kernel of a primitive that regions do not know: {}", selection.winner().kernel);
  return *found;
}

/// Whether a product or a norm must first copy a row out to the others, as for a residual that is broadcast.
bool is_spread(const Task& task, const Decoder::Params& params) {
  if (!std::holds_alternative<selector::FullyConnected>(params) && !std::holds_alternative<selector::RmsNorm>(params))
    return false;
  const auto rows = [](const Shape& shape) { return shape.empty() ? 1 : product(shape, 0, shape.size() - 1); };
  for (std::size_t i = 0; i < task.operands.size(); ++i) {
    if (task.operands[i] && task.node->primitive->takes_rows(i) && rows(task.operands[i].shape) != rows(task.shape))
      return true;
  }
  return false;
}

/// Tells of a kernel that does not run among a node's own candidates, behind those that accept.
void mention(selector::Selection& selection, Candidate candidate) {
  std::vector<Candidate>& own = selection.candidates;
  std::erase_if(own, [&](const Candidate& other) { return other.kernel == candidate.kernel; });
  const auto refused = std::ranges::find_if(own, [](const Candidate& other) { return !other.verdict; });
  candidate.plan = nullptr;
  own.insert(candidate.verdict ? refused : own.end(), std::move(candidate));
}

void serve(std::span<Task* const> tasks, const selector::Selection& whole, std::int64_t trace_bytes, bool planned) {
  const selector::Knobs knobs = whole.knobs();
  const std::string reason = fmt::format("{} serves {} nodes at once", whole.winner().kernel, tasks.size());
  for (Task* task : tasks) {
    Choice choice{task->choice->selection, {}};
    std::vector<Candidate>& own = choice.selection.candidates;
    std::erase_if(own, [&](const Candidate& other) { return other.kernel == whole.winner().kernel; });
    for (Candidate& candidate : own) {
      if (candidate.verdict) candidate.rejected = reason;
    }
    Candidate& winner = *own.insert(own.begin(), whole.winner());
    winner.variants = [knobs] { return std::vector{knobs}; };
    if (task != tasks.back()) winner.plan = [](const selector::Knobs& /*knobs*/) { return selector::Plan{}; };
    choice.selection.stacked = true, choice.selection.forced = whole.forced;
    if (planned) choice.plan = winner.plan(knobs);
    choice.trace_bytes = trace_bytes;
    task->choice = std::make_shared<Choice>(std::move(choice));
  }
}

void offer(const Program& program, std::span<Task* const> tasks, bool planned) {
  Decoder decoder = describe_region(std::vector<const Task*>(tasks.begin(), tasks.end()));
  std::vector<const Node*> nodes;
  for (const Task* task : tasks) {
    nodes.push_back(task->node);
    if (program.is_dumped(*task->node))
      decoder.hindrance = fmt::format("the output of '{}' is dumped", task->node->name);
    if (task->choice->selection.forced)
      decoder.hindrance = fmt::format("{} is forced", task->choice->selection.winner().kernel);
  }
  try {
    const selector::Selection whole = selector::select(decoder, program.context_for(nodes));
    if (whole.winner().kernel != Decoder::separate) return serve(tasks, whole, 4 * decoder.trace_words(), planned);
    for (Task* task : tasks) mention(task->choice->selection, whole.candidates.back());
  } catch (const Error&) {
    rethrow_for(*nodes.front());
  }
}

}  // namespace

Decoder describe_region(std::span<const Task* const> tasks) {
  using From = Decoder::Link::From;
  Decoder decoder;
  std::map<const Node*, std::size_t> inside;
  std::map<std::pair<const Node*, std::size_t>, std::size_t> outside;
  std::size_t inputs = 0;
  for (const Task* task : tasks) {
    const Node& node = *task->node;
    Decoder::Node& own = decoder.body.emplace_back(
        Decoder::Node{node.name, params_of(task->choice->selection, std::type_identity<Decoder::Params>{}), {}});
    for (std::size_t i = 0; i < node.inputs.size(); ++i, ++inputs) {
      Decoder::Link& link = own.inputs.emplace_back();
      Value value = node.inputs[i];
      if (!value || node.primitive->use_of(i) != Primitive::Use::data) continue;
      while (value->primitive->needs().source == Source::first_input) value = value->inputs[0];
      const Source source = value->primitive->needs().source;
      if (inside.contains(value.node)) {
        link = {From::node, inside.at(value.node), value.port};
      } else {
        link = {source == Source::constant || source == Source::kv_cache ? From::model : From::input,
                outside.try_emplace({value.node, value.port}, inputs).first->second};
      }
    }
    inside.emplace(&node, inside.size());
    if (node.primitive->needs().appends) decoder.rows = product(task->shape, 0, 2);
    if (is_spread(*task, own.params)) decoder.hindrance = fmt::format("an input of '{}' is broadcast", node.name);
  }
  return decoder;
}

void offer_regions(const Program& program, std::span<Task* const> tasks,
                   const std::function<bool(const Task&)>& is_planned) {
  std::vector<Task*> members;
  for (Task* task : tasks) {
    const Region* region = program.region_of(*task->node);
    if (region == nullptr || !task->choice) continue;
    members.push_back(task);
    if (task->node != region->nodes.back()) continue;
    const bool planned =
        !is_planned || std::ranges::all_of(members, [&](const Task* member) { return is_planned(*member); });
    if (members.size() == region->nodes.size() && members.front()->node == region->nodes.front())
      offer(program, members, planned);
    members.clear();
  }
}

}  // namespace nibble::graph
