#include "src/ranks/world.hpp"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "src/ranks/mpi/heartbeat.hpp"

namespace nibble::ranks {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

struct World {
  Place place;
  MPI_Comm ranks;
  Heartbeat heartbeat;
  std::int64_t swaps = 0;
  std::function<void()> before_leaving = {};
  bool has_left = false;
  pid_t process = getpid();
};

/// Never destroyed, since the exit uses it.
std::atomic<World*> joined = nullptr;

std::chrono::seconds patience() {
  const char* text = std::getenv("NIBBLE_RANK_TIMEOUT");
  const auto seconds = parse_integer(text != nullptr && *text != '\0' ? text : "20");
  if (!seconds || *seconds < 1 || *seconds > 1'000'000)
    fail("NIBBLE_RANK_TIMEOUT must be a number of seconds from 1 to 1000000");
  return std::chrono::seconds(*seconds);
}

/// MPI_Finalize calls this first of all, whoever calls that.
int leave(MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*state*/) {
  World& world = *joined;
  // A launcher may kill this process as soon as another has ended.
  std::fflush(nullptr);
  if (const auto action = std::exchange(world.before_leaving, {})) action();
  world.has_left = true;
  world.heartbeat.leave(world.swaps);
  return MPI_SUCCESS;
}

void finalise() {
  const World* world = joined;
  if (world != nullptr && world->process == getpid() && !world->has_left) MPI_Finalize();
}

void start_mpi() {
  int started = 0;
  int ended = 0;
  check_mpi(MPI_Initialized(&started));
  check_mpi(MPI_Finalized(&ended));
  if (ended != 0) fail("the program has finalised MPI already");
  int level = 0;
  if (started == 0) {
    // Open MPI's own waits would spin on cores that a CPU device, or another rank, needs.
    setenv("OMPI_MCA_mpi_yield_when_idle", "1", 0);
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level));
    if (std::atexit(finalise) != 0) throw OutOfMemory("out of host memory");
  }
  check_mpi(MPI_Query_thread(&level));
  if (level < MPI_THREAD_MULTIPLE) fail("MPI runs without MPI_THREAD_MULTIPLE, which Nibble needs");
}

MPI_Comm own_communicator() {
  MPI_Comm ranks = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(MPI_COMM_WORLD, &ranks));
  check_mpi(MPI_Comm_set_errhandler(ranks, MPI_ERRORS_RETURN));
  return ranks;
}

Place find_place(MPI_Comm ranks) {
  Place place{0, 0, 0, 0, std::string(MPI_MAX_PROCESSOR_NAME, '\0')};
  check_mpi(MPI_Comm_rank(ranks, &place.rank));
  check_mpi(MPI_Comm_size(ranks, &place.size));
  MPI_Comm host = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(ranks, MPI_COMM_TYPE_SHARED, place.rank, MPI_INFO_NULL, &host));
  check_mpi(MPI_Comm_rank(host, &place.rank_on_host));
  check_mpi(MPI_Allreduce(&place.rank, &place.first_on_host, 1, MPI_INT, MPI_MIN, host));
  check_mpi(MPI_Comm_free(&host));
  int length = 0;
  check_mpi(MPI_Get_processor_name(place.host.data(), &length));
  place.host.resize(static_cast<std::size_t>(length));
  return place;
}

World& world() {
  static World* const only = [] {
    const std::chrono::seconds silence = patience();
    start_mpi();
    MPI_Comm ranks = own_communicator();
    joined = new World{find_place(ranks), ranks, {own_communicator(), silence}};
    int key = 0;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, leave, &key, nullptr));
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr));
    return joined.load();
  }();
  return *only;
}

MPI_Comm begin_swap() {
  if (world().has_left) fail("this process has left the other ranks, since MPI is finalised");
  ++world().swaps;
  return world().ranks;
}

/// MPI moves data only while it is asked, so the wait does not sleep for as long as `bytes` may be on their way.
void wait(std::span<MPI_Request> requests, std::size_t bytes) {
  constexpr std::size_t slowest_bytes_a_microsecond = 100;
  const Clock::duration awake = 2ms + std::chrono::microseconds(bytes / slowest_bytes_a_microsecond);
  for (const Clock::time_point start = Clock::now();;) {
    int done = 0;
    check_mpi(MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE));
    if (done != 0) return;
    const Clock::duration waited = Clock::now() - start;
    if (waited < awake) {
      std::this_thread::yield();
    } else if (const auto absent = world().heartbeat.left_before(world().swaps)) {
      end_all(fmt::format("rank {} has ended, and this one still needs it", *absent));
    } else {
      std::this_thread::sleep_for(std::min<Clock::duration>(waited / 32, 1ms));
    }
  }
}

/// Counts are ints, so they count items and not bytes.
class ItemType {
 public:
  explicit ItemType(std::size_t bytes) {
    check_mpi(MPI_Type_contiguous(static_cast<int>(bytes), MPI_BYTE, &type_));
    check_mpi(MPI_Type_commit(&type_));
  }
  ItemType(ItemType&& other) noexcept : type_(std::exchange(other.type_, MPI_DATATYPE_NULL)) {}
  ~ItemType() {
    if (type_ != MPI_DATATYPE_NULL) MPI_Type_free(&type_);
  }
  MPI_Datatype get() const { return type_; }

 private:
  MPI_Datatype type_ = MPI_DATATYPE_NULL;
};

}  // namespace

bool has_mpi() { return true; }

const Place& place() { return world().place; }

void before_leaving(std::function<void()> action) { world().before_leaving = std::move(action); }

void end_all(std::string_view reason) {
  const World* world = joined;
  fmt::print(stderr, "nibble: {}{}\n", world != nullptr ? fmt::format("rank {} gives up: ", world->place.rank) : "",
             reason);
  std::fflush(stdout);
  // MPI_Abort may itself wait for a host that is lost.
  std::_Exit(1);
}

std::vector<std::int64_t> swap_words(std::span<const std::int64_t> words) {
  std::vector<std::int64_t> received(words.size());
  const int each = static_cast<int>(words.size()) / place().size;
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Ialltoall(words.data(), each, MPI_INT64_T, received.data(), each, MPI_INT64_T, begin_swap(), &request));
  wait({&request, 1}, 0);
  return received;
}

void swap_items(std::span<const Transfer> transfers) {
  std::vector<ItemType> types;
  std::vector<MPI_Request> requests;
  requests.reserve(transfers.size());
  std::size_t bytes = 0;
  for (const auto& [from, sent, to, received, item_bytes] : transfers) {
    MPI_Datatype type = types.emplace_back(item_bytes).get();
    check_mpi(MPI_Ialltoallv(from, sent.counts.data(), sent.firsts.data(), type, to, received.counts.data(),
                             received.firsts.data(), type, begin_swap(), &requests.emplace_back()));
    for (const Parts* parts : {&sent, &received})
      bytes += item_bytes * std::accumulate(parts->counts.begin(), parts->counts.end(), std::size_t{0});
  }
  wait(requests, bytes);
}

void bare_alltoallv(const Transfer& transfer) {
  const auto& [from, sent, to, received, item_bytes] = transfer;
  const ItemType type(item_bytes);
  check_mpi(MPI_Alltoallv(from, sent.counts.data(), sent.firsts.data(), type.get(), to, received.counts.data(),
                          received.firsts.data(), type.get(), begin_swap()));
}

}  // namespace nibble::ranks
