// NVIDIA's OpenCL compiler comes only with its driver, so this needs such a GPU.
#include <regex>

#include "kernel_selector/decoder/decoder.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

/// What the built-in sine and cosine take for large angles.
constexpr int harmless_stack_bytes = 32;

/// Runs a prompt, and steps of one and of four sequences. It gives the most stack that a build of each kernel takes.
std::map<std::string, int> stack_bytes(const models::Architecture& architecture) {
  Options options;
  options.dump_dir = scratch_folder();
  const CompiledModel model =
      Core().compile_model(models::write_synthetic(architecture, scratch_folder()), "", options);
  Engine engine(model);
  for (const int sequences : {1, 4}) {
    for (int i = 0; i < sequences; ++i) engine.add(bench::random_tokens(model, 64, 10 * sequences + i), {8});
    while (!engine.idle()) engine.step();
  }
  const std::regex frame(R"(Function properties for (\w+)\D+(\d+) bytes stack frame)");
  std::map<std::string, int> bytes;
  for (const auto& entry : fs::directory_iterator(options.dump_dir / "kernels")) {
    const std::string log = entry.path().extension() == ".log" ? read_file(entry) : "";
    if (std::smatch found; std::regex_search(log, found, frame))
      bytes[found[1]] = std::max(bytes[found[1]], std::stoi(found[2]));
  }
  return bytes;
}

// A struct that the compiler leaves in memory gives right results, and can cost the decoder an eighth of its speed.
TEST(NvidiaGpu, ALanguageModelsKernelsKeepTheirValuesInRegisters) {
  const selector::DeviceCaps& device = find_device("").caps();
  if (device.ptx == 0 || decoder_local_memory(device) == 0) GTEST_SKIP() << "SKIPPED: needs a recent NVIDIA GPU";
  models::Architecture dense{1024, 1024, 2048, 2, 8, 2, 128};
  models::Architecture mixture = dense;
  mixture.intermediate = 256, mixture.experts = 16, mixture.experts_per_token = 4, mixture.qk_norm = true;
  for (const models::Architecture& architecture : {dense, mixture}) {
    const std::map<std::string, int> found = stack_bytes(architecture);
    EXPECT_TRUE(found.contains("decoder_persistent_mma"));
    for (const auto& [kernel, bytes] : found) EXPECT_LE(bytes, harmless_stack_bytes) << kernel;
  }
}

}  // namespace
}  // namespace nibble::test
