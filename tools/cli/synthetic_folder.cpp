#include "tools/cli/synthetic_folder.hpp"

#include <cerrno>
#include <cstdlib>

#include "base/fail.hpp"
#include "kernel_selector/device_caps.hpp"
#include "nibble/core.hpp"
#include "src/plugin/settings.hpp"
#include "src/plugin/targets.hpp"
#include "tools/models/synthetic.hpp"

namespace nibble::cli {
namespace {

namespace fs = std::filesystem;
using models::WeightFormat;

constexpr const char* model_files[] = {"openvino_model.xml", "openvino_model.bin"};
constexpr std::int64_t mxfp4_group = 32;

WeightFormat parse_weight_format(const std::string& name) {
  if (name == "int4") return WeightFormat::int4;
  if (name == "nf4") return WeightFormat::nf4;
  if (name == "mxfp4") return WeightFormat::mxfp4;
  if (name == "int8") return WeightFormat::int8;
  if (name == "fp16" || name == "f16") return WeightFormat::f16;
  if (name == "fp32" || name == "f32") return WeightFormat::f32;
  fail("--weight-format must be int4, nf4, mxfp4, int8, fp16 or fp32, not '{}'", name);
}

models::Architecture architecture_of(const SyntheticSettings& given) {
  models::Architecture a = models::find_architecture(given.name);
  a.weight_format = parse_weight_format(given.weight_format);
  a.symmetric = given.symmetric;
  a.all_layers = given.all_layers;
  const bool is_mxfp4 = a.weight_format == WeightFormat::mxfp4;
  a.group = given.group_size.value_or(is_mxfp4 ? mxfp4_group : a.group);
  if (is_mxfp4 && a.group != mxfp4_group) fail("mxfp4 has groups of {}, not {}", mxfp4_group, a.group);
  a.ratio = given.ratio.value_or(a.ratio);
  if (a.group < 1 && a.group != -1) fail("--group-size must be positive, or -1 for one group a row, not {}", a.group);
  if (!(a.ratio >= 0 && a.ratio <= 1)) fail("--ratio must be from 0 to 1, not {}", a.ratio);
  const bool four_bits = a.weight_format == WeightFormat::int4 || a.weight_format == WeightFormat::nf4 || is_mxfp4;
  if (!four_bits && (given.group_size.value_or(-1) != -1 || a.ratio != 1 || a.all_layers))
    fail("--group-size, --ratio and --all-layers are for int4, nf4 and mxfp4, not {}", given.weight_format);
  if (a.symmetric && a.weight_format != WeightFormat::int4 && a.weight_format != WeightFormat::int8)
    fail("--sym is for int4 and int8, not {}", given.weight_format);
  if (given.layers > a.layers) fail("--layers is {}, but the model has only {}", *given.layers, a.layers);
  a.layers = given.layers.value_or(a.layers);
  return a;
}

fs::path new_temporary_folder() {
  std::string name = fs::temp_directory_path() / "nibble-synthetic-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) fail("cannot create {}: {}", name, std::generic_category().message(errno));
  return name;
}

void check_room(std::size_t bytes, const bench::Settings& settings) {
  // The benchmark times opening the device, so that is done here only if it may save a long wait.
  constexpr std::size_t slow_to_write = std::size_t{8} << 30;
  if (bytes < slow_to_write || settings.splits_experts) return;
  std::int64_t room = 0;
  for (const NamedTarget& named : find_targets(settings.device, complete(settings.options)))
    room += named.target.free_bytes();
  if (std::cmp_greater(bytes, room))
    fail(
        "the weights take {:.1f} GB, and {} has {:.1f} GB; --layers N writes only the first N layers, and --device "
        "GPU,CPU cuts the model",
        1e-9 * bytes, Core().get_device_info(settings.device).name, 1e-9 * room);
}

}  // namespace

SyntheticFolder::SyntheticFolder(const SyntheticSettings& synthetic, const bench::Settings& settings,
                                 const fs::path& kept_in)
    : temporary_(kept_in.empty()) {
  const models::Architecture architecture = architecture_of(synthetic);
  path_ = temporary_ ? new_temporary_folder() : kept_in;
  for (const char* file : model_files) {
    if (exists(path_ / file))
      fail("{} holds a model already; name an empty folder for the synthetic one", path_.string());
  }
  try {
    models::write_synthetic(architecture, path_, 1, [&](std::size_t bytes) {
      check_room(bytes, settings);
      fmt::print(stderr, "Writing {} layers with {:.3g} GB of {} weights\n", architecture.layers, 1e-9 * bytes,
                 synthetic.weight_format);
    });
  } catch (...) {
    remove();
    throw;
  }
}

SyntheticFolder::~SyntheticFolder() {
  if (temporary_) remove();
}

void SyntheticFolder::remove() const {
  std::error_code ignored;
  for (const char* file : model_files) fs::remove(path_ / file, ignored);
  if (temporary_) fs::remove(path_, ignored);
}

}  // namespace nibble::cli
