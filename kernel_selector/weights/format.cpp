#include "kernel_selector/weights/format.hpp"

#include <numeric>

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "base/text.hpp"
#include "nibble/tensor.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t table_alignment = 128;

struct LayoutInfo {
  std::string_view name;
  std::int64_t tile;
  std::int64_t column_step;
  std::string_view family;
};

const LayoutInfo& info(Layout layout) {
  static constexpr std::array<LayoutInfo, all_layouts.size()> table{{
      {"oi", 1, 2, "LAYOUT_OI"},
      {"os_iyx_osv16", 16, 2, "LAYOUT_OSV"},
      {"os_is_yx_osv32_isv2", 32, 2, "LAYOUT_OSV"},
      {"os_is_yx_osv64_isv2", 64, 2, "LAYOUT_OSV"},
      {"mma_osv16_isv64", 16, 64, "LAYOUT_MMA"},
  }};
  return table[static_cast<std::size_t>(layout)];
}

std::int64_t width(const std::optional<DataType>& type) { return type ? bit_width(*type) / 8 : 0; }

void define_types(Defines& defines, const WeightsFormat& format) {
  defines.text("W_LAYOUT", info(format.layout).family)
      .integer("W_TILE", format.tile())
      .integer("W_BITS", bit_width(format.type));
  if (format.scale_type) defines.type("W_SCALE_TYPE", *format.scale_type);
  if (format.zero_type) defines.type("W_ZERO_TYPE", *format.zero_type);
}

}  // namespace

std::string_view to_string(Layout layout) { return info(layout).name; }

std::vector<double> code_values(DataType type) {
  std::array<std::uint8_t, 8> codes{0x10, 0x32, 0x54, 0x76, 0x98, 0xba, 0xdc, 0xfe};
  return Tensor(type, {16}, codes.data()).to_floats();
}

std::string code_table(DataType type) {
  std::vector<std::string> values;
  for (const double value : code_values(type)) values.push_back(float_literal(static_cast<float>(value)));
  return join(values);
}

Layout parse_layout(std::string_view name) {
  std::vector<std::string> names;
  for (const Layout layout : all_layouts) {
    if (name == to_string(layout)) return layout;
    names.emplace_back(to_string(layout));
  }
  fail("there is no layout '{}'; the layouts are {}", name, join(names));
}

std::int64_t WeightsFormat::tile() const { return info(layout).tile; }

std::int64_t WeightsFormat::expert_stride() const { return round_up(n, tile()); }

std::int64_t WeightsFormat::rows() const { return std::max<std::int64_t>(experts, 1) * expert_stride(); }

std::int64_t WeightsFormat::columns() const { return round_up(k, info(layout).column_step); }

std::int64_t WeightsFormat::scales_at() const {
  return round_up(rows() * columns() * bit_width(type) / 8, table_alignment);
}

std::int64_t WeightsFormat::zeros_at() const {
  return scales_at() + round_up(rows() * groups() * width(scale_type), table_alignment);
}

std::int64_t WeightsFormat::byte_size() const { return zeros_at() + rows() * groups() * width(zero_type); }

std::int64_t WeightsFormat::payload_bytes() const {
  // 4-bit zero points count as the model stores them, though each takes a byte here.
  const std::int64_t zero_bits = zero_type == DataType::u8 ? bit_width(type) : 8 * width(zero_type);
  return n * (k * bit_width(type) + groups() * (8 * width(scale_type) + zero_bits)) / 8;
}

std::int64_t WeightsFormat::span(std::int64_t limit) const { return groups() == 1 ? limit : std::gcd(group, limit); }

std::string WeightsFormat::key() const {
  std::string text = fmt::format("{} {}x{}", nibble::to_string(type), n, k);
  if (experts > 0) text += fmt::format(" experts={}", experts);
  if (scale_type) text += fmt::format(" group={} scales={}", group, nibble::to_string(*scale_type));
  if (zero_type) text += fmt::format(" zeros={}", nibble::to_string(*zero_type));
  return text;
}

std::string layout_refusal(const WeightsFormat& format) {
  if (format.layout != Layout::mma || unpacks_by_bits(format.type)) return {};
  return fmt::format("it holds 4- and 8-bit integers, f4e2m1 and f8e4m3, and the weights are {}",
                     nibble::to_string(format.type));
}

void define_codes(Defines& defines, const WeightsFormat& format) {
  define_types(defines, format);
  if (is_floating(format.type) && bit_width(format.type) == 4) {
    defines.text("W_CODE_VALUES", code_table(format.type)).flag("W_E2M1", format.type == DataType::f4e2m1);
  } else if (format.type == DataType::f8e4m3) {
    defines.flag("W_E4M3", true);
  } else if (is_floating(format.type)) {
    defines.type("W_FLOAT_TYPE", format.type);
  }
  defines.integer("W_FLIP", format.code_bias()).real("W_ZERO", format.zero).integer("W_GROUP", format.group);
}

void define_weights(Defines& defines, const WeightsFormat& format) {
  define_codes(defines, format);
  defines.integer("W_GROUPS", format.groups())
      .integer("W_ROWS", format.rows())
      .integer("W_COLUMNS", format.columns())
      .integer("W_SCALES_AT", format.scales_at())
      .integer("W_ZEROS_AT", format.zeros_at())
      .integer("N", format.n)
      .integer("K", format.k);
}

Launch plan_reorder(const WeightsFormat& piece, const WeightsFormat& format, std::int64_t first_row,
                    const DeviceCaps& device) {
  Launch launch("weights_reorder", device, Tier::portable, plain_group_size(device));
  const std::int64_t units = device.gpu ? 8 : 64;
  const std::int64_t row_units = format.columns() / (bit_width(format.type) == 4 ? 2 : 1);
  define_types(launch.defines, format);
  launch.defines.integer("UNITS", units);
  launch.cover(piece.n * ceil_div(std::max(row_units, format.groups()), units));
  launch.args = {Arg::input(0), Arg::output()};
  for (const std::int64_t size :
       {first_row, piece.n, piece.columns(), piece.scales_at(), piece.zeros_at(), format.rows(), format.columns(),
        format.groups(), format.scales_at(), format.zeros_at()}) {
    launch.args.push_back(Arg::int64(size));
  }
  return launch;
}

}  // namespace nibble::selector
