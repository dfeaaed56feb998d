#include "kernel_selector/selection.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/text.hpp"

namespace nibble::selector {
namespace {

/// The last of the forced names that is one of these kernels, or an empty name.
std::string_view forced_kernel(const std::vector<Candidate>& candidates, const Context& context) {
  std::string_view found;
  for (const std::string& name : context.forced) {
    if (name == "reference") found = candidates.back().kernel;
    if (std::ranges::count(candidates, name, &Candidate::kernel) > 0) found = name;
  }
  return found;
}

/// The first lines of a message, as one.
std::string summary_of(std::string message) {
  constexpr std::size_t longest = 300;
  std::ranges::replace(message, '\n', ' ');
  return message.size() > longest ? message.substr(0, longest) + "..." : message;
}

}  // namespace

std::string to_string(const Knobs& knobs) {
  std::vector<std::string> settings;
  for (const auto& [name, value] : knobs) settings.push_back(fmt::format("{}={}", name, value));
  return join(settings, " ");
}

Knobs Selection::knobs() const {
  // Results stored by another version may name settings that are no longer valid.
  const std::vector<Knobs> variants = winner().variants();
  return std::ranges::count(variants, tuned_knobs) > 0 ? tuned_knobs : variants.front();
}

void Selection::give_way(const std::string& reason) {
  const Candidate failed = winner();
  const bool used_subgroups =
      std::ranges::any_of(plan().launches(), [](const Launch& launch) { return launch.tier == Tier::subgroups; });
  const std::optional<Plan> portable =
      used_subgroups && !stacked && failed.portable_plan ? failed.portable_plan() : std::nullopt;
  if (portable) {
    Candidate& again = candidates.front();
    again.variants = [] { return std::vector<Knobs>(1); };
    again.plan = [plan = *portable](const Knobs& /*knobs*/) { return plan; };
    again.portable_plan = nullptr;
  } else {
    const auto others = std::span(candidates).subspan(1);
    const auto next = std::ranges::find_if(others, [](const Candidate& other) { return other.verdict && other.plan; });
    if (forced || next == others.end()) throw Error(reason);
    std::rotate(others.begin(), next, next + 1);
    candidates.erase(candidates.begin());
    candidates.front().rejected.clear();
    for (Candidate& loser : std::span(candidates).subspan(1)) {
      if (loser.verdict) loser.rejected = fmt::format("{} ranks higher", winner().kernel);
    }
  }
  // A compiler's log can be long, and its start names the cause.
  const std::string cause = fmt::format("{}{}", portable ? "with sub-groups, " : "", summary_of(reason));
  candidates.push_back({failed.kernel, refuse("{}", cause), cause});
  tuned_knobs.clear();
  stacked = false;
}

Selection rank(std::vector<Candidate> candidates, std::string tuning_key, const Context& context) {
  const std::string_view forced = forced_kernel(candidates, context);
  const TunedKernel* tuned = context.tuning != nullptr ? context.tuning->kernel(tuning_key) : nullptr;
  const auto is_tuned = [&](const Candidate& candidate) { return tuned != nullptr && candidate.kernel == tuned->name; };
  std::ranges::stable_sort(candidates, {}, [&](const Candidate& candidate) {
    return std::tuple(candidate.kernel != forced, !candidate.verdict, !is_tuned(candidate), candidate.verdict.priority);
  });

  const Candidate& winner = candidates.front();
  if (!winner.verdict) {
    fail("{} {} cannot serve it: {}", forced.empty() ? "the kernel" : "the forced kernel", winner.kernel,
         winner.verdict.refusal);
  }
  const std::string_view cause = !forced.empty()    ? "is forced"
                                 : is_tuned(winner) ? "was faster when tuned"
                                                    : "ranks higher";
  for (Candidate& loser : std::span(candidates).subspan(1)) {
    loser.rejected = loser.verdict ? fmt::format("{} {}", winner.kernel, cause) : loser.verdict.refusal;
  }
  Knobs knobs = is_tuned(winner) ? tuned->knobs : Knobs{};
  return {std::move(candidates), std::move(tuning_key), std::move(knobs), false, !forced.empty()};
}

}  // namespace nibble::selector
