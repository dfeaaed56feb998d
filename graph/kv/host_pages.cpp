#include "graph/kv/host_pages.hpp"

#include <algorithm>
#include <cmath>

namespace nibble::graph {
namespace {

using selector::page_tokens;

constexpr float u8_zero = 128;

/// As NARROW_ROW in cl_kernels/attention/attention.h.
float scale_for(DataType type, std::span<const float> row) {
  float largest = 0;
  for (const float element : row) largest = std::isnan(element) ? INFINITY : std::max(largest, std::abs(element));
  if (type == DataType::f16) {
    const bool fits = largest == 0 || (largest >= 0x1p-8F && largest < 0x1p12F);
    return fits ? 1 : std::ldexp(1.0F, std::clamp(std::ilogb(largest), -40, 113));
  }
  return std::isinf(largest) ? NAN : std::max(largest, 0x1p-40F) / 127;
}

}  // namespace

HostPages::HostPages(const selector::KvFormat& format, std::int64_t pages)
    : format_(format), bytes_(DataType::u8, {pages, format.page_bytes()}) {}

std::byte* HostPages::head_start(std::int64_t head, std::int64_t position) const {
  return bytes_.data() + position / page_tokens * format_.page_bytes() + head * format_.head_bytes();
}

Tensor HostPages::elements(std::int64_t head, std::int64_t position) const {
  const std::int64_t row_bytes = format_.scales_at() / page_tokens;
  return {format_.type, {format_.dim}, head_start(head, position) + position % page_tokens * row_bytes};
}

float* HostPages::scale(std::int64_t head, std::int64_t position) const {
  return reinterpret_cast<float*>(head_start(head, position) + format_.scales_at()) + position % page_tokens;
}

void HostPages::get(std::int64_t head, std::int64_t position, float* row) const {
  const Tensor stored = elements(head, position);
  const float factor = format_.has_scales() ? *scale(head, position) : 1;
  const float zero = format_.type == DataType::u8 ? u8_zero : 0;
  for (std::size_t d = 0; d < stored.get_size(); ++d) row[d] = static_cast<float>(stored.get_float(d) - zero) * factor;
}

void HostPages::set(std::int64_t head, std::int64_t position, const float* row) {
  Tensor stored = elements(head, position);
  const float factor =
      format_.has_scales() ? *scale(head, position) = scale_for(format_.type, {row, stored.get_size()}) : 1;
  for (std::size_t d = 0; d < stored.get_size(); ++d) {
    const float value = row[d] / factor;
    stored.set_float(d, format_.type == DataType::u8 ? std::fmax(std::rint(value), -127.0F) + u8_zero : value);
  }
}

}  // namespace nibble::graph
