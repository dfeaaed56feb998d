// Each thread takes a block of y. It decompresses the weights for it a patch at a time, small enough to stay in the
// core's cache, and has oneDNN's single-threaded sgemm multiply by that.
#include <omp.h>

#include <algorithm>
#include <atomic>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "graph/onednn/engine.hpp"
#include "graph/onednn/integer_product.hpp"
#include "graph/onednn/unpack.hpp"

namespace nibble::onednn {
namespace {

constexpr std::int64_t patch_n = 256;
constexpr std::int64_t patch_k = 256;
constexpr std::int64_t least_rows = 32;

struct Operands {
  const float* x;
  const std::byte* weights;
  const float *bias, *residual;
  float* y;
};

struct Block {
  std::int64_t first_row, rows, first_n, n;
};

/// Starts the block's sums from the addends; false if there are none.
bool start_sums(const Operands& in, const Block& block, std::int64_t width) {
  if (in.bias == nullptr && in.residual == nullptr) return false;
  for (std::int64_t row = block.first_row; row < block.first_row + block.rows; ++row) {
    const std::int64_t at = row * width + block.first_n;
    std::copy_n(in.bias != nullptr ? in.bias + block.first_n : in.residual + at, block.n, in.y + at);
    if (in.bias != nullptr && in.residual != nullptr)
      std::transform(in.y + at, in.y + at + block.n, in.residual + at, in.y + at, std::plus{});
  }
  return true;
}

dnnl::status multiply(const selector::WeightsFormat& format, const Operands& in, const Block& block, float* unpacked) {
  bool started = start_sums(in, block, format.n);
  const std::int64_t step = ceil_div(format.k, ceil_div(format.k, patch_k));
  for (std::int64_t first_k = 0; first_k < format.k; first_k += step) {
    const Patch patch{block.first_n, round_up(block.n, format.tile()), first_k, std::min(step, format.k - first_k)};
    unpack(format, in.weights, patch, unpacked);
    const dnnl::status status = dnnl::sgemm(
        'N', 'N', block.rows, block.n, patch.k, 1, in.x + block.first_row * format.k + first_k, format.k, unpacked,
        patch.n, std::exchange(started, true) ? 1 : 0, in.y + block.first_row * format.n + block.first_n, format.n);
    if (status != dnnl::status::success) return status;
  }
  return dnnl::status::success;
}

/// As many blocks as keep the threads equally busy. Cutting the rows repeats the decompression, so it comes last.
std::vector<Block> cut_into_blocks(const selector::WeightsProduct& product, std::int64_t threads) {
  const std::int64_t n = product.weights.n;
  const std::int64_t width = round_up(ceil_div(n, round_up(ceil_div(n, patch_n), threads)), product.weights.tile());
  const std::int64_t height = std::max(least_rows, ceil_div(product.rows, ceil_div(threads, ceil_div(n, width))));
  std::vector<Block> blocks;
  for (std::int64_t row = 0; row < product.rows; row += height) {
    for (std::int64_t first = 0; first < n; first += width)
      blocks.push_back({row, std::min(height, product.rows - row), first, std::min(width, n - first)});
  }
  return blocks;
}

}  // namespace

Call prepare(const selector::WeightsProduct& product, const Context& context) {
  if (auto call = product.narrows ? prepare_in_integers(product, context) : std::nullopt) return std::move(*call);
  const int threads = omp_get_max_threads();
  const ocl::Buffer* patches =
      context.reserve(0, sizeof(float) * patch_n * patch_k * static_cast<std::size_t>(threads));
  const auto work = [=, blocks = cut_into_blocks(product, threads)](std::span<void* const> at) {
    const auto floats = [&](std::size_t i) { return static_cast<float*>(at[i]); };
    const Operands in{floats(0), static_cast<std::byte*>(at[1]), floats(2), floats(3), floats(4)};
    std::atomic<dnnl::status> failure = dnnl::status::success;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (const Block& block : blocks) {
      const dnnl::status status =
          multiply(product.weights, in, block, floats(5) + omp_get_thread_num() * patch_n * patch_k);
      if (status != dnnl::status::success) failure = status;
    }
    if (failure != dnnl::status::success)
      fail("oneDNN could not multiply (status {})", static_cast<int>(failure.load()));
  };
  return [=](ocl::Queue& queue, Buffers buffers) {
    queue.on_host(std::array{buffers[0], buffers[1], buffers[2], buffers[3], buffers[4], patches}, 4, work);
  };
}

}  // namespace nibble::onednn
