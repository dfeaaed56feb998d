#include "tools/bench/copy_latency.hpp"

#include <cstring>
#include <deque>

#include "base/fail.hpp"
#include "tools/bench/rig.hpp"
#include "tools/models/random.hpp"

namespace nibble::bench {
namespace {

/// They lie on both sides of the limits in ocl::route_small_copy.
constexpr std::int64_t small_sizes[] = {256, 24 << 10, 48 << 10, 51 << 10, 256 << 10};
constexpr std::size_t room = 2 * (256 << 10);
constexpr std::size_t large_bytes = 200 << 20;

constexpr std::pair<const char*, SmallCopies> policies[] = {
    {"never_us", SmallCopies::never}, {"always_us", SmallCopies::always}, {"auto_us", SmallCopies::automatic}};

/// The time of one small copy, whose data is checked. `start_other` runs before it. `host` is the memory on the host's
/// side, for two such copies.
double small_copy_us(ocl::Stream& stream, const ocl::Buffer& buffer, bool upload, std::span<std::byte> host,
                     ocl::Queue& other, const std::function<void()>& start_other) {
  const std::int64_t bytes = std::ssize(host) / 2;
  const Tensor sent(DataType::u8, {bytes}, host.data());
  const Tensor received(DataType::u8, {bytes}, host.data() + bytes);
  double time = 0;
  for (const bool uploading : {true, false}) {
    if (uploading == upload) start_other();
    const Stopwatch watch;
    if (uploading) stream.upload(sent, buffer), stream.finish();
    if (!uploading) stream.download(buffer, received);
    if (uploading == upload) time = 1e6 * watch.seconds();
    other.finish();
  }
  if (std::memcmp(sent.data(), received.data(), sent.get_byte_size()) != 0) fail("a small copy delivered stale data");
  return time;
}

}  // namespace

Report copy_latencies(const ocl::Runtime& runtime) {
  ocl::Queue other(runtime.device());
  const ocl::Buffer pinned = runtime.allocate(large_bytes, ocl::Placement::pinned);
  const ocl::Buffer large = runtime.allocate(large_bytes);
  void* host = other.map(pinned, large_bytes, true);
  std::memset(host, 1, large_bytes);
  other.write(large, host, large_bytes);
  other.finish();

  // A driver may pass a small upload from pageable memory along with its commands, and not by the copy engine.
  std::vector<std::byte> pageable(room);
  const ocl::Buffer small_pinned = runtime.allocate(pageable.size(), ocl::Placement::pinned);
  auto* locked = static_cast<std::byte*>(other.map(small_pinned, pageable.size(), true));

  const ocl::Buffer buffer = runtime.allocate(room);
  std::deque<ocl::Stream> streams;
  for (const auto& [name, policy] : policies) {
    Options options = runtime.options();
    options.small_copies = policy;
    streams.emplace_back(std::make_shared<ocl::Runtime>(runtime.device(), options));
  }
  models::Random random(1);
  Report rows = Report::array();
  for (const std::int64_t bytes : small_sizes) {
    for (const bool upload : {true, false}) {
      for (std::byte* memory : {pageable.data(), locked}) {
        for (const std::string_view beside : {"nothing", "upload", "download"}) {
          const auto start_other = [&] {
            if (beside == "upload") other.write(large, host, large_bytes);
            if (beside == "download") other.read(large, host, large_bytes);
            other.flush();
            for (const Stopwatch head_start; head_start.seconds() < 300e-6;) {
            }
          };
          Report row{{"bytes", bytes},
                     {"copy", upload ? "upload" : "download"},
                     {"host_memory", memory == locked ? "pinned" : "pageable"},
                     {"beside", beside}};
          // The policies take turns in every order, so that a drift of the host's speed, and what the last copy left in
          // its caches, reach all alike.
          std::vector<std::vector<double>> times(streams.size());
          std::array<std::size_t, 3> order{0, 1, 2};
          for (int round = 0; round < 12; ++round, std::ranges::next_permutation(order)) {
            for (const std::size_t policy : order) {
              const std::span data(memory, static_cast<std::size_t>(2 * bytes));
              random.fill(data);
              times[policy].push_back(small_copy_us(streams[policy], buffer, upload, data, other, start_other));
            }
          }
          for (std::size_t i = 0; i < streams.size(); ++i) row[policies[i].first] = median(times[i]);
          rows.push_back(row);
        }
      }
    }
  }
  other.unmap(small_pinned, locked);
  other.unmap(pinned, host);
  other.finish();
  return rows;
}

}  // namespace nibble::bench
