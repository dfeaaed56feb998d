#include "graph/exec/fallback.hpp"

#include <cstdio>
#include <mutex>
#include <set>

#include "base/text.hpp"
#include "graph/onednn/call.hpp"
#include "kernel_selector/library.hpp"

namespace nibble::graph {
namespace {

/// Why the plan does not build, if it does not.
std::optional<std::string> build_failure(const selector::Plan& plan, const ocl::Runtime& runtime) try {
  for (const selector::Item& item : plan.items) {
    if (const auto* launch = std::get_if<selector::Launch>(&item)) runtime.program(*launch);
    const auto* call = std::get_if<selector::LibraryCall>(&item);
    if (call != nullptr && !call->work->prepared.has_value()) onednn::build(*call->work, runtime);
  }
  return std::nullopt;
} catch (const ocl::BuildError& error) {
  return error.what();
}

void give_way(selector::Selection& selection, const std::string& reason) {
  selection.give_way(reason);
  static std::mutex mutex;
  static std::set<std::string_view> reported;
  const selector::Candidate& failed = selection.candidates.back();
  const std::scoped_lock lock(mutex);
  if (reported.insert(failed.kernel).second) {
    fmt::print(stderr, "nibble: {} gives way to a slower kernel: {}\n", failed.kernel, printable(failed.rejected));
  }
}

void build_in_parallel(const NodeChoices& choices, const ocl::Runtimes& runtimes) {
  std::vector<std::vector<const selector::Plan*>> plans(runtimes.size());
  for (const auto& [node, choice] : choices) plans[node->part].push_back(&choice->plan);
  for (std::size_t part = 0; part < plans.size(); ++part) runtimes[part]->build(plans[part]);
}

}  // namespace

void settle(selector::Selection& selection, selector::Plan& plan, const ocl::Runtime& runtime) {
  while (const auto reason = build_failure(plan, runtime)) {
    give_way(selection, *reason);
    plan = selection.plan();
  }
}

selector::Plan build_winner(selector::Selection& selection, const ocl::Runtime& runtime) {
  selector::Plan plan = selection.plan();
  settle(selection, plan, runtime);
  return plan;
}

void build_choices(const NodeChoices& choices, const Program& program, const ocl::Runtimes& runtimes) {
  build_in_parallel(choices, runtimes);
  std::map<const Region*, std::string> failed_regions;
  for (const auto& [node, choice] : choices) {
    if (!choice->selection.stacked) continue;
    if (const auto reason = build_failure(choice->plan, *runtimes[node->part]))
      failed_regions[program.region_of(*node)] = *reason;
  }
  for (const auto& [node, choice] : choices) {
    try {
      if (choice->selection.stacked && failed_regions.contains(program.region_of(*node))) {
        give_way(choice->selection, failed_regions.at(program.region_of(*node)));
        choice->plan = choice->selection.plan();
      }
      settle(choice->selection, choice->plan, *runtimes[node->part]);
    } catch (const Error&) {
      rethrow_for(*node);
    }
    // A region's nodes are settled together, so none of them may be left out of a later call.
    choice->built = !choice->selection.stacked;
  }
}

}  // namespace nibble::graph
