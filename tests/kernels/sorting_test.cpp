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

}  // namespace
}  // namespace nibble::test
