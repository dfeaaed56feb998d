// What happens around a loaded model: its file changes, its process forks, or memory runs out.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <fstream>
#include <iostream>
#include <sstream>

#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

bool is_mapped(const fs::path& file) {
  std::ostringstream maps;
  maps << std::ifstream("/proc/self/maps").rdbuf();
  return maps.str().find(fs::canonical(file).string()) != std::string::npos;
}

TEST(LoadedModels, OutliveTheirFile) {
  Integers lengths(5000, 1);
  lengths[4321] = 3;
  const fs::path path = write_model([&](IrBuilder& ir) {
    const Port length = ir.op("Gather", {ir.integers(lengths), ir.parameter("at", i64, "1"), ir.integers({0})});
    const Port repeated = ir.op("Broadcast", {ir.scalar(2), length});
    const Port table = ir.constant(filled({100, 1}, 5));
    const Port unused = product(ir, ir.parameter("x", f32, "?,1"), ir.constant(filled({70, 1}, 1)));
    return std::vector{ir.op("Multiply", {repeated, table}), ir.op("ShapeOf", {unused})};
  });
  const CompiledModel model = Core().compile_model(path);
  EXPECT_FALSE(is_mapped(path / "openvino_model.bin"));
  fs::resize_file(path / "openvino_model.bin", 0);
  InferRequest request = model.create_infer_request();
  EXPECT_EQ(infer(request, {integers({1}, {4321}), filled({2, 1}, 1)}).to_floats(), Floats(300, 10));
  EXPECT_THAT(request.get_tensor("y1").to_integers(), ElementsAre(2, 70));
  EXPECT_FALSE(request.get_selection().nodes.empty());
}

TEST(LoadedModels, LetGoOfTheFileInLoopsAndLanguageModels) {
  const fs::path recurrent = write_model([](IrBuilder& ir) {
    const auto weights = [&](const Shape& shape) { return ir.constant(filled(shape, 0.125)); };
    return std::vector{ir.op("RNNSequence",
                             {ir.parameter("x", f32, "1,?,1"), weights({1, 1, 16}), ir.integers({2}),
                              weights({1, 16, 1}), weights({1, 16, 16}), weights({1, 16})},
                             {{"activations", "relu"}}, 2)
                           .next()};
  });
  const CompiledModel language_model = Core().compile_model(tiny_model());
  EXPECT_FALSE(is_mapped(tiny_model() / "openvino_model.bin"));
  InferRequest request = Core().compile_model(recurrent, "", exact()).create_infer_request();
  EXPECT_FALSE(is_mapped(recurrent / "openvino_model.bin"));
  fs::resize_file(recurrent / "openvino_model.bin", 0);
  EXPECT_EQ(infer(request, {filled({1, 2, 1}, 1)}).to_floats(), Floats(16, 1.25));
}

fs::path negation() {
  return write_model([](IrBuilder& ir) { return std::vector{ir.op("Negative", {ir.parameter("x", f32, "?")})}; });
}

/// Whether `action` holds in a forked child, which then exits as a program does, and in good time.
bool holds_in_child(const std::function<bool()>& action) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(120);
    setenv("NIBBLE_TEST_KEEP", "1", 1);
    std::exit(action() ? 0 : 1);
  }
  int status = -1;
  return waitpid(child, &status, 0) == child && status == 0;
}

TEST(Fork, AChildIsToldToSpawnAndEndsCleanly) {
  const fs::path path = negation();
  std::optional model = Core().compile_model(path);
  std::optional request = model->create_infer_request();
  std::optional kernels = Kernels();
  std::optional on_device = kernels->upload(filled({2}, 1));
  request->set_input_tensor(0, filled({2}, 3));
  request->start_async();
  EXPECT_TRUE(holds_in_child([&] {
    const std::vector<std::function<void()>> calls{[&] { request->infer(); },
                                                   [&] { request->start_async(); },
                                                   [&] { request->wait(); },
                                                   [&] { request->get_output_tensor(); },
                                                   [&] { model->create_infer_request(); },
                                                   [&] { Core().compile_model(path); },
                                                   [&] { kernels->download(*on_device); },
                                                   [&] { kernels->allocate(f32, {2}); },
                                                   [&] { kernels->finish(); }};
    bool told = true;
    for (const auto& call : calls) {
      const std::string error = error_of(call);
      if (error.find("fork") != std::string::npos && error.find("spawn") != std::string::npos) continue;
      std::cerr << "call " << &call - calls.data() << ": " << error << '\n';
      told = false;
    }
    on_device.reset();
    kernels.reset();
    request.reset();
    model.reset();
    return told;
  }));
  request->wait();
  EXPECT_THAT(request->get_output_tensor().to_floats(), ElementsAre(-3, -3));
}

TEST(Fork, AChildOfAParentThatHasNotUsedOpenClWorks) {
  // This style runs the statement in a new process.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto works = [] {
    const fs::path path = negation();
    return holds_in_child([&] { return infer(path, {filled({1}, 3)}).get_float(0) == -3; });
  };
  EXPECT_EXIT(std::exit(works() ? 0 : 1), testing::ExitedWithCode(0), "");
}

TEST(Memory, RunningOutOnACpuLeavesTheRequestUsable) {
  if (find_device("").caps().gpu) GTEST_SKIP() << "SKIPPED: a GPU's memory is not the process's";
  const fs::path path = write_model([](IrBuilder& ir) {
    const Port length = ir.parameter("length", i64, "1");
    std::vector<Port> outputs;
    for (int i = 1; i <= 12; ++i) outputs.push_back(ir.op("Broadcast", {ir.scalar(i), length}));
    return outputs;
  });
  InferRequest request = Core().compile_model(path).create_infer_request();
  infer(request, {integers({1}, {100})});

  rlim_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  rlimit before{};
  getrlimit(RLIMIT_AS, &before);
  const rlimit tight{pages * getpagesize() + (600 << 20), before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_AS, &tight), 0);
  EXPECT_THROW(infer(request, {integers({1}, {25 << 20})}), OutOfMemory);
  EXPECT_EQ(error_of([&] { EXPECT_EQ(infer(request, {integers({1}, {1 << 20})}).get_float(999'999), 1); }),
            "(no error)");
  setrlimit(RLIMIT_AS, &before);
}

}  // namespace
}  // namespace nibble::test
