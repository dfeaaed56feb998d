// Stream's copies between host and device. A device has few copy engines, and an ordinary copy waits for whatever
// transfer holds them, from any queue. A kernel that reads or writes pinned host memory does not.
#include <cstring>

#include "base/arithmetic.hpp"
#include "graph/ocl/stream.hpp"

namespace nibble::ocl {
namespace {

constexpr std::size_t most_staging_buffers = 8;
constexpr std::int64_t copy_group_size = 64;

}  // namespace

CopyRoute Stream::route_for(Direction direction, const Tensor& tensor) {
  const std::size_t bytes = tensor.get_byte_size();
  const Options& options = runtime_->options();
  const selector::DeviceCaps& device = runtime_->caps();
  const std::size_t limit = options.small_copy_limit.value_or(0);
  if (bytes == 0 || bytes > limit || !device.host_visible_memory || options.small_copies == SmallCopies::never)
    return CopyRoute::ordinary;
  // With unified memory there is no copy engine to get past.
  const bool automatic = options.small_copies != SmallCopies::always;
  if (automatic && device.unified_memory) return CopyRoute::ordinary;

  // Building and pinning take long, so they happen at the first small copy and not when one is urgent.
  if (!copy_kernel_) {
    copy_kernel_.emplace(runtime_->program({"copy_bytes", device, selector::Tier::portable, copy_group_size}));
    while (staging_.size() < most_staging_buffers) {
      const Buffer buffer = runtime_->allocate(limit, Placement::host_visible);
      queue_.unmap(buffer, queue_.map(buffer, limit, true));
      staging_.push_back({buffer, {}});
    }
  }
  if (!automatic) return CopyRoute::kernel;
  // The driver is the same whatever capabilities the options mask.
  return route_small_copy(direction, bytes, is_pinned(tensor.data()), runtime_->device().caps(),
                          [&] { return copy_would_stall(queue_, direction); });
}

Stream::Staging* Stream::free_staging() {
  for (Staging& staging : staging_) {
    if (!staging.free_after || staging.free_after.done()) return &staging;
  }
  return nullptr;
}

void Stream::copy_by_kernel(const Buffer& from, const Buffer& to, std::size_t bytes, Event* event) {
  const auto size = static_cast<std::int64_t>(bytes);
  copy_kernel_->set(0, from);
  copy_kernel_->set(1, to);
  copy_kernel_->set(2, selector::Arg::int64(size).bytes);
  queue_.launch(*copy_kernel_, {ceil_div(size, 16 * copy_group_size), 1, 1}, copy_group_size, event);
  ++kernel_copies_;
}

void Stream::upload(const Tensor& tensor, const Buffer& to, std::size_t offset) {
  const std::size_t bytes = tensor.get_byte_size();
  const bool by_kernel = offset == 0 && route_for(Direction::upload, tensor) == CopyRoute::kernel;
  if (Staging* staging = by_kernel ? free_staging() : nullptr) {
    // A kernel may see stale data in a buffer that is still mapped, so it is mapped and unmapped every time.
    void* pointer = queue_.map(staging->buffer, bytes, true);
    std::memcpy(pointer, tensor.data(), bytes);
    queue_.unmap(staging->buffer, pointer);
    copy_by_kernel(staging->buffer, to, bytes, &staging->free_after);
  } else {
    uploading_.push_back(tensor);
    queue_.write(to, tensor.data(), bytes, offset);
  }
}

Buffer Stream::upload(const Tensor& tensor) {
  Buffer buffer = runtime_->allocate(tensor.get_byte_size());
  uploading_.push_back(tensor);
  queue_.write(buffer, tensor.data(), tensor.get_byte_size());
  return buffer;
}

void Stream::download(const Buffer& from, const Tensor& tensor) {
  const std::size_t bytes = tensor.get_byte_size();
  const CopyRoute route = route_for(Direction::download, tensor);
  if (Staging* staging = route == CopyRoute::kernel ? free_staging() : nullptr) {
    copy_by_kernel(from, staging->buffer, bytes, nullptr);
    void* pointer = queue_.map(staging->buffer, bytes, false);
    std::memcpy(tensor.data(), pointer, bytes);
    queue_.unmap(staging->buffer, pointer);
  } else if (route == CopyRoute::staged) {
    if (!pinned_) pinned_.emplace(*runtime_, queue_, *runtime_->options().small_copy_limit);
    queue_.read(from, pinned_->data(), bytes).wait();
    std::memcpy(tensor.data(), pinned_->data(), bytes);
  } else {
    queue_.read(from, tensor.data(), bytes).wait();
  }
  uploading_.clear();
}

}  // namespace nibble::ocl
