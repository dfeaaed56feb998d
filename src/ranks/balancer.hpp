#pragma once

#include <cstdint>
#include <span>
#include <unordered_map>
#include <vector>

namespace nibble::ranks {

/// Picks the rank of each request: the one that last got the longest start of its prompt, since that rank's KV cache
/// may still have it, unless it is full or has two requests more than another. Otherwise the first with the fewest.
class Balancer {
 public:
  /// A rank runs `most_running` requests at once.
  Balancer(int ranks, std::int64_t most_running) : loads_(static_cast<std::size_t>(ranks)), most_(most_running) {}

  /// With an empty prompt, only the loads count.
  int add(std::span<const std::int64_t> prompt);
  void remove(int rank) { --loads_[static_cast<std::size_t>(rank)]; }

 private:
  std::vector<std::int64_t> loads_;
  std::int64_t most_;
  /// By the hash of a prompt's first pages. It is only a hint, so a collision does no harm.
  std::unordered_map<std::uint64_t, int> recent_, older_;
};

}  // namespace nibble::ranks
