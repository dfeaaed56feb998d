#include <nlohmann/json.hpp>

#include "base/npy.hpp"
#include "tests/support/language_model.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using Json = nlohmann::json;

class Cli : public testing::Test {
 protected:
  std::string input(const Tensor& tensor, const std::string& name = "x") {
    const fs::path file = scratch_folder() / "x.npy";
    write_npy(file, tensor);
    return fmt::format(" --input {}={}", name, quoted(file));
  }
  Outcome run(const std::string& arguments, const std::string& environment = "") {
    return nibble(fmt::format("run {} --output-dir {} {}", quoted(model), quoted(out), arguments), environment);
  }
  static void expect_refusal(const Outcome& outcome, const std::string& cause, int status = 1) {
    EXPECT_EQ(outcome.status, status);
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }

  const fs::path out = scratch_folder();
  const fs::path model = [] {
    IrBuilder ir(scratch_folder());
    const Port weights =
        decompress(ir, filled({1, 2, 96}, 9, u4), filled({}, 8, u4), floats({1, 2, 1}, {1, 2}, f16), {1, 192});
    ir.result(ir.named(product(ir, ir.parameter("x", f32, "?,192"), weights), "a \"fc\"/\n../b"), "../out/y");
    return ir.save();
  }();
  const Tensor row = filled({1, 192}, 1);
};

TEST_F(Cli, RunWritesEachInferenceAndDumpsItsSelection) {
  const Outcome outcome = run(input(filled({5, 192}, 2)) + input(row) + " --dump-selection " + quoted(out / "s.json"));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(read_npy(out / "0/.._out_y.npy").to_floats(), ElementsAre(576, 576, 576, 576, 576));
  EXPECT_THAT(read_npy(out / "1/.._out_y.npy").to_floats(), ElementsAre(288));
  const Json node = Json::parse(read_file(out / "s.json")).at("inferences").at(1).at("nodes").at(0);
  EXPECT_EQ(node.at("primitive"), "fully_connected");
  EXPECT_THAT(node.at("kernel").get<std::string>(), testing::StartsWith("fc_gemv_"));
  EXPECT_TRUE(node.at("weights_layout").is_string());
  EXPECT_TRUE(node.at("candidates").at(0).at("rejected").is_null());
  EXPECT_TRUE(node.at("candidates").at(1).at("rejected").is_string());
}

TEST_F(Cli, TheEnvironmentForcesAndDumps) {
  ASSERT_EQ(run(input(row), "NIBBLE_FORCE_KERNEL=fc_ref NIBBLE_DUMP_TENSORS=fc NIBBLE_DUMP_DIR=" + quoted(out / "dump"))
                .status,
            0);
  const std::string files = shell("find " + quoted(out / "dump") + " -type f").out;
  EXPECT_THAT(files, AllOf(HasSubstr("graphs/00-read.txt"), HasSubstr("choose_layouts.txt"),
                           testing::ContainsRegex("kernels/fc_ref-.*\\.cl"),
                           testing::ContainsRegex("kernels/fc_ref-.*\\.log")));
  EXPECT_THAT(read_npy(fs::directory_iterator(out / "dump/tensors/0")->path()).to_floats(), ElementsAre(288));
}

TEST_F(Cli, ColdWarmAndDamagedCachesGiveTheSameResult) {
  const fs::path cache = scratch_folder();
  for (int round = 0; round < 3; ++round) {
    ASSERT_EQ(run(input(row) + " --cache-dir " + quoted(cache)).status, 0);
    EXPECT_THAT(read_npy(out / "0/.._out_y.npy").to_floats(), ElementsAre(288));
    for (const auto& entry : fs::directory_iterator(cache / "programs")) {
      if (round == 1) fs::resize_file(entry, entry.file_size() / 2);
    }
  }
}

TEST_F(Cli, RunTakesArraysInEitherByteOrderAndInFortranOrder) {
  const fs::path file = scratch_folder() / "Tèst 模型.npy";
  std::string bytes = std::string("\x93NUMPY\1\0\x40\0", 10) +
                      fmt::format("{:<64}", "{'descr': '>f4', 'fortran_order': True, 'shape': (2, 192)}");
  for (int column = 0; column < 192; ++column) bytes += std::string("\x3f\x80\0\0\x40\0\0\0", 8);
  write_file(file, bytes);
  ASSERT_EQ(run("--input x=" + quoted(file)).status, 0);
  EXPECT_THAT(read_npy(out / "0/.._out_y.npy").to_floats(), ElementsAre(288, 576));
}

TEST_F(Cli, RefusalsNameTheCause) {
  expect_refusal(nibble("run nowhere.xml --output-dir o"), "nowhere.xml: No such file");
  expect_refusal(run(input(row, "z")), "no input 'z'; it has x");
  expect_refusal(run(input(filled({1, 192}, 1, f64))), "'x' must have type f32, not f64");
  expect_refusal(run(input(filled({1, 7}, 1))), "'x' must have shape [?,192], not [1,7]");
  expect_refusal(run("--input x=nowhere.npy"), "nowhere.npy");
  expect_refusal(run(""), "'x' was not given");
  expect_refusal(run(input(row) + " --device GPU.9"), "no OpenCL device GPU.9");
  expect_refusal(nibble("generate --ids 1 " + quoted(model)), "no input 'input_ids'");
  const std::string no_drivers = "-u OCL_ICD_FILENAMES OCL_ICD_VENDORS=" + quoted(scratch_folder());
  expect_refusal(nibble("devices", no_drivers), "pocl-opencl-icd");
  expect_refusal(run(input(row), no_drivers), "no OpenCL device");
  expect_refusal(nibble("run"), "required", 2);
  expect_refusal(run("--precision f8"), "f8", 2);
  expect_refusal(nibble("bench"), "--synthetic", 2);
}

TEST_F(Cli, AOneRowKernelCanBeForcedOnTheOneRowBenchmarks) {
  const Outcome outcome = nibble("bench --kernels --filter gemv/o --force-kernel fc_gemv_portable --json");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_EQ(Json::parse(outcome.out).at("kernels").at(0).at("kernel"), "fc_gemv_portable");
}

TEST_F(Cli, ExplainNeedsOnlyADescriptionOfTheDevice) {
  const auto explain = [&](const std::string& arguments) {
    return nibble(fmt::format("explain {} -d tools/devices/intel-arc-a770.json {}", quoted(model), arguments),
                  "OCL_ICD_VENDORS=" + quoted(scratch_folder()))
        .out;
  };
  EXPECT_THAT(explain("--all"), AllOf(HasSubstr("* fc_tiled_xmx"), HasSubstr("the row count is not known yet")));
  const Json node = Json::parse(explain("--shape x=1,192 --json")).at("inferences").at(0).at("nodes").at(0);
  EXPECT_EQ(node.at("kernel"), "fc_gemv_subgroups");
  EXPECT_EQ(node.at("weights_layout"), "os_iyx_osv16");
  EXPECT_THAT(explain("--dot"), AllOf(testing::StartsWith("digraph"), HasSubstr("a \\\"fc\\\"/")));
}

TEST_F(Cli, ADeviceListingServesAsADescription) {
  write_file(out / "device.json", Json::parse(nibble("devices --json").out).at(0).dump());
  EXPECT_EQ(nibble(fmt::format("explain {} -d {}", quoted(model), quoted(out / "device.json"))).status, 0);
}

TEST_F(Cli, GenerateGivesTheLibrarysTokens) {
  const Integers tokens = Generator(Core().compile_model(tiny_model())).generate(Integers{7}, {3}).tokens;
  EXPECT_EQ(nibble("generate --ids 7 --max-new-tokens 3 " + quoted(tiny_model())).out,
            fmt::format("{},{},{}\n", tokens[0], tokens[1], tokens[2]));
}

TEST_F(Cli, GenerateSaysWhenEachTokenComputesTheWholeText) {
  const fs::path unmasked = write_language_model([](auto& m) { return m.layer(m.embedded, {}); });
  const Outcome outcome = nibble("generate --ids 1,2 --max-new-tokens 2 " + quoted(unmasked));
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("an inference over the whole text"));
}

TEST_F(Cli, BenchTakesBenchmarkAppsOptionsAndWritesATrace) {
  const Outcome outcome = nibble(fmt::format("bench -m {} -data_shape 'x[1,192]' -niter 3 -pc --json --trace {}",
                                             quoted(model), quoted(out / "trace.json")));
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json report = Json::parse(outcome.out);
  EXPECT_EQ(report.at("latency").at("iterations"), 3);
  EXPECT_EQ(report.at("nodes").at(0).at("bytes"), 96 + 4 + 4 * 192 + 4);
  EXPECT_GE(report.at("profile_samples"), 5);
  EXPECT_GE(report.at("nodes").at(0).at("spread_us"), 0);
  EXPECT_EQ(Json::parse(read_file(out / "trace.json")).at("traceEvents").at(0).at("ph"), "X");
}

TEST_F(Cli, TuneKeepsOnlyWhatWinsAndPrintsItsGain) {
  const std::string common = fmt::format("{} --json --cache-dir {}", quoted(model), quoted(out));
  const Outcome outcome = nibble("tune " + common);
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json report = Json::parse(outcome.out);
  const Json stored = Json::parse(read_file(report.at("stored_in").get<std::string>()));
  for (const Json& row : report.at("results")) {
    const double gain = row.at("default_us").get<double>() - row.at("best_us").get<double>();
    EXPECT_EQ(stored.at("kernels").contains(row.at("problem")), row.at("kept").get<bool>());
    EXPECT_TRUE(row.at("kept") ? gain > row.at("noise_us") : gain == 0) << row;
  }
  EXPECT_EQ(report.at("gain").at(0).at("rows"), 1);
  EXPECT_GE(report.at("gain").at(0).at("speedup"), 1);
  const Json node =
      Json::parse(nibble("explain --shape x=1,192 " + common).out).at("inferences").at(0).at("nodes").at(0);
  for (const Json& layout : stored.at("layouts")) EXPECT_EQ(node.at("weights_layout"), layout);
}

TEST_F(Cli, BenchReportsASyntheticModel) {
  const Outcome outcome = nibble("bench --synthetic qwen2-tiny --context 41,600 --max-new-tokens 4 -niter 1 --json");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json report = Json::parse(outcome.out);
  for (const char* key : {"load_s", "peak_host_bytes", "peak_device_bytes", "read_ceiling_GB/s"})
    EXPECT_GT(report.at(key), 0) << key;
  for (const char* key : {"time_to_first_token_ms", "prefill_tokens_per_s", "decode_tokens_per_s", "bytes_per_token",
                          "launches_per_token", "share_of_ceiling"}) {
    EXPECT_GT(report.at("tokens").at(0).at(key), 0) << key;
  }
  EXPECT_LE(report.at("check").at("error_against_reference_kernels"), 5e-3);
  EXPECT_LE(report.at("check").at("error_against_unfused_f32"), 5e-3);
  EXPECT_EQ(report.at("check").at("runs").at(1).at("context"), 600);
}

TEST_F(Cli, BenchTimesRequestsTogetherInABoundedU8Cache) {
  const std::string command = "bench --synthetic qwen2-tiny --context 41 --max-new-tokens 4 -niter 1 --json ";
  const Outcome outcome = nibble(command + "--concurrency 1,3 --kv-cache-tokens 192 --kv-cache-type u8");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const Json report = Json::parse(outcome.out);
  // Keys and values of two layers, each with two heads of 64 codes and a scale.
  EXPECT_EQ(report.at("kv_cache_bytes"), 192 * 4 * 2 * (64 + 4));
  const Json& row = report.at("concurrency").at(1);
  EXPECT_EQ(row.at("requests"), 3);
  for (const char* key : {"total_tokens_per_s", "decode_tokens_per_s", "first_token_median_ms", "first_token_p99_ms",
                          "between_tokens_median_ms", "between_tokens_p99_ms", "host_ms_per_step"}) {
    EXPECT_GT(row.at(key), 0) << key;
  }
  EXPECT_LE(row.at("worst_shortfall"), 0.01);
  EXPECT_THAT(nibble(command + "--kv-cache-tokens 32").err, HasSubstr("bounded to 32"));
}

}  // namespace
}  // namespace nibble::test
