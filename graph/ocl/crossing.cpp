#include "graph/ocl/crossing.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

namespace nibble::ocl {

struct Crossing::Parcel {
  // Mapping it on the sender's queue would wait for that.
  Parcel(const Runtime& runtime, std::size_t room) : memory(runtime, Queue(runtime.device()), room) {}
  ~Parcel() {
    const auto await = [](const auto& event_of) {
      try {
        if (const Event copy = event_of()) copy.wait();
      } catch (const Error&) {
        // The next wait for that queue reports it.
      }
    };
    await([this] { return arrived; });
    await([this] { return delivered(); });
  }
  Parcel(const Parcel&) = delete;
  Parcel& operator=(const Parcel&) = delete;

  /// The marker is queued only when it is asked for, since the receiver is idle until its next launch.
  Event delivered() {
    if (receiver) delivered_ = std::exchange(receiver, {})->marker();
    return delivered_;
  }

  PinnedMemory memory;
  std::size_t bytes = 0;
  Event arrived;
  std::optional<Queue> receiver;

 private:
  Event delivered_;
};

void Crossing::send(Stream& from, const Buffer& buffer, std::size_t bytes) {
  left_.reset();
  read(from.runtime(), from.queue(), buffer, bytes);
}

void Crossing::leave(Stream& from, const Buffer& buffer, std::size_t bytes, Event made) {
  left_ = {&from, buffer, bytes, std::move(made)};
}

void Crossing::read(const Runtime& runtime, Queue& queue, const Buffer& buffer, std::size_t bytes) {
  sent_.reset();
  const auto is_free = [](const auto& parcel) {
    return parcel.use_count() == 1 && (!parcel->delivered() || parcel->delivered().done());
  };
  std::erase_if(parcels_, [&](const auto& parcel) { return parcel->memory.size() < bytes && is_free(parcel); });
  const auto found = std::ranges::find_if(
      parcels_, [&](const auto& parcel) { return parcel->memory.size() >= bytes && is_free(parcel); });
  const std::size_t room =
      std::min(std::bit_ceil(bytes), std::max(bytes, static_cast<std::size_t>(runtime.caps().max_allocation)));
  sent_ = found != parcels_.end() ? *found : parcels_.emplace_back(std::make_shared<Parcel>(runtime, room));
  sent_->bytes = bytes;
  sent_->arrived = queue.read(buffer, sent_->memory.data(), bytes);
  queue.flush();
}

void Crossing::receive(Stream& to, const Buffer& buffer) {
  if (const std::optional<Left> left = std::exchange(left_, {})) {
    if (!beside_) beside_.emplace(left->from->runtime().device());
    left->made.wait();
    read(left->from->runtime(), *beside_, left->buffer, left->bytes);
  }
  const std::shared_ptr<Parcel> parcel = std::exchange(sent_, {});
  Queue& queue = to.queue();
  if (queue.defers_host_work) {
    // A driver may take a write's bytes as soon as it is queued, so a write cannot wait for them.
    return queue.on_host(std::array{&buffer}, 0, [parcel](std::span<void* const> pointers) {
      parcel->arrived.wait();
      std::memcpy(pointers[0], parcel->memory.data(), parcel->bytes);
    });
  }
  parcel->arrived.wait();
  queue.write(buffer, parcel->memory.data(), parcel->bytes);
  parcel->receiver = queue;
}

}  // namespace nibble::ocl
