#pragma once

#include <mpi.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <thread>

namespace nibble::ranks {

/// Ends the process with MPI's own message unless `status` is MPI_SUCCESS.
void check_mpi(int status);

/// A thread that tells the other ranks that this one lives, and ends the process when one of them has fallen silent.
/// `mpirun` notices a process that dies, but not one that hangs, nor a host or a link that is lost. And a timeout on
/// the swaps themselves could not tell those from a rank that is loading weights or building kernels.
class Heartbeat {
 public:
  /// It alone uses the communicator.
  Heartbeat(MPI_Comm ranks, std::chrono::seconds patience);

  /// Tells the others that this rank makes no swaps after its first `swaps`, and waits until all have said the like.
  void leave(std::int64_t swaps);
  /// A rank that has left with fewer swaps.
  std::optional<int> left_before(std::int64_t swaps);

 private:
  struct Peer;

  void run();
  void listen(Peer& peer);

  MPI_Comm ranks_;
  std::chrono::seconds patience_;
  std::mutex mutex_;
  std::condition_variable leaving_;
  std::optional<std::int64_t> own_swaps_;
  /// The fewest swaps of a rank that has left, and that rank.
  std::optional<std::pair<std::int64_t, int>> earliest_;
  std::thread thread_;
};

}  // namespace nibble::ranks
