#pragma once

#include "graph/ocl/stream.hpp"
#include "src/ranks/routes.hpp"

namespace nibble::ranks {

/// Rounds up to one of four steps a doubling, so that few sizes serve all counts.
std::int64_t bucket_of(std::int64_t count);

/// Rows on their way from the devices of all ranks to the devices of all: a gather into one buffer, one copy into
/// pinned memory, MPI, one copy back, and a gather out of one buffer. Only `transfer` concerns the other ranks.
class Leg {
 public:
  explicit Leg(ocl::Stream& stream) : stream_(stream) {}

  /// Takes the rows `picks` of `from`, which `sent` shares out, and waits until those for other ranks are on the host.
  void pack(const ocl::Buffer& from, std::span<const std::int32_t> picks, const Segments& sent, std::int64_t row_bytes);
  /// For swap_items.
  Transfer transfer(const Segments& sent, const Segments& received, std::int64_t row_bytes);
  /// Queues the rows `picks` of those received into `to`.
  void unpack(const Segments& sent, const Segments& received, std::int64_t row_bytes,
              std::span<const std::int32_t> picks, const ocl::Buffer& to);

 private:
  void gather(const ocl::Buffer& from, std::span<const std::int32_t> picks, std::int64_t row_bytes,
              const ocl::Buffer& to);
  void* reserve(std::optional<ocl::PinnedMemory>& memory, std::int64_t bytes);

  ocl::Stream& stream_;
  ocl::Buffer outgoing_, incoming_, picks_;
  std::optional<ocl::PinnedMemory> host_outgoing_, host_incoming_;
  /// Until then the device reads `host_incoming_`.
  ocl::Event uploaded_;
};

/// What one rank tells each other before the rows travel.
struct Announcement {
  /// What its rows are for, such as a layer.
  std::int64_t topic;
  int rows, slots;
};

/// Collective. Gives each rank's announcement to this one.
std::vector<Announcement> announce(std::int64_t topic, const Departures& departures);

/// Collective: sends the rows that `leg` has packed, with their slots.
Arrivals send_rows(Leg& leg, const Departures& departures, std::span<const Announcement> announced,
                   std::int64_t own_experts, std::int64_t row_bytes);
/// Collective: sends back the results that `leg` has packed.
void return_results(Leg& leg, const Departures& departures, const Arrivals& arrivals, std::int64_t row_bytes);

/// Queues a copy of the numbers into a buffer, which grows as needed.
void upload_numbers(ocl::Stream& stream, std::span<const std::int32_t> numbers, ocl::Buffer& to);

}  // namespace nibble::ranks
