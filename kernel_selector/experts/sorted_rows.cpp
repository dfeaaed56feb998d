#include "kernel_selector/experts/sorted_rows.hpp"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.hpp"

namespace nibble::selector {
namespace {

double experts_with_rows(const ExpertProduct& product) {
  const auto experts = static_cast<double>(product.each.weights.experts);
  if (product.routed == 0) return experts;
  const auto top_k = static_cast<double>(product.top_k);
  const double passed_over = std::max(0.0, 1 - top_k / experts);
  return experts * (1 - std::pow(passed_over, std::max(1.0, static_cast<double>(product.rows) / top_k)));
}

}  // namespace

double rows_an_expert(const ExpertProduct& product) {
  return std::max(1.0, static_cast<double>(product.rows) / experts_with_rows(product));
}

std::int64_t most_tiles(const ExpertProduct& product, std::int64_t tile_rows) {
  const std::int64_t experts = product.each.weights.experts;
  if (product.routed == 0) return experts * ceil_div(product.rows / experts, tile_rows);
  return (product.rows + std::min(experts, product.rows) * (tile_rows - 1)) / tile_rows;
}

double expected_tiles(const ExpertProduct& product, std::int64_t tile_rows) {
  const auto most = static_cast<double>(most_tiles(product, tile_rows));
  if (product.routed == 0) return most;
  if (product.rows / product.top_k <= tile_rows) return experts_with_rows(product);
  // Trained routers load their experts unevenly, so an expert's last tile is half empty whatever the mean.
  const double each = std::max(1.0, rows_an_expert(product) / static_cast<double>(tile_rows) + 0.5);
  return std::min(most, each * experts_with_rows(product));
}

std::string sort_refusal(const ExpertProduct& product, const DeviceCaps& device) {
  // A value from each item of the largest work-group that sorts, and what else its kernel keeps.
  constexpr std::int64_t bytes_beside_tables = 2560;
  const std::int64_t experts = product.each.weights.experts;
  if (12 * experts + bytes_beside_tables > device.local_memory)
    return fmt::format("the counts of {} experts do not fit in local memory", experts);
  return {};
}

Priority grouped_priority(const ExpertProduct& product, const DeviceCaps& device, double least_rows) {
  // What a compute unit reads in the time that the sort and its launch take.
  constexpr double sort_bytes = 150'000;
  const double repeated_reads = static_cast<double>(product.rows) - experts_with_rows(product);
  const bool pays = rows_an_expert(product) >= least_rows &&
                    repeated_reads * static_cast<double>(product.each.weights.payload_bytes()) >
                        sort_bytes * static_cast<double>(device.compute_units);
  return pays ? Priority::specialised : Priority::general;
}

void define_experts(Defines& defines, const ExpertProduct& product, std::optional<std::int64_t> tile_rows) {
  const WeightsFormat& weights = product.each.weights;
  defines.integer("EXPERTS", weights.experts).integer("EXPERT_STRIDE", weights.expert_stride());
  if (product.routed > 0) defines.integer("ROUTED", product.routed);
  if (tile_rows) defines.integer("SORTED_TILE_ROWS", *tile_rows);
}

Arg add_sort(Plan& plan, Launch& launch, const ExpertProduct& product, const DeviceCaps& device,
             std::int64_t tile_rows) {
  const std::int64_t tiles = most_tiles(product, tile_rows);
  // Each part counts all the rows, so a CPU has only one.
  const std::int64_t parts =
      std::clamp<std::int64_t>(ceil_div(product.rows, launch.group_size), 1, device.gpu ? device.compute_units : 1);
  Arg table = plan.add_scratch(4 + 4 * tiles * (2 + tile_rows));
  launch.groups[0] += parts;
  launch.args.insert(launch.args.end(), {Arg::input(FullyConnected::experts_input), table, Arg::int32(product.rows),
                                         Arg::int32(tiles), Arg::int32(parts)});
  return table;
}

Plan with_sorted_rows(Plan plan, const ExpertProduct& product, const DeviceCaps& device, std::int64_t tile_rows) {
  Launch sort("expert_sort", device, Tier::portable, plain_group_size(device));
  sort.groups[0] = 0;
  define_experts(sort.defines, product, tile_rows);
  const Arg table = add_sort(plan, sort, product, device, tile_rows);
  const auto is_experts = [](const Arg& arg) {
    return arg.kind == Arg::Kind::input && arg.index == FullyConnected::experts_input;
  };
  for (Item& item : plan.items) {
    auto& launch = std::get<Launch>(item);
    define_experts(launch.defines, product, tile_rows);
    std::ranges::replace_if(launch.args, is_experts, table);
  }
  plan.items.insert(plan.items.begin(), std::move(sort));
  return plan;
}

}  // namespace nibble::selector
