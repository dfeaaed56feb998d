#include "graph/exec/kv_caches.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "kernel_selector/attention/attention.hpp"

namespace nibble::graph {
namespace {

constexpr std::int64_t capacity_step = 256;
constexpr std::int64_t longest = 1 << 30;

std::size_t unsigned_size(std::int64_t value) { return static_cast<std::size_t>(value); }

/// A cache buffer's contents on the host. An f16 row is stored divided by its scale, a power of two.
struct HostCache {
  HostCache(const KvCache& format, std::int64_t rows)
      : bytes(DataType::u8, {selector::cache_bytes(format.storage, rows, format.dim)}),
        elements(format.storage, {rows, format.dim}, bytes.data()),
        scales(DataType::f32, {format.storage == DataType::f16 ? rows : 0}, bytes.data() + elements.get_byte_size()) {}

  Tensor bytes, elements, scales;
};

}  // namespace

KvCaches::KvCaches(const std::vector<const KvCache*>& caches, ocl::Stream& stream) : stream_(stream) {
  for (const KvCache* cache : caches) caches_.emplace(cache->variable, Cache{cache});
}

std::int64_t KvCaches::length() const {
  if (empty()) return 0;
  const Cache& first = caches_.begin()->second;
  for (const auto& [variable, cache] : caches_) {
    if (cache.length == first.length && (cache.length == 0 || cache.batch == first.batch)) continue;
    fail("the KV caches differ: one holds {} x {} tokens and another {} x {}. Set, trim or reset all of them alike",
         first.batch, first.length, cache.batch, cache.length);
  }
  return first.length;
}

std::int64_t KvCaches::batch() const {
  const std::int64_t tokens = length();
  return tokens == 0 ? 0 : caches_.begin()->second.batch;
}

std::int64_t KvCaches::byte_size() const {
  std::size_t bytes = spare_.size();
  for (const auto& [variable, cache] : caches_) bytes += cache.buffer.size();
  return static_cast<std::int64_t>(bytes);
}

ocl::Buffer KvCaches::allocate(const Cache& cache, std::int64_t batch, std::int64_t capacity) {
  const std::int64_t rows = element_count({batch, cache.format->heads, capacity});
  const std::int64_t bytes = selector::cache_bytes(cache.format->storage, rows, cache.format->dim);
  if (spare_.size() == unsigned_size(round_up(bytes, 64))) return std::exchange(spare_, {});
  spare_ = {};
  return stream_.runtime().allocate(unsigned_size(bytes));
}

void KvCaches::rearrange(Cache& cache, const std::vector<std::int64_t>& order, std::int64_t capacity) {
  const std::int64_t batch = std::ssize(order);
  const std::int64_t heads = cache.format->heads;
  const std::int64_t row_bytes = cache.format->dim * bit_width(cache.format->storage) / 8;
  ocl::Buffer target = allocate(cache, batch, capacity);
  const auto copy = [&](std::int64_t to, std::int64_t width, std::int64_t from_start, std::int64_t to_start) {
    stream_.queue().copy(cache.buffer, target,
                         {unsigned_size(heads), unsigned_size(cache.length * width),
                          unsigned_size(from_start + order[unsigned_size(to)] * heads * cache.capacity * width),
                          unsigned_size(cache.capacity * width),
                          unsigned_size(to_start + to * heads * capacity * width), unsigned_size(capacity * width)});
  };
  for (std::int64_t to = 0; to < batch && cache.length > 0; ++to) {
    copy(to, row_bytes, 0, 0);
    if (cache.format->storage == DataType::f16)
      copy(to, 4, cache.batch * heads * cache.capacity * row_bytes, batch * heads * capacity * row_bytes);
  }
  if (target.size() == cache.buffer.size()) spare_ = cache.buffer;
  cache.buffer = std::move(target);
  cache.batch = batch;
  cache.capacity = capacity;
}

void KvCaches::prepare(std::int64_t batch, std::int64_t tokens, const Tensor& beams) {
  const std::int64_t past = length();
  if (past + tokens > longest) fail("a context of {} tokens is beyond the limit of 2^30", past + tokens);
  std::vector<std::int64_t> order(unsigned_size(batch));
  std::iota(order.begin(), order.end(), 0);
  const std::vector<std::int64_t> in_place = order;
  if (beams && past > 0) order = beams.to_integers();
  for (std::int64_t& beam : order) {
    if (past == 0) break;
    const std::int64_t held = caches_.begin()->second.batch;
    if (beam < -held || beam >= held) fail("beam {} is out of range: the KV cache holds {} sequences", beam, held);
    beam = (beam + held) % held;
  }

  std::int64_t capacity = 0;
  for (const auto& [variable, cache] : caches_)
    capacity = std::max(capacity, past > 0 || cache.batch == batch ? cache.capacity : 0);
  const std::int64_t needed = std::max({past + tokens, std::exchange(reserved_, 0), std::int64_t{1}});
  // Growing by a quarter keeps both the copying and the idle room small.
  if (needed > capacity) capacity = round_up(std::max(needed, capacity + capacity / 4), capacity_step);

  // Growth comes first and on its own: if memory runs out there, no sequence has moved.
  for (auto& [variable, cache] : caches_) {
    std::vector<std::int64_t> held(unsigned_size(past > 0 ? cache.batch : batch));
    std::iota(held.begin(), held.end(), 0);
    if (cache.capacity != capacity || cache.batch != std::ssize(held)) rearrange(cache, held, capacity);
  }
  for (auto& [variable, cache] : caches_) {
    if (order != in_place || cache.batch != batch) rearrange(cache, order, capacity);
  }
  extent_ = {static_cast<std::int32_t>(past), static_cast<std::int32_t>(capacity)};
}

void KvCaches::set_padding(const Tensor& attention_mask, std::int64_t tokens) {
  const std::size_t keys = unsigned_size(extent_.length + tokens);
  const std::size_t batch = unsigned_size(attention_mask.get_shape()[0]);
  const std::size_t stride = unsigned_size(attention_mask.get_shape()[1]);
  const std::size_t capacity = unsigned_size(extent_.capacity);
  bool stale = padding_copy_.size() != batch * capacity;
  if (stale) {
    padding_ = stream_.runtime().allocate(batch * capacity);
    padding_copy_.assign(batch * capacity, 1);
  }
  const auto* words =
      attention_mask.get_element_type() == DataType::i64 ? attention_mask.data<std::int64_t>() : nullptr;
  for (std::size_t sequence = 0; sequence < batch; ++sequence) {
    std::uint8_t* row = padding_copy_.data() + sequence * capacity;
    for (std::size_t key = 0, at = sequence * stride; key < keys; ++key, ++at) {
      const std::uint8_t visible = (words != nullptr ? words[at] != 0 : attention_mask.get_float(at) != 0) ? 1 : 0;
      stale |= std::exchange(row[key], visible) != visible;
    }
  }
  if (stale) stream_.upload(Tensor(DataType::u8, {std::ssize(padding_copy_)}, padding_copy_.data()).clone(), padding_);
}

void KvCaches::advance(std::int64_t tokens) {
  for (auto& [variable, cache] : caches_) cache.length += tokens;
}

Tensor KvCaches::get(std::size_t variable) {
  const Cache& cache = caches_.at(variable);
  const std::size_t dim = unsigned_size(cache.format->dim);
  Tensor value(DataType::f32, {cache.batch, cache.format->heads, cache.length, cache.format->dim});
  if (value.get_size() == 0) return value;
  const HostCache host(*cache.format, cache.batch * cache.format->heads * cache.capacity);
  stream_.download(cache.buffer, host.bytes);
  for (std::size_t row = 0; row < value.get_size() / dim; ++row) {
    const std::size_t stored =
        row / unsigned_size(cache.length) * unsigned_size(cache.capacity) + row % unsigned_size(cache.length);
    const double scale = host.scales.get_size() > 0 ? host.scales.get_float(stored) : 1;
    for (std::size_t d = 0; d < dim; ++d)
      value.set_float(row * dim + d, host.elements.get_float(stored * dim + d) * scale);
  }
  return value;
}

void KvCaches::set(std::size_t variable, const Tensor& value) {
  Cache& cache = caches_.at(variable);
  const Shape& shape = value.get_shape();
  const Shape declared{dynamic, cache.format->heads, dynamic, cache.format->dim};
  if (!fits_declaration(shape, declared))
    fail("the state must have shape {}, not {}", to_string(declared), to_string(shape));
  const std::int64_t capacity = round_up(shape[2] + 1, capacity_step);
  const std::size_t dim = unsigned_size(shape[3]);
  HostCache host(*cache.format, shape[0] * shape[1] * capacity);
  for (std::size_t row = 0; row < value.get_size() / dim; ++row) {
    const std::size_t stored = row / unsigned_size(shape[2]) * unsigned_size(capacity) + row % unsigned_size(shape[2]);
    double scale = 1;
    if (host.scales.get_size() > 0) {
      double largest = 0;
      for (std::size_t d = 0; d < dim; ++d) largest = std::max(largest, std::abs(value.get_float(row * dim + d)));
      // As SCALE_FOR_F16 in cl_kernels/attention/attention.h.
      scale = std::ldexp(1.0, std::clamp(std::ilogb(largest), -40, 113));
      host.scales.set_float(stored, scale);
    }
    for (std::size_t d = 0; d < dim; ++d)
      host.elements.set_float(stored * dim + d, value.get_float(row * dim + d) / scale);
  }
  cache = {cache.format, stream_.upload(host.bytes), shape[0], shape[2], capacity};
  stream_.finish();
}

}  // namespace nibble::graph
