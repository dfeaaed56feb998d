#include "kernel_selector/search_sorted/search_sorted.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

/// Three lists of `size` bounds with repeats, and `count` values for each.
bench::Problem search_problem(DataType bound_type, DataType value_type, bool counts_equal, std::int64_t size,
                              std::int64_t count) {
  Floats sorted = Random(1).tensor(i32, {3, size}, 0, 40).to_floats();
  for (std::int64_t list = 0; list < 3; ++list)
    std::sort(sorted.begin() + list * size, sorted.begin() + (list + 1) * size);
  const Floats values = Random(2).tensor(i32, {3, count}, -5, 45).to_floats();
  Floats expected;
  for (std::int64_t i = 0; i < 3 * count; ++i) {
    const auto list = sorted.begin() + i / count * size;
    const double value = values[static_cast<std::size_t>(i)];
    expected.push_back(
        std::count_if(list, list + size, [&](double bound) { return counts_equal ? bound <= value : bound < value; }));
  }
  const selector::SearchSorted search{bound_type,   value_type, i32,
                                      counts_equal, size,       {{3, count}, {{0, {size, 0}}, {0, {count, 1}}}}};
  bench::Problem problem{[=](const selector::Context& context) { return selector::select(search, context); }};
  problem.inputs = {floats({3, size}, sorted, bound_type), floats({3, count}, values, value_type)};
  problem.outputs = {{i32, {3, count}}};
  problem.error = [=](const std::vector<Tensor>& out) { return out[0].to_floats() == expected ? 0.0 : 1.0; };
  return problem;
}

TEST(SearchSortedKernels, MatchCounting) {
  for (const std::int64_t size : {1, 2, 97}) expect_all_kernels_right(search_problem(f32, i32, false, size, 131));
  expect_all_kernels_right(search_problem(u64, i8, true, 33, 131));
}

TEST(SmallKernels, Searches) { expect_all_kernels_right(search_problem(i32, i32, true, 7, 9)); }

void expect_tiles_right(const selector::TopK& top, const Tensor& data) {
  ocl::Stream stream(device_views().front());
  bench::Rig rig(stream, bench::top_k_problem(top, data));
  EXPECT_EQ(rig.error(rig.problem().select({stream.runtime().caps(), {"top_k_tiles"}}).plan()), 0)
      << top.k << " of " << top.size << " " << to_string(top.type);
}

TEST(TopKKernels, SortLongLinesStably) {
  Tensor data = floats({7000}, Random(8).tensor(i32, {7000}, -90, 90).to_floats());
  for (const std::size_t at : {0, 700, 1024}) data.set_float(at, NAN);
  for (const selector::TopK& top : {selector::TopK{true, f32, i64, 1, 1025, 1, 1025},
                                    {true, f32, i64, 2, 1100, 3, 300},
                                    {true, f32, i64, 2, 1, 2, 1},
                                    {false, f32, i32, 2, 901, 2, 613, true}}) {
    expect_all_kernels_right(bench::top_k_problem(top, data));
  }
}

TEST(TopKKernels, CutTilesDownUntilOneIsLeft) {
  Tensor data = Random(9).tensor(f32, {30000});
  for (std::size_t i = 0; i < 30000; i += 7) data.set_float(i, std::array{0.0, -0.0, 1.0, -1.0}[i % 4]);
  for (const std::size_t at : {4095, 4096, 29000}) data.set_float(at, at == 4096 ? -NAN : NAN);
  data.set_float(9, INFINITY);
  data.set_float(10, -INFINITY);
  for (const std::int64_t k : {50, 2000, 3000, 20000})
    expect_tiles_right({k != 2000, f32, i64, 1, 29001, 1, k, k == 3000}, data);
  expect_tiles_right({true, f32, i64, 2, 4097, 3, 7}, data);
  // The best elements all fall to the same few work-items, so that the bound lets many through.
  for (std::size_t i = 0; i < 30000; ++i) data.set_float(i, -static_cast<double>(i % 256));
  expect_tiles_right({true, f32, i64, 1, 8192, 1, 200}, data);
}

TEST(TopKKernels, OrderEveryTypeOfElement) {
  for (const DataType type : {f16, bf16, i8, u8, i32, u32}) {
    const Tensor data = is_floating(type) ? Random(3).tensor(type, {900}, -9, 9) : Random(3).codes(type, {900});
    expect_tiles_right({bit_width(type) != 32, type, i32, 3, 300, 1, 40}, data);
  }
}

}  // namespace
}  // namespace nibble::test
