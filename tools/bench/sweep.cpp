#include "tools/bench/sweep.hpp"

#include <algorithm>

#include "base/fail.hpp"

namespace nibble::bench {
namespace {

Measurement measure_plan(Rig& rig, const selector::Candidate& candidate, const selector::Knobs& knobs,
                         const selector::Plan& plan, std::optional<double> allowed) {
  const double error = rig.error(plan);
  if (error > allowed.value_or(candidate.tolerance))
    fail("{} ({}) gives a wrong result: its error is {:.2g}", candidate.kernel, selector::to_string(knobs), error);
  return {std::string(candidate.kernel), knobs, rig.microseconds(plan), error};
}

}  // namespace

Measurement measure(Rig& rig, const selector::Selection& selection, std::optional<double> allowed) {
  return measure_plan(rig, selection.winner(), selection.knobs(), selection.plan(), allowed);
}

std::vector<Measurement> sweep(Rig& rig, const ocl::Runtime& runtime, const selector::Selection& selection, int ranks,
                               std::optional<double> allowed) {
  std::deque<std::tuple<const selector::Candidate*, selector::Knobs, selector::Plan>> plans;
  std::vector<const selector::Plan*> all;
  for (const selector::Candidate& candidate : selection.candidates) {
    const int distance =
        static_cast<int>(candidate.verdict.priority) - static_cast<int>(selection.winner().verdict.priority);
    if (!candidate.verdict || distance > ranks ||
        (distance > 0 && candidate.verdict.priority == selector::Priority::reference))
      continue;
    for (const selector::Knobs& knobs : candidate.variants())
      all.push_back(&std::get<2>(plans.emplace_back(&candidate, knobs, candidate.plan(knobs))));
  }
  runtime.build(all);
  std::vector<Measurement> results;
  for (const auto& [candidate, knobs, plan] : plans)
    results.push_back(measure_plan(rig, *candidate, knobs, plan, allowed));
  std::ranges::stable_sort(results, {}, &Measurement::microseconds);
  return results;
}

}  // namespace nibble::bench
