#include <algorithm>

#include "base/fail.hpp"
#include "graph/exec/program.hpp"
#include "kernel_selector/catalogue.hpp"
#include "src/plugin/settings.hpp"
#include "tools/bench/benchmarks.hpp"
#include "tools/bench/copy_latency.hpp"
#include "tools/bench/kernel_cases.hpp"
#include "tools/bench/sweep.hpp"

namespace nibble::bench {

std::string bench_kernels(const Settings& settings, const KernelSettings& kernels) {
  Options quiet = settings.options;
  quiet.progress = nullptr;
  const auto runtime = open_runtime(settings.device, quiet);
  const Options& options = runtime->options();
  for (const std::string& name : options.force_kernel) selector::check_kernel_name(name);
  const selector::Tuning tuning = graph::load_tuning(runtime->caps(), options);
  const selector::Context context{runtime->caps(), options.force_kernel, &tuning};
  const auto wanted = [&](const std::string& name) {
    return kernels.filters.empty() || std::ranges::any_of(kernels.filters, [&](const std::string& part) {
             return name.find(part) != std::string::npos;
           });
  };
  std::vector<KernelCase> cases = kernel_cases(context, options);
  std::erase_if(cases, [&](const KernelCase& entry) { return !wanted(entry.family + "/" + entry.name); });
  if (cases.empty() && !wanted("small_copies/")) fail("no kernel benchmark matches the filter");

  ocl::Stream stream(runtime);
  const double ceiling = read_ceiling(stream);
  Report rows = Report::array();
  for (std::size_t i = 0; i < cases.size(); ++i) {
    const KernelCase& entry = cases[i];
    Rig rig(stream, entry.make());
    selector::Context own = context;
    if (!entry.forced.empty()) own.forced.push_back(entry.forced);
    const selector::Selection selection = rig.problem().select(own);
    const bool sweeps = kernels.sweep && entry.forced.empty();
    for (const Measurement& result : sweeps ? sweep(rig, *runtime, selection, 0, entry.allowed_error)
                                            : std::vector{measure(rig, selection, entry.allowed_error)}) {
      const double speed = static_cast<double>(rig.problem().bytes) / (1e-6 * result.microseconds);
      const bool chosen = result.kernel == selection.winner().kernel && result.knobs == selection.knobs();
      rows.push_back(
          {{"family", entry.family},
           {"name", entry.name},
           {"us", result.microseconds},
           {"GB/s", speed / 1e9},
           {"share_of_ceiling", speed / ceiling},
           {"error", result.error},
           {"kernel", result.kernel},
           {"layout",
            rig.problem().weights.empty() ? "" : to_string(rig.problem().weights.begin()->second.format.layout)},
           {"knobs", selector::to_string(result.knobs)}});
      if (sweeps) rows.back()["chosen"] = chosen;
    }
    if (settings.options.progress) settings.options.progress("Timing kernels", i + 1, cases.size());
  }
  Report report{{"device", runtime->caps().name}, {"read_ceiling_GB/s", ceiling / 1e9}, {"kernels", rows}};
  if (wanted("small_copies/")) report["small_copies"] = copy_latencies(*runtime);
  return format_report(report, settings.json);
}

}  // namespace nibble::bench
