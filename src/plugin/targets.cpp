#include "src/plugin/targets.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"
#include "src/plugin/settings.hpp"
#include "src/plugin/summary.hpp"

namespace nibble {
namespace {

constexpr std::size_t most_targets = 16;

bool is_description(std::string_view name) { return name.ends_with(".json"); }

selector::DeviceCaps read_description(const std::string& path) {
  const std::string description = read_file(path);
  selector::DeviceCaps defaults;
  defaults.max_allocation = defaults.global_memory = std::int64_t{1} << 32;
  try {
    return with_overrides(defaults, description);
  } catch (const Error& error) {
    fail("cannot use {}: {}", path, error.what());
  }
}

std::int64_t parse_size(std::string_view text) {
  const std::string lower = lower_case(trim(text));
  const std::size_t digits = std::min(lower.find_first_not_of("0123456789."), lower.size());
  const std::optional<double> number = parse_float(lower.substr(0, digits));
  const std::string_view unit = trim(std::string_view(lower).substr(digits));
  double decimal = 1;
  double binary = 1;
  for (const std::string letter : {"k", "m", "g", "t"}) {
    decimal *= 1000, binary *= 1024;
    if (number && (unit == letter || unit == letter + "b" || unit == letter + "ib"))
      return static_cast<std::int64_t>(std::min(*number * (unit.size() == 3 ? binary : decimal), 0x1p62));
  }
  fail("a device's limit on weights is a size with a unit, such as 6G, 512MB or 1.5GiB, not '{}'", text);
}

NamedTarget find_target(std::string_view entry, const Options& options, bool takes_descriptions) {
  const std::size_t colon = is_description(entry) ? std::string_view::npos : entry.rfind(':');
  NamedTarget found{std::string(trim(entry.substr(0, colon))), nullptr, {}};
  if (takes_descriptions && is_description(found.name)) {
    found.target.caps = read_description(found.name);
  } else {
    found.device = &find_device(found.name.empty() ? "AUTO" : found.name);
    found.name = found.device->id();
    found.target = {found.device->caps(), found.device->live_bytes()};
  }
  if (!options.device_caps.empty()) found.target.caps = with_overrides(found.target.caps, options.device_caps);
  if (colon != std::string_view::npos) found.target.most_weights = parse_size(entry.substr(colon + 1));
  return found;
}

std::int64_t room_of(const graph::Target& target) {
  return std::min(target.free_bytes(), target.most_weights.value_or(target.free_bytes()));
}

std::string bytes_text(std::int64_t bytes) { return size_text(static_cast<double>(bytes)); }

}  // namespace

std::vector<NamedTarget> find_targets(const std::string& list, const Options& options, bool takes_descriptions) {
  const std::string text = device_or_default(list);
  std::error_code ignored;
  // A path may hold commas.
  const bool is_one = trim(text).empty() || (is_description(text) && std::filesystem::exists(text, ignored));
  const std::vector<std::string_view> entries = is_one ? std::vector<std::string_view>{text} : split(text, ',');
  if (entries.size() > most_targets)
    fail("a model is cut among at most {} devices, not {}", most_targets, entries.size());
  std::vector<NamedTarget> targets;
  for (const std::string_view entry : entries) {
    if (entry.empty() && !is_one) fail("the list of devices '{}' has an empty entry", text);
    NamedTarget found = find_target(entry, options, takes_descriptions);
    const auto is_taken = [&](const NamedTarget& other) {
      return other.device == found.device && !other.target.most_weights;
    };
    if (found.device != nullptr && std::ranges::any_of(targets, is_taken))
      fail("the list of devices '{}' names {} twice, and without a limit the first time", text, found.name);
    targets.push_back(std::move(found));
  }
  std::ranges::stable_sort(targets, {}, [](const NamedTarget& named) {
    const auto rank = [&] { return std::ranges::find(ocl::Device::all(), named.device) - ocl::Device::all().begin(); };
    return std::pair(!named.target.caps.gpu, named.device != nullptr ? rank() : 0);
  });
  return targets;
}

ocl::Runtimes open_runtimes(std::span<const NamedTarget> targets, const Options& options) {
  ocl::Runtimes runtimes;
  for (const NamedTarget& named : targets) runtimes.push_back(std::make_shared<ocl::Runtime>(*named.device, options));
  return runtimes;
}

std::shared_ptr<graph::Program> compile_for(std::vector<NamedTarget>& targets, const Options& options,
                                            const std::function<graph::Graph()>& read) {
  while (true) {
    std::vector<graph::Target> given;
    for (const NamedTarget& named : targets) given.push_back(named.target);
    auto program = std::make_shared<graph::Program>(read(), std::move(given), options);
    const std::vector<std::int64_t>& layers = program->graph().layers_by_part;
    if (std::ranges::count(layers, 0) == 0) return program;
    // Some fusions suit only one kind of device, so what remains may get a better program.
    for (std::size_t part = layers.size(); part-- > 0;) {
      if (layers[part] == 0) targets.erase(targets.begin() + static_cast<std::ptrdiff_t>(part));
    }
  }
}

std::optional<SlowPath> find_shortage(const graph::Program& program, std::span<const NamedTarget> targets) {
  const std::size_t last = targets.size() - 1;
  const graph::Target& target = targets[last].target;
  if (program.weight_bytes(last) <= room_of(target)) return std::nullopt;
  const std::string left =
      last > 0 ? fmt::format(", of which {} are left for the last device", bytes_text(program.weight_bytes(last))) : "";
  const bool is_limited = room_of(target) < target.free_bytes();
  SlowPath shortage{"the model does not fit",
                    fmt::format("its weights need {}{}, and {} ({}) {}", bytes_text(program.weight_bytes()), left,
                                targets[last].name, target.caps.name,
                                is_limited ? fmt::format("is limited to {}", bytes_text(room_of(target)))
                                           : fmt::format("has {} free", bytes_text(room_of(target)))),
                    "cut it among more devices, as with --device GPU.0,GPU.1 or --device GPU,CPU"};
  if (targets[last].device == nullptr) return shortage;
  std::vector<std::string> ids;
  for (const ocl::Device* device : ocl::Device::all()) ids.push_back(device->id());
  if (ids.size() > targets.size()) shortage.remedy += fmt::format("; this machine has {}", join(ids));
  return shortage;
}

}  // namespace nibble
