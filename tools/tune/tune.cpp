#include "tools/tune/tune.hpp"

#include <set>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "graph/exec/program.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/fully_connected.hpp"
#include "src/ir/reader.hpp"
#include "src/plugin/settings.hpp"
#include "tools/bench/report.hpp"
#include "tools/bench/sweep.hpp"

namespace nibble::bench {
namespace {

using selector::Layout;

/// A change must gain more than timings vary.
constexpr double least_gain = 0.98;
constexpr std::int64_t prefill_rows = 256;
constexpr std::int64_t context_length = 1024;

class Tuner {
 public:
  explicit Tuner(const std::shared_ptr<const ocl::Runtime>& runtime)
      : tuning(graph::load_tuning(runtime->caps(), runtime->options())), stream_(runtime), untuned_{runtime->caps()} {}

  /// The layout is chosen for one row, where it matters most; the other row counts follow it.
  void tune(selector::ExpertProduct product, bool keep_layout) {
    selector::FullyConnected& fc = product.each;
    product.rows = product.routed > 0 ? 8 * product.routed : fc.weights.experts;
    const auto problem = [&] { return fc.weights.experts > 0 ? expert_problem(product) : fc_problem(fc); };
    const Layout usual = selector::choose_layout({fc}, untuned_);
    Layout best = fc.weights.layout = usual;
    double best_time = tune(problem());
    for (const Layout layout : selector::all_layouts) {
      fc.weights.layout = layout;
      if (keep_layout || layout == usual || !layout_refusal(fc.weights).empty() ||
          selector::select(fc, untuned_).winner().verdict.priority > selector::Priority::tuned)
        continue;
      if (const double time = tune(problem()); time < least_gain * best_time) best = layout, best_time = time;
    }
    fc.weights.layout = best;
    tuning.layouts[fc.weights.key()] = to_string(best);
    for (const std::int64_t rows : {std::int64_t{4}, prefill_rows}) {
      fc.rows = rows;
      if (fc.weights.experts == 0 &&
          (stream_.runtime().caps().gpu || fc.weights.n * fc.weights.k * rows < std::int64_t{1} << 32))
        tune(fc_problem(fc));
    }
  }

  void tune(selector::Attention attention) {
    attention.batch = 1;
    for (const std::int64_t queries : {std::int64_t{1}, prefill_rows}) {
      attention.geometry = {};
      attention.geometry.queries = static_cast<std::int32_t>(queries);
      tune(attention_problem(attention, context_length), cache_rounding_error(attention));
    }
  }

  selector::Tuning tuning;
  Report rows = Report::array();

 private:
  double tune(Problem problem, std::optional<double> allowed_error = {}) {
    Rig rig(stream_, std::move(problem));
    const selector::Selection selection = rig.problem().select(untuned_);
    // On a CPU the next rank is the kernels for GPUs, which never win there.
    const int ranks = stream_.runtime().caps().gpu ? 1 : 0;
    const std::vector<Measurement> results = sweep(rig, stream_.runtime(), selection, ranks, allowed_error);
    const Measurement usual = measure(rig, selection, allowed_error);
    const Measurement& best = results[0].microseconds < least_gain * usual.microseconds ? results[0] : usual;
    tuning.kernels[selection.tuning_key] = {best.kernel, best.knobs};
    rows.push_back({{"problem", selection.tuning_key},
                    {"tried", results.size()},
                    {"default_us", usual.microseconds},
                    {"best_us", best.microseconds},
                    {"kernel", best.kernel},
                    {"knobs", selector::to_string(best.knobs)}});
    return best.microseconds;
  }

  ocl::Stream stream_;
  selector::Context untuned_;
};

/// Whether one kernel serves the node's layers in the usual layouts. That gains far more than another layout can.
bool runs_stacked(const graph::Program& program, const graph::Node& node) {
  const graph::LayerStack* stack = program.stack_of(node);
  if (stack == nullptr) return false;
  selector::Decoder decoder = stack->describe(1, *program.options().precision);
  for (selector::FullyConnected& fc : decoder.products)
    fc.weights.layout = selector::choose_layout({fc}, {program.device()});
  return bool(kernels(decoder).front()->accepts(decoder, program.device()));
}

}  // namespace

std::string tune(const Settings& settings, const std::filesystem::path& model) {
  Options quiet = settings.options;
  quiet.progress = nullptr;
  const auto runtime = open_runtime(settings.device, quiet);
  const std::filesystem::path path = graph::tuning_path(runtime->caps(), runtime->options());
  if (path.empty()) fail("tuning results are kept in the cache folder, and there is none: give --cache-dir");
  const graph::Program program(ir::read_model(model), runtime->caps(), runtime->options());

  Tuner tuner(runtime);
  std::map<std::string, std::function<void()>> jobs;
  for (const graph::Node* node : program.nodes()) {
    if (!program.has_kernels(*node)) continue;
    if (const auto* fc = node->as<graph::FullyConnected>()) {
      const selector::ExpertProduct params = fc->describe_by_expert(node->operands(), 1, *runtime->options().precision);
      const bool keep_layout = runs_stacked(program, *node);
      jobs.emplace(tuning_key(params), [&tuner, params, keep_layout] { tuner.tune(params, keep_layout); });
    } else if (const auto* attention = node->as<graph::CachedAttention>()) {
      jobs.emplace(tuning_key(attention->fixed), [&tuner, attention] { tuner.tune(attention->fixed); });
    }
  }
  std::size_t done = 0;
  for (const auto& [key, job] : jobs) {
    if (settings.options.progress) settings.options.progress("Tuning", done++, jobs.size());
    job();
    write_file(path, to_json(tuner.tuning));
  }
  if (settings.options.progress) settings.options.progress("Tuning", jobs.size(), jobs.size());
  return format_report(
      {{"device", runtime->caps().name}, {"stored_in", jobs.empty() ? "" : path.string()}, {"results", tuner.rows}},
      settings.json);
}

}  // namespace nibble::bench
