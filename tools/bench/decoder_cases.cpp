#include "tools/bench/decoder_cases.hpp"

#include "tools/references/region_problem.hpp"

namespace nibble::bench {
namespace {

using enum DataType;
using selector::WeightsFormat;

constexpr int layers = 4;
constexpr std::int64_t context_length = 512;

struct Layer {
  std::int64_t hidden, intermediate, heads, kv_heads, head_dim;
  /// Of which a token takes eight.
  std::int64_t experts = 0;
};

WeightsFormat format_of(DataType type, std::int64_t group) {
  WeightsFormat format{type, 0, 0, 0, group, f16, u8};
  format.layout = selector::Layout::mma;
  return format;
}

Problem problem_of(const Layer& layer, const WeightsFormat& format, int sequences, int rows) {
  RegionBuilder region(std::vector(static_cast<std::size_t>(sequences), std::pair(rows, context_length)));
  selector::Attention attention{1,  layer.heads, layer.kv_heads, layer.head_dim, layer.head_dim,
                                {}, f16,         layer.head_dim};
  attention.causal = true;
  WeightsFormat experts = format;
  experts.experts = layer.experts;
  RegionBuilder::Value x = region.input(layer.hidden);
  for (int i = 0; i < layers; ++i) {
    x = add_attention_block(region, x, attention, format);
    x = layer.experts > 0 ? add_mixture_block(region, x, 8, layer.intermediate, format_of(u8, 0), experts)
                          : add_mlp_block(region, x, layer.intermediate, format);
  }
  return region.problem();
}

}  // namespace

std::vector<KernelCase> decoder_cases(const selector::Context& context, const Options& options) {
  std::vector<KernelCase> cases;
  if (options.precision == Precision::f32 || decoder_local_memory(context.device) == 0 || context.device.ptx_emulated)
    return cases;
  const auto add = [&](const std::string& name, const Layer& layer, const WeightsFormat& format, int sequences = 1,
                       int rows = 1) {
    cases.push_back({"decoder_4_layers", name, [=] { return problem_of(layer, format, sequences, rows); }});
  };
  const Layer qwen2_7b{3584, 18944, 28, 4, 128};
  const Layer llama_8b{4096, 14336, 32, 8, 128};
  const WeightsFormat usual = format_of(u4, 128);
  add("qwen2_7b", qwen2_7b, usual);
  add("qwen2_7b_4_rows", qwen2_7b, usual, 1, 4);
  add("qwen2_7b_8_sequences", qwen2_7b, usual, 8);
  add("llama_8b_groups_of_32", llama_8b, format_of(u4, 32));
  add("llama_8b_int8", llama_8b, format_of(u8, 0));
  add("llama_1b", {2048, 8192, 32, 8, 64}, usual);
  add("qwen3_30b_a3b", {2048, 768, 32, 4, 128, 128}, usual);
  return cases;
}

}  // namespace nibble::bench
