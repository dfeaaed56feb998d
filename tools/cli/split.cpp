#include "tools/cli/split.hpp"

#include <fmt/core.h>

#include "base/text.hpp"
#include "nibble/ranks.hpp"
#include "src/ranks/agreement.hpp"

namespace nibble::cli {

namespace fs = std::filesystem;

fs::path share_synthetic(std::optional<SyntheticFolder>& folder, const SyntheticSettings& synthetic,
                         const bench::Settings& settings, const fs::path& kept_in) {
  const ranks::Place& place = ranks::place();
  const int writer = kept_in.empty() ? place.first_on_host : 0;
  ranks::agree([&] {
    if (place.rank == writer) folder.emplace(synthetic, settings, kept_in);
    return ranks::Premises{"--synthetic"};
  });
  const std::vector paths(static_cast<std::size_t>(place.size), folder ? folder->path().string() : "");
  return ranks::swap_messages(paths)[static_cast<std::size_t>(writer)];
}

void serve_experts(const bench::Settings& settings, const fs::path& model, const SyntheticSettings& synthetic) {
  std::optional<SyntheticFolder> folder;
  const fs::path path = synthetic.name.empty() ? model : share_synthetic(folder, synthetic, settings, model);
  Ranks().split_experts(path, settings.device, settings.options);
}

void announce_ranks(const CompiledModel& model) {
  int number = 0;
  for (const RankInfo& rank : Ranks::describe(model)) {
    fmt::print(stderr, "Rank {} on {} of {}: {:.1f} MB of experts, {:.1f} MB of weights in all\n", number++,
               rank.device, printable(rank.host), 1e-6 * rank.expert_bytes, 1e-6 * rank.weight_bytes);
  }
}

}  // namespace nibble::cli
