#pragma once

#include <any>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernel_selector/catalogue.hpp"
#include "kernel_selector/tuning.hpp"

namespace nibble::selector {

/// What a choice depends on besides the node.
struct Context {
  const DeviceCaps& device;
  /// A kernel that must serve the node; one of another primitive is ignored. "reference" names the list's last.
  std::vector<std::string> forced = {};
  const Tuning* tuning = nullptr;
};

struct Candidate {
  std::string_view kernel;
  Verdict verdict;
  /// Why it does not run, be it a refusal or a better kernel; empty for the winner.
  std::string rejected = {};
  /// These two need known shapes, and a kernel that accepts.
  std::function<std::vector<Knobs>()> variants = {};
  std::function<Plan(const Knobs&)> plan = {};
  double tolerance = 0;
  /// Its default plan on the same device without sub-groups, if it can do without them.
  std::function<std::optional<Plan>()> portable_plan = {};
};

struct Selection {
  /// The winner, then the others in order of priority, then those that refused.
  std::vector<Candidate> candidates;
  /// Identifies the problem in tuning results; empty if it is not tuned.
  std::string tuning_key;
  /// The winner's knobs if tuning set them.
  Knobs tuned_knobs;
  /// The winner serves this node together with others.
  bool stacked = false;
  bool forced = false;
  /// What was asked about, as a shared pointer to const Params.
  std::any params = {};

  const Candidate& winner() const { return candidates.front(); }
  Knobs knobs() const;
  Plan plan() const { return winner().plan(knobs()); }

  /// Turns a winner that does not build into a candidate that refuses for `reason`. The same kernel without sub-groups
  /// wins then, or else the next that accepts. It fails with the reason if there is none, or the winner is forced.
  void give_way(const std::string& reason);
};

/// Orders candidates that are given in list order, and fails with the reasons if none can run.
Selection rank(std::vector<Candidate> candidates, std::string tuning_key, const Context& context);

/// Asks each kernel in `kernels(params)`, the list of that primitive.
template <class Params>
Selection select(const Params& given, const Context& context) {
  static_cast<void>(is_catalogued<Params>);
  const auto params = std::make_shared<const Params>(given);
  const DeviceCaps* device = &context.device;
  std::vector<Candidate> candidates;
  for (const Kernel<Params>* kernel : kernels(*params)) {
    Candidate& candidate = candidates.emplace_back(Candidate{kernel->name, kernel->accepts(*params, *device)});
    candidate.tolerance = kernel->tolerance;
    if (!candidate.verdict) continue;
    candidate.variants = [=] { return kernel->variants ? kernel->variants(*params, *device) : std::vector<Knobs>(1); };
    candidate.plan = [=](const Knobs& knobs) { return kernel->plan(*params, *device, knobs); };
    if (device->subgroup_size == 0) continue;
    candidate.portable_plan = [=]() -> std::optional<Plan> {
      DeviceCaps plain = *device;
      plain.subgroup_size = 0;
      if (!kernel->accepts(*params, plain)) return std::nullopt;
      return kernel->plan(*params, plain, kernel->variants ? kernel->variants(*params, plain).front() : Knobs{});
    };
  }
  std::string key;
  if constexpr (requires { tuning_key(*params); }) key = tuning_key(*params);
  Selection selection = rank(std::move(candidates), std::move(key), context);
  selection.params = params;
  return selection;
}

}  // namespace nibble::selector
