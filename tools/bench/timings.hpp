#pragma once

#include <algorithm>
#include <vector>

namespace nibble::bench {

/// Repeated measurements of one time.
struct Timings {
  std::vector<double> values;

  /// The value that this share of the others lies below.
  double quantile(double share) const {
    std::vector<double> sorted = values;
    std::ranges::sort(sorted);
    const double place = share * static_cast<double>(sorted.size() - 1);
    const auto below = static_cast<std::size_t>(place);
    const double above = sorted.at(std::min(below + 1, sorted.size() - 1));
    return sorted[below] + (place - static_cast<double>(below)) * (above - sorted[below]);
  }
  double median() const { return quantile(0.5); }
  /// The interquartile range.
  double spread() const { return quantile(0.75) - quantile(0.25); }

  /// Whether these are quicker beyond the noise: by 2%, and by both spreads together.
  bool beat(const Timings& other) const {
    return other.median() - median() > std::max(0.02 * other.median(), spread() + other.spread());
  }
};

}  // namespace nibble::bench
