#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using selector::Attention;

Attention cached(std::int64_t batch, std::int64_t heads, std::int64_t kv_heads, std::int64_t dim, DataType type) {
  Attention attention{batch, heads, kv_heads, dim, dim, {}, type, dim};
  attention.causal = true;
  return attention;
}

void expect_right(Attention attention, int queries, std::int64_t past, double magnitude = 1) {
  SCOPED_TRACE(fmt::format("{} queries after {}", queries, past));
  attention.geometry.queries = queries;
  expect_all_kernels_right(bench::attention_problem(attention, past, magnitude),
                           bench::cache_rounding_error(attention));
}

TEST(AttentionKernels, DecodeAtEveryKindOfLength) {
  for (const std::int64_t past : {0, 1, 15, 16, 127, 128, 700, 2500}) expect_right(cached(1, 7, 1, 64, f16), 1, past);
}

TEST(AttentionKernels, PrefillWithPaddingNormsSinksASoftCapAndAGate) {
  Attention attention = cached(2, 6, 2, 96, f16);
  attention.padding = true;
  attention.q_epsilon = attention.k_epsilon = attention.v_epsilon = 1e-6F;
  attention.sinks = true;
  attention.soft_cap = 1.5F;
  attention.gate_offset = 96;
  attention.rotary_dim = 32;
  for (const auto& [queries, past] : {std::pair{37, 0}, {2, 70}, {1, 3}, {1, 600}})
    expect_right(attention, queries, past);
}

TEST(AttentionKernels, SlidingWindow) {
  Attention attention = cached(1, 12, 1, 128, f16);
  attention.window = 19;
  for (const auto& [queries, past] : {std::pair{1, 5}, {1, 300}, {45, 10}}) expect_right(attention, queries, past);
}

TEST(AttentionKernels, F32CacheWithAnExplicitMaskAndOddHeads) {
  Attention attention = cached(3, 2, 2, 10, f32);
  attention.causal = false;
  attention.mask_type = f32;
  attention.value_dim = 6;
  for (const int queries : {1, 5}) expect_right(attention, queries, 66);
}

TEST(AttentionKernels, KeysAndValuesBeyondF16StayRight) {
  for (const int queries : {1, 9}) expect_right(cached(1, 7, 1, 64, f16), queries, 200, 1e9);
}

TEST(AttentionKernels, SequencesOfAnyLengthsShareAStep) {
  const auto expect_step_right = [](const Attention& attention, const std::vector<std::pair<int, std::int64_t>>& step) {
    expect_all_kernels_right(bench::ragged_attention_problem(attention, step), bench::cache_rounding_error(attention));
  };
  const Attention usual = cached(1, 7, 1, 64, f16);
  expect_step_right(usual, {{1, 0}, {1, 31}, {1, 32}, {1, 700}});
  expect_step_right(usual, {{1, 45}, {1, 130}, {2, 31}, {37, 0}, {5, 64}, {16, 3}});
  Attention windowed = cached(1, 12, 1, 128, f16);
  windowed.window = 19;
  windowed.page_group = 1;
  expect_step_right(windowed, {{1, 50}, {1, 300}, {45, 90}});
  // So many heads share their keys that no kernel splits them.
  expect_step_right(cached(1, 17, 1, 32, f32), {{1, 40}, {3, 0}});
}

TEST(AttentionKernels, PromptsThatLookAhead) {
  Attention attention = cached(1, 7, 1, 64, f16);
  attention.looks_ahead = true;
  for (const std::int64_t window : {0, 23}) {
    attention.window = window;
    expect_all_kernels_right(bench::ragged_attention_problem(attention, {{1, 45}, {19, 60}, {37, 11}, {5, 64}}),
                             bench::cache_rounding_error(attention));
  }
}

TEST(AttentionKernels, ManyDecodingSequencesOfUnequalLengths) {
  const Attention usual = cached(1, 7, 1, 64, f16);
  // More sequences than a warp has lanes, and than work-groups run at once.
  std::vector<std::pair<int, std::int64_t>> step;
  for (std::int64_t i = 0; i < 37; ++i) step.emplace_back(1, i == 33 ? 1500 : i * i % 97);
  expect_all_kernels_right(bench::ragged_attention_problem(usual, step), bench::cache_rounding_error(usual));
}

TEST(AttentionKernels, RowsWithAndWithoutScalesShareATile) {
  for (const double magnitude : {3e3, 3e-3}) {
    for (const int queries : {1, 9}) expect_right(cached(1, 7, 1, 64, f16), queries, 200, magnitude);
  }
}

TEST(AttentionKernels, U8Cache) {
  for (const std::int64_t dim : {64, 96}) {
    for (const auto& [queries, past] : {std::pair{1, 300}, {21, 40}})
      expect_right(cached(1, 4, 2, dim, u8), queries, past, dim == 64 ? 1 : 1e9);
  }
}

TEST(AttentionKernels, WithoutACache) {
  Attention attention{2, 3, 3, 20, 12};
  attention.geometry.keys = 131;
  attention.mask_type = boolean;
  attention.sinks = true;
  attention.soft_cap = 1.5F;
  for (const int queries : {1, 18}) expect_right(attention, queries, 0);
}

}  // namespace
}  // namespace nibble::test
