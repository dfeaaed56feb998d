#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

fs::path fc_model(const Tensor& codes, const Tensor& zeros, const Tensor& scales, const Shape& shape,
                  bool transposed = true) {
  return write_model([&](IrBuilder& ir) {
    const Port x = ir.parameter("x", f32, fmt::format("?,{}", shape[transposed ? 1 : 0]));
    return std::vector{ir.named(product(ir, x, decompress(ir, codes, zeros, scales, shape), transposed), "fc")};
  });
}

struct Spelling {
  std::string name;
  DataType type;
  Shape codes, scales;
  std::optional<Shape> zeros;
  Shape shape;
  bool transposed = true;
};

class CompressedWeights : public testing::TestWithParam<Spelling> {};

TEST_P(CompressedWeights, StayCompressedAndGiveTheRightProduct) {
  const Spelling& s = GetParam();
  Random random(1);
  const Tensor codes = random.codes(s.type, s.codes);
  const Tensor scales = random.tensor(s.type == i8 ? f32 : s.type == f4e2m1 ? f8e8m0 : f16, s.scales, 0.01, 0.03);
  const Tensor zeros = s.zeros ? random.tensor(s.type, *s.zeros, 1, 7) : Tensor{};
  const auto [n, k] = s.transposed ? std::pair(s.shape[0], s.shape[1]) : std::pair(s.shape[1], s.shape[0]);
  const Tensor x = random.tensor(f32, {1, k});

  const auto entry = [&](const Tensor& table, std::int64_t index) {
    std::int64_t at = 0;
    std::int64_t stride = 1;
    for (std::size_t back = 1; back <= table.get_shape().size();
         index /= s.codes.end()[-back], stride *= table.get_shape().end()[-back], ++back) {
      at += index % s.codes.end()[-back] % table.get_shape().end()[-back] * stride;
    }
    return table.get_float(at);
  };
  Floats expected(n);
  for (std::int64_t i = 0; i < n * k; ++i) {
    expected[s.transposed ? i / k : i % n] += x.get_float(s.transposed ? i % k : i / n) *
                                              (codes.get_float(i) - (zeros ? entry(zeros, i) : 0)) * entry(scales, i);
  }
  const fs::path path = fc_model(codes, zeros, scales, s.shape, s.transposed);
  EXPECT_LE(relative_error(infer(path, {x}), floats({1, n}, expected)), 1e-3);
  EXPECT_LE(relative_error(infer(path, {x}, unfused()), floats({1, n}, expected)), 1e-5);
  EXPECT_THAT(Core().explain(path, "", unfused()).nodes.at(0).details,
              testing::StartsWith(std::string(to_string(s.type))));
}

INSTANTIATE_TEST_SUITE_P(
    , CompressedWeights,
    testing::Values(Spelling{"u4_grouped", u4, {33, 3, 48}, {33, 3, 1}, Shape{33, 3, 1}, {33, 144}},
                    Spelling{"i4_symmetric", i4, {7, 2, 32}, {7, 2, 1}, {}, {7, 64}},
                    Spelling{"mxfp4", f4e2m1, {7, 2, 32}, {7, 2, 1}, {}, {7, 64}},
                    Spelling{"u4_odd_rows", u4, {3, 3}, {3, 1}, Shape{}, {3, 3}},
                    Spelling{"i4_zero_by_channel", i4, {5, 4, 16}, {5, 4, 1}, Shape{5, 1, 1}, {5, 64}},
                    Spelling{"u8_by_channel", u8, {32001, 16}, {32001, 1}, Shape{32001, 1}, {32001, 16}},
                    Spelling{"i8_one_scale", i8, {9, 20}, {}, Shape{1}, {9, 20}},
                    Spelling{"u4_by_columns", u4, {2, 16, 5}, {2, 1, 5}, Shape{2, 1, 5}, {32, 5}, false}),
    [](const auto& entry) { return entry.param.name; });

TEST(Weights, Mxfp4HasItsSixteenValuesAndScalesOfAnySize) {
  std::array<std::uint8_t, 8> bytes{0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
  EXPECT_THAT(Tensor(f4e2m1, {16}, bytes.data()).to_floats(),
              ElementsAre(0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6));
  EXPECT_THAT(floats({5}, {0.25, 0.75, 2.6, -5, 100}, f4e2m1).to_floats(), ElementsAre(0, 1, 3, -4, 6));
  std::array<std::uint8_t, 4> eights{0x01, 0x08, 0xb9, 0x7e};
  EXPECT_THAT(Tensor(f8e4m3, {4}, eights.data()).to_floats(), ElementsAre(0x1p-9, 0x1p-6, -1.125, 448));
  EXPECT_THAT(floats({4}, {0x1p-10, 1.97, -0.004, 1e9}, f8e4m3).to_floats(), ElementsAre(0, 2, -0x1p-8, 448));
  EXPECT_EQ(floats({1}, {0x1p-3}, f8e8m0).data<std::uint8_t>()[0], 124);
  // f16 holds the first two, the ends of its range.
  for (const Floats& scales : {Floats{0x1p-24, 0x1p15}, {0x1p-25, 0x1p16}}) {
    const fs::path path = fc_model(filled({2, 32}, -1.5, f4e2m1), {}, floats({2, 1}, scales, f8e8m0), {2, 32});
    EXPECT_THAT(infer(path, {filled({1, 32}, 1)}).to_floats(), ElementsAre(-48 * scales[0], -48 * scales[1]));
    EXPECT_THAT(Core().explain(path).nodes.at(0).details, HasSubstr(scales[1] == 0x1p15 ? "scales=f16" : "scales=f32"));
  }
}

TEST(Weights, NoneAreExpandedWithoutAWarning) {
  // Too many for constant folding, so that the device expands them.
  const Shape shape{4100, 4096};
  const Tensor codes = Random(1).codes(f4e2m1, shape);
  const fs::path path = write_model([&](IrBuilder& ir) {
    const Port table = ir.op("Abs", {ir.convert(ir.named(ir.constant(codes), "table"), f32)});
    return std::vector{ir.op("Gather", {table, ir.parameter("ids", i32, "1"), ir.scalar(0, i64)})};
  });
  const std::string named = "'table' (f4e2m1 [4100,4096]) from 8.4 MB to 67.2 MB";
  testing::internal::CaptureStderr();
  const Floats row = infer(path, {integers({1}, {4099}, i32)}).to_floats();
  EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("compressed weights are expanded to f32: " + named));
  for (std::size_t i = 0; i < 64; ++i) EXPECT_EQ(row[i], std::abs(codes.get_float(4099 * 4096 + i)));
  EXPECT_THAT(Core().explain(path).summary.slow_paths,
              testing::Contains(testing::Field(&SlowPath::what, HasSubstr(named))));

  testing::internal::CaptureStderr();
  Core().compile_model(fc_model(Random(1).codes(u4, {300, 2, 32}), Random(2).codes(u4, {300, 2, 1}),
                                filled({300, 2, 1}, 1, f16), {300, 64}));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
}

TEST(Weights, TheTailOfKCounts) {
  for (const std::int64_t k : {63, 130}) {
    Tensor x = filled({1, k}, 1);
    x.set_float(k - 1, 100);
    EXPECT_THAT(infer(fc_model(filled({1, k}, 1, u4), {}, filled({1, 1}, 1, f16), {1, k}), {x}).to_floats(),
                ElementsAre(k + 99));
  }
}

TEST(Weights, AScalarZeroPointAndAnOddGroup) {
  const fs::path path =
      fc_model(filled({1, 2, 96}, 9, u4), filled({}, 8, u4), floats({1, 2, 1}, {1, 2}, f16), {1, 192});
  EXPECT_THAT(infer(path, {filled({1, 192}, 1)}).to_floats(), ElementsAre(288));
  EXPECT_EQ(infer(path, {Tensor(f32, {0, 192})}).get_shape(), (Shape{0, 1}));
}

TEST(Weights, NothingOverflowsBeforeScaling) {
  const fs::path path = fc_model(filled({1, 128}, 7, i4), {}, filled({1, 1}, 1.0 / 1024, f16), {1, 128});
  for (const std::int64_t rows : {1, 40})
    EXPECT_THAT(infer(path, {filled({rows, 128}, 1024)}).to_floats(), testing::Each(896));
  const fs::path large = fc_model(filled({1, 128}, 7, i4), {}, filled({1, 1}, 32768, f16), {1, 128});
  for (const std::int64_t rows : {1, 40})
    EXPECT_THAT(infer(large, {filled({rows, 128}, 1)}).to_floats(), testing::Each(896 * 32768));
}

TEST(Weights, NodesThatDifferOnlyInTheZeroPointGetTheirOwnKernels) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port x = ir.parameter("x", f32, "1,32");
    const auto with = [&](double zero) {
      return product(ir, x,
                     decompress(ir, filled({1, 32}, 9, u4), filled({}, zero, u4), filled({1, 1}, 1, f16), {1, 32}));
    };
    return std::vector{ir.op("Concat", {with(8), with(7)}, {{"axis", "1"}})};
  });
  EXPECT_THAT(infer(path, {filled({1, 32}, 1)}).to_floats(), ElementsAre(32, 64));
}

TEST(Weights, AnEmbeddingReadsEveryLayout) {
  const Tensor codes = Random(1).codes(u4, {70, 2, 5});
  const fs::path path = write_model([&](IrBuilder& ir) {
    return std::vector{
        ir.op("Gather", {decompress(ir, codes, filled({}, 3, u4), filled({70, 2, 1}, 0.5, f16), {70, 10}),
                         ir.parameter("ids", i64, "?"), ir.scalar(0, i64)})};
  });
  Floats expected(30);
  for (std::size_t i = 0; i < 10; ++i)
    expected[i] = (codes.get_float(690 + i) - 3) / 2, expected[20 + i] = (codes.get_float(170 + i) - 3) / 2;
  for (const selector::Layout layout : selector::all_layouts) {
    Options options;
    options.force_layout = to_string(layout);
    EXPECT_EQ(infer(path, {integers({3}, {-1, 70, 17})}, options).to_floats(), expected) << options.force_layout;
  }
}

TEST(Weights, RowsBeyondTwoToTheThirtyOneElementsAreGathered) {
  constexpr std::int64_t rows = 262144;
  constexpr std::int64_t width = 8960;
  for (const auto& [type, row] : {std::pair{u4, std::int64_t{239674}}, {u8, rows - 1}}) {
    if (std::cmp_less(device_views()[0]->caps().max_allocation, byte_size(type, {rows + 64, width + 64})))
      GTEST_SKIP() << "SKIPPED: the device cannot hold the table in one buffer";
    const Tensor codes = Random(1).codes(type, {1, width});
    // The file is one hole but for that row.
    const fs::path folder = write_model([&, type = type](IrBuilder& ir) {
      const Port axis = ir.scalar(0, i64);
      const Port table = ir.op("Const", {},
                               {{"element_type", std::string(to_string(type))},
                                {"shape", fmt::format("{},{}", rows, width)},
                                {"offset", "8"},
                                {"size", std::to_string(byte_size(type, {rows, width}))}});
      return std::vector{ir.op("Gather", {ir.convert(table, f32), ir.parameter("ids", i32, "1"), axis})};
    });
    fs::resize_file(folder / "openvino_model.bin", 8 + byte_size(type, {rows, width}));
    std::fstream(folder / "openvino_model.bin")
        .seekp(8 + byte_size(type, {row, width}))
        .write(codes.data<char>(), codes.get_byte_size());
    EXPECT_EQ(infer(folder, {integers({1}, {row}, i32)}).to_floats(), codes.to_floats()) << to_string(type);
    fs::remove_all(folder);
  }
}

TEST(Weights, OneDnnIsRankedForcedAndReportedLikeAnyKernel) {
  const fs::path path =
      fc_model(Random(1).codes(u4, {300, 5, 64}), filled({}, 8, u4), Random(2).tensor(f16, {300, 5, 1}), {300, 320});
  const Tensor x = Random(3).tensor(f32, {70, 320});
  Options options = exact();
  options.force_kernel = {"fc_onednn"};
  options.profiling = true;
  if (!device_views()[0]->caps().onednn) {
    EXPECT_THAT(error_of([&] { infer(path, {x}, options); }), HasSubstr("oneDNN runs only on"));
    return;
  }
  InferRequest request = Core().compile_model(path, "", options).create_infer_request();
  const Tensor y = infer(request, {x});
  EXPECT_EQ(request.get_selection().nodes.at(0).kernel, "fc_onednn");
  EXPECT_GT(request.get_profiling_info().at(0).duration_us, 0);
  options.force_kernel = {"fc_ref"};
  EXPECT_LE(relative_error(y, infer(path, {x}, options)), 1e-5);
}

class Reselection : public testing::Test {
 protected:
  const fs::path path =
      fc_model(Random(1).codes(u4, {48, 2, 64}), filled({}, 8, u4), Random(2).tensor(f16, {48, 2, 1}), {48, 128});
};

TEST_F(Reselection, FollowsTheRowsOnOneRequest) {
  EXPECT_THAT(Core().explain(path).nodes.at(0).kernel, testing::StartsWith("fc_tiled"));
  const CompiledModel model = Core().compile_model(path);
  InferRequest request = model.create_infer_request();
  for (const auto& [rows, kernel] : {std::pair{5, "fc_few_rows"},
                                     {1, "fc_gemv"},
                                     {3, "fc_few_rows"},
                                     {1, "fc_gemv"},
                                     {29, "fc_tiled"},
                                     {1, "fc_gemv"},
                                     {8, "fc_few_rows"}}) {
    const Tensor x = Random(rows).tensor(f32, {rows, 128});
    InferRequest fresh = model.create_infer_request();
    EXPECT_EQ(infer(request, {x}).to_floats(), infer(fresh, {x}).to_floats());
    EXPECT_THAT(request.get_selection().nodes.at(0).kernel, testing::StartsWith(kernel)) << rows << " rows";
  }
}

TEST_F(Reselection, MemoryAndProgramsLevelOff) {
  InferRequest request = Core().compile_model(path).create_infer_request();
  ocl::Device& device = device_views()[0]->device();
  Random random(1);
  const std::int64_t before = device.programs_built();
  for (std::int64_t rows = 1; rows <= 300; ++rows) infer(request, {Tensor(f32, {rows, 128})});
  const std::int64_t programs = device.programs_built();
  // The tensor-core kernels have a program for each size of tile.
  EXPECT_LE(programs - before, device.caps().has_mma() ? 16 : 6);
  const std::int64_t bytes = device.live_bytes();
  for (int round = 0; round < 5000; ++round) infer(request, {Tensor(f32, {random.integer(1, 300), 128})});
  EXPECT_EQ(device.programs_built(), programs);
  EXPECT_LT(device.live_bytes(), bytes + 200000);
}

TEST_F(Reselection, ForcingNamesTheReason) {
  const auto forcing = [&](const std::string& kernel, const std::string& layout = "") {
    Options options;
    options.force_kernel = {kernel};
    options.force_layout = layout;
    return error_of([&] { infer(path, {Tensor(f32, {5, 128})}, options); });
  };
  EXPECT_EQ(forcing("fc=fc_ref"), "(no error)");
  EXPECT_THAT(forcing("fc_gemv_portable"), AllOf(HasSubstr("'fc'"), HasSubstr("5 rows; this kernel takes one")));
  EXPECT_THAT(forcing("fc_few_rows_portable", "oi"), HasSubstr("the weights are in oi"));
  EXPECT_THAT(forcing("fc=softmax"), HasSubstr("another primitive"));
  EXPECT_THAT(forcing("nowhere=fc_ref"), HasSubstr("'nowhere'"));
  EXPECT_THAT(forcing("fc_fastest"), HasSubstr("fc_gemv_mma"));
  EXPECT_THAT(forcing("fc_ref", "osv"), HasSubstr("os_iyx_osv16"));
}

TEST_F(Reselection, RunningOutOfMemoryLeavesTheRequestUsable) {
  const std::int64_t limit = device_views()[0]->device().live_bytes() + 400000;
  for (const char* key : {"max_allocation", "global_memory"}) {
    Options options;
    options.device_caps = fmt::format(R"({{"{}": {}}})", key, limit);
    InferRequest request = Core().compile_model(path, "", options).create_infer_request();
    const Tensor large(f32, {limit / 100, 128});
    EXPECT_THAT(error_of([&] { infer(request, {large}); }),
                AllOf(HasSubstr(std::to_string(large.get_byte_size())), HasSubstr(std::to_string(limit))));
    EXPECT_EQ(infer(request, {Tensor(f32, {1, 128})}).get_shape(), (Shape{1, 48}));
  }
}

}  // namespace
}  // namespace nibble::test
