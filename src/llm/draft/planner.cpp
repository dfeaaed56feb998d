#include "src/llm/draft/planner.hpp"

#include <algorithm>
#include <cmath>
#include <functional>

#include "src/llm/step_layout.hpp"

namespace nibble::llm {
namespace {

/// The share of the time that may go on finding out whether drafts pay by now.
constexpr double share_for_trials = 0.015;
constexpr std::int64_t least_steps_between_trials = 256;
/// The estimates are not good enough to go after a smaller gain.
constexpr double least_gain = 1.05;
/// What twice the rows are taken to cost, until that is measured.
constexpr double cost_of_doubling = 1.1;

}  // namespace

void DraftPlanner::Cost::add(double seconds) {
  constexpr std::size_t kept = 5;
  if (recent_.size() == kept) recent_.pop_front();
  recent_.push_back(seconds);
  std::vector sorted(recent_.begin(), recent_.end());
  std::ranges::sort(sorted);
  if (sorted.size() > 1) median_ = sorted[(sorted.size() - 1) / 2];
}

DraftPlanner::Shape DraftPlanner::shape_of(std::int64_t sequences, std::int64_t drafted) const {
  return {row_bucket(sequences, gpu_), drafted == 0 ? 0 : row_bucket(sequences + drafted, gpu_)};
}

std::optional<double> DraftPlanner::measured(const Shape& shape) const {
  const auto found = steps_.find(shape);
  return found == steps_.end() ? std::nullopt : found->second.seconds();
}

/// It is unknown until a step with fewer drafts has been measured, so trials start with the cheapest.
std::optional<double> DraftPlanner::expected_cost(std::int64_t sequences, std::int64_t drafted) const {
  const Shape shape = shape_of(sequences, drafted);
  const std::int64_t fewest = shape == shape_of(sequences, 1) ? 0 : 1;
  for (std::int64_t fewer = drafted; fewer >= fewest; --fewer) {
    const auto seconds = measured(shape_of(sequences, fewer));
    if (!seconds) continue;
    const double growth = static_cast<double>(shape.second) / static_cast<double>(row_bucket(sequences + fewer, gpu_));
    return *seconds * std::pow(cost_of_doubling, std::log2(growth));
  }
  return std::nullopt;
}

std::vector<std::int64_t> DraftPlanner::plan(std::span<const std::vector<double>> chances) const {
  const std::int64_t sequences = std::ssize(chances);
  std::vector<std::int64_t> lengths(chances.size());
  std::vector<std::int64_t> best = lengths;
  const auto plain = measured(shape_of(sequences, 0));
  if (!plain) return best;
  // A sequence's chances fall, so this order lengthens each draft from its start.
  std::vector<std::pair<double, std::size_t>> offers;
  for (std::size_t i = 0; i < chances.size(); ++i) {
    for (const double chance : chances[i]) offers.emplace_back(chance, i);
  }
  std::ranges::sort(offers, std::greater{});

  auto tokens = static_cast<double>(sequences);
  double best_rate = least_gain * tokens / *plain;
  std::int64_t drafted = 0;
  for (const auto& [chance, sequence] : offers) {
    tokens += chance, ++lengths[sequence];
    const auto step = expected_cost(sequences, ++drafted);
    if (!step) break;
    const double drafting = static_cast<double>(std::ranges::max(lengths)) * drafting_.seconds().value_or(0);
    if (const double rate = tokens / (*step + drafting); rate > best_rate) best_rate = rate, best = lengths;
  }
  return best;
}

bool DraftPlanner::record(const Outcome& outcome) {
  steps_[shape_of(outcome.sequences, outcome.drafted)].add(outcome.step_seconds);
  if (outcome.longest > 0) drafting_.add(outcome.drafting_seconds / static_cast<double>(outcome.longest));

  const double plain = measured(shape_of(outcome.sequences, 0)).value_or(0);
  // A step that took longer than this has built kernels, which will not be built again.
  const double most = plain * static_cast<double>(4 + outcome.drafted);
  const double spent = outcome.drafting_seconds + (outcome.drafted == 0 ? plain : std::min(outcome.step_seconds, most));
  const double worth = plain * (1 + static_cast<double>(outcome.accepted) / static_cast<double>(outcome.sequences));
  lost_seconds_ = std::max(lost_seconds_ + spent - worth * (1 + share_for_trials), 0.0);
  if (++recorded_ < least_steps_between_trials || lost_seconds_ > 0) return false;
  *this = DraftPlanner(gpu_);
  return true;
}

}  // namespace nibble::llm
