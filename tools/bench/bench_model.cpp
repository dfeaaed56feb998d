#include <algorithm>

#include "base/fail.hpp"
#include "nibble/core.hpp"
#include "src/plugin/impl.hpp"
#include "tools/bench/benchmarks.hpp"
#include "tools/bench/beside_loading.hpp"
#include "tools/bench/concurrency.hpp"
#include "tools/bench/host_memory.hpp"
#include "tools/bench/language.hpp"
#include "tools/bench/logits_check.hpp"
#include "tools/bench/profile.hpp"
#include "tools/bench/ranks.hpp"
#include "tools/bench/rig.hpp"
#include "tools/bench/shapes.hpp"
#include "tools/models/random.hpp"

namespace nibble::bench {
namespace {

namespace fs = std::filesystem;

void set_random_inputs(InferRequest& request, const CompiledModel& model, const std::string& text) {
  std::map<std::string, Shape> shapes = parse_shapes(text);
  models::Random random(1);
  for (const PortInfo& input : model.inputs()) {
    std::optional<Shape> shape = shapes.contains("") ? shapes.at("") : input.shape;
    for (const std::string& name : input.names) {
      if (auto given = shapes.extract(name)) shape = given.mapped();
    }
    if (!shape || !is_static(*shape))
      fail("input '{}' has a dynamic shape: give it with -shape {}[1,8]", input.get_any_name(), input.get_any_name());
    // Zeros are valid as every kind of index, and ones as every kind of mask.
    const double whole = input.get_any_name().find("mask") != std::string::npos ? 1 : 0;
    request.set_tensor(input.get_any_name(), is_floating(input.type) ? random.tensor(input.type, *shape)
                                                                     : random.tensor(input.type, *shape, whole, whole));
  }
  shapes.erase("");
  for (const auto& [name, shape] : shapes) find_port(model.impl().program->declared_inputs(), name, "input");
}

Report time_inferences(InferRequest& request, std::size_t outputs, const ModelSettings& settings) {
  const auto infer = [&] {
    request.reset_state();
    const Stopwatch watch;
    request.infer();
    // They reach the host only when they are asked for.
    for (std::size_t i = 0; i < outputs; ++i) request.get_output_tensor(i);
    return 1e3 * watch.seconds();
  };
  const double first = infer();
  const double seconds = settings.seconds > 0 || settings.iterations > 0 ? settings.seconds : 3;
  std::vector<double> times;
  const Stopwatch total;
  do {
    times.push_back(infer());
  } while (std::ssize(times) < settings.iterations || total.seconds() < seconds);
  return {{"first_inference_ms", first},
          {"iterations", times.size()},
          {"median_ms", median(times)},
          {"min_ms", std::ranges::min(times)},
          {"inferences_per_s", static_cast<double>(times.size()) / total.seconds()}};
}

Report time_tokens(Generator& generator, const CompiledModel& model, const ModelSettings& settings,
                   std::int64_t context) {
  GenerationOptions options = settings.generation;
  options.max_new_tokens = std::max<std::int64_t>(options.max_new_tokens, 3);
  std::vector<double> first, second, later;
  const Stopwatch total;
  // The first round warms up, and counts only if there is no time for another.
  for (std::int64_t round = 0; round <= (settings.iterations > 0 ? settings.iterations : 3); ++round) {
    if (settings.iterations == 0 && round > 0 && total.seconds() > (settings.seconds > 0 ? settings.seconds : 10))
      break;
    if (round == 1) first = second = later = {};
    generator.reset();
    const std::vector<double> times = generator.generate(random_tokens(model, context), options).times;
    first.push_back(times[0]);
    second.push_back(times[1] - times[0]);
    later.push_back((times.back() - times[1]) / static_cast<double>(times.size() - 2));
  }
  std::int64_t bytes = 0;
  std::int64_t launches = 0;
  for (const ProfilingInfo& node : generator.request().get_profiling_info())
    bytes += node.bytes, launches += node.launches;
  return {{"context", context},
          {"time_to_first_token_ms", 1e3 * median(first)},
          {"prefill_tokens_per_s", static_cast<double>(context) / median(first)},
          {"second_token_ms", 1e3 * median(second)},
          {"decode_tokens_per_s", 1 / median(later)},
          {"bytes_per_token", bytes},
          {"launches_per_token", launches}};
}

/// Also records, in `check`, what the timed model computes.
std::int64_t peak_bytes(const graph::Program& program) {
  std::set<const ocl::Device*> seen;
  std::int64_t bytes = 0;
  for (const auto& runtime : program.runtimes())
    bytes += seen.insert(&runtime->device()).second ? runtime->device().peak_bytes() : 0;
  return bytes;
}

/// The parts of a model take turns, each reading its own weights.
double ceiling_of(const graph::Program& program) {
  double bytes = 0;
  double seconds = 0;
  for (std::size_t part = 0; part < program.parts(); ++part) {
    ocl::Stream stream(program.runtime(part));
    const auto own = static_cast<double>(std::max<std::int64_t>(program.weight_bytes(part), 1));
    bytes += own, seconds += own / read_ceiling(stream);
  }
  return bytes / seconds;
}

Report measure(const Settings& settings, const ModelSettings& given, const fs::path& path,
               std::optional<LogitsCheck>& check) {
  Options options = settings.options;
  options.profiling = given.per_node || !given.trace.empty();
  HostMemoryWatch host_memory;
  const Stopwatch since_start;
  const CompiledModel model = load_model(settings, path, options);
  const graph::Program& program = *model.impl().program;
  Report report{{"model", given.name.empty() ? path.string() : given.name},
                {"device", program.device_names()},
                {"load_s", since_start.seconds()}};

  const bool generates = is_language_model(model) && given.shapes.empty();
  std::optional<Generator> generator = generates ? std::optional(Generator(model)) : std::nullopt;
  InferRequest request = generator ? generator->request() : model.create_infer_request();
  if (generator) {
    GenerationOptions one = given.generation;
    one.max_new_tokens = 1;
    generator->generate(random_tokens(model, given.contexts.front()), one);
    report["first_token_after_start_s"] = since_start.seconds();
  }
  report["peak_host_bytes"] = host_memory.peak_bytes();
  if (generator) {
    for (const std::int64_t context : given.contexts)
      report["tokens"].push_back(time_tokens(*generator, model, given, context));
  } else {
    set_random_inputs(request, model, given.shapes);
    report["latency"] = time_inferences(request, model.outputs().size(), given);
  }
  report["peak_device_bytes"] = peak_bytes(program);
  report["weight_bytes"] = program.weight_bytes();
  report["kv_cache_bytes"] = model.impl().pages->byte_size();

  const double ceiling = ceiling_of(program);
  report["read_ceiling_GB/s"] = ceiling / 1e9;
  if (generator) {
    for (Report& row : report["tokens"])
      row["share_of_ceiling"] =
          row["bytes_per_token"].get<double>() * row["decode_tokens_per_s"].get<double>() / ceiling;
  }
  const auto profile_again = [&] {
    if (generator) {
      // The prompt is still in the KV cache, and the last step decodes.
      GenerationOptions two = given.generation;
      two.max_new_tokens = 2;
      generator->generate(random_tokens(model, given.contexts.back()), two);
      return generator->request().get_profiling_info();
    }
    request.reset_state();
    request.infer();
    return request.get_profiling_info();
  };
  if (given.per_node) add_profile(report, profile_again, ceiling);
  if (!given.trace.empty()) write_trace(given.trace, request.get_profiling_info());
  // Its pages may be all that a bounded KV cache has.
  if (generator) generator->reset();
  if (!given.concurrency.empty()) report["concurrency"] = time_concurrency(model, given);
  if (settings.splits_experts) report["ranks"] = report_ranks(model);
  if (generator && given.beside_loading) report["beside_loading"] = time_beside_loading(model, settings, path);
  if (generator && given.check) check.emplace(model, given.contexts, given.generation.prefill_chunk);
  return report;
}

}  // namespace

std::string bench_model(const Settings& settings, const ModelSettings& given) {
  std::optional<LogitsCheck> check;
  Report report = measure(settings, given, given.model, check);
  // The timed model has gone, so the device need not hold the weights twice.
  if (check) report["check"] = check->compare(given.model, settings);
  return format_report(report, settings.json);
}

}  // namespace nibble::bench
