#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

Port random_product(IrBuilder& ir, Port x, std::int64_t n, std::int64_t k) {
  static Random random(1);
  return product(ir, x,
                 decompress(ir, random.codes(u4, {n, k}), random.codes(u4, {n, 1}),
                            random.tensor(f16, {n, 1}, 0.01, 0.05), {n, k}));
}

Port with_bias(IrBuilder& ir, Port x, std::int64_t n) {
  return ir.op("Add", {x, ir.constant(Random(n).tensor(f32, {n}))});
}

/// Returns the primitives that ran with fusion on.
std::vector<std::string> expect_fusion_changes_nothing(const fs::path& path, const std::vector<Tensor>& inputs,
                                                       double allowed = 1e-5) {
  const CompiledModel model = Core().compile_model(path, "", exact());
  InferRequest fused = model.create_infer_request();
  InferRequest plain = Core().compile_model(path, "", unfused()).create_infer_request();
  infer(fused, inputs);
  infer(plain, inputs);
  for (std::size_t i = 0; i < model.outputs().size(); ++i)
    EXPECT_LE(relative_error(fused.get_output_tensor(i), plain.get_output_tensor(i)), allowed) << "output " << i;
  return primitives_of(fused.get_selection());
}

TEST(Fusion, NormBiasGateAndResidualJoinOneProduct) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port x = rms_norm(ir, ir.parameter("x", f32, "?,64"), ir.constant(Random(1).tensor(f32, {64})), 1e-6);
    const Port gate = ir.op("Gelu", {with_bias(ir, random_product(ir, x, 21, 64), 21)});
    return std::vector{ir.op(
        "Add", {ir.parameter("residual", f32, "?,21"), ir.op("Multiply", {random_product(ir, x, 21, 64), gate})})};
  });
  // Either side of the addition may turn out to be broadcast.
  for (const auto& [rows, residual_rows] : {std::pair{3, 3}, {3, 1}, {1, 3}}) {
    EXPECT_THAT(expect_fusion_changes_nothing(
                    path, {Random(2).tensor(f32, {rows, 64}), Random(3).tensor(f32, {residual_rows, 21})}),
                ElementsAre("fully_connected"));
  }
}

TEST(Fusion, SiblingsBecomeOneProductAndSharedResultsSurvive) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port x = ir.parameter("x", f32, "?,32");
    const Port q = random_product(ir, x, 7, 32);
    return std::vector{q, ir.op("Add", {q, q}), with_bias(ir, random_product(ir, x, 5, 32), 5)};
  });
  EXPECT_THAT(expect_fusion_changes_nothing(path, {Random(2).tensor(f32, {2, 32})}),
              testing::Contains("fully_connected").Times(1));
}

TEST(Fusion, RmsNormTakesOnlyTheLastAxisAtAnyRank) {
  const Tensor data = Random(1).tensor(f32, {6, 6});
  const auto model = [](const std::string& shape, std::int64_t axis) {
    return write_model([&](IrBuilder& ir) {
      return std::vector{rms_norm(ir, ir.parameter("x", f32, shape), ir.scalar(2), 1e-6, axis)};
    });
  };
  const Floats expected = infer(model("?,6", 1), {data}, unfused()).to_floats();
  for (const auto& [text, shape] : {std::pair{"?,6", Shape{6, 6}}, {"2,?,6", {2, 3, 6}}, {"?,?,?,6", {3, 1, 2, 6}}}) {
    EXPECT_THAT(expect_fusion_changes_nothing(model(text, -1), {data.reshaped(shape)}), ElementsAre("rms_norm"));
    EXPECT_LE(relative_error(infer(model(text, -1), {data.reshaped(shape)}), floats(shape, expected)), 1e-6);
  }
  EXPECT_THAT(expect_fusion_changes_nothing(model("6,6", 0), {data}), testing::Not(testing::Contains("rms_norm")));
}

TEST(Fusion, TwoNormsTheirSumsNormAResidualAndAFactorAreOneKernel) {
  const fs::path path = write_model([](IrBuilder& ir) {
    Random random(1);
    const auto norm = [&](Port x, double epsilon) {
      return rms_norm(ir, x, ir.constant(random.tensor(f32, {20})), epsilon);
    };
    const Port first = norm(ir.parameter("a", f32, "?,20"), 0.1);
    const Port sum = ir.op("Add", {first, norm(ir.parameter("b", f32, "?,20"), 0.7)});
    return std::vector{
        ir.op("Multiply", {ir.op("Add", {ir.parameter("residual", f32, "?,20"), norm(sum, 0.3)}), ir.scalar(0.6)})};
  });
  // Any of the three may turn out to be broadcast.
  for (const Shape& rows : {Shape{3, 3, 3}, {1, 3, 1}, {3, 1, 3}}) {
    EXPECT_THAT(
        expect_fusion_changes_nothing(path, {Random(2).tensor(f32, {rows[0], 20}), Random(3).tensor(f32, {rows[1], 20}),
                                             Random(4).tensor(f32, {rows[2], 20})}),
        ElementsAre("rms_norm"));
  }
}

TEST(Fusion, NormsThatDifferOnlyInTheirWeightsEachJoinAProduct) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port x = ir.parameter("x", f32, "?,64");
    const Port mean =
        ir.op("ReduceMean", {ir.op("Multiply", {x, x}), ir.constant(integers({1}, {-1}))}, {{"keep_dims", "true"}});
    const Port plain = ir.op("Divide", {x, ir.op("Sqrt", {ir.op("Add", {mean, ir.scalar(1e-6)})})});
    const auto project = [&](int seed) {
      return random_product(ir, ir.op("Multiply", {plain, ir.constant(Random(seed).tensor(f32, {64}))}), 21, 64);
    };
    return std::vector{project(1), project(2)};
  });
  EXPECT_THAT(expect_fusion_changes_nothing(path, {Random(2).tensor(f32, {3, 64})}),
              ElementsAre("fully_connected", "fully_connected"));
}

TEST(Fusion, AnExpressionReadsGathersOfOneIndexInPlace) {
  const auto model = [](std::int64_t index) {
    return write_model([&](IrBuilder& ir) {
      const auto gather = [&](Port x, std::int64_t at, std::int64_t axis) {
        return ir.op("Gather", {x, ir.constant(integers({}, {at})), ir.constant(integers({}, {axis}))});
      };
      const Port layer = gather(ir.parameter("x", f32, "?,?,4,5"), index, 2);
      return std::vector{ir.op("Multiply", {layer, gather(ir.parameter("broadcast", f32, "?,5,7"), 2, -1)})};
    });
  };
  const std::vector inputs{Random(1).tensor(f32, {2, 3, 4, 5}), Random(2).tensor(f32, {3, 5, 7})};
  for (const std::int64_t index : {1, -1})
    EXPECT_THAT(expect_fusion_changes_nothing(model(index), inputs, 0), ElementsAre("eltwise"));
  EXPECT_EQ(infer(model(4), inputs).to_floats(), Floats(30));
}

TEST(Fusion, AddAndRmsNormInF16AreOneKernelThatKeepsTheSumUnrounded) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port sum = ir.op("Add", {ir.parameter("x", f16, "?,4096"), ir.parameter("residual", f16, "?,4096")});
    const Port weight = ir.op("Add", {ir.scalar(1), ir.convert(ir.constant(Tensor(f16, {4096})), f32)});
    return std::vector{ir.convert(rms_norm(ir, ir.convert(sum, f32), weight, 1e-6), f16), sum};
  });
  std::vector inputs{Tensor(f16, {1, 4096}), Tensor(f16, {1, 4096})};
  inputs[0].set_float(9, 60000);
  inputs[1].set_float(9, 10000);
  EXPECT_THAT(expect_fusion_changes_nothing(path, inputs), ElementsAre("rms_norm"));
  EXPECT_EQ(infer(path, inputs).get_float(9), 64);
}

TEST(Fusion, ADenseMixtureOfGivenRowsBecomesACombine) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port rows = ir.convert(ir.parameter("rows", bf16, "5,3,24"), f32);
    const Port top = ir.op("TopK", {ir.parameter("scores", f32, "3,5"), ir.scalar(2, i64)}, {{"axis", "1"}}, 2);
    const Port dense =
        ir.op("ScatterElementsUpdate", {ir.constant(Tensor(f32, {3, 5})), top.next(), top, ir.scalar(1, i64)});
    const Port weights = ir.op("Unsqueeze", {ir.op("Transpose", {dense, ir.integers({1, 0})}), ir.integers({2})});
    return std::vector{ir.convert(ir.op("ReduceSum", {ir.op("Multiply", {rows, weights}), ir.integers({0})}), bf16)};
  });
  EXPECT_THAT(
      expect_fusion_changes_nothing(path, {Random(1).tensor(bf16, {5, 3, 24}), Random(2).tensor(f32, {3, 5})}, 1e-3),
      ElementsAre("top_k", "expert_combine"));
}

TEST(Fusion, AFactorForEachExpertJoinsTheRoutingAndASharedExpertTheCombine) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port rows = ir.parameter("rows", f32, "5,3,24");
    const Port shares = ir.op("SoftMax", {ir.parameter("scores", f32, "3,5")}, {{"axis", "1"}});
    const Port top = ir.op("TopK", {shares, ir.scalar(2, i64)}, {{"axis", "1"}}, 2);
    const Port factors = ir.op("Gather", {ir.constant(Random(1).tensor(f32, {5})), top.next(), ir.scalar(0, i64)});
    const Port dense = ir.op("ScatterElementsUpdate", {ir.constant(Tensor(f32, {3, 5})), top.next(),
                                                       ir.op("Multiply", {top, factors}), ir.scalar(1, i64)});
    const Port weights = ir.op("Unsqueeze", {ir.op("Transpose", {dense, ir.integers({1, 0})}), ir.integers({2})});
    const Port sum = ir.op("ReduceSum", {ir.op("Multiply", {rows, weights}), ir.integers({0})});
    const Port x = ir.parameter("x", f32, "3,24");
    const Port shared = ir.op("Multiply", {ir.parameter("gate", f32, "3,1"), x});
    return std::vector{ir.op("Add", {ir.op("Add", {sum, shared}), ir.op("Abs", {x})})};
  });
  Random random(2);
  EXPECT_THAT(expect_fusion_changes_nothing(path, {random.tensor(f32, {5, 3, 24}), random.tensor(f32, {3, 5}),
                                                   random.tensor(f32, {3, 24}), random.tensor(f32, {3, 1})}),
              testing::UnorderedElementsAre("expert_routing", "eltwise", "expert_combine"));
}

Port convolved(IrBuilder& ir, Port x, std::int64_t channels, std::uint64_t seed) {
  return ir.op("Convolution", {x, ir.constant(Random(seed).tensor(f32, {channels, channels, 3}, -0.3, 0.3))},
               {{"auto_pad", "same_upper"}});
}

Port layer_norm(IrBuilder& ir, Port x, std::int64_t width) {
  const Port normalised = ir.op("MVN", {x, ir.integers({-1})}, {{"eps", "1e-5"}});
  return with_bias(ir, ir.op("Multiply", {normalised, ir.constant(Random(3).tensor(f32, {width}))}), width);
}

TEST(Fusion, BiasResidualAndActivationJoinAConvolutionEvenIfOneSideIsBroadcast) {
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port sums = ir.op(
        "Add", {convolved(ir, ir.parameter("x", f32, "?,8,5"), 8, 1), ir.constant(Random(2).tensor(f32, {8, 1}))});
    return std::vector{layer_norm(ir, ir.op("ReLU", {ir.op("Add", {ir.parameter("r", f32, "?,8,5"), sums})}), 5)};
  });
  for (const auto& [images, residuals] : {std::pair{2, 2}, {1, 3}, {3, 1}}) {
    EXPECT_THAT(expect_fusion_changes_nothing(
                    path, {Random(4).tensor(f32, {images, 8, 5}), Random(5).tensor(f32, {residuals, 8, 5})}),
                ElementsAre("convolution", "layer_norm"));
  }
}

TEST(Fusion, RandomGraphsGiveTheSameResults) {
  for (std::uint64_t seed = 0; seed < 6; ++seed) {
    SCOPED_TRACE(seed);
    Random random(seed);
    const std::int64_t rows = seed % 2 == 0 ? 1 : 33;
    const fs::path path = write_model([&](IrBuilder& ir) {
      std::vector values{ir.parameter("x", f32, "?,?,32")};
      const auto recent = [&] {
        return values[random.integer(std::max<std::int64_t>(0, std::ssize(values) - 3), std::ssize(values) - 1)];
      };
      while (values.size() < 12) {
        const Port a = recent();
        const Port b = recent();
        switch (random.integer(0, 9)) {
          case 0: values.push_back(ir.op("Add", {a, b})); break;
          case 1: values.push_back(ir.op("Multiply", {a, b})); break;
          case 2: values.push_back(ir.op("Swish", {a})); break;
          case 3: values.push_back(with_bias(ir, a, 32)); break;
          case 4: values.push_back(rms_norm(ir, a, ir.constant(random.tensor(f32, {32})), 1e-5)); break;
          case 5: values.push_back(layer_norm(ir, a, 32)); break;
          case 6: values.push_back(convolved(ir, a, rows, seed)); break;
          default: values.push_back(random_product(ir, a, 32, 32));
        }
      }
      return std::vector{values.back(), values[random.integer(5, 10)]};
    });
    expect_fusion_changes_nothing(path, {random.tensor(f32, {1, rows, 32})});
  }
}

}  // namespace
}  // namespace nibble::test
