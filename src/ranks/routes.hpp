#pragma once

#include <limits>

#include "src/ranks/world.hpp"

/// The host's tables for a dispatch and its combine. They touch neither a device nor MPI.
///
/// A token's row goes once to each rank that holds any of its experts. A *slot* is one of a token's k experts, and a
/// result comes back for each.
namespace nibble::ranks {

/// Of `experts`, rank r of `size` holds those from first_expert(r) up to first_expert(r + 1).
constexpr std::int64_t first_expert(std::int64_t experts, int rank, int size) { return experts * rank / size; }

/// In a list of rows to pick: one of zeros.
inline constexpr std::int32_t no_row = std::numeric_limits<std::int32_t>::max();

/// An array with a part for each rank, in their order. But this rank's own part comes last, and never leaves the
/// device, so all that travels is one copy.
struct Segments {
  Segments() = default;
  Segments(std::vector<int> counts, int own_rank);

  /// Without the own part.
  Parts travelling() const;

  Parts parts;
  int own_rank = 0;
  std::int64_t others = 0, total = 0;
};

struct Slot {
  /// Among the rows in its rank's part, and among the experts of the rank that it goes to.
  std::int32_t row, expert;
};

/// What a rank sends.
struct Departures {
  /// `chosen` is [tokens][top_k], with -1 for a slot that is skipped. It fails on any other that is no expert.
  Departures(std::span<const std::int32_t> chosen, std::int64_t top_k, std::int64_t experts, int rank, int size);

  Segments rows, slots;
  /// For each of `rows`, its token.
  std::vector<std::int32_t> tokens;
  /// For each of `slots`.
  std::vector<Slot> listed;
  /// For each of `chosen`, its place among `slots`, or no_row.
  std::vector<std::int32_t> places;
};

/// What a rank has received, and how it is sorted by expert.
struct Arrivals {
  Arrivals(Segments rows, Segments slots, std::span<const Slot> listed, std::int64_t own_experts);

  Segments rows, slots;
  /// The slots of each of this rank's experts.
  std::vector<std::int64_t> counts;
  /// For each slot in sorted order, its place among `rows` and its expert.
  std::vector<std::int32_t> sources, experts;
  /// For each of `slots`, its place in sorted order.
  std::vector<std::int32_t> places;
};

}  // namespace nibble::ranks
