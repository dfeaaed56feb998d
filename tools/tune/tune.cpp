#include "tools/tune/tune.hpp"

#include "base/fail.hpp"
#include "base/files.hpp"
#include "graph/exec/region_offer.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "src/ir/reader.hpp"
#include "src/plugin/explain.hpp"
#include "src/plugin/settings.hpp"
#include "tools/bench/report.hpp"
#include "tools/bench/sweep.hpp"
#include "tools/bench/timings.hpp"
#include "tools/references/region_problem.hpp"

namespace nibble::bench {
namespace {

using selector::Layout;

constexpr std::int64_t prefill_rows = 256;
constexpr std::int64_t context_length = 1024;

/// A setting on a problem's data, ready to be timed again.
struct Trial {
  std::shared_ptr<Rig> rig;
  selector::Plan plan;
};

/// Times the two in turns, so that a drift of the device's speed reaches both alike.
std::pair<Timings, Timings> race(const Trial& first, const Trial& second) {
  constexpr int rounds = 7;
  std::pair<Timings, Timings> times;
  for (int round = 0; round < rounds; ++round) {
    times.first.values.push_back(first.rig->microseconds(first.plan));
    times.second.values.push_back(second.rig->microseconds(second.plan));
  }
  return times;
}

struct Outcome {
  /// The setting to run with.
  Trial trial;
  double default_us, best_us;
};

/// By the number of rows, the time of one node before and after tuning.
using Times = std::map<std::int64_t, std::pair<double, double>>;

class Tuner {
 public:
  explicit Tuner(const std::shared_ptr<const ocl::Runtime>& runtime)
      : tuning(graph::load_tuning(runtime->caps(), runtime->options())), stream_(runtime), untuned_{runtime->caps()} {}

  /// The layout is chosen for one row, where it matters most; the other row counts follow it.
  Times tune(selector::ExpertProduct product, bool keep_layout) {
    selector::FullyConnected& fc = product.each;
    product.rows = product.routed > 0 ? product.top_k : fc.weights.experts;
    const auto problem = [&] { return fc.weights.experts > 0 ? expert_problem(product) : fc_problem(fc); };
    const Layout usual = selector::choose_layout({fc}, untuned_);
    Layout layout_kept = fc.weights.layout = usual;
    Outcome best = tune(problem());
    Times times{{1, {best.default_us, best.best_us}}};
    for (const Layout layout : selector::all_layouts) {
      fc.weights.layout = layout;
      if (keep_layout || layout == usual || !layout_refusal(fc.weights).empty() ||
          selector::select(fc, untuned_).winner().verdict.priority > selector::Priority::tuned)
        continue;
      Outcome other = tune(problem());
      if (other.best_us >= best.best_us) continue;
      const auto [held, challenging] = race(best.trial, other.trial);
      if (!challenging.beat(held)) continue;
      times[1].second *= challenging.median() / held.median();
      layout_kept = layout, best = std::move(other);
    }
    tuning.layouts.erase(fc.weights.key());
    if (layout_kept != usual) tuning.layouts[fc.weights.key()] = to_string(layout_kept);
    for (const std::int64_t rows : {std::int64_t{4}, prefill_rows}) {
      if (fc.weights.experts > 0 ||
          (!stream_.runtime().caps().gpu && fc.weights.n * fc.weights.k * rows >= std::int64_t{1} << 32))
        continue;
      fc.rows = rows;
      fc.weights.layout = layout_kept;
      const Outcome outcome = tune(fc_problem(fc));
      times[rows] = {outcome.default_us, outcome.best_us};
      if (layout_kept == usual) continue;
      // The layout may cost these rows some of what it gains for one.
      fc.weights.layout = usual;
      Rig rig(stream_, fc_problem(fc));
      times[rows].first = measure(rig, rig.problem().select(untuned_)).microseconds;
    }
    return times;
  }

  Times tune(selector::Attention attention) {
    Times times;
    attention.batch = 1;
    for (const std::int64_t queries : {std::int64_t{1}, prefill_rows}) {
      attention.geometry = {};
      attention.geometry.queries = static_cast<std::int32_t>(queries);
      const Outcome outcome = tune(attention_problem(attention, context_length), cache_rounding_error(attention));
      times[queries] = {outcome.default_us, outcome.best_us};
    }
    return times;
  }

  /// Its first layers stand for all.
  Times tune(const selector::Decoder& region) {
    constexpr int timed_layers = 4;
    const auto layers = std::ranges::count_if(
        region.body, [](const auto& node) { return std::holds_alternative<selector::Attention>(node.params); });
    const Outcome outcome = tune(problem_like(region, timed_layers, context_length), {}, tuning_key(region));
    const double factor = std::max(1.0, static_cast<double>(layers) / timed_layers);
    return {{1, {factor * outcome.default_us, factor * outcome.best_us}}};
  }

  selector::Tuning tuning;
  Report rows = Report::array();

 private:
  Outcome tune(Problem problem, std::optional<double> allowed_error = {}, const std::string& key = {}) {
    const auto rig = std::make_shared<Rig>(stream_, std::move(problem));
    selector::Selection selection = rig->problem().select(untuned_);
    if (!key.empty()) selection.tuning_key = key;
    // On a CPU the next rank is the kernels for GPUs, which never win there.
    const int ranks = stream_.runtime().caps().gpu ? 1 : 0;
    const std::vector<Measurement> results = sweep(*rig, stream_.runtime(), selection, ranks, allowed_error);
    const Measurement& fastest = results[0];
    Measurement best{std::string(selection.winner().kernel), selection.knobs(), fastest.microseconds, 0};
    Outcome outcome{{rig, selection.plan()}, fastest.microseconds, fastest.microseconds};
    Report noise;
    tuning.kernels.erase(selection.tuning_key);
    // The fastest of many single timings has had luck, so only a second contest counts.
    if (fastest.kernel != best.kernel || fastest.knobs != best.knobs) {
      const Trial challenger{
          rig,
          std::ranges::find(selection.candidates, fastest.kernel, &selector::Candidate::kernel)->plan(fastest.knobs)};
      const auto [usual, challenging] = race(outcome.trial, challenger);
      noise = usual.spread() + challenging.spread();
      outcome.default_us = outcome.best_us = usual.median();
      if (challenging.beat(usual)) {
        outcome = {challenger, usual.median(), challenging.median()};
        best = fastest;
        tuning.kernels[selection.tuning_key] = {best.kernel, best.knobs};
      }
    }
    rows.push_back({{"problem", selection.tuning_key},
                    {"tried", results.size()},
                    {"default_us", outcome.default_us},
                    {"best_us", outcome.best_us},
                    {"noise_us", noise},
                    {"speedup", outcome.default_us / outcome.best_us},
                    {"kept", tuning.kernels.contains(selection.tuning_key)},
                    {"kernel", best.kernel},
                    {"knobs", selector::to_string(best.knobs)}});
    return outcome;
  }

  ocl::Stream stream_;
  selector::Context untuned_;
};

/// The regions that one kernel serves in a step of one token. That gains far more than another layout can.
std::map<const graph::Region*, selector::Decoder> served_regions(graph::Program& program) {
  std::map<const graph::Region*, selector::Decoder> served;
  if (decoder_local_memory(program.device()) == 0 || program.graph().first_position == nullptr) return served;
  const graph::Forecast forecast = forecast_step(program, {1, context_length});
  std::map<const graph::Region*, std::vector<const graph::Task*>> members;
  for (const graph::Foreseen& node : forecast) {
    if (node.task.choice->selection.stacked) members[node.program->region_of(*node.task.node)].push_back(&node.task);
  }
  for (const auto& [region, tasks] : members) served.emplace(region, describe_region(tasks));
  return served;
}

struct Job {
  std::function<Times()> run;
  /// The nodes that it stands for, and those of them that one row does not reach, since they run stacked.
  std::int64_t nodes = 0, stacked = 0;
};

Report gains(const Times& sums) {
  Report rows = Report::array();
  for (const auto& [count, times] : sums) {
    if (times.first > 0)
      rows.push_back({{"rows", count},
                      {"default_us", times.first},
                      {"tuned_us", times.second},
                      {"speedup", times.first / times.second}});
  }
  return rows;
}

}  // namespace

std::string tune(const Settings& settings, const std::filesystem::path& model) {
  Options quiet = settings.options;
  quiet.progress = nullptr;
  const auto runtime = open_runtime(settings.device, quiet);
  const std::filesystem::path path = graph::tuning_path(runtime->caps(), runtime->options());
  if (path.empty()) fail("tuning results are kept in the cache folder, and there is none: give --cache-dir");
  graph::Program program(ir::read_model(model), runtime->caps(), runtime->options());

  Tuner tuner(runtime);
  std::map<std::string, Job> jobs;
  const auto regions = served_regions(program);
  for (const auto& [region, decoder] : regions)
    ++jobs.try_emplace(tuning_key(decoder), Job{[&tuner, own = &decoder] { return tuner.tune(*own); }})
          .first->second.nodes;
  for (const graph::Node* node : program.nodes()) {
    if (!program.has_kernels(*node)) continue;
    const auto count = [&](const std::string& key, const std::function<Times()>& run) {
      Job& job = jobs.try_emplace(key, Job{run}).first->second;
      ++job.nodes;
      job.stacked += regions.contains(program.region_of(*node)) ? 1 : 0;
    };
    if (const auto* fc = node->as<graph::FullyConnected>()) {
      const selector::ExpertProduct params = fc->describe_by_expert(node->operands(), 1, *runtime->options().precision);
      const bool keep_layout = regions.contains(program.region_of(*node));
      count(tuning_key(params), [&tuner, params, keep_layout] { return tuner.tune(params, keep_layout); });
    } else if (const auto* attention = node->as<graph::CachedAttention>()) {
      count(tuning_key(attention->fixed), [&tuner, attention] { return tuner.tune(attention->fixed); });
    }
  }
  Times sums;
  std::size_t done = 0;
  for (const auto& [key, job] : jobs) {
    if (settings.options.progress) settings.options.progress("Tuning", done++, jobs.size());
    for (const auto& [rows, times] : job.run()) {
      const auto nodes = static_cast<double>(job.nodes - (rows == 1 ? job.stacked : 0));
      sums[rows].first += nodes * times.first;
      sums[rows].second += nodes * times.second;
    }
    write_file(path, to_json(tuner.tuning));
  }
  if (settings.options.progress) settings.options.progress("Tuning", jobs.size(), jobs.size());
  return format_report({{"device", runtime->caps().name},
                        {"stored_in", jobs.empty() ? "" : path.string()},
                        {"results", tuner.rows},
                        {"gain", gains(sums)}},
                       settings.json);
}

}  // namespace nibble::bench
