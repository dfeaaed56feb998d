#include "tools/bench/kernel_cases.hpp"

#include <algorithm>

#include "tools/bench/attention_cases.hpp"
#include "tools/bench/decoder_cases.hpp"
#include "tools/models/random.hpp"

namespace nibble::bench {
namespace {

using namespace selector;
using enum DataType;

/// The matrices of Qwen2-7B.
struct Layer {
  std::string_view name;
  std::int64_t n, k;
};
constexpr std::array<Layer, 5> layers{{{"qkv", 4608, 3584},
                                       {"o", 3584, 3584},
                                       {"gate_up", 37888, 3584},
                                       {"down", 3584, 18944},
                                       {"lm_head", 152064, 3584}}};

void add_products(std::vector<KernelCase>& cases, const Context& context, const Options& options) {
  // A forced kernel need only serve the cases that are run.
  Context unforced = context;
  unforced.forced.clear();
  const auto add = [&](const std::string& family, const std::string& name, FullyConnected fc,
                       std::optional<Layout> layout = {}, bool tiled = false) {
    if (!layout && !options.force_layout.empty()) layout = parse_layout(options.force_layout);
    fc.weights.layout = layout ? *layout : choose_layout({fc}, context);
    FullyConnected prefill = fc;
    prefill.rows = 512;
    cases.push_back({family, name, [fc] { return fc_problem(fc); },
                     tiled ? std::string(select(prefill, unforced).winner().kernel) : ""});
  };
  for (const Layer& layer : layers) {
    const std::string name(layer.name);
    const FullyConnected bare{{u4, layer.n, layer.k, 0, 128, f16, u8}, 1, *options.precision};
    add("gemv", name, bare);
    add("tiled_at_one_row", name, bare, {}, true);
    for (const Layout layout : {Layout::osv16, Layout::osv32, Layout::osv64}) {
      add(fmt::format("gemv_{}", to_string(layout)), name, bare, layout);
      add(fmt::format("tiled_at_one_row_{}", to_string(layout)), name, bare, layout, true);
    }
    FullyConnected fc = bare;
    fc.rows = 4;
    add("four_rows", name, fc);

    fc = bare;
    if (name == "lm_head") fc.weights = {u8, layer.n, layer.k, 0, layer.k, f16, u8};
    if (name == "lm_head") add("gemv", "lm_head_int8", fc);
    fc.epilogue.gated = name == "gate_up";
    fc.epilogue.activation = fc.epilogue.gated ? &operation("Silu") : nullptr;
    if (fc.epilogue.gated) add("gemv", "gate_up_swiglu", fc);
    fc.epilogue.bias = name == "qkv";
    fc.epilogue.residual = name == "o" || name == "down";
    if (!fc.epilogue.residual) fc.prologue.norm_epsilon = 1e-6F;
    add("as_in_a_token", name, fc);
    // The head is timed as int4 here, as Marlin's is. It never sees a whole prompt.
    fc.weights = bare.weights;
    for (const std::int64_t rows : {8, 16, 32, 64, 128, 512, 4096}) {
      fc.rows = rows;
      const bool is_prefill = rows >= 512;
      if (!is_prefill || name != "lm_head") add(fmt::format("{}_{}", is_prefill ? "prefill" : "batch", rows), name, fc);
    }
  }
}

/// Qwen3-30B-A3B's, of which each token takes 8 of 128 at random.
void add_experts(std::vector<KernelCase>& cases, const Context& context, const Options& options) {
  constexpr std::int64_t experts = 128;
  constexpr std::int64_t top_k = 8;
  for (const Layer& layer : {Layer{"gate_up", 1536, 2048}, Layer{"down", 2048, 768}}) {
    FullyConnected fc{{u4, layer.n, layer.k, experts, 128, f16, u8}, 1, *options.precision};
    fc.epilogue.gated = layer.name == "gate_up";
    if (fc.epilogue.gated) fc.epilogue.activation = &operation("Silu"), fc.prologue.norm_epsilon = 1e-6F;
    fc.weights.layout =
        options.force_layout.empty() ? choose_layout({fc}, context) : parse_layout(options.force_layout);
    for (const std::int64_t tokens : {1, 8, 32, 128, 512, 4096}) {
      const ExpertProduct product{fc, tokens * top_k, fc.epilogue.gated ? top_k : 1, top_k};
      cases.push_back(
          {fmt::format("experts_{}", tokens), std::string(layer.name), [=] { return expert_problem(product); }});
    }
  }
}

void add_rows(std::vector<KernelCase>& cases) {
  for (const std::int64_t rows : {1, 16384}) {
    const RmsNorm norm{f16, f16, rows, 4096, 1e-6F, 0, RmsNorm::Residual::before};
    cases.push_back({"add_rms_norm", fmt::format("{}x4096", rows), [=] { return rms_norm_problem(norm); }, {}, 4e-4});
  }
  for (const std::int64_t tokens : {1, 128, 768}) {
    for (const std::int64_t experts : {64, 0}) {
      const ExpertCombine combine{bf16, tokens, 8, 7168, experts, experts > 0};
      cases.push_back({experts > 0 ? "combine_by_expert" : "combine",
                       fmt::format("{}x8x7168", tokens),
                       [=] { return combine_problem(combine, false); },
                       {},
                       3e-3});
    }
  }
}

void add_reductions(std::vector<KernelCase>& cases) {
  const auto shared = std::make_shared<Tensor>();
  const auto data = [shared] { return *shared ? *shared : *shared = models::Random(9).tensor(f32, {1 << 28}, -1, 2); };
  const auto add = [&](const std::string& family, const std::string& name, const Reduce& reduce,
                       const std::string& forced = {}) {
    cases.push_back({family, name, [=] { return reduce_problem(reduce, data()); }, forced, 1e-4});
  };
  for (const auto& [name, reduction] : {std::pair{"sum", Reduction::sum}, {"argmax", Reduction::argmax}}) {
    add("reduce", fmt::format("{}_2^28", name), {reduction, f32, {1 << 28}, {true}});
    add("reduce", fmt::format("{}_16384^2_axis0", name), {reduction, f32, {16384, 16384}, {true, false}});
    add("reduce", fmt::format("{}_16384^2_axis1", name), {reduction, f32, {16384, 16384}, {false, true}});
  }
  add("reduce", "argmax_152064", {Reduction::argmax, f32, {152064}, {true}});
  cases.push_back({"reduce", "top_50_of_152064", [=] {
                     return top_k_problem({true, f32, i64, 1, 152064, 1, 50}, data());
                   }});
  using Sizes = std::array<std::int64_t, 3>;
  for (const auto& [rows, size, k] : {Sizes{1, 152064, 5},
                                      {1, 152064, 256},
                                      {1, 152064, 1024},
                                      {1, 152064, 152064},
                                      {32, 152064, 50},
                                      {1, 1 << 20, 100},
                                      {1, 1000, 5},
                                      {4096, 1000, 5},
                                      {1, 128, 8},
                                      {4096, 128, 8},
                                      {4096, 64, 8},
                                      {4096, 512, 8}}) {
    const TopK top{true, f32, i64, rows, size, 1, k};
    cases.push_back({"top_k", fmt::format("{}_of_{}x{}", k, rows, size), [=] { return top_k_problem(top, data()); }});
  }
  for (int power = 20; power <= 28; power += 2) {
    const Reduce sum{Reduction::sum, f32, {1 << power}, {true}};
    add("sum_sweep", fmt::format("2^{}", power), sum);
    add("sum_sweep_one_lane", fmt::format("2^{}", power), sum, "reduce_ref");
  }
}

}  // namespace

std::vector<KernelCase> kernel_cases(const Context& context, const Options& options) {
  std::vector<KernelCase> cases;
  add_products(cases, context, options);
  std::ranges::move(attention_cases(options), std::back_inserter(cases));
  add_experts(cases, context, options);
  std::ranges::move(decoder_cases(context, options), std::back_inserter(cases));
  add_rows(cases);
  add_reductions(cases);
  std::vector<std::string> families;
  for (const KernelCase& entry : cases) families.push_back(entry.family);
  std::ranges::stable_sort(
      cases, {}, [&](const KernelCase& entry) { return std::ranges::find(families, entry.family) - families.begin(); });
  return cases;
}

}  // namespace nibble::bench
