#include "src/plugin/impl.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using namespace std::chrono_literals;
using Build = std::function<std::vector<Port>(IrBuilder&)>;

/// The layers and edges of a model without constants. Ids count the layers as they are added, and then the results.
std::string body(const std::string& tag, const Build& build) {
  const std::string xml = read_file(write_model(build) / "openvino_model.xml");
  const std::size_t start = xml.find("<layers>");
  return fmt::format("<{0}>{1}</{0}>", tag, xml.substr(start, xml.find("</net>") - start));
}

/// Writes a model, and puts `children` into its layer of that type.
fs::path with_children(const std::string& type, const std::string& children, const Build& build) {
  const fs::path file = write_model(build) / "openvino_model.xml";
  std::string xml = read_file(file);
  write_file(file, xml.insert(xml.find("<input>", xml.find("type=\"" + type)), children));
  return file;
}

Tensor truth(bool holds) { return integers({}, {holds ? 1 : 0}, boolean); }

TEST(ControlFlow, IfPicksABranchOfAnyShape) {
  const auto branch = [](const std::string& name, const char* type) {
    return fmt::format(R"(<{0}_port_map><input external_port_id="1" internal_layer_id="0"/>
                          <output external_port_id="2" internal_layer_id="2"/></{0}_port_map>)",
                       name) +
           body(name + "_body",
                [&](IrBuilder& ir) { return std::vector{ir.op(type, {ir.parameter("x", f32, "...")})}; });
  };
  const fs::path file = with_children("If", branch("then", "Negative") + branch("else", "Squeeze"), [](IrBuilder& ir) {
    return std::vector{ir.op("If", {ir.parameter("c", boolean, ""), ir.parameter("x", f32, "1,2")})};
  });
  InferRequest request = Core().compile_model(file).create_infer_request();
  const Tensor x = floats({1, 2}, {1, 2});
  EXPECT_EQ(relative_error(infer(request, {truth(true), x}), floats({1, 2}, {-1, -2})), 0);
  EXPECT_EQ(relative_error(infer(request, {truth(false), x}), x.reshaped({2})), 0);
}

/// A loop that replaces (a, b) by (b, `operation`(a, b)), perhaps only while that is below a bound. Its inputs are the
/// turns, whether to start, a, b and the bound; its outputs the last a, and every new b in one list.
fs::path pairs(bool bounded, const std::string& operation = "Add", const std::string& declared = "?") {
  const std::string children =
      fmt::format(
          R"(<port_map><input external_port_id="2" internal_layer_id="0"/>
        <input external_port_id="3" internal_layer_id="1"/><input external_port_id="4" internal_layer_id="2"/>
        <output external_port_id="5" internal_layer_id="5"/><output external_port_id="6" internal_layer_id="6" axis="0"/>
        {}</port_map><back_edges><edge from-layer="5" to-layer="0"/><edge from-layer="6" to-layer="1"/></back_edges>)",
          bounded ? R"(<output external_port_id="-1" internal_layer_id="7" purpose="execution_condition"/>)" : "") +
      body("body", [&](IrBuilder& ir) {
        const std::vector in{ir.parameter("a", f32, declared), ir.parameter("b", f32, declared),
                             ir.parameter("bound", f32, "")};
        const Port next = ir.named(ir.op(operation, {in[0], in[1]}, {{"axis", "0"}}), "next");
        return std::vector{in[1], next, ir.op("Less", {next, in[2]})};
      });
  return with_children("Loop", children, [](IrBuilder& ir) {
    const Port loop = ir.op("Loop",
                            {ir.parameter("turns", i32, ""), ir.parameter("start", boolean, ""),
                             ir.parameter("a", f32, "?"), ir.parameter("b", f32, "?"), ir.parameter("bound", f32, "")},
                            {}, 2);
    return std::vector{loop, loop.next()};
  });
}

std::vector<Tensor> pair_inputs(std::int64_t turns, bool start = true, double bound = 0) {
  return {integers({}, {turns}, i32), truth(start), floats({1}, {2}), floats({1}, {1}), floats({}, {bound})};
}

TEST(ControlFlow, ALoopOfAFixedCountIsReplayedAndOneWithAConditionIsNot) {
  for (const bool bounded : {false, true}) {
    InferRequest request = Core().compile_model(pairs(bounded)).create_infer_request();
    for (const double a : {2, 5, 7}) {
      for (const std::int64_t turns : {2, 3}) {
        std::vector<Tensor> inputs = pair_inputs(turns, true, 100);
        inputs[2] = floats({1}, {a});
        infer(request, inputs);
        const Floats all{a + 1, a + 2, 2 * a + 3};
        EXPECT_EQ(request.get_output_tensor(1).to_floats(), Floats(all.begin(), all.begin() + turns));
      }
    }
    EXPECT_EQ(request.impl().network.counters().replays, bounded ? 0 : 4);
  }
}

TEST(ControlFlow, ALoopTakesAnyNumberOfTurnsOnOneRequest) {
  Options options;
  options.buffer_reuse = BufferReuse::poison;
  InferRequest request = Core().compile_model(pairs(false), "", options).create_infer_request();
  const Floats lucas{2, 1, 3, 4, 7, 11, 18, 29, 47};
  for (const std::int64_t turns : {3, 0, 7, 1, 1}) {
    EXPECT_THAT(infer(request, pair_inputs(turns)).to_floats(), ElementsAre(lucas[turns]));
    EXPECT_EQ(request.get_output_tensor(1).to_floats(), Floats(lucas.begin() + 2, lucas.begin() + 2 + turns));
  }
  EXPECT_THAT(infer(request, pair_inputs(5, false)).to_floats(), ElementsAre(2));
  EXPECT_THAT(request.get_output_tensor(1).get_shape(), ElementsAre(0));
}

TEST(ControlFlow, ALoopEndsAtItsConditionOrItsCount) {
  InferRequest request = Core().compile_model(pairs(true)).create_infer_request();
  infer(request, pair_inputs(-1, true, 20));
  EXPECT_THAT(request.get_output_tensor(1).to_floats(), ElementsAre(3, 4, 7, 11, 18, 29));
  infer(request, pair_inputs(2, true, 20));
  EXPECT_THAT(request.get_output_tensor(1).to_floats(), ElementsAre(3, 4));
}

TEST(ControlFlow, ALoopNamesWhatItCannotDoAndGoesOn) {
  InferRequest request = Core().compile_model(pairs(false, "Concat")).create_infer_request();
  const auto error = [&](std::int64_t turns) { return error_of([&] { infer(request, pair_inputs(turns)); }); };
  EXPECT_THAT(error(-1), HasSubstr("more than 1048576 turns"));
  EXPECT_THAT(error(2), HasSubstr("has shape [2] at first and [3] in turn 1"));
  EXPECT_THAT(infer(request, pair_inputs(1)).to_floats(), ElementsAre(1));
  request = Core().compile_model(pairs(false, "Concat", "1")).create_infer_request();
  EXPECT_THAT(error(2), HasSubstr("takes 'b' with shape [1], and turn 1 gives it [2]"));

  const fs::path file = pairs(false);
  std::string xml = read_file(file);
  write_file(file, xml.replace(xml.find(R"(from-layer="5" to-layer="0")"), 14, R"(from-layer="9")"));
  EXPECT_THAT(error_of([&] { Core().compile_model(file); }), HasSubstr("names layer 9 as a result"));
}

TEST(ControlFlow, AnEndlessLoopCanBeCancelled) {
  InferRequest request = Core().compile_model(pairs(true, "Minimum")).create_infer_request();
  infer(request, pair_inputs(1, true, 9));
  request.set_input_tensor(0, integers({}, {-1}, i32));
  request.start_async();
  EXPECT_FALSE(request.wait_for(20ms));
  request.cancel();
  EXPECT_THROW(request.wait(), Cancelled);
  EXPECT_THAT(infer(request, pair_inputs(2, true, 9)).to_floats(), ElementsAre(1));
}

TEST(ControlFlow, ABodysNodesAreExplainedForcedAndProfiled) {
  const fs::path file = pairs(false);
  Options options;
  options.force_kernel = {"next=reference"};
  options.profiling = true;
  const auto named = testing::Field(&NodeReport::name, "next");
  EXPECT_THAT(Core().explain(file, "", options).nodes, testing::Contains(named));
  InferRequest request = Core().compile_model(file, "", options).create_infer_request();
  infer(request, pair_inputs(3));
  EXPECT_THAT(request.get_selection().nodes, testing::Contains(named));
  EXPECT_THAT(request.get_profiling_info(), testing::Contains(testing::Field(&ProfilingInfo::node_name, "next")));
}

TEST(ControlFlow, AnLstmRunsBothWaysAndStopsAtEachLength) {
  constexpr std::int64_t steps = 4;
  const Integers lengths{4, 2};
  Random random(1);
  const Tensor x = random.tensor(f32, {2, steps, 1}, -1, 1);
  const Tensor first = random.tensor(f32, {2, 2, 1}, -1, 1);
  const std::array weights{random.tensor(f32, {2, 4, 1}, -1, 1), random.tensor(f32, {2, 4, 1}, -1, 1),
                           random.tensor(f32, {2, 4}, -1, 1)};
  Floats outputs(4 * steps), memories;
  for (std::int64_t line = 0; line < 4; ++line) {
    const std::int64_t sequence = line / 2, way = line % 2;
    double hidden = first.get_float(line), memory = hidden;
    for (std::int64_t i = 0; i < lengths[sequence]; ++i) {
      const std::int64_t at = way == 0 ? i : lengths[sequence] - 1 - i;
      const auto gate = [&](std::int64_t nth) {
        const auto weight = [&](std::size_t kind) { return weights.at(kind).get_float(4 * way + nth); };
        const double sum = weight(0) * x.get_float(sequence * steps + at) + weight(1) * hidden + weight(2);
        return nth == 2 ? std::tanh(sum) : 1 / (1 + std::exp(-sum));
      };
      memory = gate(0) * memory + gate(1) * gate(2);
      hidden = outputs[line * steps + at] = gate(3) * std::tanh(memory);
    }
    memories.push_back(memory);
  }
  const fs::path path = write_model([&](IrBuilder& ir) {
    const Port lstm =
        ir.op("LSTMSequence",
              {ir.parameter("x", f32, "?,?,1"), ir.constant(first), ir.constant(first), ir.integers(lengths),
               ir.constant(weights[0]), ir.constant(weights[1]), ir.constant(weights[2])},
              {{"direction", "bidirectional"}}, 3);
    return std::vector{lstm, lstm.next(2)};
  });
  InferRequest request = Core().compile_model(path, "", exact()).create_infer_request();
  EXPECT_LE(relative_error(infer(request, {x}), floats({2, 2, steps, 1}, outputs)), 1e-6);
  EXPECT_LE(relative_error(request.get_output_tensor(1), floats({2, 2, 1}, memories)), 1e-6);
}

}  // namespace
}  // namespace nibble::test
