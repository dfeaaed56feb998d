#pragma once

#include <optional>

#include "tools/bench/benchmarks.hpp"

namespace nibble::cli {

/// The options of `bench --synthetic`. Those for the weights are optimum-cli's.
struct SyntheticSettings {
  /// A preset, a config.json or its folder.
  std::string name;
  std::string weight_format = "int4";
  bool symmetric = false, all_layers = false;
  std::optional<std::int64_t> group_size;
  std::optional<double> ratio;
  /// Only the first so many.
  std::optional<std::int64_t> layers;
};

/// A synthetic model on disk. Without `kept_in` it lies in a temporary folder, which goes with this object.
class SyntheticFolder {
 public:
  SyntheticFolder(const SyntheticSettings& synthetic, const bench::Settings& settings,
                  const std::filesystem::path& kept_in);
  ~SyntheticFolder();
  SyntheticFolder(const SyntheticFolder&) = delete;
  SyntheticFolder& operator=(const SyntheticFolder&) = delete;

  const std::filesystem::path& path() const { return path_; }

 private:
  void remove() const;

  std::filesystem::path path_;
  bool temporary_;
};

}  // namespace nibble::cli
