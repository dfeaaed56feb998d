#include "tests/support/support.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <set>

#include "src/plugin/settings.hpp"

namespace nibble::test {

fs::path scratch_folder() {
  static struct Root {
    fs::path path = fs::temp_directory_path() / fmt::format("nibble-test-{}", getpid());
    std::atomic<int> count = 0;
    ~Root() {
      std::error_code ignored;
      if (std::getenv("NIBBLE_TEST_KEEP") == nullptr) fs::remove_all(path, ignored);
    }
  } root;
  fs::path folder = root.path / std::to_string(root.count++);
  fs::create_directories(folder);
  return folder;
}

Tensor floats(const Shape& shape, const Floats& values, DataType type) {
  return Tensor::from_floats(type, shape, values);
}

Tensor integers(const Shape& shape, const Integers& values, DataType type) {
  return Tensor::from_integers(type, shape, values);
}

Tensor filled(const Shape& shape, double value, DataType type) {
  return floats(shape, Floats(element_count(shape), value), type);
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "(no error)";
}

fs::path write_model(const std::function<std::vector<Port>(IrBuilder&)>& build) {
  IrBuilder ir(scratch_folder());
  const std::vector<Port> outputs = build(ir);
  for (std::size_t i = 0; i < outputs.size(); ++i) ir.result(outputs[i], i == 0 ? "y" : fmt::format("y{}", i));
  return ir.save();
}

Tensor infer(InferRequest& request, const std::vector<Tensor>& inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) request.set_input_tensor(i, inputs[i]);
  request.infer();
  return request.get_output_tensor();
}

Tensor infer(const fs::path& model, const std::vector<Tensor>& inputs, const Options& options) {
  InferRequest request = Core().compile_model(model, "", options).create_infer_request();
  return infer(request, inputs);
}

Options exact() {
  Options options;
  options.precision = Precision::f32;
  return options;
}

Options unfused() {
  Options options = exact();
  options.fusion = false;
  return options;
}

std::vector<std::string> primitives_of(const Explanation& explanation) {
  std::vector<std::string> names;
  for (const NodeReport& node : explanation.nodes) names.push_back(node.primitive);
  return names;
}

Port decompress(IrBuilder& ir, const Tensor& codes, const Tensor& zeros, const Tensor& scales, const Shape& shape) {
  const DataType type = scales.get_element_type() == f8e8m0 ? f16 : scales.get_element_type();
  Port weights = ir.convert(ir.constant(codes), type);
  if (zeros) weights = ir.op("Subtract", {weights, ir.convert(ir.constant(zeros), type)});
  weights = ir.op("Multiply", {weights, type == scales.get_element_type() ? ir.constant(scales)
                                                                          : ir.convert(ir.constant(scales), type)});
  if (shape != codes.get_shape())
    weights = ir.op("Reshape", {weights, ir.integers(shape)}, {{"special_zero", "false"}});
  return ir.convert(weights, f32);
}

Port product(IrBuilder& ir, Port x, Port weights, bool transposed) {
  return ir.op("MatMul", {x, weights}, {{"transpose_b", transposed ? "true" : "false"}});
}

Port rms_norm(IrBuilder& ir, Port x, Port weight, double epsilon, std::int64_t axis) {
  const Port mean =
      ir.op("ReduceMean", {ir.op("Power", {x, ir.scalar(2)}), ir.integers({axis})}, {{"keep_dims", "true"}});
  const Port factor = ir.op("Divide", {ir.scalar(1), ir.op("Sqrt", {ir.op("Add", {mean, ir.scalar(epsilon)})})});
  return ir.op("Multiply", {weight, ir.op("Multiply", {x, factor})});
}

const fs::path& tiny_model() {
  static const fs::path path = models::write_synthetic(models::find_architecture("qwen2-tiny"), scratch_folder());
  return path;
}

Tensor step(InferRequest& request, const Tensor& tokens, std::int64_t past) {
  bench::set_step(request, tokens, past);
  request.infer();
  return request.get_tensor("logits");
}

selector::DeviceCaps described(const std::string& name) {
  return selector::with_overrides({}, read_file("tools/devices/" + name + ".json"));
}

std::vector<std::shared_ptr<const ocl::Runtime>> device_views() {
  std::vector views{open_runtime("", {})};
  const selector::DeviceCaps device = views[0]->caps();
  const auto pose = [&](const std::string& caps) {
    Options options;
    options.device_caps = caps;
    views.push_back(open_runtime("", options));
  };
  const std::string gpu = R"("gpu": true, "compute_units": 4, "max_group_size": 256, "local_memory": 49152)";
  if (!device.gpu) pose("{" + gpu + "}");
  if (!device.gpu && device.block_reads)
    pose("{" + gpu + R"(, "ptx": 90, "ptx_emulated": true, "bulk_local_memory": 98304})");
  if (device.ptx > 0) pose(R"({"ptx": 0, "max_group_size": 64})");
  if (device.subgroups_by_shfl) pose(R"({"ptx": 0, "subgroup_size": 32, "block_reads": true})");
  return views;
}

void expect_all_kernels_right(const bench::Problem& problem, std::optional<double> allowed_error) {
  std::set<std::string> done;
  std::set<std::string_view> accepted;
  for (const auto& runtime : device_views()) {
    ocl::Stream stream(runtime);
    bench::Rig rig(stream, problem);
    for (const selector::Candidate& candidate : problem.select({runtime->caps()}).candidates) {
      if (!candidate.verdict) continue;
      // The other kernels have run on sub-groups already, and only those that cannot do without it need the emulation.
      if (runtime->caps().ptx_emulated && accepted.contains(candidate.kernel)) continue;
      // These take long to emulate, so narrow_test.cpp does that for fewer cases.
      if (runtime->caps().ptx_emulated && (candidate.kernel == "fc_dense_mma" || candidate.kernel == "convolution_mma"))
        continue;
      accepted.insert(candidate.kernel);
      const selector::Plan plan = candidate.plan(candidate.variants().front());
      // A reference kernel differs between the views in nothing but its work-group size.
      const bool is_reference = candidate.verdict.priority == selector::Priority::reference;
      std::string identity(candidate.kernel);
      for (const selector::Launch& launch : plan.launches())
        identity += is_reference ? "" : launch.source + launch.defines.str();
      if (!done.insert(identity).second) continue;
      EXPECT_LE(rig.error(plan), allowed_error.value_or(candidate.tolerance))
          << candidate.kernel << " on " << to_json(runtime->caps());
    }
  }
  EXPECT_FALSE(done.empty());
}

Outcome shell(const std::string& command) {
  const fs::path folder = scratch_folder();
  // NOLINTBEGIN(bugprone-command-processor): the tests run the program as a user would.
  const int status =
      std::system(fmt::format("{} >{} 2>{}", command, quoted(folder / "out"), quoted(folder / "err")).c_str());
  // NOLINTEND(bugprone-command-processor)
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(folder / "out"), read_file(folder / "err")};
}

Outcome nibble(const std::string& arguments, const std::string& environment) {
  return shell(fmt::format("env {} {} {}", environment,
                           quoted(fs::read_symlink("/proc/self/exe").parent_path() / "nibble"), arguments));
}

std::string quoted(const fs::path& path) { return "'" + path.string() + "'"; }

}  // namespace nibble::test
