#include "kernel_selector/dense/product.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "kernel_selector/dense/tiling.hpp"
#include "kernel_selector/stream_k.hpp"

namespace nibble::selector {
namespace {

/// That of narrow_columns_mma.
constexpr std::int64_t narrowed_strip = 8;

RightOperand add_columns(Plan& plan, Launch launch, const Walk& starts, std::array<std::int64_t, 2> steps,
                         std::int64_t columns, std::int64_t terms, const Arg& from) {
  const std::int64_t strips = ceil_div(columns, narrowed_strip);
  const std::int64_t all_strips = element_count(starts.shape) * strips;
  RightOperand right{plan.add_scratch(2 * narrowed_strip * all_strips * terms),
                     plan.add_scratch(4 * narrowed_strip * all_strips), narrowed_strip, strips, terms};
  launch.args = {from,
                 right.elements,
                 right.scales,
                 bind_walk(launch, starts.merged(), 1),
                 Arg::value(steps),
                 Arg::int32(columns),
                 Arg::int32(terms)};
  launch.groups[0] = all_strips;
  plan.add(std::move(launch));
  return right;
}

Launch columns_launch(std::int64_t terms, const DeviceCaps& device) {
  return {"narrow_columns_mma", device, Tier::ptx, terms > 512 && device.max_group_size >= 512 ? 512 : 128};
}

}  // namespace

bool is_right_operand(const WeightsFormat& weights) { return weights.type == DataType::f16 && is_osv(weights.layout); }

RightOperand add_right_operand(Plan& plan, const WeightsFormat& weights, const Arg& from, const DeviceCaps& device) {
  if (is_right_operand(weights))
    return {from, Arg::none(), weights.tile(), weights.rows() / weights.tile(), weights.columns()};
  Launch launch = columns_launch(weights.k, device);
  define_weights(launch.defines, weights);
  return add_columns(plan, std::move(launch), {{}, {{}}}, {}, weights.n, weights.k, from);
}

RightOperand add_right_operand(Plan& plan, const DenseProduct& product, const Walk& starts, std::int64_t column_step,
                               std::int64_t term_step, const Arg& from, const DeviceCaps& device) {
  const std::int64_t terms = product.terms * product.taps();
  return add_columns(plan, columns_launch(terms, device), starts, {column_step, term_step}, product.columns, terms,
                     from);
}

std::vector<Knobs> product_variants(const DenseProduct& product, const DeviceCaps& device) {
  std::vector<Knobs> all;
  for (const Tiling& tiling : best_tilings(product, device)) {
    all.push_back({{"rows", tiling.rows},
                   {"columns", tiling.columns},
                   {"resident", tiling.resident},
                   {"splits", tiling.splits},
                   {"wgmma", tiling.wgmma ? 1 : 0}});
  }
  return all;
}

void add_product(Plan& plan, const DenseProduct& product, const Arg& left, const RightOperand& right,
                 const Knobs& knobs, const DeviceCaps& device) {
  const Tiling tiling{knobs.at("rows"), knobs.at("columns"), knobs.at("resident"), knobs.at("splits"),
                      knobs.at("wgmma") != 0};
  const auto exists = [](const Arg& arg) { return arg.kind != Arg::Kind::none; };
  Launch launch("product_mma", device, Tier::ptx, 2 * tiling.rows);
  limit_registers(launch, device, tiling.resident);
  launch.needs_sm_90a = tiling.wgmma && !device.ptx_emulated;
  Defines& defines = launch.defines;
  if (tiling.wgmma) defines.integer("WGMMA_N", tiling.columns);
  defines.integer("COLUMNS", tiling.columns).integer("STAGES", tiling.stages(device));
  defines.boolean("SPLIT_K", tiling.splits > 1).integer("STRIP", right.strip).flag("WINDOWED", !product.window.empty());
  defines.boolean("WHOLE_CHUNKS", product.terms % piece_terms == 0);
  defines.boolean("WHOLE_PIECES", product.columns % piece_terms == 0);
  defines.boolean("SCALED_RIGHT", exists(right.scales)).boolean("CHANNELS_FIRST", product.positions > 0);
  defines.boolean("HAS_BIAS", exists(product.bias)).boolean("HAS_RESIDUAL", exists(product.residual));
  defines.text("ACTIVATION(a)", product.activation != nullptr ? product.activation->float_code : "a");
  defines.boolean("GATED", product.gated);

  launch.args = {left, right.elements, right.scales, product.bias, product.residual};
  add_outputs(launch, product.forms);
  std::array<std::int32_t, 8> sizes{};
  std::ranges::transform(std::array{product.rows, product.columns, product.terms, product.products, product.left_rows,
                                    right.strips, right.strip_terms, product.positions},
                         sizes.begin(), [](std::int64_t size) { return static_cast<std::int32_t>(size); });
  launch.args.push_back(Arg::value(sizes));
  launch.args.push_back(bind_window(launch, product.window));
  const std::int64_t tiles = tiling.tiles(product);
  add_stream_k(plan, launch, share_tiles(tiles, term_parts, tiles * tiling.splits, tiling.splits),
               4 * tiling.rows * tiling.columns);
  plan.add(std::move(launch));
}

}  // namespace nibble::selector
