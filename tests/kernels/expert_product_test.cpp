#include <numeric>
#include <set>

#include "kernel_selector/experts/sorted_rows.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using selector::ExpertProduct;
using selector::FullyConnected;
using selector::WeightsFormat;
using enum selector::Layout;

/// As gpt-oss has it, with a limit that these sums reach.
FullyConnected gate_up(const WeightsFormat& weights) {
  const selector::GateClamp clamp{1, 1.702F, 1};
  return {weights, 1, Precision::automatic, {1e-5F}, {true, &selector::operation("Silu"), true, false, clamp}};
}

/// What sorted_rows.h says the table holds.
Integers table_of(const Integers& chosen, std::int64_t experts, std::int64_t tile_rows, std::int64_t tiles) {
  Integers table{0};
  std::vector<Integers> rows(experts);
  for (std::int64_t row = 0; row < std::ssize(chosen); ++row)
    rows[std::clamp<std::int64_t>(chosen[row], 0, experts - 1)].push_back(row);
  const auto add_tile = [&](std::int64_t expert, std::int64_t first) {
    table.insert(table.end(), {expert, std::ssize(rows[expert])});
    for (std::int64_t i = first; i < first + tile_rows; ++i)
      table.push_back(i < std::ssize(rows[expert]) ? rows[expert][i] : -1);
  };
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    for (std::int64_t first = 0; first < std::ssize(rows[expert]); first += tile_rows, ++table[0])
      add_tile(expert, first);
  }
  for (std::int64_t tile = table[0]; tile < tiles; ++tile) add_tile(experts - 1, std::ssize(chosen));
  return table;
}

void expect_sorted(std::int64_t experts, std::int64_t tile_rows, const std::vector<Integers>& routings) {
  for (const auto& runtime : device_views()) {
    ocl::Stream stream(runtime);
    for (const Integers& chosen : routings) {
      const ExpertProduct product{{{u4, 16, 16, experts}}, std::ssize(chosen), 1};
      const selector::Plan plan = selector::with_sorted_rows({}, product, runtime->caps(), tile_rows);
      const ocl::Buffer input = stream.upload(integers({product.rows}, chosen, i32));
      const Tensor table = filled({plan.scratch_bytes.at(0) / 4}, -7, i32);
      const ocl::Buffer scratch = stream.upload(table);
      ocl::Bindings bindings{std::vector<const ocl::Buffer*>(FullyConnected::inputs, &input), {}, {&scratch}};
      stream.bind(plan.launches().at(0), bindings).enqueue(stream.queue());
      stream.download(scratch, table);
      EXPECT_EQ(table.to_integers(), table_of(chosen, experts, tile_rows, most_tiles(product, tile_rows)))
          << product.rows << " rows on " << to_json(runtime->caps());
    }
  }
}

Integers random_routing(std::int64_t rows, double least, double most) {
  return Random(rows).tensor(i32, {rows}, least, most).to_integers();
}

TEST(SmallKernels, ExpertSort) { expect_sorted(5, 4, {{4, 0, 4, 2, 4, 4, 9, -3, 2}, random_routing(300, 1, 3)}); }

TEST(ExpertKernels, TheSortIsStableAndFitsItsTable) {
  // The last makes the most tiles that so many rows can: each expert has one row in its last tile.
  Integers worst(300);
  std::iota(worst.begin(), worst.end(), 0);
  worst.resize(300 + 5 * 8, 17);
  expect_sorted(300, 8, {{299}, Integers(1000, 0), Integers(1001, 299), random_routing(5003, -5, 305), worst});
}

/// Even, all on one expert, on the two outer ones and beyond them, and with few rows for most experts.
std::vector<Integers> routings(const ExpertProduct& product) {
  const std::int64_t experts = product.each.weights.experts;
  Integers outer = random_routing(product.rows, 0, 1);
  for (std::int64_t& expert : outer) expert = expert == 0 ? -2 : experts;
  Integers skewed(product.rows, 2);
  std::iota(skewed.end() - experts, skewed.end(), 0);
  return {random_routing(product.rows, 0, static_cast<double>(experts - 1)), Integers(product.rows, 1), outer, skewed};
}

bench::Problem routed_as(const ExpertProduct& product, const Integers& chosen) {
  const bench::Problem problem = bench::expert_problem(product);
  Tensor experts = problem.inputs[FullyConnected::experts_input];
  std::ranges::copy(chosen, experts.data<std::int32_t>());
  return problem;
}

/// A step's padding holds stale values and is routed by them, so it must not reach the bits of the other rows.
void expect_right_for_any_routing(const ExpertProduct& product, ocl::Stream& stream, const selector::Plan& plan,
                                  double tolerance) {
  for (const Integers& chosen : routings(product)) {
    bench::Rig rig(stream, routed_as(product, chosen));
    EXPECT_LE(rig.error(plan), tolerance) << "with a first row for expert " << chosen[0];
  }
  Integers chosen = routings(product)[0];
  Floats before = bench::Rig(stream, routed_as(product, chosen)).run(plan)[0].to_floats();
  const std::int64_t kept = product.rows / product.routed / 2;
  std::fill(chosen.begin() + kept * product.routed, chosen.end(), 0);
  const bench::Problem padded = routed_as(product, chosen);
  Tensor x = padded.inputs[FullyConnected::x_input];
  std::fill(x.data<float>() + kept * product.each.weights.k, x.data<float>() + x.get_size(), NAN);
  Floats after = bench::Rig(stream, padded).run(plan)[0].to_floats();
  before.resize(before.size() / product.rows * kept * product.routed);
  after.resize(before.size());
  EXPECT_EQ(after, before);
}

TEST(ExpertKernels, GroupedProductsAreRightForAnyRouting) {
  std::set<std::string_view> done;
  for (const auto& runtime : device_views()) {
    if (runtime->caps().ptx_emulated) continue;
    ocl::Stream stream(runtime);
    for (const selector::Layout layout : {osv32, mma}) {
      const ExpertProduct product{gate_up({u4, 70, 192, 5, 96, f16, u8, 0, layout}), 150, 2, 2};
      for (const selector::Candidate& candidate : selector::select(product, {runtime->caps()}).candidates) {
        if (!candidate.verdict) continue;
        const selector::Plan plan = candidate.plan(candidate.variants().front());
        if (plan.items.size() == 1 || !done.insert(candidate.kernel).second) continue;
        SCOPED_TRACE(candidate.kernel);
        expect_right_for_any_routing(product, stream, plan, candidate.tolerance);
      }
    }
  }
  EXPECT_THAT(done, testing::IsSupersetOf({"fc_tiled", "fc_few_rows_portable"}));
  EXPECT_EQ(done.contains("fc_tiled_wgmma"), device_views()[0]->caps().wgmma);
}

TEST(ExpertKernels, RowsInOrderAreGroupedToo) {
  const auto runtime = device_views()[0];
  ocl::Stream stream(runtime);
  bench::Rig rig(stream, bench::expert_problem({{{u8, 10, 32, 3, 32, f16, u8, 0, osv16}, 1}, 3 * 67}));
  const selector::Selection selection = rig.problem().select({runtime->caps(), {"fc_tiled"}});
  EXPECT_LE(rig.error(selection.plan()), selection.winner().tolerance);
}

TEST(ExpertKernels, RowsAreSortedWhereTheyShareMatrices) {
  const auto winner = [](const selector::DeviceCaps& device, std::int64_t tokens) {
    FullyConnected fc = gate_up({u4, 1536, 2048, 128, 128, f16, u8});
    fc.weights.layout = selector::choose_layout({fc}, {device});
    return selector::select(ExpertProduct{fc, 8 * tokens, 8, 8}, {device}).winner().kernel;
  };
  const selector::DeviceCaps hopper = described("nvidia-h200");
  EXPECT_EQ(winner(hopper, 1), "fc_gemv_mma");
  EXPECT_EQ(winner(hopper, 512), "fc_tiled_wgmma");
  EXPECT_EQ(winner(with_overrides(hopper, R"({"wgmma": false})"), 512), "fc_tiled_mma");
  EXPECT_EQ(winner(with_overrides(hopper, R"({"ptx": 0})"), 1), "fc_gemv_portable");
  EXPECT_EQ(winner(with_overrides(hopper, R"({"ptx": 0})"), 512), "fc_tiled");
  EXPECT_EQ(winner(described("intel-iris-xe"), 1), "fc_gemv_subgroups");
  EXPECT_EQ(winner(described("intel-iris-xe"), 512), "fc_tiled_subgroups");
}

}  // namespace
}  // namespace nibble::test
