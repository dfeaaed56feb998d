#include "graph/passes/delta_rule_body.hpp"

#include <algorithm>
#include <map>

#include "base/text.hpp"
#include "graph/passes/match.hpp"
#include "graph/primitives/eltwise.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/scatter.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

/// Several times the delta rule's, and a bound on the work for any other body.
constexpr std::size_t longest_formula = 4096;

std::string call(std::string_view function, std::vector<std::string> operands) {
  if (function == "Add" || function == "Multiply") std::ranges::sort(operands);
  const std::string text = fmt::format("{}({})", function, join(operands));
  return text.size() <= longest_formula ? text : "?";
}

/// Empty for a node that the delta rule has no use for.
std::string_view function_of(const Node& node) {
  if (const auto* eltwise = node.as<Eltwise>()) return eltwise->steps[0].operation->name;
  if (const auto* reduce = node.as<Reduce>(); reduce != nullptr && reduce->reduction == Reduction::sum)
    return reduce->keep_dims ? "sum_keeping_axis" : "sum";
  if (const auto* scatter = node.as<Scatter>())
    return scatter->kind == Scatter::Kind::slices && scatter->combine == nullptr ? "scatter" : "";
  if (const auto* gather = node.as<Gather>()) return gather->batch_dims == 0 ? "gather" : "";
  return node.as<Squeeze>() != nullptr || node.as<Unsqueeze>() != nullptr ? node.primitive->name() : "";
}

/// What each variable is assigned, as a formula in the inputs' numbers and the variables.
std::map<std::size_t, std::string> formulas_of(const Graph& body) {
  std::map<const Node*, std::string> formulas;
  for (std::size_t i = 0; i < body.inputs.size(); ++i) formulas[body.inputs[i].node] = fmt::format("input{}", i);
  std::map<std::size_t, std::string> assigned;
  for (Node* node : body.nodes()) {
    std::vector<std::string> operands;
    for (const Value input : node->inputs) operands.push_back(input ? formulas[input.node] : "");
    std::string& own = formulas[node];
    if (node->as<Assign>() != nullptr) assigned[node->as<Assign>()->variable] = operands[0];
    const bool passes_on = eltwise_of(node->output(), "Convert") != nullptr || node->as<ViewPrimitive>() != nullptr;
    if (passes_on && operands[0] == "input0" && bit_width(node->types[0]) >= 32) {
      // The turn is one number, in whatever shape.
      own = operands[0];
    } else if (node->as<ReadValue>() != nullptr) {
      own = fmt::format("variable{}", node->as<ReadValue>()->variable);
    } else if (const auto number = scalar_of(node->output())) {
      own = fmt::format("{:g}", *number);
    } else if (node->as<Parameter>() == nullptr) {
      own = function_of(*node).empty() ? "?" : call(function_of(*node), operands);
    }
  }
  return assigned;
}

}  // namespace

bool is_delta_rule_body(const Graph& body) {
  if (body.inputs.size() != 6 || body.variables.size() != 2 || !body.outputs.empty()) return false;
  const auto in_turn = [](int input) { return call("gather", {fmt::format("input{}", input), "input0", "2"}); };
  const auto vector = [&](int input) { return call("squeeze", {in_turn(input), "2"}); };
  const auto column = [](const std::string& x) { return call("unsqueeze", {x, "-1"}); };
  const auto times = [](const std::string& a, const std::string& b) { return call("Multiply", {a, b}); };

  const std::string decayed = times("variable0", column(call("Exp", {in_turn(4)})));
  const std::string recalled = call("sum", {times(decayed, column(vector(2))), "-2"});
  const std::string update = times(call("Subtract", {vector(3), recalled}), in_turn(5));
  const std::string state = call("Add", {decayed, times(column(vector(2)), call("unsqueeze", {update, "-2"}))});
  const std::string result = call("sum_keeping_axis", {times(state, column(vector(1))), "-2"});
  const std::map<std::size_t, std::string> expected{{0, state},
                                                    {1, call("scatter", {"variable1", "input0", result, "2"})}};
  return formulas_of(body) == expected;
}

}  // namespace nibble::graph
