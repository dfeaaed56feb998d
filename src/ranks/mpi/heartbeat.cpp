#include "src/ranks/mpi/heartbeat.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <vector>

#include "src/ranks/world.hpp"

namespace nibble::ranks {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr Clock::duration between_beats = 250ms;
/// A message is this, or else it is the rank's last and counts its swaps.
constexpr std::int64_t alive = -1;

bool is_done(MPI_Request& request) {
  int done = 0;
  check_mpi(MPI_Test(&request, &done, MPI_STATUS_IGNORE));
  return done != 0;
}

}  // namespace

void check_mpi(int status) {
  if (status == MPI_SUCCESS) return;
  std::string text(MPI_MAX_ERROR_STRING, '\0');
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  end_all(fmt::format("MPI has failed: {}", text.substr(0, static_cast<std::size_t>(length))));
}

struct Heartbeat::Peer {
  int rank;
  MPI_Request sending = MPI_REQUEST_NULL, receiving = MPI_REQUEST_NULL;
  std::int64_t sent = alive, received = alive;
  bool has_left = false;
  /// Counted in beats and not by the clock, so that a job which is suspended as a whole goes on afterwards.
  std::int64_t silent_beats = 0;
};

Heartbeat::Heartbeat(MPI_Comm ranks, std::chrono::seconds patience)
    : ranks_(ranks), patience_(patience), thread_([this] { run(); }) {}

void Heartbeat::listen(Peer& peer) {
  while (!peer.has_left) {
    if (peer.receiving == MPI_REQUEST_NULL)
      check_mpi(MPI_Irecv(&peer.received, 1, MPI_INT64_T, peer.rank, 0, ranks_, &peer.receiving));
    if (!is_done(peer.receiving)) return;
    peer.silent_beats = 0;
    peer.has_left = peer.received != alive;
    const std::pair departure(peer.received, peer.rank);
    const std::scoped_lock lock(mutex_);
    if (peer.has_left) earliest_ = std::min(earliest_.value_or(departure), departure);
  }
}

void Heartbeat::run() {
  int own = 0;
  int size = 0;
  check_mpi(MPI_Comm_rank(ranks_, &own));
  check_mpi(MPI_Comm_size(ranks_, &size));
  std::vector<Peer> peers;
  for (int rank = 0; rank < size; ++rank) {
    if (rank != own) peers.push_back({rank});
  }
  std::optional<std::int64_t> swaps;
  for (Clock::time_point next_beat = Clock::now();;) {
    const bool beats = Clock::now() >= next_beat;
    if (beats) next_beat = Clock::now() + between_beats;
    bool all_have_left = swaps.has_value();
    for (Peer& peer : peers) {
      listen(peer);
      if ((beats || swaps) && peer.sent == alive && is_done(peer.sending)) {
        peer.sent = swaps.value_or(alive);
        check_mpi(MPI_Isend(&peer.sent, 1, MPI_INT64_T, peer.rank, 0, ranks_, &peer.sending));
      }
      const bool parted = is_done(peer.sending) && peer.sent != alive && peer.has_left;
      all_have_left = all_have_left && parted;
      if (beats && !peer.has_left && ++peer.silent_beats > patience_ / between_beats)
        end_all(fmt::format("rank {} has been silent for {} s", peer.rank, patience_.count()));
    }
    if (all_have_left) return;
    std::unique_lock lock(mutex_);
    leaving_.wait_until(lock, swaps ? Clock::now() + 5ms : next_beat, [&] { return own_swaps_ != swaps; });
    swaps = own_swaps_;
  }
}

void Heartbeat::leave(std::int64_t swaps) {
  {
    const std::scoped_lock lock(mutex_);
    own_swaps_ = swaps;
  }
  leaving_.notify_one();
  thread_.join();
}

std::optional<int> Heartbeat::left_before(std::int64_t swaps) {
  const std::scoped_lock lock(mutex_);
  return earliest_ && earliest_->first < swaps ? std::optional(earliest_->second) : std::nullopt;
}

}  // namespace nibble::ranks
