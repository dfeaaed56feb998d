#include "src/ir/model_path.hpp"

#include <algorithm>
#include <fstream>
#include <map>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"

namespace nibble::ir {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view usual_name = "openvino_model.xml";

bool is_file(const fs::path& path) {
  std::error_code ignored;
  return is_regular_file(path, ignored);
}

/// As one word of a shell's command.
std::string shell_word(const fs::path& path) {
  std::string word = "'";
  for (const char c : path.string()) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

fs::path folder_of(const fs::path& file) { return file.has_parent_path() ? file.parent_path() : "."; }

std::string export_command(std::string_view model, std::string_view task) {
  return fmt::format("optimum-cli export openvino -m {} --task {} --weight-format int4 FOLDER", model, task);
}

/// The exporter finds the task by itself only for a model on the hub.
std::string checkpoint_advice(const fs::path& folder) {
  const fs::path config = folder / "config.json";
  if (!is_file(config)) {
    return "It has no config.json beside it. Export the whole checkpoint: " +
           export_command("CHECKPOINT", "text-generation-with-past");
  }
  const std::string text = read_file(config);
  const bool generates = text.find("ForCausalLM") != std::string::npos || text.find("LMHeadModel") != std::string::npos;
  return generates ? "Export it: " + export_command(shell_word(folder), "text-generation-with-past")
                   : "Export it, with a TASK such as feature-extraction: " + export_command(shell_word(folder), "TASK");
}

/// What a file of another format is, and how to make IR of it; empty for any other file.
std::string foreign_file(const fs::path& file) {
  static const std::map<std::string, std::string_view> convertible{
      {".onnx", "an ONNX"}, {".pb", "a TensorFlow"}, {".tflite", "a TensorFlow Lite"}, {".pdmodel", "a PaddlePaddle"}};
  std::string start(4096, '\0');
  std::ifstream(file, std::ios::binary).read(start.data(), std::ssize(start));
  if (start.find("<net ") != std::string::npos) return {};

  const std::string extension = lower_case(file.extension().string());
  if (extension == ".gguf" || start.starts_with("GGUF")) {
    return "a GGUF file, not OpenVINO IR. Export the checkpoint that it was made from: " +
           export_command("HUGGING_FACE_ID", "text-generation-with-past");
  }
  if (const auto found = convertible.find(extension); found != convertible.end()) {
    return fmt::format("{} model, not OpenVINO IR. Convert it: ovc {} --output_model {}", found->second,
                       shell_word(file), shell_word(fs::path(file).replace_extension(".xml")));
  }
  if (extension == ".safetensors")
    return "a checkpoint's safetensors file, not OpenVINO IR. " + checkpoint_advice(folder_of(file));
  if (extension == ".pt" || extension == ".pth" || file.filename().string().starts_with("pytorch_model"))
    return "a PyTorch checkpoint, not OpenVINO IR. " + checkpoint_advice(folder_of(file));
  return {};
}

void refuse_foreign_file(const fs::path& file) {
  const fs::path own_xml = fs::path(file).replace_extension(".xml");
  const std::string what = foreign_file(file);
  if (what.empty() && file.extension() == ".bin" && is_file(own_xml))
    fail("{} holds a model's weights: give its graph, {}", file.string(), own_xml.string());
  if (what.empty()) return;
  const fs::path beside = is_file(own_xml) ? own_xml : folder_of(file) / usual_name;
  fail("{} is {}{}", file.string(), what, is_file(beside) ? "\nOr give the IR beside it: " + beside.string() : "");
}

/// For a folder without the usual file.
void refuse_foreign_folder(const fs::path& folder) {
  constexpr std::size_t most_entries = 1000;
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; entry != end && files.size() < most_entries;
       entry.increment(error)) {
    files.push_back(entry->path());
  }
  std::erase_if(files, [](const fs::path& file) { return !is_file(file); });
  std::ranges::sort(files);

  std::vector<std::string> graphs;
  for (const fs::path& file : files) {
    if (file.extension() == ".xml") graphs.push_back(file.string());
  }
  if (!graphs.empty()) fail("{} has no {}: give one of {}", folder.string(), usual_name, join(graphs));
  const bool has_weights = std::ranges::any_of(files, [](const fs::path& file) {
    return file.extension() == ".safetensors" || file.filename().string().starts_with("pytorch_model");
  });
  if (has_weights && is_file(folder / "config.json"))
    fail("{} is a Hugging Face checkpoint, not OpenVINO IR. {}", folder.string(), checkpoint_advice(folder));
  for (const fs::path& file : files) {
    if (const std::string what = foreign_file(file); !what.empty())
      fail("{} has no {}, and {} is {}", folder.string(), usual_name, file.filename().string(), what);
  }
}

}  // namespace

fs::path find_xml(const fs::path& path) {
  if (is_file(path)) refuse_foreign_file(path);
  std::error_code ignored;
  if (!is_directory(path, ignored)) return path;
  if (exists(path / usual_name, ignored)) return path / usual_name;
  if (exists(path / language_model_name, ignored)) return path / language_model_name;
  refuse_foreign_folder(path);
  return path / usual_name;
}

}  // namespace nibble::ir
