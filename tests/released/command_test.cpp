// Written against release 0.1.0 (commit 1ee4476), and never edited to follow a change: see README.md.
#include <sstream>

#include "fixtures.hpp"

namespace released {
namespace {

using testing::AllOf;
using testing::ContainsRegex;
using testing::HasSubstr;

/// Each of the keys, which spaces separate, must be there with a value of the same kind as `like`.
void expect_kind(const Json& object, const Json& like, const std::string& keys) {
  std::istringstream list(keys);
  for (std::string key; list >> key;)
    EXPECT_STREQ(object.contains(key) ? object[key].type_name() : "absent", like.type_name())
        << key << " in " << object;
}

void expect_keys(const Json& object, const std::string& texts, const std::string& numbers) {
  expect_kind(object, "", texts);
  expect_kind(object, 0, numbers);
}

Json first_node(const std::string& selection) {
  return Json::parse(selection).at("inferences").at(0).at("nodes").at(0);
}

void expect_selection(const std::string& selection) {
  const Json node = first_node(selection);
  expect_keys(node, "name primitive kernel weights_layout details knobs", "launches");
  EXPECT_EQ(node.at("shape"), Json::array({1, 2}));
  const Json& candidates = node.at("candidates");
  expect_keys(candidates.front(), "kernel", "priority");
  EXPECT_TRUE(candidates.front().at("rejected").is_null());
  EXPECT_TRUE(candidates.back().at("priority").is_null());
  EXPECT_TRUE(candidates.back().at("rejected").is_string());
}

std::string bytes_of(const std::vector<float>& values) {
  return {reinterpret_cast<const char*>(values.data()), sizeof(float) * values.size()};
}

class ReleasedCommand : public testing::Test {
 protected:
  ReleasedCommand() {
    std::string header = "{'descr': '<f4', 'fortran_order': False, 'shape': (1, 3), }";
    header.resize(117, ' ');
    write(folder + "/x.npy", std::string("\x93NUMPY\1\0\x76\0", 10) + header + "\n" + bytes_of({1, 1, 1}));
  }

  void expect_product_in(const std::string& file) const {
    EXPECT_THAT(text_of(folder + file), testing::EndsWith(bytes_of({6, 15}))) << file;
  }

  void expect_dumps() const {
    expect_selection(text_of(folder + "/selection.json"));
    expect_product_in("/dump/tensors/0/product.npy");
    std::string files;
    for (const auto& entry : fs::recursive_directory_iterator(folder + "/dump")) files += entry.path().string() + "\n";
    EXPECT_THAT(files, AllOf(HasSubstr("graphs/00-read.txt"), ContainsRegex("kernels/fc_ref-[0-9a-f]+\\.cl"),
                             ContainsRegex("kernels/fc_ref-[0-9a-f]+\\.log")));
    EXPECT_EQ(first_node(text_of(folder + "/selection.json")).at("weights_layout"), "oi");
    EXPECT_TRUE(fs::exists(folder + "/cache/programs"));
  }

  const std::string folder = new_folder();
  const std::string run = "run " + product_model() + " --input x=" + folder + "/x.npy --output-dir " + folder;
  const std::string explain = "explain " + product_model() + " --shape x=1,3";
};

TEST_F(ReleasedCommand, VersionHelpAndExitStatuses) {
  EXPECT_THAT(output_of("--version"), ContainsRegex("^[0-9]+\\.[0-9]+\\.[0-9]+"));
  EXPECT_THAT(output_of("--help"), HasSubstr("explain"));
  EXPECT_THAT(output_of("run -h"), HasSubstr("--input"));
  EXPECT_THAT(output_of("operations"), HasSubstr("MatMul"));
  EXPECT_EQ(command("explain nowhere.xml").status, 1);
  EXPECT_EQ(command("explain").status, 2);
}

TEST_F(ReleasedCommand, Devices) {
  const Json device = Json::parse(output_of("devices --json")).at(0);
  expect_keys(device, "id tier name platform driver subgroup_language",
              "compute_units max_group_size local_memory global_memory max_allocation cache_size vector_width "
              "subgroup_size ptx bulk_local_memory");
  expect_kind(device, true,
              "gpu unified_memory fp16 required_subgroup_size block_reads ptx_emulated host_visible_memory onednn");
  const std::string id = device.at("id");
  EXPECT_THAT(output_of("devices"), testing::StartsWith(id + " "));
  output_of(explain + " -d " + id);
  output_of(explain + " --device " + id.substr(0, 3));
}

TEST_F(ReleasedCommand, RunWithEveryFlag) {
  output_of(run + " --precision f32 --no-fusion --small-copies always --force-kernel product=fc_ref --force-layout oi" +
            " --device-caps '{\"max_group_size\": 64}' --cache-dir " + folder + "/cache --dump-selection " + folder +
            "/selection.json --dump-dir " + folder + "/dump --dump-tensor prod");
  expect_product_in("/0/y.npy");
  expect_dumps();
  const std::string input = " -i x=" + folder + "/x.npy";
  const std::string arguments =
      product_model() + input + input + " -o " + folder + " --precision auto --small-copies never --cache-dir none";
  for (const char* model : {"run -m ", "run --model "}) {
    fs::remove_all(folder + "/1");
    output_of(model + arguments);
    expect_product_in("/1/y.npy");
  }
}

TEST_F(ReleasedCommand, RunWithEveryVariable) {
  output_of(run,
            "NIBBLE_PRECISION=f32 NIBBLE_FUSION=0 NIBBLE_SMALL_COPIES=always NIBBLE_SMALL_COPY_LIMIT=64 "
            "NIBBLE_BUFFER_REUSE=poison NIBBLE_FORCE_KERNEL=softmax_ref,reference NIBBLE_FORCE_LAYOUT=oi "
            "NIBBLE_DEVICE_CAPS='{\"ptx\": 0}' NIBBLE_DUMP_TENSORS=other,prod NIBBLE_CACHE_DIR=" +
                folder + "/cache NIBBLE_DUMP_SELECTION=" + folder + "/selection.json NIBBLE_DUMP_DIR=" + folder +
                "/dump");
  expect_product_in("/0/y.npy");
  expect_dumps();
  output_of(explain, "NIBBLE_PRECISION=auto NIBBLE_FUSION=1 NIBBLE_SMALL_COPIES=auto NIBBLE_BUFFER_REUSE=on");
  output_of(explain, "NIBBLE_SMALL_COPIES=never NIBBLE_BUFFER_REUSE=off NIBBLE_CACHE_DIR=none");
  // That they are still read shows in a refusal.
  for (const std::string name :
       {"DEVICE", "PRECISION", "FUSION", "SMALL_COPIES", "SMALL_COPY_LIMIT", "BUFFER_REUSE", "DEVICE_CAPS"})
    EXPECT_EQ(command(run, "NIBBLE_" + name + "=nonsense").status, 1) << name;
}

TEST_F(ReleasedCommand, Explain) {
  expect_selection(output_of(explain + " --json"));
  EXPECT_THAT(output_of(explain + " --dot"), testing::StartsWith("digraph"));
  EXPECT_THAT(output_of(explain), HasSubstr("product"));
}

TEST_F(ReleasedCommand, Generate) {
  const std::string generate = "generate " + language_model() +
                               " --ids 1,2,3 --max-new-tokens 3 --temperature 0.8 --top-k 20 --top-p 0.9"
                               " --repetition-penalty 1.1 --seed 7 --prefill-chunk 2";
  const Json report = Json::parse(output_of(generate + " --json"));
  expect_keys(report, "device", "time_to_first_token_s tokens_per_s");
  const Json& tokens = report.at("tokens");
  EXPECT_EQ("[" + output_of(generate) + "]",
            "[" + tokens[0].dump() + "," + tokens[1].dump() + "," + tokens[2].dump() + "\n]");
  EXPECT_EQ(output_of(generate + " --stop-ids 999," + tokens[0].dump()), tokens[0].dump() + "\n");
}

TEST_F(ReleasedCommand, BenchALanguageModel) {
  const Json& report = language_model_report();
  expect_keys(report, "model device",
              "load_s first_token_after_start_s peak_host_bytes peak_device_bytes weight_bytes kv_cache_bytes "
              "read_ceiling_GB/s");
  expect_keys(report.at("tokens").at(1), "",
              "context time_to_first_token_ms prefill_tokens_per_s second_token_ms decode_tokens_per_s bytes_per_token "
              "launches_per_token share_of_ceiling");
  expect_keys(report.at("check"), "", "error_against_unfused_f32 error_against_reference_kernels");
  expect_keys(report.at("check").at("runs").at(0), "against", "context error");
}

TEST_F(ReleasedCommand, BenchAnyModel) {
  const std::string bench = "bench -m " + product_model() + " --json ";
  const Json report = Json::parse(output_of(bench + "-data_shape 'x[1,3]' -niter 2 -pc --trace " + folder + "/t.json"));
  expect_keys(report.at("latency"), "", "first_inference_ms iterations median_ms min_ms inferences_per_s");
  expect_keys(report.at("nodes").at(0), "kernel name", "us bytes share_of_ceiling");
  expect_keys(report.at("totals").at(0), "kernel", "bytes nodes us_each us share_of_ceiling");
  const Json event = Json::parse(text_of(folder + "/t.json")).at("traceEvents").at(0);
  expect_keys(event, "name cat ph", "pid tid ts dur");
  expect_keys(event.at("args"), "node", "bytes");

  // Status 1, for the missing model, means that the flags were understood.
  for (const std::string flags :
       {"-shape 'x[1,3]' -t 1", "--shape 'x[1,3]' --time 1 --pc", "--data_shape 'x[1,3]' --no-check --beside-loading",
        "--temperature 1 --top-k 2 --top-p 0.5 --repetition-penalty 2 --seed 1 --prefill-chunk 8"})
    EXPECT_EQ(command("bench nowhere.xml " + flags).status, 1) << flags;
}

TEST_F(ReleasedCommand, BenchKernels) {
  const Json report = Json::parse(output_of("bench --kernels --filter add_rms_norm/1x4096,none --sweep --json"));
  expect_keys(report, "device", "read_ceiling_GB/s");
  expect_keys(report.at("kernels").at(0), "family name kernel layout knobs", "us GB/s share_of_ceiling error");
  expect_kind(report.at("kernels").at(0), true, "chosen");
}

TEST_F(ReleasedCommand, Tune) {
  const Json report = Json::parse(output_of("tune " + product_model() + " --json --cache-dir " + folder));
  expect_keys(report, "device stored_in", "");
  expect_keys(report.at("results").at(0), "problem kernel knobs", "tried default_us best_us");
  EXPECT_TRUE(fs::exists(report.at("stored_in").get<std::string>()));
}

}  // namespace
}  // namespace released
