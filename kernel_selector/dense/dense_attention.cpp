#include "kernel_selector/dense/dense_attention.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"
#include "kernel_selector/dense/product.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t block_keys = 64;

/// The kernel's, field for field.
struct Geometry {
  struct Heads {
    std::int64_t first, batch, head, pieces;
  };
  std::array<Heads, 3> sources;
  std::array<std::int64_t, 4> mask_steps;
  std::int32_t batch, heads, queries, keys;
  float scale;
  std::int32_t padding;
};

/// Of a block of keys and one of values.
std::int64_t stage_bytes(const DenseAttention& attention) {
  constexpr std::int64_t row_padding = 16;
  return 2 * block_keys * (narrow_bytes(1, attention.head_dim) + row_padding);
}

Verdict accepts(const DenseAttention& attention, const DeviceCaps& device) {
  constexpr std::int64_t widest = 128;
  if (const std::string reason = narrow_refusal(device, attention.precision); !reason.empty())
    return refuse("{}", reason);
  if (attention.head_dim <= 0 || attention.head_dim % 2 != 0 || attention.head_dim > widest)
    return refuse("heads of {} elements; it takes even numbers up to {}", attention.head_dim, widest);
  return accept(Priority::specialised);
}

std::vector<Knobs> variants(const DenseAttention& attention, const DeviceCaps& /*device*/) {
  // The sums of wide heads leave room for fewer warps.
  const std::int64_t resident = attention.head_dim <= 64 ? 4 : attention.head_dim <= 96 ? 3 : 2;
  return {{{"warps", 4}, {"resident", resident}}, {{"warps", 4}, {"resident", resident - 1}}};
}

bool has_mask_in_vectors(const DenseAttention& attention) {
  const auto& [batch, head, query, key] = attention.mask_steps;
  return key == 1 && attention.keys % 16 == 0 && batch % 16 == 0 && head % 16 == 0 && query % 16 == 0;
}

Plan plan(const DenseAttention& attention, const DeviceCaps& device, const Knobs& knobs) {
  const auto narrow32 = [](std::int64_t size) { return static_cast<std::int32_t>(size); };
  Geometry geometry{{},
                    attention.mask_steps,
                    narrow32(attention.batch),
                    narrow32(attention.heads),
                    narrow32(attention.queries),
                    narrow32(attention.keys),
                    attention.scale,
                    0};
  Plan plan;
  Launch launch("dense_attention_mma", device, Tier::ptx, 32 * knobs.at("warps"));
  for (std::size_t i = 0; i < attention.sources.size(); ++i) {
    const DenseAttention::Source& source = attention.sources[i];
    WideRows rows = WideMatrix{source.rows, source.width}.as_rows();
    rows.piece = attention.head_dim;
    launch.args.push_back(source.narrow    ? Arg::input(i)
                          : source.repeats ? launch.args.back()
                                           : add_narrowing(plan, rows, Arg::input(i), device));
    geometry.sources[i] = {source.first_head * source.rows, source.batch_rows,
                           source.head_rows + source.head_step * source.rows, rows.pieces()};
  }
  launch.args.push_back(Arg::input(DenseAttention::mask_input));
  add_outputs(launch, attention.forms);
  launch.args.push_back(Arg::value(geometry));

  const std::int64_t resident = knobs.at("resident");
  limit_registers(launch, device, resident);
  Defines& defines = launch.defines;
  defines.integer("HEAD_DIM", attention.head_dim).integer("PIECE", round_up(attention.head_dim, 16));
  defines.integer("STAGES", 2 * stage_bytes(attention) <= local_memory_for(device, resident) ? 2 : 1);
  defines.boolean("CAUSAL", attention.causal);
  if (attention.mask_type)
    defines.type("MASK_TYPE", *attention.mask_type).boolean("MASK_IN_VECTORS", has_mask_in_vectors(attention));
  launch.groups[0] = attention.batch * attention.heads * ceil_div(attention.queries, 16 * knobs.at("warps"));
  plan.add(std::move(launch));
  return plan;
}

const Kernel<DenseAttention> dense_attention_mma{"dense_attention_mma", accepts, plan, variants, 1.5e-3};

}  // namespace

KernelList<DenseAttention> kernels(const DenseAttention& /*params*/) {
  static const std::array list{&dense_attention_mma};
  return list;
}

}  // namespace nibble::selector
