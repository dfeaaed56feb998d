#include "src/ranks/routes.hpp"

#include <numeric>

#include "base/fail.hpp"

namespace nibble::ranks {

Segments::Segments(std::vector<int> counts, int own_rank) : parts{std::move(counts), {}}, own_rank(own_rank) {
  for (int rank = 0; rank < std::ssize(parts.counts); ++rank) {
    parts.firsts.push_back(static_cast<int>(others));
    if (rank != own_rank) others += parts.counts[rank];
  }
  parts.firsts[own_rank] = static_cast<int>(others);
  total = others + parts.counts[own_rank];
}

Parts Segments::travelling() const {
  Parts result = parts;
  result.counts[own_rank] = 0;
  return result;
}

Departures::Departures(std::span<const std::int32_t> chosen, std::int64_t top_k, std::int64_t experts, int rank,
                       int size) {
  // The slots of all ranks may go to one, which counts them in an int and pads them.
  if (const std::int64_t most = (1 << 29) / size; std::ssize(chosen) > most)
    fail("{} ranks can each dispatch {} slots at once, not {}", size, most, chosen.size());
  struct Part {
    std::vector<std::int32_t> tokens;
    std::vector<Slot> slots;
  };
  std::vector<Part> parts(static_cast<std::size_t>(size));
  const auto holder = [&](std::int64_t expert) { return static_cast<int>(((expert + 1) * size - 1) / experts); };
  places.assign(chosen.size(), no_row);
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    const auto token = static_cast<std::int32_t>(static_cast<std::int64_t>(i) / top_k);
    if (chosen[i] == -1) continue;
    if (chosen[i] < 0 || chosen[i] >= experts)
      fail("token {} has expert {}; there are {}, and -1 skips a slot", token, chosen[i], experts);
    const int to = holder(chosen[i]);
    Part& part = parts[to];
    if (part.tokens.empty() || part.tokens.back() != token) part.tokens.push_back(token);
    places[i] = static_cast<std::int32_t>(part.slots.size());
    part.slots.push_back({static_cast<std::int32_t>(part.tokens.size() - 1),
                          static_cast<std::int32_t>(chosen[i] - first_expert(experts, to, size))});
  }

  std::vector<int> row_counts, slot_counts;
  for (const Part& part : parts) {
    row_counts.push_back(static_cast<int>(part.tokens.size()));
    slot_counts.push_back(static_cast<int>(part.slots.size()));
  }
  rows = {std::move(row_counts), rank};
  slots = {std::move(slot_counts), rank};
  tokens.resize(static_cast<std::size_t>(rows.total));
  listed.resize(static_cast<std::size_t>(slots.total));
  for (int to = 0; to < size; ++to) {
    std::ranges::copy(parts[to].tokens, tokens.begin() + rows.parts.firsts[to]);
    std::ranges::copy(parts[to].slots, listed.begin() + slots.parts.firsts[to]);
  }
  for (std::size_t i = 0; i < chosen.size(); ++i) {
    if (chosen[i] != -1) places[i] += slots.parts.firsts[holder(chosen[i])];
  }
}

Arrivals::Arrivals(Segments given_rows, Segments given_slots, std::span<const Slot> listed, std::int64_t own_experts)
    : rows(std::move(given_rows)),
      slots(std::move(given_slots)),
      counts(static_cast<std::size_t>(own_experts)),
      sources(listed.size()),
      experts(listed.size()),
      places(listed.size()) {
  for (const Slot& slot : listed) ++counts[slot.expert];
  std::vector<std::int64_t> next(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), std::int64_t{0});
  for (std::size_t from = 0; from < slots.parts.counts.size(); ++from) {
    const int first = slots.parts.firsts[from];
    for (int i = first; i < first + slots.parts.counts[from]; ++i) {
      const auto place = places[i] = static_cast<std::int32_t>(next[listed[i].expert]++);
      sources[place] = rows.parts.firsts[from] + listed[i].row;
      experts[place] = listed[i].expert;
    }
  }
}

}  // namespace nibble::ranks
