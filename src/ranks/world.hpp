#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

/// All that Nibble asks of MPI. mpi/ implements it, or in a build without MPI mpi/absent.cpp does.
///
/// Every rank makes the same swaps in the same order, from one thread at a time. A wait yields the core, and sleeps
/// once it has lasted a while. MPI cannot go on without one of its ranks, so a swap that cannot end ends the process.
namespace nibble::ranks {

bool has_mpi();

struct Place {
  int rank, size;
  /// Its number among the ranks of its host, and the first of those.
  int rank_on_host, first_on_host;
  std::string host;
};

/// The first call starts MPI, together with the other ranks. The process leaves it at exit.
const Place& place();

/// Sets the one function that is called before the process leaves, while swaps still work.
void before_leaving(std::function<void()> action);

/// Says why on stderr and exits, upon which the other ranks end too.
[[noreturn]] void end_all(std::string_view reason);

/// `words` has equally many for each rank. Gives those that each rank had for this one.
std::vector<std::int64_t> swap_words(std::span<const std::int64_t> words);

/// Where in an array the items for, or from, each rank lie.
struct Parts {
  std::vector<int> counts, firsts;
};

struct Transfer {
  const void* from;
  Parts sent;
  void* to;
  Parts received;
  std::size_t item_bytes;
};

/// They travel side by side.
void swap_items(std::span<const Transfer> transfers);
/// One plain MPI_Alltoallv, for the benchmark to compare with.
void bare_alltoallv(const Transfer& transfer);

}  // namespace nibble::ranks
