#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

namespace nibble::llm {

/// Decides how many tokens to draft: as many as give the most tokens a second, by what steps have lately cost. It
/// touches neither a device nor a clock.
///
/// A cost that is not known is taken to be low, so such a step gets tried. All costs are forgotten from time to time,
/// but only once the plain steps since have earned back what drafts have lost. That bounds the loss to a share of the
/// time.
class DraftPlanner {
 public:
  /// A step in which all sequences were decoding.
  struct Outcome {
    std::int64_t sequences;
    /// The tokens in all its drafts, in the longest, and those that were accepted.
    std::int64_t drafted, longest, accepted;
    double drafting_seconds, step_seconds;
  };

  explicit DraftPlanner(bool gpu) : gpu_(gpu) {}

  /// The length of each sequence's draft, given its Drafter::chances.
  std::vector<std::int64_t> plan(std::span<const std::vector<double>> chances) const;
  /// Returns whether it starts afresh.
  bool record(const Outcome& outcome);

 private:
  /// The lower median of the last few times, which ignores one with a kernel build or a hiccup in it.
  class Cost {
   public:
    void add(double seconds);
    std::optional<double> seconds() const { return median_; }

   private:
    std::deque<double> recent_;
    std::optional<double> median_;
  };
  /// Buckets of the sequences, and of the rows or 0 for a plain step.
  using Shape = std::pair<std::int64_t, std::int64_t>;

  Shape shape_of(std::int64_t sequences, std::int64_t drafted) const;
  std::optional<double> measured(const Shape& shape) const;
  std::optional<double> expected_cost(std::int64_t sequences, std::int64_t drafted) const;

  bool gpu_;
  std::map<Shape, Cost> steps_;
  /// For each token of a step's longest draft.
  Cost drafting_;
  double lost_seconds_ = 0;
  std::int64_t recorded_ = 0;
};

}  // namespace nibble::llm
