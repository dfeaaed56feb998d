#include "graph/passes/gates.hpp"

#include <cmath>

#include "graph/primitives/eltwise.hpp"

namespace nibble::graph {
namespace {

/// As with_scalar, for a value that has one reader.
std::pair<Value, double> privately(Value value, std::string_view operation) {
  return has_one_reader(value) ? with_scalar(value, operation) : std::pair<Value, double>{};
}

/// The x and the slope of x * sigmoid(slope * x), if nothing else reads x.
std::pair<Value, double> match_swish(Value value) {
  if (const Node* silu = eltwise_of(value, "Silu"); silu != nullptr && has_one_reader(silu->inputs[0]))
    return {silu->inputs[0], 1};
  for (const auto& [x, sigmoid] : either_order(value, "Multiply")) {
    if (eltwise_of(sigmoid, "Sigmoid") == nullptr || !has_one_reader(sigmoid) || !has_readers(x, 2)) continue;
    if (const auto [scaled, slope] = privately(sigmoid->inputs[0], "Multiply"); scaled == x) return {x, slope};
  }
  return {};
}

/// swish(min(gate, limit)) and clamp(up, -limit, limit) + offset.
std::optional<Gate> match_clamped(Value activated, Value other) {
  const auto [bounded, slope] = match_swish(activated);
  const auto [gate, limit] = with_scalar(bounded, "Minimum");
  const auto [shifted, offset] = privately(other, "Add");
  const auto [raised, high] = privately(shifted ? shifted : other, "Minimum");
  const auto [up, low] = privately(raised, "Maximum");
  if (!gate || !up || high != limit || low != -limit) return std::nullopt;
  // The kernels divide by the slope.
  if (!(limit > 0 && slope >= 0x1p-4 && slope <= 0x1p4 && std::isfinite(offset))) return std::nullopt;
  return Gate{gate, up, &selector::operation("Silu"),
              selector::GateClamp{static_cast<float>(limit), static_cast<float>(slope), static_cast<float>(offset)}};
}

}  // namespace

const selector::Operation* activation_of(Value value) {
  if (node_of<Eltwise>(value) == nullptr || value->inputs.size() != 1 || value.type() != DataType::f32) return nullptr;
  const selector::Operation* operation = value->as<Eltwise>()->steps[0].operation;
  return operation->result == selector::Operation::Result::like_operands ? operation : nullptr;
}

FullyConnected Gate::product() const {
  FullyConnected fc;
  fc.activation = activation;
  fc.gated = true;
  fc.clamp = clamp;
  return fc;
}

std::vector<Gate> match_gates(Value value) {
  std::vector<Gate> gates;
  for (const auto& [activated, up] : either_order(value, "Multiply")) {
    if (!has_one_reader(activated)) continue;
    if (const auto clamped = match_clamped(activated, up)) gates.push_back(*clamped);
    if (const selector::Operation* activation = activation_of(activated))
      gates.push_back({activated->inputs[0], up, activation});
  }
  return gates;
}

}  // namespace nibble::graph
