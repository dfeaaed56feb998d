#include "src/ranks/row_exchange.hpp"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.hpp"
#include "kernel_selector/gather/gather.hpp"
#include "kernel_selector/selection.hpp"
#include "src/ranks/agreement.hpp"

namespace nibble::ranks {
namespace {

std::size_t room_for(std::int64_t bytes) {
  constexpr std::int64_t least = 64 << 10;
  return static_cast<std::size_t>(bucket_of(std::max(bytes, least)));
}

}  // namespace

std::int64_t bucket_of(std::int64_t count) {
  return round_up(count, std::max<std::int64_t>(1, power_of_two_below(count) / 4));
}

void upload_numbers(ocl::Stream& stream, std::span<const std::int32_t> numbers, ocl::Buffer& to) {
  const Tensor tensor(DataType::i32, {std::ssize(numbers)});
  std::ranges::copy(numbers, tensor.data<std::int32_t>());
  stream.runtime().reserve(to, room_for(4 * std::ssize(numbers)));
  stream.upload(tensor, to);
}

void Leg::gather(const ocl::Buffer& from, std::span<const std::int32_t> picks, std::int64_t row_bytes,
                 const ocl::Buffer& to) {
  if (picks.empty()) return;
  upload_numbers(stream_, picks, picks_);
  const std::int64_t unit = std::gcd(row_bytes, 8);
  const DataType type = unit == 8 ? DataType::i64 : unit == 4 ? DataType::i32 : DataType::i16;
  const selector::Gather rows{type, DataType::i32, 1, 1, no_row, std::ssize(picks), row_bytes / unit};
  stream_.run(selector::select(rows, {stream_.runtime().caps()}).plan(), {{&from, &picks_}, {&to}});
}

void* Leg::reserve(std::optional<ocl::PinnedMemory>& memory, std::int64_t bytes) {
  if (!memory || memory->size() < room_for(bytes)) memory.emplace(stream_.runtime(), stream_.queue(), room_for(bytes));
  return memory->data();
}

void Leg::pack(const ocl::Buffer& from, std::span<const std::int32_t> picks, const Segments& sent,
               std::int64_t row_bytes) {
  stream_.runtime().reserve(outgoing_, room_for(sent.total * row_bytes));
  gather(from, picks, row_bytes, outgoing_);
  if (const std::int64_t bytes = sent.others * row_bytes; bytes > 0)
    stream_.download(outgoing_, Tensor(DataType::u8, {bytes}, reserve(host_outgoing_, bytes)));
}

Transfer Leg::transfer(const Segments& sent, const Segments& received, std::int64_t row_bytes) {
  if (uploaded_) std::exchange(uploaded_, {}).wait();
  return {reserve(host_outgoing_, 0), sent.travelling(), reserve(host_incoming_, received.others * row_bytes),
          received.travelling(), static_cast<std::size_t>(row_bytes)};
}

void Leg::unpack(const Segments& sent, const Segments& received, std::int64_t row_bytes,
                 std::span<const std::int32_t> picks, const ocl::Buffer& to) {
  const auto bytes = [&](std::int64_t rows) { return static_cast<std::size_t>(rows * row_bytes); };
  stream_.runtime().reserve(incoming_, room_for(received.total * row_bytes));
  if (received.others > 0) {
    stream_.upload(Tensor(DataType::u8, {received.others * row_bytes}, host_incoming_->data()), incoming_);
    uploaded_ = stream_.queue().marker();
  }
  stream_.queue().copy(outgoing_, incoming_, bytes(sent.total - sent.others), bytes(sent.others),
                       bytes(received.others));
  gather(incoming_, picks, row_bytes, to);
  stream_.queue().flush();
}

std::vector<Announcement> announce(std::int64_t topic, const Departures& departures) {
  std::vector<std::int64_t> words;
  for (int rank = 0; rank < place().size; ++rank)
    words.insert(words.end(), {topic, departures.rows.parts.counts[rank], departures.slots.parts.counts[rank]});
  words = swap_words(words);
  std::vector<Announcement> announced;
  for (std::size_t i = 0; i < words.size(); i += 3)
    announced.push_back({words[i], static_cast<int>(words[i + 1]), static_cast<int>(words[i + 2])});
  return announced;
}

Arrivals send_rows(Leg& leg, const Departures& departures, std::span<const Announcement> announced,
                   std::int64_t own_experts, std::int64_t row_bytes) {
  return without_fail([&] {
    std::vector<int> row_counts, slot_counts;
    for (const Announcement& one : announced) row_counts.push_back(one.rows), slot_counts.push_back(one.slots);
    Segments rows(std::move(row_counts), place().rank);
    Segments slots(std::move(slot_counts), place().rank);
    std::vector<Slot> listed(static_cast<std::size_t>(slots.total));
    swap_items(
        std::array{Transfer{departures.listed.data(), departures.slots.parts, listed.data(), slots.parts, sizeof(Slot)},
                   leg.transfer(departures.rows, rows, row_bytes)});
    return Arrivals(std::move(rows), std::move(slots), listed, own_experts);
  });
}

void return_results(Leg& leg, const Departures& departures, const Arrivals& arrivals, std::int64_t row_bytes) {
  without_fail([&] { swap_items(std::array{leg.transfer(arrivals.slots, departures.slots, row_bytes)}); });
}

}  // namespace nibble::ranks
