#include "kernel_selector/dense/narrow.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/arithmetic.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t group_size = 128;

std::int64_t padded(std::int64_t terms) { return round_up(terms, 16); }

/// The walk of narrow_rows_mma.
Walk walk_of(const WideRows& rows) {
  Walk walk{{}, {{rows.products.views[0].start + rows.rows.views[0].start, {}}, {}}};
  const auto add_axis = [&](std::int64_t size, std::int64_t stride, std::int64_t terms) {
    walk.shape.push_back(size);
    walk.views[0].strides.push_back(stride);
    walk.views[1].strides.push_back(terms);
  };
  const auto add_axes = [&](const Walk& part) {
    for (std::size_t axis = 0; axis < part.shape.size(); ++axis)
      add_axis(part.shape[axis], part.views[0].strides[axis], 0);
  };
  add_axes(rows.products);
  add_axis(ceil_div(rows.terms, rows.piece), rows.piece * rows.step, rows.piece);
  add_axes(rows.rows);
  return walk;
}

}  // namespace

std::string narrow_refusal(const DeviceCaps& device, Precision precision) {
  if (!device.has_mma()) return "the device has no mma.sync (inline PTX, compute capability 8.0)";
  if (device.max_group_size < group_size) return "the device's work-groups hold fewer than 128 items";
  if (device.local_memory < 49152) return "the device has less than 48 KiB of local memory";
  if (precision == Precision::f32) return "it narrows its operands to f16, and the precision is f32";
  return {};
}

std::int64_t narrow_bytes(std::int64_t pieces, std::int64_t terms) { return pieces * (2 * padded(terms) + 4); }

bool fits_narrow(std::int64_t width) { return width > 0 && narrow_bytes(ceil_div(width, piece_terms)) <= 4 * width; }

std::int64_t WideRows::pieces() const { return element_count(walk_of(*this).shape); }

WideRows WideMatrix::as_rows() const {
  return {{{}, {{}}}, {{rows / positions, positions}, {{0, {width * positions, 1}}}}, width, positions};
}

Launch narrowing_launch(const WideRows& rows, const Arg& from, const Arg& to, const DeviceCaps& device) {
  Launch launch("narrow_rows_mma", device, Tier::ptx, group_size);
  const Walk walk = walk_of(rows).merged();
  Shape multiples = walk.views[0].strides;
  multiples.insert(multiples.end(), {walk.views[0].start, rows.terms, rows.piece});
  const bool aligned = std::ranges::all_of(multiples, [](std::int64_t count) { return count % 4 == 0; });
  launch.defines.integer("PIECE", padded(rows.piece)).integer("PIECE_TERMS", rows.piece);
  launch.defines.boolean("IN_VECTORS", aligned && rows.step == 1);
  launch.args = {
      from, to, bind_walk(launch, walk, 1), Arg::int64(rows.pieces()), Arg::int64(rows.step), Arg::int32(rows.terms)};
  launch.cover(4 * rows.pieces());
  return launch;
}

Arg add_narrowing(Plan& plan, const WideRows& rows, const Arg& from, const DeviceCaps& device) {
  Arg narrow = plan.add_scratch(narrow_bytes(rows.pieces(), rows.piece));
  if (rows.pieces() > 0) plan.add(narrowing_launch(rows, from, narrow, device));
  return narrow;
}

void add_outputs(Launch& launch, Forms forms) {
  launch.defines.boolean("WIDE_OUTPUT", forms.wide_output).boolean("NARROW_OUTPUT", forms.narrow_output);
  launch.args.push_back(forms.wide_output ? Arg::output() : Arg::none());
  launch.args.push_back(forms.narrow_output ? Arg::output(forms.narrow_port()) : Arg::none());
}

void redirect(Plan& plan, const Arg& old, const Arg& replacement) {
  const auto is_old = [&](const Arg& arg) { return arg.kind == old.kind && arg.index == old.index; };
  for (Item& item : plan.items) std::ranges::replace_if(args_of(item), is_old, replacement);
}

void adapt_to_forms(Plan& plan, Forms forms, WideMatrix input, WideMatrix output, const DeviceCaps& device) {
  if (forms.narrow_input && input.rows > 0) {
    const Arg wide = plan.add_scratch(4 * input.rows * input.width);
    redirect(plan, Arg::input(0), wide);
    Launch widen("widen_rows_mma", device, Tier::ptx, group_size);
    widen.cover(input.rows * input.width);
    widen.args = {Arg::input(0), wide, Arg::int64(input.rows), Arg::int64(input.width), Arg::int64(input.positions)};
    plan.items.insert(plan.items.begin(), widen);
  }
  if (forms.narrow_output) {
    const Arg wide = forms.wide_output ? Arg::output() : plan.add_scratch(4 * output.rows * output.width);
    redirect(plan, Arg::output(), wide);
    plan.add(narrowing_launch(output.as_rows(), wide, Arg::output(forms.narrow_port()), device));
  }
}

std::int64_t local_memory_for(const DeviceCaps& device, std::int64_t resident) {
  // The driver keeps some of each work-group's for itself.
  constexpr std::int64_t reserved = 1024;
  if (device.bulk_local_memory == 0) return device.local_memory - reserved;
  return (device.bulk_local_memory + reserved) / resident - reserved;
}

void limit_registers(Launch& launch, const DeviceCaps& device, std::int64_t resident) {
  constexpr std::int64_t register_file = 65536;
  constexpr std::int64_t most_for_a_lane = 255;
  const std::int64_t registers = register_file / (resident * launch.group_size) / 8 * 8;
  if (device.ptx_emulated || registers >= most_for_a_lane) return;
  launch.defines.integer("LIMITS_REGISTERS", registers);
  launch.build_options += fmt::format(" -cl-nv-maxrregcount={}", registers);
}

}  // namespace nibble::selector
