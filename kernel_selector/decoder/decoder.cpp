#include <algorithm>
#include <cmath>
#include <set>

#include "base/arithmetic.hpp"
#include "kernel_selector/decoder/stage_kinds.hpp"
#include "kernel_selector/decoder/stage_refusal.hpp"

namespace nibble::selector {
namespace {

/// Each kind of product has its own code.
constexpr std::int64_t most_product_kinds = 24;
constexpr std::size_t held_arguments = 8;
constexpr std::int64_t kib = 1024;
/// What memory could deliver in the time that this kernel saves a layer of experts.
constexpr double launches_as_bytes = 100e6;

/// What sweeps found best. Without bulk copies the ring is small, and should still hold several rounds.
Knobs default_knobs(const DeviceCaps& device) {
  return {{"round_kib", device.bulk_local_memory > 0 ? 32 : 16},
          {"wanted_kib", 48},
          {"early_kib", 12},
          {"exchange_kib", 40},
          {"polled_kib", 12},
          {"split_kib", 32}};
}

StageKinds kinds_for(const Decoder& region, const DeviceCaps& device, const Knobs& knobs) {
  return find_stage_kinds(region, {device.compute_units, knobs.at("round_kib") * kib, knobs.at("exchange_kib") * kib});
}

/// The ring gets what local memory the rest leaves.
std::int64_t ring_bytes(const StageKinds& kinds, const DeviceCaps& device) {
  return (decoder_local_memory(device) - kinds.local_bytes - kinds.slack) / 128 * 128;
}

std::set<std::size_t> held_inputs(const Decoder& region) {
  std::set<std::size_t> held;
  for (const Decoder::Node& node : region.body) {
    for (const Decoder::Link& link : node.inputs) {
      if (link.from == Decoder::Link::From::input) held.insert(link.index);
    }
  }
  return held;
}

/// Each row reads its experts for itself. This gives the bytes of a layer that rows with an expert in common read
/// again, if they choose evenly. The grouped GEMM reads them once.
double reread_bytes(const Decoder& region) {
  double bytes = 0;
  double layers = 0;
  for (const Decoder::Node& node : region.body) {
    layers += std::holds_alternative<ExpertRouting>(node.params) ? 1 : 0;
    const auto* product = std::get_if<ExpertProduct>(&node.params);
    if (product == nullptr) continue;
    const auto experts = static_cast<double>(product->each.weights.experts);
    const auto picks = static_cast<double>(product->rows);
    const auto rows = static_cast<double>(region.rows);
    const double chosen = experts * (1 - std::pow(1 - picks / rows / experts, rows));
    bytes += (picks - chosen) * static_cast<double>(product->each.weights.payload_bytes());
  }
  return bytes / std::max(layers, 1.0);
}

Verdict accepts(const Decoder& region, const DeviceCaps& device) {
  if (!device.has_mma() || device.max_group_size < 256)
    return refuse("the device has no mma.sync (inline PTX, compute capability 8.0)");
  if (decoder_local_memory(device) == 0) return refuse("a kernel on this device cannot have 96 KiB of local memory");
  if (!region.hindrance.empty()) return refuse("{}", region.hindrance);
  if (region.rows == dynamic) return refuse("the row count is not known yet");
  if (region.rows < 1 || region.rows > Decoder::most_rows)
    return refuse("{} rows; this kernel takes 1 to {}", region.rows, Decoder::most_rows);
  if (const std::string reason = stage_refusal(region, device); !reason.empty()) return refuse("{}", reason);
  if (const double bytes = reread_bytes(region); bytes > launches_as_bytes)
    return refuse("its rows would read {:.0f} MB of a layer's experts more than once", bytes / 1e6);
  if (held_inputs(region).size() > held_arguments)
    return refuse("the region reads {} tensors that are no constants; the limit is {}", held_inputs(region).size(),
                  held_arguments);
  const StageKinds kinds = kinds_for(region, device, default_knobs(device));
  if (kinds.product_kinds == 0 || kinds.product_kinds > most_product_kinds)
    return refuse("the region has {} kinds of product; it takes 1 to {}", kinds.product_kinds, most_product_kinds);
  if (ring_bytes(kinds, device) < kinds.round_bytes)
    return refuse("the layers leave too little local memory for their weights");
  return accept(Priority::specialised);
}

std::vector<Knobs> variants(const Decoder& region, const DeviceCaps& device) {
  std::vector<Knobs> all{default_knobs(device)};
  const std::vector<std::pair<std::string, std::int64_t>> changes{
      {"round_kib", 16},    {"round_kib", 32},     {"wanted_kib", 80}, {"early_kib", 48},
      {"exchange_kib", 10}, {"exchange_kib", 160}, {"polled_kib", 64}, {"split_kib", 64}};
  for (const auto& [knob, value] : changes) {
    Knobs knobs = all.front();
    knobs[knob] = value;
    const StageKinds kinds = kinds_for(region, device, knobs);
    if (knobs != all.front() && ring_bytes(kinds, device) >= kinds.round_bytes) all.push_back(knobs);
  }
  return all;
}

Arg step_of(const Decoder& region) {
  const auto node = std::ranges::find_if(
      region.body, [](const Decoder::Node& each) { return std::holds_alternative<Attention>(each.params); });
  return Arg::input(node->input(Attention::step_input).index);
}

Plan plan(const Decoder& region, const DeviceCaps& device, const Knobs& knobs) {
  const StageKinds kinds = kinds_for(region, device, knobs);
  const StageList list = list_stages(region, kinds.stages, device.compute_units);
  const std::int64_t count = std::ssize(kinds.stages);
  Plan plan;
  const Arg exchange = plan.add_scratch(4 * list.exchange_words);
  // The kernel loads one stage ahead.
  const Arg stages = plan.add_scratch(128 * (count + 1));

  Launch begin("decoder_begin", device, Tier::ptx, 256);
  begin.cover(std::max(list.exchange_words / 4, 16 * count));
  begin.args = {
      Arg::table(list.words), Arg::addresses(list.inputs),        exchange, Arg::output(0), stages, Arg::output(1),
      Arg::int32(count),      Arg::int32(list.exchange_words / 4)};
  begin.passes_addresses_on = true;

  Launch launch("decoder_persistent_mma", device, Tier::ptx,
                32 * (device.ptx_emulated ? decoder_warps : decoder_warps + 1));
  launch.defines.append(kinds.defines)
      .integer("WORKERS", 32 * decoder_warps)
      .integer("LAG", stage_lag)
      .integer("ROLL_WORDS", roll_words);
  launch.defines.boolean("BULK_COPIES", device.bulk_local_memory > 0)
      .integer("RING_BYTES", ring_bytes(kinds, device))
      .integer("RING_SLACK", kinds.slack);
  launch.defines.integer("WANTED_BYTES", knobs.at("wanted_kib") * kib)
      .integer("EARLY_BYTES", knobs.at("early_kib") * kib);
  launch.defines.integer("POLLED_BYTES", knobs.at("polled_kib") * kib)
      .integer("SPLIT_BYTES", knobs.at("split_kib") * kib);
  launch.args = {stages, Arg::int32(count), step_of(region), exchange, Arg::output(1), Arg::output(0)};
  const std::size_t first_held = launch.args.size();
  for (const std::size_t input : held_inputs(region)) launch.args.push_back(Arg::input(input));
  launch.args.resize(first_held + held_arguments);
  launch.groups[0] = device.compute_units;
  plan.items = {begin, launch};
  return plan;
}

Plan no_launches(const Decoder& /*region*/, const DeviceCaps& /*device*/, const Knobs& /*knobs*/) { return {}; }

const Kernel<Decoder> persistent{"decoder_persistent_mma", accepts, plan, variants, 2e-3};
const Kernel<Decoder> separate{Decoder::separate, accept_all<Priority::reference>, no_launches};

}  // namespace

std::int64_t Decoder::trace_words() const {
  std::int64_t words = std::ssize(body) + 1;
  for (const Node& node : body) {
    if (const auto* routing = std::get_if<ExpertRouting>(&node.params)) words += rows * routing->top_k;
  }
  return words;
}

Eltwise in_rows(Eltwise eltwise, std::int64_t rows) {
  const Shape whole = eltwise.shape;
  const auto is_dense = [&](const Shape& shape) { return shape == whole || element_count(shape) == 1; };
  if (element_count(whole) <= 0 || element_count(whole) % rows != 0 || !std::ranges::all_of(eltwise.shapes, is_dense))
    return eltwise;
  eltwise.shape = {rows, element_count(whole) / rows};
  std::ranges::replace(eltwise.shapes, whole, eltwise.shape);
  return eltwise;
}

std::int64_t decoder_local_memory(const DeviceCaps& device) {
  if (!device.has_mma()) return 0;
  return device.bulk_local_memory > 0 ? device.bulk_local_memory : device.extended_local_memory;
}

KernelList<Decoder> kernels(const Decoder& /*region*/) {
  static constexpr std::array list{&persistent, &separate};
  return list;
}

// Layers that repeat add nothing, so that a few can be timed for all.
std::string tuning_key(const Decoder& region) {
  std::set<std::string> matrices;
  for (const Decoder::Node& node : region.body) {
    if (const auto product = product_of(node.params)) matrices.insert(product->fc.weights.key());
  }
  std::string key = fmt::format("region rows={}", region.rows);
  for (const std::string& matrix : matrices) key += "; " + matrix;
  return key;
}

}  // namespace nibble::selector
