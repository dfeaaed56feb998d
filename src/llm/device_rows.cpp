#include "src/llm/device_rows.hpp"

#include <algorithm>

namespace nibble::llm {

DeviceRows::Slot DeviceRows::add(ocl::Stream& stream, const Tensor& row) {
  const std::size_t row_bytes = row.get_byte_size();
  const auto index = static_cast<std::size_t>(
      std::ranges::find_if(slots_, [](const auto& slot) { return slot.expired(); }) - slots_.begin());
  if (index == slots_.size()) {
    const std::size_t count = std::max<std::size_t>(2 * index, 1);
    const ocl::Buffer larger = stream.runtime().allocate(count * row_bytes);
    stream.queue().copy(buffer_, larger, index * row_bytes);
    buffer_ = larger;
    slots_.resize(count);
  }
  stream.upload(row, buffer_, index * row_bytes);
  Slot slot = std::make_shared<const std::int32_t>(static_cast<std::int32_t>(index));
  slots_[index] = slot;
  return slot;
}

}  // namespace nibble::llm
