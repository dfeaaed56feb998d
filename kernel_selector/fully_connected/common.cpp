#include "kernel_selector/fully_connected/common.hpp"

#include <cmath>

namespace nibble::selector {

Verdict accept_one_row(const FullyConnected& fc, Priority priority) {
  if (fc.rows == dynamic) return refuse("the row count is not known yet");
  if (fc.rows != 1) return refuse("{} rows; this kernel takes one", fc.rows);
  return accept(priority);
}

Verdict accept_few_rows(const FullyConnected& fc, Priority priority, std::int64_t most) {
  const std::int64_t rows = fc.rows;
  if (rows == dynamic) return refuse("the row count is not known yet");
  if (rows < 2 || rows > most) return refuse("{} row{}; this kernel takes 2 to {}", rows, rows == 1 ? "" : "s", most);
  return accept(priority);
}

std::string osv_refusal(const FullyConnected& fc) {
  if (is_osv(fc.weights.layout)) return {};
  return fmt::format("it reads the osv layouts, and the weights are in {}", to_string(fc.weights.layout));
}

std::string mma_refusal(const FullyConnected& fc, const DeviceCaps& device) {
  const WeightsFormat& weights = fc.weights;
  if (!device.has_mma()) return "the device has no mma.sync (inline PTX, compute capability 8.0)";
  if (device.max_group_size < 128) return "the device's work-groups hold fewer than 128 items";
  if (fc.precision == Precision::f32) return "it narrows its operands to f16, and the precision is f32";
  if (!unpacks_by_bits(weights.type))
    return fmt::format("it takes integer or mxfp4 weights, not {}", nibble::to_string(weights.type));
  if (weights.span(16) != 16) return fmt::format("the group size {} is not a multiple of 16", weights.group);
  if (weights.layout == Layout::mma) return {};
  if (!is_osv(weights.layout) || bit_width(weights.type) != 4) {
    return fmt::format("it cannot read {} weights in {}", nibble::to_string(weights.type), to_string(weights.layout));
  }
  if (weights.k % 64 != 0) return fmt::format("in an osv layout it needs K to be a multiple of 64, not {}", weights.k);
  return {};
}

std::string dequantize_refusal(const FullyConnected& fc, const DeviceCaps& device) {
  if (std::string reason = mma_refusal(fc, device); !reason.empty()) return reason;
  const float zero = fc.weights.zero;
  if (fc.weights.zero_type == DataType::f32 || zero != std::round(zero) || zero < 0 || zero > 255)
    return "it subtracts zero points in f16, which is exact only for integers in the codes' range";
  return {};
}

std::string wgmma_refusal(const FullyConnected& fc, const DeviceCaps& device) {
  constexpr std::int64_t least_local_memory = 65536;
  if (!device.wgmma || device.bulk_local_memory < least_local_memory)
    return "the device has no wgmma and bulk copies (compute capability 9.0, and a driver that passes their probes)";
  if (device.max_group_size < 256) return "the device's work-groups hold fewer than 256 items";
  if (std::string reason = dequantize_refusal(fc, device); !reason.empty()) return reason;
  if (fc.weights.layout != Layout::mma)
    return fmt::format("it reads {}, and the weights are in {}", to_string(Layout::mma), to_string(fc.weights.layout));
  return {};
}

float weight_scale(const FullyConnected& fc) {
  // The largest scale becomes 2^6 to 2^7, so that 255 times it stays below f16's 65504.
  const int exponent = std::isnormal(fc.largest_scale) ? std::clamp(std::ilogb(fc.largest_scale), -100, 100) : 0;
  // Scales of f16 are multiplied in f16. None is so small that it needs more.
  return std::ldexp(1.0F, std::min(6 - exponent, fc.weights.scale_type == DataType::f16 ? 15 : 127));
}

Launch fc_launch(std::string_view source, const FullyConnected& fc, const DeviceCaps& device, Tier tier,
                 std::int64_t group_size) {
  Launch launch(source, device, tier, group_size);
  Defines& defines = launch.defines;
  define_weights(defines, fc.weights);
  if (fc.prologue.norm_epsilon) defines.real("NORM_EPSILON", *fc.prologue.norm_epsilon);
  if (fc.epilogue.activation != nullptr)
    defines.text("ACTIVATION(a)", fmt::format("({})", fc.epilogue.activation->float_code));
  if (const auto& clamp = fc.epilogue.clamp) defines.text("GATE_CLAMP", clamp->arguments());
  defines.flag("HAS_BIAS", fc.epilogue.bias)
      .flag("GATED", fc.epilogue.gated)
      .flag("HAS_RESIDUAL", fc.epilogue.residual);
  for (std::size_t i = 0; i < FullyConnected::inputs; ++i) launch.args.push_back(Arg::input(i));
  launch.args.push_back(Arg::output());
  launch.args.push_back(Arg::int32(fc.rows));
  return launch;
}

std::vector<Knobs> with_default(Knobs first, std::vector<Knobs> others) {
  std::erase(others, first);
  others.insert(others.begin(), std::move(first));
  return others;
}

}  // namespace nibble::selector
