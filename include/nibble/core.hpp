#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "nibble/compiled_model.hpp"
#include "nibble/explanation.hpp"
#include "nibble/options.hpp"

namespace nibble {

struct DeviceInfo {
  /// GPU.0, CPU.1, ...
  std::string id;
  std::string name;
  /// portable, subgroups or ptx.
  std::string tier;
  /// All its capabilities as a JSON object, which `Core::explain` and `Options::device_caps` accept.
  std::string description;
};

/// Where everything starts. A model is an .xml file with its .bin beside it, or a folder with openvino_model.xml.
/// A multimodal export's folder gives its language model, joined to its text embeddings so that it takes input_ids.
/// A device is GPU, CPU, GPU.1, ...; an empty name means $NIBBLE_DEVICE, else the best GPU, else the CPU. A list
/// such as "GPU,CPU" or "GPU.0:6G,GPU.1" cuts a model between its layers, with at most so many bytes of weights.
class Core {
 public:
  /// GPUs, the best first, then CPUs. Empty without an OpenCL driver.
  std::vector<std::string> get_available_devices() const;
  DeviceInfo get_device_info(const std::string& device = {}) const;

  CompiledModel compile_model(const std::filesystem::path& model, const std::string& device = {},
                              const Options& options = {}) const;

  /// The kernels that would run for inputs of these shapes; inputs that are left out stay dynamic, unless they
  /// follow from a language model's `input_ids`. It loads no weights.
  /// `device` may also be a .json file that describes a device, which need not be present.
  Explanation explain(const std::filesystem::path& model, const std::string& device = {}, const Options& options = {},
                      const std::map<std::string, Shape>& shapes = {}) const;
  /// The same for a step of a language model, as an Engine runs it.
  Explanation explain_step(const std::filesystem::path& model, const ExplainedStep& step,
                           const std::string& device = {}, const Options& options = {}) const;
};

}  // namespace nibble
