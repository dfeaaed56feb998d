#include "tools/bench/profile.hpp"

#include <map>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "tools/bench/rig.hpp"
#include "tools/bench/timings.hpp"

namespace nibble::bench {

namespace {

/// The nodes with one kernel and one size, and the sum of their times in each sample.
struct Total {
  std::int64_t nodes = 0;
  Timings us;
};

std::vector<std::vector<ProfilingInfo>> take_samples(const std::function<std::vector<ProfilingInfo>()>& profile_again) {
  constexpr std::size_t fewest = 5, most = 101;
  constexpr double seconds = 2;
  std::vector<std::vector<ProfilingInfo>> samples;
  for (const Stopwatch watch; samples.size() < fewest || (samples.size() < most && watch.seconds() < seconds);) {
    samples.push_back(profile_again());
    if (!std::ranges::equal(samples.back(), samples[0], {}, &ProfilingInfo::kernel, &ProfilingInfo::kernel))
      fail("the inferences of one profile ran different kernels");
  }
  return samples;
}

}  // namespace

void add_profile(Report& report, const std::function<std::vector<ProfilingInfo>()>& profile_again, double ceiling) {
  const auto share = [&](std::int64_t bytes, double us) {
    return us > 0 ? static_cast<double>(bytes) / (1e-6 * us) / ceiling : 0;
  };
  const std::vector<std::vector<ProfilingInfo>> samples = take_samples(profile_again);
  report["profile_samples"] = samples.size();
  std::map<std::pair<std::string, std::int64_t>, Total> totals;
  for (std::size_t i = 0; i < samples[0].size(); ++i) {
    const ProfilingInfo& node = samples[0][i];
    Total& total = totals[{node.kernel, node.bytes}];
    ++total.nodes;
    total.us.values.resize(samples.size());
    Timings us;
    for (std::size_t sample = 0; sample < samples.size(); ++sample)
      total.us.values[sample] += us.values.emplace_back(samples[sample][i].duration_us);
    report["nodes"].push_back({{"kernel", node.kernel},
                               {"us", us.median()},
                               {"spread_us", us.spread()},
                               {"bytes", node.bytes},
                               {"share_of_ceiling", share(node.bytes, us.median())},
                               {"name", node.node_name}});
  }
  for (const auto& [kind, total] : totals) {
    const double us = total.us.median();
    report["totals"].push_back({{"kernel", kind.first},
                                {"bytes", kind.second},
                                {"nodes", total.nodes},
                                {"us_each", us / static_cast<double>(total.nodes)},
                                {"us", us},
                                {"spread_us", total.us.spread()},
                                {"share_of_ceiling", share(total.nodes * kind.second, us)}});
  }
}

void write_trace(const std::filesystem::path& path, const std::vector<ProfilingInfo>& nodes) {
  Report events = Report::array();
  for (const ProfilingInfo& node : nodes) {
    events.push_back({{"name", node.kernel},
                      {"cat", node.primitive},
                      {"ph", "X"},
                      {"pid", 1},
                      {"tid", 1},
                      {"ts", node.start_us},
                      {"dur", node.duration_us},
                      {"args", {{"node", node.node_name}, {"bytes", node.bytes}}}});
  }
  write_file(path, format_report({{"traceEvents", events}}, true));
}

}  // namespace nibble::bench
