#include "graph/exec/forecast.hpp"

#include <algorithm>
#include <set>

#include "base/fail.hpp"
#include "graph/evaluation.hpp"
#include "graph/exec/observers.hpp"
#include "graph/exec/region_offer.hpp"
#include "graph/primitives/shapes.hpp"

namespace nibble::graph {
namespace {

using Source = Needs::Source;

struct ValueNotGiven {};

/// The nodes of a loop's body start from `origins`, which then becomes the last of them.
void append_body(Forecast& all, Forecast body, std::set<std::size_t>& origins) {
  const std::size_t first = all.size();
  for (Foreseen& node : body) {
    for (std::size_t& input : node.inputs) input += first;
    if (node.inputs.empty()) node.inputs.assign(origins.begin(), origins.end());
    all.push_back(std::move(node));
  }
  if (!body.empty()) origins = {all.size() - 1};
}

/// `evaluation` has every node's shape, or is null.
Forecast walk(const Program& program, Evaluation* evaluation) {
  Forecast all;
  // For each node, the listed nodes that its elements come from: itself, or those behind a view.
  std::vector<std::set<std::size_t>> origins(program.nodes().size());
  for (const Node* node : program.nodes()) {
    std::set<std::size_t>& own = origins[node->index];
    for (std::size_t i = 0; i < node->inputs.size() && program.placement(*node).runs_on_device(); ++i) {
      const Value input = node->inputs[i];
      if (input && node->primitive->use_of(i) == Primitive::Use::data)
        own.insert(origins[input->index].begin(), origins[input->index].end());
    }
    const Source source = node->primitive->needs().source;
    if (source == Source::loop_variable || source == Source::loop_stack) own = origins[node->inputs[0]->index];
    if (source == Source::loop) append_body(all, walk(*program.body(*node), nullptr), own);
    if (!program.has_kernels(*node)) continue;
    if (evaluation == nullptr && !node->shape)
      fail("the rank of '{}' depends on the inputs; give their shapes", node->name);
    const Shape& shape = evaluation != nullptr ? evaluation->shape(*node) : *node->shape;
    if (element_count(shape) == 0) continue;
    const std::vector<Operand> in = evaluation != nullptr ? evaluation->operands(*node) : node->operands();
    if (node->primitive->is_view(in, shape)) continue;
    const auto choice = std::make_shared<Choice>(Choice{program.select(*node, in, shape), {}});
    const bool planned = is_concrete(*node->primitive, in, shape);
    if (planned) choice->plan = choice->selection.plan();
    all.push_back({&program, {node, in, shape, choice}, planned, {own.begin(), own.end()}});
    own = {all.size() - 1};
  }
  std::vector<Task*> tasks;
  for (Foreseen& node : all) {
    if (node.program == &program) tasks.push_back(&node.task);
  }
  offer_regions(program, tasks,
                [](const Task& task) { return is_concrete(*task.node->primitive, task.operands, task.shape); });
  return all;
}

std::optional<Shape> held_shape(const Program& program, const Assumptions& given, const Node& node, Operands in) {
  const Needs needs = node.primitive->needs();
  if (needs.source == Source::input) return given.shapes[program.input_of(node)];
  if (needs.source == Source::loop) throw ValueNotGiven();
  if (needs.source == Source::variable) {
    if (given.variables.contains(needs.index)) return given.variables.at(needs.index);
    if (!in.empty()) return in[0].shape;
    Shape zeros = node.primitive->output_shape(in).value_or(Shape{0});
    std::ranges::replace(zeros, dynamic, 0);
    return zeros;
  }
  if (needs.source != Source::kv_cache) return std::nullopt;
  Shape shape = *node.shape;
  shape[0] = in[1] ? in[1].shape[0] : given.batch > 0 ? given.batch : in[0].shape[0];
  if (shape[2] == dynamic) shape[2] = given.length;
  return shape;
}

Tensor given_value(const Program& program, const Assumptions& given, const Node& node) {
  const bool is_input = node.primitive->needs().source == Source::input;
  const Tensor value = is_input ? given.values[program.input_of(node)] : Tensor{};
  if (is_input ? !value : !program.placement(node).host_computable) throw ValueNotGiven();
  return value;
}

}  // namespace

Forecast forecast(const Program& program) { return walk(program, nullptr); }

std::optional<Forecast> forecast(const Program& program, Assumptions& assumptions) try {
  Evaluation evaluation(program.graph(),
                        {[&](const Node& node, Operands in) { return held_shape(program, assumptions, node, in); },
                         [&](Value value) { return given_value(program, assumptions, *value.node); }});
  for (const Node* node : program.nodes()) evaluation.infer(*node);
  Forecast all = walk(program, &evaluation);
  for (const Node* sink : program.graph().sinks) {
    if (const Needs needs = sink->primitive->needs(); needs.assigns)
      assumptions.variables[needs.index] = evaluation.shape(*sink);
  }
  return all;
} catch (const ValueNotGiven&) {
  return std::nullopt;
}

std::vector<const Task*> tasks_of(const Forecast& forecast) {
  std::vector<const Task*> tasks;
  for (const Foreseen& node : forecast) tasks.push_back(&node.task);
  return tasks;
}

std::vector<NodeReport> report_nodes(const Forecast& forecast) {
  std::vector<NodeReport> reports;
  for (const auto& [program, task, planned, inputs] : forecast) {
    reports.push_back(
        report_node(*task.node, task.shape, task.choice->selection, planned ? &task.choice->plan : nullptr));
    reports.back().inputs = inputs;
  }
  share_stack_sources(tasks_of(forecast), reports);
  return reports;
}

}  // namespace nibble::graph
