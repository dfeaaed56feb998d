#include "tools/cli/commands.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <set>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/npy.hpp"
#include "base/text.hpp"
#include "graph/exec/report.hpp"
#include "nibble/core.hpp"
#include "src/ir/import.hpp"
#include "src/plugin/explain.hpp"
#include "src/plugin/impl.hpp"
#include "src/plugin/settings.hpp"
#include "tools/bench/ranks.hpp"
#include "tools/bench/report.hpp"
#include "tools/bench/shapes.hpp"
#include "tools/cli/split.hpp"

namespace nibble::cli {
namespace {

using bench::Report;

/// For each inference, a tensor for each of the model's inputs.
std::vector<std::vector<Tensor>> read_inputs(const CompiledModel& model, const std::vector<std::string>& arguments) {
  std::vector<std::vector<Tensor>> given(model.inputs().size());
  std::size_t inferences = 1;
  for (const std::string& argument : arguments) {
    // Both a name and a path may hold '=': the first split that gives a known name counts.
    const auto is_name = [&](std::size_t end) {
      return std::ranges::any_of(model.inputs(), [&](const PortInfo& port) {
        return std::ranges::count(port.names, argument.substr(0, end)) > 0;
      });
    };
    std::size_t equals = argument.find('=');
    while (equals != std::string::npos && !is_name(equals)) equals = argument.find('=', equals + 1);
    if (equals == std::string::npos) equals = argument.find('=');
    std::vector<Tensor>& tensors =
        given[find_port(model.impl().program->declared_inputs(), argument.substr(0, equals), "input")];
    tensors.push_back(read_npy(argument.substr(equals + 1)));
    inferences = std::max(inferences, tensors.size());
  }
  std::vector<std::vector<Tensor>> steps(inferences);
  for (std::size_t i = 0; i < given.size(); ++i) {
    const std::string& name = model.inputs()[i].get_any_name();
    if (given[i].empty()) fail("input '{}' was not given: add --input {}=FILE.npy", name, name);
    if (given[i].size() != inferences)
      fail("input '{}' was given {} times and another {} times; each inference takes every input", name,
           given[i].size(), inferences);
    for (std::size_t step = 0; step < inferences; ++step) steps[step].push_back(given[i][step]);
  }
  return steps;
}

/// Names that differ only in what a file name cannot hold get a number.
std::vector<std::string> output_files(const CompiledModel& model) {
  std::vector<std::string> files;
  std::set<std::string> taken;
  for (const PortInfo& output : model.outputs()) {
    std::string stem = safe_file_name(output.get_any_name());
    while (!taken.insert(stem).second) stem += fmt::format("_{}", files.size());
    files.push_back(stem + ".npy");
  }
  return files;
}

}  // namespace

void list_devices(bool json) {
  const Core core;
  if (core.get_available_devices().empty()) throw Error(std::string(ocl::no_device_advice));
  Report all = Report::array();
  for (const std::string& id : core.get_available_devices()) {
    const DeviceInfo info = core.get_device_info(id);
    Report& entry = all.emplace_back(Report{{"id", id}, {"tier", info.tier}});
    entry.update(Report::parse(info.description));
    if (json) continue;
    const auto mebibytes = [&](const char* key) { return entry[key].get<std::int64_t>() >> 20; };
    fmt::print(
        "{}  {}\n  {}, driver {}\n  tier {}; {} compute units; work-groups of {}; {} KiB local, {} MiB global memory; "
        "buffers up to {} MiB\n",
        id, info.name, entry["platform"].get<std::string>(), entry["driver"].get<std::string>(), info.tier,
        entry["compute_units"].dump(), entry["max_group_size"].dump(), entry["local_memory"].get<std::int64_t>() >> 10,
        mebibytes("global_memory"), mebibytes("max_allocation"));
  }
  if (json) fmt::print("{}", bench::format_report(all, true));
}

void list_operations() {
  fmt::print("| family | layers |\n| --- | --- |\n");
  for (const ir::Family& family : ir::families()) {
    std::vector<std::string> types;
    for (const ir::Importer& importer : family.importers) {
      if (importer.in_ir) types.emplace_back(importer.type);
    }
    if (&family == ir::families().data())
      types.insert(types.end(), ir::structural_types.begin(), ir::structural_types.end());
    std::ranges::sort(types);
    fmt::print("| {} | {} |\n", family.name, join(types));
  }
}

void run(const Settings& settings, const std::filesystem::path& path, const std::vector<std::string>& inputs,
         const std::filesystem::path& output_dir) {
  const CompiledModel model = Core().compile_model(path, settings.device, settings.options);
  const std::vector<std::string> files = output_files(model);
  InferRequest request = model.create_infer_request();
  int number = 0;
  for (const std::vector<Tensor>& step : read_inputs(model, inputs)) {
    for (std::size_t i = 0; i < step.size(); ++i) request.set_input_tensor(i, step[i]);
    request.infer();
    const std::filesystem::path folder = output_dir / std::to_string(number++);
    for (std::size_t i = 0; i < files.size(); ++i) {
      const Tensor output = request.get_output_tensor(i);
      write_npy(folder / files[i], output);
      fmt::print("{} {} {}\n", (folder / files[i]).string(), to_string(output.get_element_type()),
                 to_string(output.get_shape()));
    }
  }
}

void generate(const Settings& settings, const std::filesystem::path& path, const std::string& ids,
              const GenerationOptions& options, const DraftSettings& draft) {
  const std::vector<std::int64_t> prompt = parse_integers(ids, "--ids");
  // Kernels may be built after the first token, and their bar would erase its line.
  std::atomic<bool> line_is_open = false;
  Options muted = settings.options;
  muted.progress = [&](std::string_view stage, std::size_t done, std::size_t total) {
    if (!line_is_open && settings.options.progress) settings.options.progress(stage, done, total);
  };
  DraftOptions drafts{.lookup = draft.source == "lookup", .tokens = draft.tokens};
  if (!drafts.lookup && draft.source != "none") {
    if (!std::filesystem::exists(draft.source))
      fail("--draft takes none, lookup or a model, and there is no file or folder '{}'", draft.source);
    drafts.model = Core().compile_model(draft.source, settings.device, muted);
  }
  const CompiledModel model = bench::load_model(settings, path, muted);
  announce_ranks(model);
  if (const graph::Graph& graph = model.impl().program->graph(); !graph.step_rules.cannot_cut.empty())
    fmt::print(stderr, "nibble: {}\n", printable(graph::report_batching(graph)));
  const char* separator = "";
  const Generation result = Generator(model, drafts).generate(prompt, options, [&](std::int64_t token) {
    line_is_open = !settings.json;
    if (!settings.json) fmt::print("{}{}", std::exchange(separator, ","), token);
    return std::fflush(stdout) == 0;
  });
  const std::vector<double>& times = result.times;
  // The second token waits for its kernels to be built, so it is left out.
  const double speed = times.size() > 2 ? static_cast<double>(times.size() - 2) / (times.back() - times[1]) : 0;
  const std::string device = model.impl().program->device_names();
  Report report{{"tokens", result.tokens},
                {"device", device},
                {"time_to_first_token_s", times.empty() ? 0 : times[0]},
                {"tokens_per_s", speed},
                {"steps", result.steps},
                {"drafted_tokens", result.drafted_tokens},
                {"accepted_tokens", result.accepted_tokens}};
  if (settings.splits_experts) report["ranks"] = bench::report_ranks(model);
  fmt::print("{}", settings.json ? bench::format_report(report, true) : "\n");
  if (speed > 0 && !settings.json)
    fmt::print(stderr, "{} tokens on {}: the first after {:.2f} s, then {:.1f} tokens/s\n", times.size(), device,
               times[0], speed);
}

void explain(const Settings& settings, const std::filesystem::path& model, const ExplainSettings& given) {
  constexpr std::int64_t usual_context = 512;
  Question question;
  for (const std::string& text : given.shapes) question.shapes.merge(bench::parse_shapes(text));
  const bool asked = given.decode || given.prefill || given.context;
  // A summary of unknown shapes would say little.
  question.step_is_optional = !asked && given.shapes.empty() && !given.all && !given.dot && !settings.json;
  if (asked || question.step_is_optional)
    question.step = {given.prefill.value_or(1), given.context.value_or(given.prefill ? 0 : usual_context)};
  const Explanation explanation = nibble::explain(model, settings.device, settings.options, question);
  if (given.dot || settings.json) {
    fmt::print("{}", given.dot ? explanation.to_dot() : explanation.to_json());
  } else {
    fmt::print("{}", given.all ? explanation.to_table() : explanation.to_summary());
  }
  if (const std::int64_t left_out = explanation.summary.unplanned_nodes;
      left_out > 0 && !complete(settings.options).dump_dir.empty())
    fmt::print(stderr,
               "nibble: the sources of {} nodes are not dumped, since their shapes are not known: give --shape, "
               "--decode or --prefill\n",
               left_out);
}

void announce_device(const std::string& device) {
  const DeviceInfo info = Core().get_device_info(device);
  fmt::print(stderr, "Device {}: {} ({} tier)\n", info.id, info.name, info.tier);
}

Progress progress_bar() {
  return [terminal = isatty(STDERR_FILENO) == 1, last = std::string()](std::string_view stage, std::size_t done,
                                                                       std::size_t total) mutable {
    constexpr std::size_t width = 30;
    const std::size_t filled = width * done / std::max<std::size_t>(total, 1);
    if (terminal)
      fmt::print(
          stderr, "\r\x1b[K{}",
          done == total ? "" : fmt::format("{} [{:<{}}] {}/{}", stage, std::string(filled, '#'), width, done, total));
    if (!terminal && stage != last) fmt::print(stderr, "{}...\n", stage);
    last = stage;
  };
}

}  // namespace nibble::cli
