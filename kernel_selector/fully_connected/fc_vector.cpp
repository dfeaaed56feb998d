#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {
namespace {

enum class Rows : std::uint8_t { one, few, many };

template <Rows rows>
Verdict accepts(const FullyConnected& fc, const DeviceCaps& device) {
  if (device.gpu) return refuse("it is written for a CPU's vector registers");
  if (const std::string reason = osv_refusal(fc); !reason.empty()) return refuse("{}", reason);
  if (rows == Rows::one) return accept_one_row(fc, Priority::specialised);
  return rows == Rows::few ? accept_few_rows(fc, Priority::specialised) : accept(Priority::tuned);
}

std::int64_t vector_size(const DeviceCaps& device) { return device.vector_width >= 16 ? 16 : 8; }

template <Rows rows>
std::vector<Knobs> variants(const FullyConnected& fc, const DeviceCaps& device) {
  if (rows != Rows::many) return {{{"prefetch", 1024}}, {{"prefetch", 256}}, {{"prefetch", 4096}}};
  // The sums must leave room in the registers (32 with 16-wide vectors, else 16) for the weights.
  const std::int64_t sums = vector_size(device) == 16 ? 24 : 12;
  const std::int64_t most = std::clamp<std::int64_t>(sums * vector_size(device) / fc.weights.tile(), 2, 12);
  return {{{"rows", most}}, {{"rows", most - 1}}};
}

template <Rows rows>
Plan plan(const FullyConnected& fc, const DeviceCaps& device, const Knobs& knobs) {
  const std::int64_t block = rows == Rows::many ? knobs.at("rows") : power_of_two_above(fc.rows);
  Launch launch = fc_launch("fc_vector", fc, device, Tier::portable, 1);
  launch.defines.integer("ROWS", block).integer("VECTOR", vector_size(device));
  launch.defines.integer("SPAN", std::max<std::int64_t>(2, fc.weights.span(128)));
  launch.defines.integer("PREFETCH", rows == Rows::many ? 512 : knobs.at("prefetch"));
  launch.groups = {ceil_div(fc.rows, block), ceil_div(fc.weights.n, fc.weights.tile()), 1};
  return {{launch}};
}

template <Rows rows>
constexpr Kernel<FullyConnected> kernel(std::string_view name) {
  return {name, accepts<rows>, plan<rows>, variants<rows>, rows == Rows::one ? 5e-6 : 1.3e-5};
}

}  // namespace

extern const Kernel<FullyConnected> fc_gemv_vector = kernel<Rows::one>("fc_gemv_vector");
extern const Kernel<FullyConnected> fc_few_rows_vector = kernel<Rows::few>("fc_few_rows_vector");
extern const Kernel<FullyConnected> fc_tiled_vector = kernel<Rows::many>("fc_tiled_vector");

}  // namespace nibble::selector
