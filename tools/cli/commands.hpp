#pragma once

#include "nibble/generator.hpp"
#include "tools/bench/benchmarks.hpp"

/// The commands of `nibble` but for the benchmarks. Results go to stdout, and all else to stderr.
namespace nibble::cli {

using bench::Settings;

void list_devices(bool json);
/// As a Markdown table.
void list_operations();
/// Each of `inputs` is NAME=FILE.npy.
void run(const Settings& settings, const std::filesystem::path& model, const std::vector<std::string>& inputs,
         const std::filesystem::path& output_dir);
struct DraftSettings {
  /// none, lookup or a model's path.
  std::string source = "none";
  std::optional<std::int64_t> tokens;
};
void generate(const Settings& settings, const std::filesystem::path& model, const std::string& ids,
              const GenerationOptions& options, const DraftSettings& draft);

struct ExplainSettings {
  /// Each is NAME=1,2,3.
  std::vector<std::string> shapes;
  bool decode = false;
  std::optional<std::int64_t> prefill, context;
  bool all = false, dot = false;
};

void explain(const Settings& settings, const std::filesystem::path& model, const ExplainSettings& given);

/// Says on stderr which device will be used.
void announce_device(const std::string& device);
/// A bar on a terminal; elsewhere, one line when a stage starts.
Progress progress_bar();

}  // namespace nibble::cli
