#include "src/plugin/explain.hpp"

#include <algorithm>
#include <utility>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "graph/exec/fallback.hpp"
#include "graph/exec/forecast.hpp"
#include "graph/exec/observers.hpp"
#include "src/ir/reader.hpp"
#include "src/llm/step_layout.hpp"
#include "src/plugin/settings.hpp"
#include "src/plugin/slow_paths.hpp"
#include "src/plugin/targets.hpp"

namespace nibble {
namespace {

using graph::Assumptions;
using graph::Forecast;
using graph::Program;

constexpr std::int64_t most_tokens = 1 << 22;

bool is_named(const graph::Port& port, std::string_view name) { return std::ranges::count(port.names, name) > 0; }

const graph::Port* input_named(const Program& program, std::string_view name) {
  const auto inputs = program.declared_inputs();
  const auto found = std::ranges::find_if(inputs, [&](const graph::Port& port) { return is_named(port, name); });
  return found != inputs.end() ? &*found : nullptr;
}

/// Null unless it is a language model.
const graph::Port* token_input(const Program& program) {
  return program.graph().first_position != nullptr ? input_named(program, "input_ids") : nullptr;
}

bool has_static_shape(const graph::Port& port) { return port.node->shape && is_static(*port.node->shape); }

/// The inputs as the graph knows them. One whose shape is not known gets none.
std::optional<Assumptions> known_inputs(const Program& program, Assumptions given = {}) {
  const std::vector<graph::Port>& inputs = program.graph().inputs;
  for (std::size_t i = given.shapes.size(); i < inputs.size(); ++i) {
    if (!inputs[i].preset && !has_static_shape(inputs[i])) return std::nullopt;
    given.shapes.push_back(inputs[i].preset ? inputs[i].preset.get_shape() : *inputs[i].node->shape);
    given.values.push_back(inputs[i].preset);
  }
  return given;
}

/// A language model's inputs for `tokens` more in each of `batch` sequences, with nothing padded.
std::optional<Assumptions> text_inputs(const Program& program, std::int64_t batch, std::int64_t tokens,
                                       std::int64_t past) {
  if (past < 0 || element_count({batch, past + tokens}) > 2 * most_tokens) return std::nullopt;
  Assumptions given{{}, {}, batch, past};
  for (const graph::Port& port : program.declared_inputs()) {
    const bool beams = is_named(port, "beam_idx");
    const bool mask = is_named(port, "attention_mask");
    const bool positions = is_named(port, "position_ids");
    Shape shape = beams ? Shape{batch} : Shape{batch, mask ? past + tokens : tokens};
    if (!beams && !mask && !positions && !is_named(port, "input_ids")) {
      if (!has_static_shape(port)) return std::nullopt;
      shape = *port.node->shape;
    }
    Tensor value = beams || mask || positions ? Tensor(port.node->types[0], shape) : Tensor{};
    for (std::int64_t i = 0; std::cmp_less(i, value.get_size()); ++i)
      value.set_integer(static_cast<std::size_t>(i), beams ? i : mask ? 1 : past + i % tokens);
    given.shapes.push_back(shape);
    given.values.push_back(value);
  }
  return known_inputs(program, given);
}

bool computes_whole_text(const Program& program, const ExplainedStep& step) {
  const graph::StepRules& rules = program.graph().step_rules;
  return !rules.cannot_cut.empty() && step.past + step.tokens > rules.cuts_up_to;
}

/// What llm::lay_out_shared or llm::lay_out_alone gives for one sequence that draws a token.
llm::ModelFeed::Sizes sizes_of(const Program& program, const ExplainedStep& step) {
  constexpr std::int64_t few_prompts = 8;
  const std::int64_t length = step.past + step.tokens;
  if (computes_whole_text(program, step)) return {length, 0, length - 1, 0, 0, length};
  if (!program.graph().step_rules.cannot_share.empty()) return {step.tokens, step.past, step.tokens - 1, 0, 0, length};
  const std::int64_t rows = llm::row_bucket(step.tokens, program.device().gpu);
  return {rows, 0, rows - 1, 1, step.tokens > 1 ? few_prompts : 0, length};
}

/// The step that an Engine makes for one request, as llm::ModelFeed sets it.
std::optional<Assumptions> step_inputs(const Program& program, const ExplainedStep& step) {
  const graph::Graph& graph = program.graph();
  const llm::ModelFeed::Sizes sizes = sizes_of(program, step);
  std::optional<Assumptions> given = text_inputs(program, 1, sizes.rows, sizes.past);
  if (!given) return std::nullopt;
  const auto set = [&](std::size_t input, const Shape& shape, const std::vector<std::int64_t>& values) {
    given->shapes[input] = shape;
    given->values[input] = Tensor::from_integers(graph.inputs[input].node->types[0], shape, values);
  };
  set(program.input_of(*graph.first_position), {1}, {sizes.first_logits});
  if (!program.kv().caches.empty()) set(program.kv().sizes_input, {3}, sizes.for_attention());
  if (const auto& input = graph.step_rules.text_length_input) set(*input, {}, {sizes.text_length});
  // Plain variables have the shapes that the earlier tokens left.
  if (sizes.past > 0 && graph.variables.size() > program.kv().caches.size()) {
    std::optional<Assumptions> before = text_inputs(program, 1, sizes.past, 0);
    if (before && forecast(program, *before)) given->variables = before->variables;
  }
  return given;
}

/// The inputs that the shapes given so far imply: a language model's others follow from `input_ids`.
std::optional<Assumptions> implied_inputs(const Program& program) {
  const graph::Port* ids = token_input(program);
  if (ids == nullptr || !has_static_shape(*ids) || ids->node->shape->size() != 2) return known_inputs(program);
  const Shape& shape = *ids->node->shape;
  const graph::Port* mask = input_named(program, "attention_mask");
  const bool has_length = mask != nullptr && has_static_shape(*mask) && mask->node->shape->size() == 2;
  std::optional<Assumptions> given =
      text_inputs(program, shape[0], shape[1], has_length ? mask->node->shape->back() - shape[1] : 0);
  for (std::size_t i = 0; given && i < program.declared_inputs().size(); ++i) {
    const graph::Port& port = program.declared_inputs()[i];
    if (has_static_shape(port) && *port.node->shape != given->shapes[i]) return std::nullopt;
  }
  return given;
}

bool is_planned(const Forecast& forecast) { return std::ranges::all_of(forecast, &graph::Foreseen::planned); }

/// Also sets `past`, if a mask's shape tells it.
Forecast forecast_shapes(Program& program, const std::map<std::string, Shape>& shapes, std::int64_t& past) {
  program.assume_shapes(shapes);
  Forecast general = forecast(program);
  std::optional<Assumptions> given = is_planned(general) ? std::nullopt : implied_inputs(program);
  if (!given) return general;
  past = given->length;
  try {
    return forecast(program, *given).value_or(general);
  } catch (const Error&) {
    // What was implied does not suit the model, as when its state is assumed to be empty.
    return general;
  }
}

void add_memory(InferenceSummary& summary, const Program& program, std::span<const NamedTarget> targets) {
  std::vector<PartSummary> parts;
  std::vector<std::string> tiers;
  for (std::size_t part = 0; part < targets.size(); ++part) {
    const selector::DeviceCaps& device = program.device(part);
    parts.push_back({targets[part].name, device.name, tiers.emplace_back(to_string(device.tier())),
                     targets.size() > 1 ? program.graph().layers_by_part[part] : 0, program.weight_bytes(part)});
  }
  for (const auto& [variable, cache] : program.kv().caches) {
    for (std::int64_t* bytes : {&summary.kv_bytes_per_token, &parts[cache.part].kv_bytes_per_token})
      *bytes += cache.state ? 0 : cache.format.page_bytes() / selector::page_tokens;
  }
  summary.tier = join(tiers, " + ");
  summary.weight_bytes = program.weight_bytes();
  if (parts.size() > 1) summary.parts = std::move(parts);
}

/// The most bytes of results and scratch that are needed at one time.
std::int64_t working_bytes(const Forecast& forecast) {
  std::vector<std::size_t> last_reader(forecast.size(), forecast.size());
  for (std::size_t i = 0; i < forecast.size(); ++i) {
    for (const std::size_t input : forecast[i].inputs) last_reader[input] = i;
  }
  std::vector<double> freed(forecast.size() + 1);
  double live = 0;
  double most = 0;
  for (std::size_t i = 0; i < forecast.size(); ++i) {
    const graph::Task& task = forecast[i].task;
    const auto hold = [&](double bytes, std::size_t until) { live += bytes, freed[until] += bytes; };
    for (const DataType type : task.node->types) hold(static_cast<double>(byte_size(type, task.shape)), last_reader[i]);
    for (const std::int64_t bytes : task.choice->plan.scratch_bytes) hold(static_cast<double>(bytes), i);
    most = std::max(most, live);
    live -= freed[i];
  }
  return static_cast<std::int64_t>(std::min(most, 0x1p62));
}

/// Builds the planned kernels as an inference would, and reports those that give way.
std::vector<SlowPath> build_kernels(Forecast& forecast, const Program& program, std::span<const NamedTarget> targets) {
  if (std::ranges::count(targets, nullptr, &NamedTarget::device) > 0) return {};
  Options options = program.options();
  options.dump_dir.clear();
  graph::NodeChoices choices;
  std::vector<std::shared_ptr<const graph::Choice>> unbuilt;
  for (graph::Foreseen& node : forecast) {
    if (!node.planned) continue;
    const auto choice = std::make_shared<graph::Choice>(*node.task.choice);
    unbuilt.push_back(std::exchange(node.task.choice, choice));
    choices.emplace_back(node.task.node, choice);
  }
  graph::build_choices(choices, program, open_runtimes(targets, options));
  std::vector<SlowPath> paths;
  for (std::size_t i = 0; i < choices.size(); ++i) {
    const auto& [node, choice] = choices[i];
    for (const selector::Candidate& failed : choice->selection.candidates) {
      const auto had_accepted = [&](const selector::Candidate& before) {
        return before.kernel == failed.kernel && before.verdict;
      };
      if (failed.verdict || std::ranges::none_of(unbuilt[i]->selection.candidates, had_accepted)) continue;
      const std::string what = fmt::format("{} gives way to a slower kernel", failed.kernel);
      auto path = std::ranges::find(paths, what, &SlowPath::what);
      if (path == paths.end()) path = paths.insert(path, {what, printable(failed.rejected), ""});
      path->nodes.push_back(node->name);
    }
  }
  return paths;
}

std::string describe(const ExplainedStep& step) {
  if (step.tokens == 1) return fmt::format("decoding one token after {}", step.past);
  return fmt::format("a prefill of {} tokens{}", step.tokens, step.past > 0 ? fmt::format(" after {}", step.past) : "");
}

std::string describe_inputs(const Program& program) {
  std::vector<std::string> inputs;
  for (const graph::Port& port : program.declared_inputs())
    inputs.push_back(port.names[0] + (port.node->shape ? to_string(*port.node->shape) : "[...]"));
  return inputs.empty() ? "an inference" : "an inference on " + join(inputs);
}

}  // namespace

Forecast forecast_step(Program& program, const ExplainedStep& step) {
  if (step.tokens < 1 || step.tokens > most_tokens || step.past < 0 || step.past > most_tokens)
    fail("a step has 1 to {0} tokens after 0 to {0}, not {1} after {2}", most_tokens, step.tokens, step.past);
  std::optional<Assumptions> given = step_inputs(program, step);
  if (auto exact = given ? forecast(program, *given) : std::nullopt) return *exact;
  std::map<std::string, Shape> shapes;
  for (std::size_t i = 0; given && i < program.declared_inputs().size(); ++i)
    shapes[program.declared_inputs()[i].names[0]] = given->shapes[i];
  program.assume_shapes(given ? shapes : std::map<std::string, Shape>{{"input_ids", {1, step.tokens}}});
  return forecast(program);
}

Explanation explain(const std::filesystem::path& model, const std::string& device, const Options& options,
                    const Question& question) {
  const Options completed = complete(options);
  std::vector<NamedTarget> targets = find_targets(device, completed, true);
  const std::shared_ptr<Program> compiled = compile_for(targets, completed, [&] { return ir::read_model(model); });
  Program& program = *compiled;
  const bool steps = question.step && token_input(program) != nullptr;
  if (question.step && !steps && !question.step_is_optional)
    fail(
        "only a stateful language model decodes and prefills. Give this one's input shapes, or export it with --task "
        "text-generation-with-past");
  std::int64_t past = 0;
  Forecast forecast = steps ? forecast_step(program, *question.step) : forecast_shapes(program, question.shapes, past);
  if (steps && !computes_whole_text(program, *question.step)) past = question.step->past;
  const std::vector<SlowPath> failed_builds = build_kernels(forecast, program, targets);

  Explanation explanation{program.device_names(), report_nodes(forecast), report_batching(program.graph())};
  for (std::size_t i = 0; i < forecast.size(); ++i) {
    if (forecast[i].planned) explanation.nodes[i].bytes = traffic(forecast[i].task, past);
  }
  InferenceSummary& summary = explanation.summary;
  summary.inference = steps ? describe(*question.step) : describe_inputs(program);
  summary.unplanned_nodes = std::ranges::count(forecast, false, &graph::Foreseen::planned);
  summary.has_loops =
      std::ranges::any_of(forecast, [&](const graph::Foreseen& node) { return node.program != &program; });
  add_memory(summary, program, targets);
  if (is_planned(forecast)) summary.working_bytes = working_bytes(forecast);
  summary.slow_paths = find_slow_paths(program, forecast);
  summary.slow_paths.insert(summary.slow_paths.begin(), failed_builds.begin(), failed_builds.end());
  if (const auto shortage = find_shortage(program, targets))
    summary.slow_paths.insert(summary.slow_paths.begin(), *shortage);

  graph::dump_sources(completed.dump_dir, tasks_of(forecast));
  if (!completed.dump_selection.empty()) write_file(completed.dump_selection, explanation.to_json());
  return explanation;
}

}  // namespace nibble
