#pragma once

#include <filesystem>
#include <map>

#include "nibble/generator.hpp"
#include "nibble/options.hpp"

/// The benchmarks behind `nibble bench`. Each returns its report as text or as JSON.
namespace nibble::bench {

struct Settings {
  std::string device;
  Options options;
  bool json = false;
  /// Across the ranks of `mpirun`.
  bool splits_experts = false;
};

struct KernelSettings {
  /// Only the cases whose "family/name" contains one of these; all if there are none.
  std::vector<std::string> filters;
  /// Times every setting of the best kernels, not just the selector's choice.
  bool sweep = false;
};

std::string bench_kernels(const Settings& settings, const KernelSettings& kernels);

struct ModelSettings {
  std::filesystem::path model;
  /// What the report calls it, if not by its path.
  std::string name;
  /// Input shapes as benchmark_app spells them. With them a language model is timed like any other.
  std::string shapes;
  std::int64_t iterations = 0;
  double seconds = 0;
  /// For a language model: the prompt lengths, and how the tokens after each are generated.
  std::vector<std::int64_t> contexts{512};
  GenerationOptions generation;
  /// Also times so many requests at once.
  std::vector<std::int64_t> concurrency;
  /// Their prompt lengths, if not `contexts`.
  std::vector<std::int64_t> concurrency_contexts;
  /// Compares the logits with those of the unfused graph, at each context.
  bool check = false;
  /// Also times tokens while another copy of the model loads, with each way of making small copies.
  bool beside_loading = false;
  bool per_node = false;
  std::filesystem::path trace;
};

std::string bench_model(const Settings& settings, const ModelSettings& model);

}  // namespace nibble::bench
