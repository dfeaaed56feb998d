#include "graph/exec/upload_weights.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
#include <utility>

#include "base/arithmetic.hpp"
#include "base/parallel.hpp"
#include "nibble/float16.hpp"

namespace nibble::graph {
namespace {

using selector::WeightsFormat;

constexpr std::int64_t piece_bytes = 8 << 20;

/// Whole tiles of one matrix, from a padded row on, in the plain layout.
struct Piece {
  std::size_t matrix;
  std::int64_t first_row;
  WeightsFormat format;
};

std::vector<Piece> cut_into_pieces(const std::vector<const Weights*>& matrices) {
  std::vector<Piece> pieces;
  for (std::size_t i = 0; i < matrices.size(); ++i) {
    const WeightsFormat& whole = matrices[i]->format;
    const std::int64_t step = round_up(ceil_div(piece_bytes * whole.rows(), whole.byte_size()), whole.tile());
    for (std::int64_t first = 0; first < whole.rows(); first += step) {
      WeightsFormat& format = pieces.emplace_back(Piece{i, first, whole}).format;
      format.layout = selector::Layout::oi;
      format.experts = 0;
      format.n = std::min(step, whole.rows() - first);
    }
  }
  return pieces;
}

/// The part that holds a padded row, and the row's number in that part's tables; null for padding.
std::pair<const WeightRows*, std::int64_t> find_row(const Weights& weights, std::int64_t padded_row) {
  std::int64_t expert = padded_row / weights.format.expert_stride();
  std::int64_t row = padded_row % weights.format.expert_stride();
  if (row >= weights.format.n) return {nullptr, 0};
  const WeightRows* part = weights.parts.data();
  if (weights.stored_apart) part += std::exchange(expert, 0) * (std::ssize(weights.parts) / weights.format.experts);
  if (weights.interleaved) {
    part += row % 2;
    row /= 2;
  }
  for (; row >= part->count; ++part) row -= part->count;
  return {part, expert * part->matrix_rows + part->first + row};
}

/// For a power of two that f16 holds, which is subnormal below 2^-14.
std::uint16_t e8m0_to_f16(std::uint8_t code) {
  const int exponent = code - 127;
  return static_cast<std::uint16_t>(exponent >= -14 ? (exponent + 15) << 10 : 1 << (exponent + 24));
}

/// Writes `count` entries of a table's row, `step` columns apart and plus `bias`, from element `at` of `to` on.
void copy_row(const Table& table, std::int64_t row, std::int64_t count, std::int64_t step, int bias, Tensor& to,
              std::int64_t at) {
  const DataType type = table.values.get_element_type();
  const std::int64_t bits = bit_width(type);
  const auto first = static_cast<std::int64_t>(table.index(row, 0));
  const bool contiguous = table.column_stride == 1 && table.group == step && bias == 0;
  if (contiguous && type == to.get_element_type() && first * bits % 8 == 0 && count * bits % 8 == 0) {
    std::memcpy(to.data() + at * bits / 8, table.values.data() + first * bits / 8,
                static_cast<std::size_t>(count * bits / 8));
  } else if (contiguous && type == DataType::u4 && to.get_element_type() == DataType::u8) {
    const auto* from = table.values.data<std::uint8_t>();
    auto* bytes = to.data<std::uint8_t>() + at;
    for (std::int64_t i = first; i < first + count; ++i) *bytes++ = from[i / 2] >> (i % 2 * 4) & 15;
  } else if (contiguous && type == DataType::f8e8m0 && to.get_element_type() == DataType::f16) {
    std::transform(table.values.data<std::uint8_t>() + first, table.values.data<std::uint8_t>() + first + count,
                   to.data<std::uint16_t>() + at, e8m0_to_f16);
  } else {
    for (std::int64_t i = 0; i < count; ++i)
      to.set_float(static_cast<std::size_t>(at + i), table.values.get_float(table.index(row, i * step)) + bias);
  }
}

float largest_magnitude(const Tensor& scales) {
  float largest = 0;
  if (scales.get_element_type() == DataType::f16) {
    int bits = 0;
    for (const std::uint16_t scale : std::span(scales.data<std::uint16_t>(), scales.get_size()))
      bits = std::max(bits, scale & 0x7fff);
    return f16_to_float(static_cast<std::uint16_t>(bits));
  }
  for (const float scale : std::span(scales.data<float>(), scales.get_size()))
    largest = std::max(largest, std::abs(scale));
  return largest;
}

/// Lays the piece out in `memory`, and returns its largest scale.
float pack(const Weights& weights, const Piece& piece, std::byte* memory) {
  const WeightsFormat& format = piece.format;
  const std::int64_t groups = format.groups();
  const bool has_padding = format.columns() != format.k || weights.format.expert_stride() != weights.format.n;
  if (has_padding) std::memset(memory, 0, static_cast<std::size_t>(format.byte_size()));
  Tensor codes(format.type, {format.n, format.columns()}, memory);
  Tensor scales(format.scale_type.value_or(DataType::f32), {format.scale_type ? format.n : 0, groups},
                memory + format.scales_at());
  Tensor zeros(format.zero_type.value_or(DataType::u8), {format.n, groups}, memory + format.zeros_at());
  for (std::int64_t i = 0; i < format.n; ++i) {
    const auto [part, row] = find_row(weights, piece.first_row + i);
    if (part == nullptr) continue;
    copy_row(part->codes, row, format.k, 1, 0, codes, i * format.columns());
    if (format.scale_type) copy_row(part->scales, row, groups, format.group, 0, scales, i * groups);
    if (format.zero_type) copy_row(part->zeros, row, groups, format.group, format.code_bias(), zeros, i * groups);
  }
  return largest_magnitude(scales);
}

/// One thread's way to the device: pinned memory to pack into, and a buffer to reorder from.
class Channel {
 public:
  Channel(const std::shared_ptr<const ocl::Runtime>& runtime, std::size_t bytes)
      : stream_(runtime),
        pinned_(runtime->allocate(bytes, ocl::Placement::pinned)),
        staging_(runtime->allocate(bytes)),
        memory_(static_cast<std::byte*>(stream_.queue().map(pinned_, bytes, true))) {}

  std::byte* memory() const { return memory_; }

  void send(const Piece& piece, const selector::Launch& reorder, const ocl::Buffer& to) {
    stream_.queue().write(staging_, memory_, static_cast<std::size_t>(piece.format.byte_size()));
    // OpenCL leaves open what happens when two queues write one buffer at once, even in different places.
    static std::mutex writing;
    stream_.finish();
    const std::scoped_lock lock(writing);
    stream_.run({{reorder}}, {{&staging_}, {&to}});
    stream_.finish();
  }

  void close() { stream_.queue().unmap(pinned_, memory_); }

 private:
  ocl::Stream stream_;
  ocl::Buffer pinned_, staging_;
  std::byte* memory_;
};

}  // namespace

std::vector<DeviceWeights> upload_weights(const std::vector<const Weights*>& matrices,
                                          const std::shared_ptr<const ocl::Runtime>& runtime) {
  std::vector<DeviceWeights> result;
  for (const Weights* weights : matrices)
    result.push_back({runtime->allocate(static_cast<std::size_t>(weights->format.byte_size()))});
  const std::vector<Piece> pieces = cut_into_pieces(matrices);
  std::vector<selector::Launch> reorders;
  std::int64_t largest_piece = 0;
  for (const Piece& piece : pieces) {
    reorders.push_back(plan_reorder(piece.format, matrices[piece.matrix]->format, piece.first_row, runtime->caps()));
    largest_piece = std::max(largest_piece, piece.format.byte_size());
  }

  std::vector<std::optional<Channel>> channels(worker_count(pieces.size(), 8));
  std::mutex mutex;
  std::size_t done = 0;
  parallel_for(pieces.size(), channels.size(), [&](std::size_t job, std::size_t worker) {
    const Piece& piece = pieces[job];
    std::optional<Channel>& channel = channels[worker];
    if (!channel) channel.emplace(runtime, static_cast<std::size_t>(largest_piece));
    const float largest_scale = pack(*matrices[piece.matrix], piece, channel->memory());
    DeviceWeights& target = result[piece.matrix];
    channel->send(piece, reorders[job], target.buffer);
    const std::scoped_lock lock(mutex);
    target.largest_scale = std::max(target.largest_scale, largest_scale);
    if (const Progress& progress = runtime->options().progress) progress("Loading weights", ++done, pieces.size());
  });
  for (std::optional<Channel>& channel : channels) {
    if (channel) channel->close();
  }
  return result;
}

}  // namespace nibble::graph
