// Multiplies by 4-bit weights in integers, of which x86 takes several times as many an instruction as of floats.
// oneDNN's integer products have no scales along K, so these are kernels of our own.
//
// x is rounded to 16 bits of fixed point, with a scale for each row's span of columns. A span's sums are exact, and are
// scaled into floats.
#include "graph/onednn/integer_product.hpp"

#include "base/arithmetic.hpp"
#include "graph/onednn/integer_method.hpp"

namespace nibble::onednn {
namespace {

using namespace integers;

const Method* best_method(const selector::WeightsFormat& format, const selector::DeviceCaps& device) {
  // AVX-512's floats are as fast as AVX2's integers.
  if (device.vector_width < 16) return by_avx2();
  // Each span's sums must leave the tile registers, which takes longer than a short span's products do on vectors.
  const Method* tiles = span_of(format) >= 32 ? by_amx() : nullptr;
  return tiles != nullptr ? tiles : by_avx512();
}

}  // namespace

std::optional<Call> prepare_in_integers(const selector::WeightsProduct& product, const Context& context) {
  // A block's rows of x should stay in the second-level cache for the next block.
  constexpr std::int64_t cached_bytes = 1 << 20;
  constexpr std::int64_t least_block_rows = 96;
  const Method* method = best_method(product.weights, context.runtime.caps());
  if (method == nullptr) return std::nullopt;
  const std::int64_t panels = ceil_div(product.rows, method->panel_rows);
  const std::int64_t most_panels =
      std::clamp(cached_bytes / (2 * product.weights.k), least_block_rows, method->most_block_rows) /
      method->panel_rows;
  const std::int64_t height = method->panel_rows * ceil_div(panels, ceil_div(panels, most_panels));
  const std::int64_t across = ceil_div(product.weights.n, method->width);
  const std::int64_t blocks = ceil_div(product.rows, height) * across;
  const auto elements = static_cast<std::size_t>(panels * method->panel_rows * product.weights.k);
  const ocl::Buffer* rounded = context.reserve(0, 2 * elements);
  const ocl::Buffer* factors = context.reserve(1, 4 * elements / static_cast<std::size_t>(span_of(product.weights)));
  const auto work = [=](std::span<void* const> at) {
    const auto floats = [&](std::size_t i) { return static_cast<float*>(at[i]); };
    const auto bytes = [&](std::size_t i) { return static_cast<std::byte*>(at[i]); };
    const Operands in{product.weights, product.rows, floats(0), bytes(1), floats(2),
                      floats(3),       floats(4),    bytes(5),  floats(6)};
#pragma omp parallel
    {
#pragma omp for schedule(static)
      for (std::int64_t panel = 0; panel < panels; ++panel) method->round(in, panel);
#pragma omp for schedule(dynamic)
      for (std::int64_t i = 0; i < blocks; ++i) {
        const std::int64_t first_row = i / across * height;
        method->multiply(in, {first_row, std::min(height, product.rows - first_row), i % across * method->width});
      }
    }
  };
  return [=](ocl::Queue& queue, Buffers buffers) {
    queue.on_host(std::array{buffers[0], buffers[1], buffers[2], buffers[3], buffers[4], rounded, factors}, 4, work);
  };
}

}  // namespace nibble::onednn
