#include "tools/selftest/selftest.hpp"

#include <sys/utsname.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <set>
#include <thread>

#include "base/fail.hpp"
#include "graph/exec/fallback.hpp"
#include "kernel_selector/catalogue.hpp"
#include "kernel_selector/decoder/decoder.hpp"
#include "src/plugin/settings.hpp"
#include "tools/bench/report.hpp"
#include "tools/bench/rig.hpp"
#include "tools/selftest/checks.hpp"

namespace nibble::bench {
namespace {

bool is_wanted(const SelftestSettings& settings, std::string_view kernel) {
  const auto is_part = [&](const std::string& part) { return kernel.find(part) != std::string_view::npos; };
  return settings.filters.empty() || std::ranges::any_of(settings.filters, is_part);
}

/// What is known so far. The watchdog may print it at any time.
class Findings {
 public:
  Findings(const ocl::Runtime& runtime, const std::string& version, bool json) : json_(json) {
    utsname system{};
    uname(&system);
    Report device = Report::parse(to_json(runtime.caps()));
    device["id"] = runtime.device().id();
    device["tier"] = to_string(runtime.caps().tier());
    report_ = {{"nibble", version},
               {"system", fmt::format("{} {} {}", system.sysname, system.release, system.machine)},
               {"device", device},
               {"checks", Report::array()},
               {"timings", Report::array()}};
  }

  /// Names the step on stderr too, since a driver that crashes leaves no report.
  void begin(std::string step) {
    fmt::print(stderr, "{}\n", step);
    const std::scoped_lock lock(mutex_);
    step_ = std::move(step);
  }

  void set(const std::string& key, Report value) {
    const std::scoped_lock lock(mutex_);
    report_[key] = std::move(value);
  }

  void add(const std::string& table, Report row) {
    const std::scoped_lock lock(mutex_);
    ++counts_[row.at("result")];
    report_[table].push_back(std::move(row));
  }

  /// Returns whether all is well.
  bool print(double seconds, bool hangs) {
    const std::scoped_lock lock(mutex_);
    const std::int64_t failed = counts_["wrong"] + counts_["failed"];
    const bool passed = !hangs && failed == 0 && counts_["out of time"] == 0;
    if (hangs) report_["stopped_in"] = step_;
    report_["summary"] = {{"passed", passed},
                          {"ok", counts_["ok"]},
                          {"failed", failed},
                          {"out_of_time", counts_["out of time"]},
                          {"seconds", seconds}};
    fmt::print("{}", format_report(report_, json_));
    std::fflush(stdout);
    return passed;
  }

 private:
  std::mutex mutex_;
  bool json_;
  Report report_;
  std::string step_;
  std::map<std::string, std::int64_t> counts_;
};

class Selftest {
 public:
  Selftest(std::shared_ptr<const ocl::Runtime> runtime, const SelftestSettings& settings, const Stopwatch& watch,
           Findings& findings)
      : runtime_(std::move(runtime)), settings_(settings), watch_(watch), findings_(findings) {}

  /// Every kernel gets its first check before any gets its second, and the timings come between.
  void run() {
    std::vector<std::pair<Check, selector::Candidate>> again;
    std::map<std::string_view, std::string> refusals;
    std::set<std::string_view> accepted;
    for (const Check& check : selftest_checks(runtime_->caps())) {
      for (const selector::Candidate& candidate : check.make().select({runtime_->caps()}).candidates) {
        // That one only stands for the nodes' own kernels.
        if (!is_wanted(settings_, candidate.kernel) || candidate.kernel == selector::Decoder::separate) continue;
        if (!candidate.verdict) {
          refusals.emplace(candidate.kernel, candidate.verdict.refusal);
        } else if (accepted.insert(candidate.kernel).second) {
          run_check(check, candidate);
        } else if (candidate.verdict.priority != selector::Priority::reference) {
          again.emplace_back(check, candidate);
        }
      }
    }
    Report refused = Report::array();
    for (const auto& [kernel, reason] : refusals) {
      if (!accepted.contains(kernel)) refused.push_back({{"kernel", kernel}, {"reason", reason}});
    }
    findings_.set("refused", refused);
    run_timings();
    for (const auto& [check, candidate] : again) {
      if (has_time()) run_check(check, candidate);
    }
  }

 private:
  bool has_time() const { return watch_.seconds() < 0.9 * settings_.seconds; }

  /// Adds a row, whose `work` gets a stream of its own, so that a failure leaves nothing behind for the next.
  void attempt(const std::string& table, std::string_view kernel, const std::string& name,
               const std::function<void(ocl::Stream&, Report&)>& work) {
    Report row{{"result", "out of time"}, {"kernel", kernel}, {"case", name}};
    if (has_time()) {
      findings_.begin(fmt::format("{}: {}", kernel, name));
      try {
        ocl::Stream stream(runtime_);
        row["result"] = "ok";
        work(stream, row);
      } catch (const Error& error) {
        row["result"] = "failed";
        row["message"] = error.what();
      }
    }
    findings_.add(table, std::move(row));
  }

  static void compare(Rig& rig, const selector::Plan& plan, double allowed, Report& row) {
    const double error = rig.error(plan);
    if (error > allowed) row["result"] = "wrong";
    row["error"] = std::isfinite(error) ? Report(error) : Report("not finite");
    row["allowed"] = allowed;
  }

  void run_check(const Check& check, const selector::Candidate& candidate) {
    attempt("checks", candidate.kernel, check.name, [&](ocl::Stream& stream, Report& row) {
      Rig rig(stream, check.make());
      compare(rig, candidate.plan(candidate.variants().front()), check.allowed_error.value_or(candidate.tolerance),
              row);
    });
  }

  void run_timings() {
    std::optional<double> ceiling;
    for (const Check& timing : selftest_timings(runtime_->caps())) {
      const Problem problem = timing.make();
      selector::Selection selection = problem.select({runtime_->caps()});
      if (!is_wanted(settings_, selection.winner().kernel)) continue;
      attempt("timings", selection.winner().kernel, timing.name, [&](ocl::Stream& stream, Report& row) {
        if (!ceiling) findings_.set("read_ceiling_GB/s", ceiling.emplace(read_ceiling(stream)) / 1e9);
        const selector::Plan plan = graph::build_winner(selection, *runtime_);
        row["kernel"] = selection.winner().kernel;
        Rig rig(stream, problem);
        compare(rig, plan, timing.allowed_error.value_or(selection.winner().tolerance), row);
        const double microseconds = rig.microseconds(plan);
        const double speed = static_cast<double>(problem.bytes) / (1e-6 * microseconds);
        row.update({{"us", microseconds},
                    {"GB/s", speed / 1e9},
                    {"share_of_ceiling", speed / *ceiling},
                    {"knobs", selector::to_string(selection.knobs())}});
      });
    }
  }

  std::shared_ptr<const ocl::Runtime> runtime_;
  const SelftestSettings& settings_;
  const Stopwatch& watch_;
  Findings& findings_;
};

}  // namespace

bool selftest(const Settings& settings, const SelftestSettings& selftest, const std::string& version) {
  const Stopwatch watch;
  if (std::ranges::none_of(selector::kernel_names(),
                           [&](const std::string& name) { return is_wanted(selftest, name); }))
    fail("no kernel's name matches the filter");
  Options quiet = settings.options;
  quiet.progress = nullptr;
  const auto runtime = open_runtime(settings.device, quiet);
  Findings findings(*runtime, version, settings.json);
  {
    // Neither a build nor a launch can be interrupted.
    const std::jthread watchdog([&](const std::stop_token& finished) {
      std::mutex mutex;
      std::unique_lock lock(mutex);
      const std::chrono::duration<double> left(selftest.seconds - watch.seconds());
      if (std::condition_variable_any().wait_for(lock, finished, left, [&] { return finished.stop_requested(); }))
        return;
      findings.print(watch.seconds(), true);
      std::_Exit(1);
    });
    Selftest(runtime, selftest, watch, findings).run();
  }
  return findings.print(watch.seconds(), false);
}

}  // namespace nibble::bench
