#include "graph/exec/large_copies.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <bit>
#include <cstring>
#include <mutex>

#include "base/parallel.hpp"

namespace nibble::graph {
namespace {

constexpr std::size_t piece_bytes = 1 << 20;
constexpr std::size_t most_small_bytes = 256 << 10;
constexpr std::size_t most_pinned_bytes = 64 * piece_bytes;

std::size_t piece_count(std::size_t bytes) { return (bytes + piece_bytes - 1) / piece_bytes; }

/// It saves reading the target first, and the bus reads memory much faster than it reads a core's cache.
void copy_past_the_caches(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#ifdef __SSE2__
  const bool aligned = reinterpret_cast<std::uintptr_t>(to) % sizeof(__m128i) == 0;
  for (; aligned && done + sizeof(__m128i) <= bytes; done += sizeof(__m128i))
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

/// Calls `copy(offset, bytes)` for each piece.
void for_each_piece(std::size_t bytes, const std::function<void(std::size_t, std::size_t)>& copy) {
  // Starting a thread takes about as long as copying a piece.
  constexpr std::size_t pieces_a_thread = 2;
  constexpr std::size_t most_threads = 6;
  const std::size_t pieces = piece_count(bytes);
  parallel_for(pieces, worker_count(pieces / pieces_a_thread, most_threads), [&](std::size_t piece, std::size_t) {
    copy(piece * piece_bytes, std::min(piece_bytes, bytes - piece * piece_bytes));
  });
}

}  // namespace

bool LargeCopies::is_large(std::size_t bytes) const {
  const selector::DeviceCaps& device = stream_.runtime().caps();
  const std::size_t small = std::max(most_small_bytes, stream_.runtime().options().small_copy_limit.value_or(0));
  return bytes > small && device.gpu && !device.unified_memory;
}

std::span<std::byte> LargeCopies::staging(std::size_t bytes) {
  if (uploaded_) std::exchange(uploaded_, {}).wait();
  const std::size_t size = std::min(std::bit_ceil(bytes), most_pinned_bytes);
  if (!pinned_ || pinned_->size() < size) pinned_.emplace(stream_.runtime(), stream_.queue(), size);
  return {static_cast<std::byte*>(pinned_->data()), std::min(bytes, size)};
}

void LargeCopies::upload(const Tensor& tensor, const ocl::Buffer& to) {
  const std::size_t total = tensor.get_byte_size();
  if (!is_large(total)) return stream_.upload(tensor, to);
  std::mutex queueing;
  for (std::size_t first = 0; first < total; first += most_pinned_bytes) {
    const std::span<std::byte> pinned = staging(total - first);
    for_each_piece(pinned.size(), [&](std::size_t offset, std::size_t bytes) {
      copy_past_the_caches(pinned.data() + offset, tensor.data() + first + offset, bytes);
      const std::scoped_lock lock(queueing);
      stream_.queue().write(to, pinned.data() + offset, bytes, first + offset);
      stream_.queue().flush();
    });
    uploaded_ = stream_.queue().marker();
  }
}

void LargeCopies::download(const ocl::Buffer& from, const Tensor& tensor) {
  const std::size_t total = tensor.get_byte_size();
  if (!is_large(total)) return stream_.download(from, tensor);
  for (std::size_t first = 0; first < total; first += most_pinned_bytes) {
    const std::span<std::byte> pinned = staging(total - first);
    std::vector<ocl::Event> arrivals;
    for (std::size_t offset = 0; offset < pinned.size(); offset += piece_bytes) {
      arrivals.push_back(stream_.queue().read(from, pinned.data() + offset,
                                              std::min(piece_bytes, pinned.size() - offset), first + offset));
    }
    stream_.queue().flush();
    for_each_piece(pinned.size(), [&](std::size_t offset, std::size_t bytes) {
      arrivals[offset / piece_bytes].wait();
      std::byte* to = tensor.data() + first + offset;
      if (total > piece_bytes) return copy_past_the_caches(to, pinned.data() + offset, bytes);
      std::memcpy(to, pinned.data() + offset, bytes);
    });
  }
}

Tensor LargeCopies::output_tensor(std::size_t index, DataType type, const Shape& shape) {
  const std::size_t bytes = byte_size(type, shape);
  std::shared_ptr<const Tensor>& memory = outputs_[index];
  if (!is_large(bytes)) {
    memory.reset();
    return {type, shape};
  }
  if (memory.use_count() != 1 || memory->get_byte_size() < bytes || memory->get_byte_size() > 2 * bytes) {
    memory.reset();
    memory = std::make_shared<const Tensor>(type, shape);
  }
  return {type, shape, memory->data(), memory};
}

}  // namespace nibble::graph
