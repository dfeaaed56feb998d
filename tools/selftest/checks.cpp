#include "tools/selftest/checks.hpp"

#include "tools/models/random.hpp"
#include "tools/references/recurrent_problems.hpp"
#include "tools/references/region_problem.hpp"
#include "tools/references/rotation_problem.hpp"
#include "tools/selftest/small_problems.hpp"

namespace nibble::bench {
namespace {

using namespace selector;
using enum DataType;

FullyConnected gate_up(const WeightsFormat& weights, std::int64_t rows) {
  return {weights, rows, Precision::automatic, {1e-5F}, {true, &operation("Silu"), true, true}};
}

Check product(const FullyConnected& fc, const std::string& name = {}) {
  return {
      name.empty() ? fmt::format("{} in {}, {} rows", fc.weights.key(), to_string(fc.weights.layout), fc.rows) : name,
      [=] { return fc_problem(fc); }};
}

Check attention(std::int64_t heads, std::int64_t kv_heads, DataType cache, int queries, std::int64_t past,
                bool sinks = false) {
  Attention attention{1, heads, kv_heads, 128, 128, {}, cache, 128};
  attention.causal = true;
  attention.sinks = sinks;
  attention.geometry.queries = queries;
  return {fmt::format("attention{}, {} after {} in {}", sinks ? " with sinks" : "", queries, past, to_string(cache)),
          [=] { return attention_problem(attention, past); }, cache_rounding_error(attention)};
}

Problem small_decoder() {
  Attention attention{1, 4, 2, 64, 64, {}, f16, 64};
  attention.causal = true;
  const WeightsFormat format{u4, 0, 0, 0, 128, f16, u8, 0, Layout::mma};
  RegionBuilder region({{1, 150}, {2, 40}});
  RegionBuilder::Value x = region.input(256);
  for (int layer = 0; layer < 2; ++layer)
    x = add_mlp_block(region, add_attention_block(region, x, attention, format), 384, format);
  return region.problem();
}

void add_language_checks(std::vector<Check>& checks, const DeviceCaps& device) {
  std::vector layouts{Layout::osv32};
  if (device.has_mma()) layouts.insert(layouts.begin(), Layout::mma);
  for (const Layout layout : layouts) {
    for (const std::int64_t rows : {1, 5, 70})
      checks.push_back(product(gate_up({u4, 150, 384, 0, 128, f16, u8, 0, layout}, rows)));
  }
  checks.push_back(attention(7, 1, f16, 1, 700));
  checks.push_back(attention(7, 1, f16, 37, 70));
  if (decoder_local_memory(device) > 0) checks.push_back({"two decoder layers", small_decoder});
  checks.push_back({"a draw under top-k and top-p", [] { return sample_problem(5003); }, 0});
  checks.push_back({"embedding", [] { return embedding_problem({u8, 50, 72, 0, 72, f16, u8}); }});
  checks.push_back({"RMSNorm", [] {
                      return rms_norm_problem({f32, f32, 3, 1024, 1e-6F, 0, RmsNorm::Residual::before});
                    }});
  checks.push_back({"rotation tables", [] { return rotation_problem({DataType::i64, 37, 11, 2, 1.35F}); }});
  checks.push_back({"routing", [] { return routing_problem({5, 37, 4, true}); }});
  checks.push_back({"combine", [] { return combine_problem({f32, 5, 8, 1032, 11, true}, true); }});
}

void add_recurrent_checks(std::vector<Check>& checks) {
  const std::vector<StepRun> runs{{1}, {21, true, {5}}, {1, false}};
  checks.push_back({"short convolution", [=] {
                      return short_convolution_problem({301, 4, 4, false, false, false, true}, runs);
                    }});
  checks.push_back({"delta rule", [=] { return delta_rule_problem({3, 128, 128, 0.09F, 1e-6F, 1e-6F}, runs); }});
  checks.push_back({"positions", [=] { return token_positions_problem(runs); }, 0});
}

void add_dense_checks(std::vector<Check>& checks) {
  const Window window{{9, 5, 3, 2, 1, 1, 1}, {17, 17, 3, 1, 1, 1, 1}};
  const Tensor data = models::Random(1).tensor(f32, {70001}, -1, 2);
  checks.insert(checks.end(),
                {{"convolution",
                  [=] {
                    return convolution_problem({2, 1, 16, 67, window, false, true, true, &operation("ReLU")});
                  }},
                 {"matmul",
                  [] {
                    return matmul_problem({f32, 67, 33, 45, {45, 1}, {1, 33}});
                  }},
                 {"pooling",
                  [=] {
                    return pool_problem({f32, Pool::Kind::mean, false, 3, window});
                  }},
                 {"LayerNorm",
                  [] {
                    return layer_norm_problem({5, 1036, 1e-3F, true, true});
                  }},
                 {"softmax", [] { return softmax_problem(3, 301); }},
                 {"floor division", [] { return floor_division_problem(300); }, 0},
                 {"sum of a row",
                  [=] {
                    return reduce_problem({Reduction::sum, f32, {1, 70001}, {false, true}}, data);
                  }},
                 {"top-k",
                  [=] {
                    return top_k_problem({true, f32, i64, 2, 700, 1, 9}, data);
                  },
                  0},
                 {"cumulative sum",
                  [] {
                    return cumulative_sum_problem({f32, 3, 41, 7, false, true});
                  }},
                 {"gather", [] { return gather_problem(11, 31, 7); }},
                 {"pick", [] { return pick_problem(11, 301); }},
                 {"scatter", [] { return scatter_problem(301); }},
                 {"transposition", [] { return transposition_problem(37, 45); }},
                 {"range", [] { return range_problem(301); }},
                 {"search", [] { return search_problem(97, 131); }}});
}

}  // namespace

std::vector<Check> selftest_checks(const DeviceCaps& device) {
  std::vector<Check> checks;
  add_language_checks(checks, device);
  add_recurrent_checks(checks);
  add_dense_checks(checks);
  // No other device has a kernel for this primitive.
  if (device.has_mma())
    checks.push_back({"attention without a cache", [] { return self_attention_problem(3, 37, 40); }});
  // These reach no further kernel, but the main ones in their other forms.
  checks.push_back(product({{i4, 97, 192, 0, 64, f16, {}, 8, Layout::osv16}, 1}));
  checks.push_back(product({{u8, 65, 160, 0, 160, f16, u8, 0, Layout::osv64}, 1}));
  checks.push_back(product({{u4, 130, 256, 0, 128, f16, u8, 0, Layout::osv64}, 27}));
  checks.push_back(product({{f16, 35, 96, 0, 96, {}, {}, 0, Layout::osv16}, 33}));
  checks.push_back(attention(4, 2, u8, 21, 40));
  checks.push_back(attention(7, 1, f16, 1, 700, true));
  checks.push_back(attention(7, 1, f16, 37, 70, true));
  for (const std::int64_t rows : {1, 70}) {
    FullyConnected mxfp4 = gate_up({f4e2m1, 150, 384, 0, 32, f16}, rows);
    mxfp4.epilogue.clamp = {1, 1.702F, 1};
    mxfp4.weights.layout = choose_layout({mxfp4}, {device});
    checks.push_back(product(mxfp4));
  }
  FullyConnected expert = gate_up({u4, 70, 256, 5, 128, f16, u8}, 1);
  expert.weights.layout = choose_layout({expert}, {device});
  checks.push_back({"products by expert", [=] { return expert_problem({expert, 150, 2}); }});
  return checks;
}

std::vector<Check> selftest_timings(const DeviceCaps& device) {
  std::vector<Check> timings;
  for (const auto& [name, n, k, rows] : {std::tuple{"qkv", 4608, 3584, 1},
                                         {"gate_up", 37888, 3584, 1},
                                         {"down", 3584, 18944, 1},
                                         {"qkv", 4608, 3584, 8},
                                         {"qkv", 4608, 3584, 512}}) {
    FullyConnected fc{{u4, n, k, 0, 128, f16, u8}, rows};
    fc.weights.layout = choose_layout({fc}, {device});
    timings.push_back(product(fc, fmt::format("{} {}x{}, {} rows", name, n, k, rows)));
  }
  timings.push_back(attention(28, 4, f16, 1, 4096));
  timings.push_back(attention(28, 4, f16, 512, 0));
  return timings;
}

}  // namespace nibble::bench
