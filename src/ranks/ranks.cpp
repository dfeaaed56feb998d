#include "nibble/ranks.hpp"

#include <xxhash.h>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "graph/passes/split_experts.hpp"
#include "kernel_selector/decoder/decoder.hpp"
#include "src/ir/model_path.hpp"
#include "src/plugin/compile.hpp"
#include "src/plugin/impl.hpp"
#include "src/plugin/settings.hpp"
#include "src/ranks/agreement.hpp"
#include "src/ranks/engine_part.hpp"
#include "src/ranks/team.hpp"

namespace nibble {
namespace {

namespace fs = std::filesystem;

/// Of pieces from all over a large file, since no rank should have to read the others' experts.
std::string fingerprint(const fs::path& path, std::size_t piece_bytes) {
  constexpr std::size_t pieces = 1024;
  const MappedFile file(path);
  const std::string_view bytes = file.bytes();
  std::uint64_t hash = 0;
  for (std::size_t at = 0; at < bytes.size(); at += std::max(piece_bytes, bytes.size() / pieces)) {
    const std::string_view piece = bytes.substr(at, piece_bytes);
    hash = XXH3_64bits_withSeed(piece.data(), piece.size(), hash);
  }
  return fmt::format("a {} file of {} bytes with fingerprint {:016x}", path.extension().string(), bytes.size(), hash);
}

/// What a request's result and its refusal depend on, which must not change with the rank that it is given to.
ranks::Premises premises_of(const fs::path& model, const Options& options) {
  const fs::path xml = ir::find_xml(model);
  return {
      "a model to split",
      fmt::format("version {} of the protocol", ranks::protocol_version),
      fingerprint(xml, 1 << 20),
      fingerprint(fs::path(xml).replace_extension(".bin"), 4096),
      options.precision == Precision::f32 ? "--precision f32" : "--precision auto",
      fmt::format("--kv-cache-type {}", options.kv_cache_type ? to_string(*options.kv_cache_type) : "auto"),
      options.kv_cache_tokens ? fmt::format("--kv-cache-tokens {}", *options.kv_cache_tokens) : "no --kv-cache-tokens"};
}

Options options_of_rank(const Options& given, int rank) {
  Options options = complete(given);
  if (!*options.fusion) fail("experts cannot be split without fusion, which is what finds them");
  // Every mixture ends a region, so the persistent decoder would be built for the first layer's attention alone.
  options.force_kernel.emplace_back(selector::Decoder::separate);
  // It is completed once more.
  if (options.cache_dir.empty()) options.cache_dir = "none";
  if (rank == 0) return options;
  options.progress = nullptr;
  if (!options.dump_dir.empty()) options.dump_dir /= fmt::format("rank-{}", rank);
  if (!options.dump_selection.empty()) options.dump_selection += fmt::format(".rank-{}", rank);
  return options;
}

}  // namespace

bool Ranks::available() { return ranks::has_mpi(); }

Ranks::Ranks() : rank_(ranks::place().rank), size_(ranks::place().size) {}

std::string Ranks::own_device(const std::string& device) const {
  std::string name = device_or_default(device);
  if (name.find(',') != std::string::npos) fail("a rank takes one device, not the list '{}'", name);
  if (!name.empty() && lower_case(name) != "gpu" && lower_case(name) != "auto") return name;
  ocl::Device& best = ocl::Device::find(name);
  std::vector<ocl::Device*> alike = ocl::Device::all();
  std::erase_if(alike, [&](const ocl::Device* other) {
    return other != &best && (!best.id().starts_with("GPU") || other->name() != best.name());
  });
  return alike[static_cast<std::size_t>(ranks::place().rank_on_host) % alike.size()]->id();
}

std::optional<CompiledModel> Ranks::split_experts(const fs::path& model, const std::string& device,
                                                  const Options& options) const {
  ranks::require_no_team();
  Options own;
  ranks::agree([&] {
    own = options_of_rank(options, rank_);
    return premises_of(model, own);
  });
  const auto team = std::make_shared<ranks::Team>();
  const auto share = [this](std::int64_t experts) {
    return std::pair(ranks::first_expert(experts, rank_, size_), ranks::first_expert(experts, rank_ + 1, size_));
  };
  std::optional<CompiledModel> compiled;
  ranks::agree([&] {
    compiled =
        compile(model, own_device(device), own, [&](graph::Graph& graph) { graph::split_experts(graph, share, team); });
    team->attach(*compiled);
    return ranks::Premises{};
  });
  team->begin();
  if (rank_ == 0) return compiled;
  ranks::follow(*compiled);
  return std::nullopt;
}

std::vector<RankInfo> Ranks::describe(const CompiledModel& model) {
  const ranks::Team* team = ranks::Team::of(*model.impl().program);
  return team != nullptr ? team->describe() : std::vector<RankInfo>();
}

}  // namespace nibble
