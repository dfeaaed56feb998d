#include "tools/bench/attention_cases.hpp"

namespace nibble::bench {

std::vector<KernelCase> attention_cases(const Options& options) {
  const DataType type =
      options.kv_cache_type.value_or(options.precision == Precision::f32 ? DataType::f32 : DataType::f16);
  const auto shaped = [&](std::int64_t heads, std::int64_t kv_heads, std::int64_t dim) {
    selector::Attention attention{1, heads, kv_heads, dim, dim, {}, type, dim};
    attention.causal = true;
    return attention;
  };
  const selector::Attention qwen2 = shaped(28, 4, 128);
  const std::optional<double> allowed = cache_rounding_error(qwen2);
  std::vector<KernelCase> cases;

  const auto add_one = [&](const std::string& family, selector::Attention attention, int queries, int past) {
    attention.geometry.queries = queries;
    cases.push_back({family,
                     fmt::format("{}_after_{}", queries, past),
                     [=] { return attention_problem(attention, past); },
                     {},
                     allowed});
  };
  for (const int past : {512, 4096, 32768}) add_one("attention", qwen2, 1, past);
  for (const int queries : {16, 512}) {
    for (const int past : {0, 4096, 32768}) add_one("attention", qwen2, queries, past);
  }
  add_one("attention", qwen2, 4096, 0);
  add_one("attention_32_on_8_by_64", shaped(32, 8, 64), 512, 4096);
  add_one("attention_16_on_8_by_256", shaped(16, 8, 256), 512, 4096);

  // All but the last sequence have a context of 600.
  for (const auto& [count, longest] : {std::pair{8, 600}, {32, 600}, {128, 600}, {32, 32768}, {128, 32768}}) {
    std::vector<std::pair<int, std::int64_t>> step(static_cast<std::size_t>(count - 1), {1, 600});
    step.back().second = longest;
    cases.push_back({"attention_decoding",
                     fmt::format("{}_up_to_{}", count, longest),
                     [=] { return ragged_attention_problem(qwen2, step); },
                     {},
                     allowed});
  }
  return cases;
}

}  // namespace nibble::bench
