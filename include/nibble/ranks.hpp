#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nibble/compiled_model.hpp"
#include "nibble/kernels.hpp"

/// Experts across the processes that `mpirun` starts.
///
/// A *collective* call is made by every rank, in the same order, and by one thread at a time. If its arguments are
/// wrong on one rank, it fails on all with that cause. If a rank dies, falls silent, or ends while others wait for it,
/// they say so on stderr and exit with status 1.
namespace nibble {

/// What one rank has of a split model.
struct RankInfo {
  std::string host;
  /// Its id on that host, such as GPU.1.
  std::string device;
  /// The device's memory for its share of the experts, and for all its weights.
  std::int64_t expert_bytes = 0, weight_bytes = 0;
  /// The requests that engines have given it so far.
  std::int64_t requests = 0;
};

/// This process's place among the ranks.
class Ranks {
 public:
  /// Whether this build has MPI.
  static bool available();

  /// The first one is collective. It starts MPI, unless the program has done so with MPI_THREAD_MULTIPLE.
  Ranks();

  int rank() const { return rank_; }
  int size() const { return size_; }

  /// The device that this rank takes when none is named, or just GPU: the ranks of a host share out those of its GPUs
  /// that are like the best. Any other name is returned as it is.
  std::string own_device(const std::string& device = {}) const;

  /// Collective: each rank loads its share of the model's experts, and all the rest, on its `own_device`.
  ///
  /// Rank 0 gets the model, and uses it like any other. Its engines spread their requests over the ranks. On the other
  /// ranks the call does their part of the work, and returns nothing once that model and all that was made from it are
  /// gone. Until then no other collective call can be made.
  std::optional<CompiledModel> split_experts(const std::filesystem::path& model, const std::string& device = {},
                                             const Options& options = {}) const;
  /// By rank. Empty for a model that is not split.
  static std::vector<RankInfo> describe(const CompiledModel& model);

 private:
  int rank_, size_;
};

/// The rows that a dispatch has brought to this rank's experts.
struct Dispatched {
  struct Routes;

  /// [rows, width]. They are in the order of their experts, and then of the ranks, tokens and slots that they came
  /// from.
  DeviceTensor rows;
  /// How many of them each of this rank's experts has.
  std::vector<std::int64_t> counts;
  /// Their way back.
  std::shared_ptr<const Routes> routes;
};

/// Dispatch and combine, for experts that the caller computes:
///
///     const Dispatched arrived = exchange.dispatch(x, experts);
///     const DeviceTensor y = exchange.combine(arrived, my_experts(arrived.rows, arrived.counts), weights);
///
/// It works in the queue of its Kernels. Copies refer to the same exchange.
class ExpertExchange {
 public:
  /// Collective. `experts` counts those of all ranks, from 1 to 65,536.
  ExpertExchange(const Kernels& kernels, std::int64_t experts);

  /// Rank r holds the experts from `first_expert(r)` up to `first_expert(r + 1)`, which may be none.
  std::int64_t first_expert(int rank) const;

  /// Collective. `rows` is [tokens, width] in f16, bf16 or f32, and `experts` is i32 [tokens, k] with k up to 256. Each
  /// of a token's k *slots* names an expert that gets its row, or is -1 and skipped. A rank may have no tokens.
  Dispatched dispatch(const DeviceTensor& rows, const DeviceTensor& experts);

  /// Collective. `results` has a floating-point row of any width for each of `arrived.rows`, and `weights` is f32
  /// [tokens, k]. out[t] is the sum over k of weights[t, k] times that slot's result, in f32 and in the order of k. So
  /// its bits do not depend on the number of ranks.
  DeviceTensor combine(const Dispatched& arrived, const DeviceTensor& results, const DeviceTensor& weights);

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace nibble
