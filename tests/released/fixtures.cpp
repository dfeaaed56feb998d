// Written against release 0.1.0 (commit 1ee4476), and never edited to follow a change: see README.md.
#include "fixtures.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <sstream>

namespace released {
namespace {

constexpr const char* product_xml = R"(<?xml version="1.0"?>
<net name="product" version="11">
  <layers>
    <layer id="0" name="x" type="Parameter" version="opset1">
      <data shape="?,3" element_type="f32"/>
      <output><port id="0" precision="FP32" names="x,features"><dim>-1</dim><dim>3</dim></port></output>
    </layer>
    <layer id="1" name="weights" type="Const" version="opset1">
      <data element_type="f32" shape="2,3" offset="0" size="24"/>
      <output><port id="0" precision="FP32"><dim>2</dim><dim>3</dim></port></output>
    </layer>
    <layer id="2" name="product" type="MatMul" version="opset1">
      <data transpose_a="false" transpose_b="true"/>
      <input><port id="0"><dim>-1</dim><dim>3</dim></port><port id="1"><dim>2</dim><dim>3</dim></port></input>
      <output><port id="2" precision="FP32" names="y"><dim>-1</dim><dim>2</dim></port></output>
    </layer>
    <layer id="3" name="result" type="Result" version="opset1">
      <input><port id="0"><dim>-1</dim><dim>2</dim></port></input>
    </layer>
  </layers>
  <edges>
    <edge from-layer="0" from-port="0" to-layer="2" to-port="0"/>
    <edge from-layer="1" from-port="0" to-layer="2" to-port="1"/>
    <edge from-layer="2" from-port="2" to-layer="3" to-port="0"/>
  </edges>
</net>
)";

struct Synthetic {
  std::string folder = new_folder();
  Json report = Json::parse(output_of("bench --synthetic qwen2-tiny " + folder +
                                      " --context 3,4 --max-new-tokens 3 --niter 1 --check --json"));
};

const Synthetic& synthetic() {
  static const Synthetic once;
  return once;
}

}  // namespace

fs::path new_folder() {
  static struct Root {
    fs::path path = fs::path("/tmp") / ("nibble-released-" + std::to_string(getpid()));
    int count = 0;
    ~Root() {
      std::error_code ignored;
      fs::remove_all(path, ignored);
    }
  } root;
  fs::path folder = root.path / std::to_string(root.count++);
  fs::create_directories(folder);
  return folder;
}

std::string text_of(const fs::path& file) {
  std::ostringstream text;
  text << std::ifstream(file, std::ios::binary).rdbuf();
  return text.str();
}

void write(const fs::path& file, const std::string& bytes) {
  fs::create_directories(file.parent_path());
  std::ofstream(file, std::ios::binary) << bytes;
}

Outcome command(const std::string& arguments, const std::string& variables) {
  const std::string folder = new_folder();
  const std::string program = fs::read_symlink("/proc/self/exe").parent_path() / "nibble";
  const std::string line = variables + " '" + program + "' " + arguments + " >" + folder + "/out 2>" + folder + "/err";
  const int status = std::system(line.c_str());  // NOLINT(bugprone-command-processor): as a user's script would.
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, text_of(folder + "/out"), text_of(folder + "/err")};
}

std::string output_of(const std::string& arguments, const std::string& variables) {
  const Outcome outcome = command(arguments, variables);
  EXPECT_EQ(outcome.status, 0) << variables << " nibble " << arguments << "\n" << outcome.err;
  return outcome.out;
}

const std::string& product_model() {
  static const std::string path = [] {
    const fs::path folder = new_folder();
    const std::array<float, 6> weights{1, 2, 3, 4, 5, 6};
    write(folder / "model.bin", {reinterpret_cast<const char*>(weights.data()), sizeof(weights)});
    write(folder / "model.xml", product_xml);
    return (folder / "model.xml").string();
  }();
  return path;
}

const std::string& language_model() { return synthetic().folder; }

const Json& language_model_report() { return synthetic().report; }

}  // namespace released
