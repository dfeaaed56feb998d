#include "src/plugin/settings.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/fail.hpp"
#include "base/text.hpp"
#include "graph/onednn/call.hpp"
#include "nibble/shape.hpp"

namespace nibble {
namespace {

std::string variable(const char* name, std::string_view fallback = {}) {
  const char* value = std::getenv(name);
  return std::string(value != nullptr && *value != '\0' ? value : fallback);
}

std::vector<std::string> list_variable(const char* name) {
  const std::string text = variable(name);
  const std::vector<std::string_view> pieces = split(text, ',');
  return {pieces.begin(), pieces.end()};
}

template <class Enum>
Enum parse_choice(std::string_view text, std::string_view what, const std::vector<std::string>& names) {
  const auto found = std::ranges::find(names, lower_case(text));
  if (found == names.end()) fail("{} must be one of {}, not '{}'", what, join(names), text);
  return static_cast<Enum>(found - names.begin());
}

std::filesystem::path default_cache_dir() {
  const std::filesystem::path home = variable("HOME");
  const std::filesystem::path base = variable("XDG_CACHE_HOME", home.empty() ? "" : (home / ".cache").string());
  return base.empty() ? base : base / "nibble";
}

}  // namespace

Precision parse_precision(std::string_view text) {
  return parse_choice<Precision>(text, "the precision", {"auto", "f32"});
}

SmallCopies parse_small_copies(std::string_view text) {
  return parse_choice<SmallCopies>(text, "small copies", {"auto", "always", "never"});
}

std::optional<DataType> parse_kv_cache_type(std::string_view text) {
  constexpr std::array<std::optional<DataType>, 4> types{std::nullopt, DataType::f32, DataType::f16, DataType::u8};
  return types.at(parse_choice<std::size_t>(text, "the KV cache's type", {"auto", "f32", "f16", "u8"}));
}

Options complete(Options options) {
  if (!options.precision) options.precision = parse_precision(variable("NIBBLE_PRECISION", "auto"));
  if (!options.fusion)
    options.fusion = parse_choice<int>(variable("NIBBLE_FUSION", "1"), "NIBBLE_FUSION", {"0", "1"}) == 1;
  if (!options.small_copies) options.small_copies = parse_small_copies(variable("NIBBLE_SMALL_COPIES", "auto"));
  if (!options.small_copy_limit) {
    const auto limit = parse_integer(variable("NIBBLE_SMALL_COPY_LIMIT", "262144"));
    if (!limit || *limit < 0) fail("NIBBLE_SMALL_COPY_LIMIT must be a number of bytes");
    options.small_copy_limit = *limit;
  }
  if (!options.buffer_reuse)
    options.buffer_reuse = parse_choice<BufferReuse>(variable("NIBBLE_BUFFER_REUSE", "on"), "NIBBLE_BUFFER_REUSE",
                                                     {"on", "off", "poison"});
  if (const std::string text = variable("NIBBLE_KV_CACHE_TOKENS"); !options.kv_cache_tokens && !text.empty()) {
    options.kv_cache_tokens = parse_integer(text);
    if (!options.kv_cache_tokens) fail("NIBBLE_KV_CACHE_TOKENS must be a number of tokens");
  }
  if (const std::int64_t tokens = options.kv_cache_tokens.value_or(1); tokens < 1 || tokens > max_elements)
    fail("the KV cache must hold between 1 and 2^48 tokens, not {}", tokens);
  options.kv_cache_type = parse_kv_cache_type(options.kv_cache_type ? to_string(*options.kv_cache_type)
                                                                    : variable("NIBBLE_KV_CACHE_TYPE", "auto"));
  if (options.cache_dir.empty()) options.cache_dir = variable("NIBBLE_CACHE_DIR", default_cache_dir().string());
  if (options.cache_dir == "none") options.cache_dir.clear();
  if (options.force_kernel.empty()) options.force_kernel = list_variable("NIBBLE_FORCE_KERNEL");
  if (options.force_layout.empty()) options.force_layout = variable("NIBBLE_FORCE_LAYOUT");
  if (options.device_caps.empty()) options.device_caps = variable("NIBBLE_DEVICE_CAPS");
  if (options.dump_selection.empty()) options.dump_selection = variable("NIBBLE_DUMP_SELECTION");
  if (options.dump_dir.empty()) options.dump_dir = variable("NIBBLE_DUMP_DIR");
  if (options.dump_tensors.empty()) options.dump_tensors = list_variable("NIBBLE_DUMP_TENSORS");
  if (!options.dump_tensors.empty() && options.dump_dir.empty())
    fail("tensors can be dumped only into a dump folder: give --dump-dir or NIBBLE_DUMP_DIR");
  return options;
}

std::string device_or_default(const std::string& name) { return name.empty() ? variable("NIBBLE_DEVICE") : name; }

ocl::Device& find_device(const std::string& name) {
  const std::string id = device_or_default(name);
  if (id.find(',') != std::string::npos) fail("this takes one device, not the list '{}': only a model can be cut", id);
  ocl::Device& device = ocl::Device::find(id);
  device.offer_to_library(onednn::open);
  return device;
}

std::shared_ptr<const ocl::Runtime> open_runtime(const std::string& device, const Options& options) {
  return std::make_shared<ocl::Runtime>(find_device(device), complete(options));
}

}  // namespace nibble
