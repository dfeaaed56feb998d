#pragma once

#include "kernel_selector/attention/attention.hpp"
#include "kernel_selector/fully_connected/fully_connected.hpp"

namespace nibble::selector {

/// Consecutive decoder layers that differ only in their buffers, each of five nodes:
///
///   h = x + o(attention(qkv(norm(x))));  y = h + down(gate_up(norm(h)))
///
/// Its inputs are those of all the nodes, in that order. Output 0 is the last y. Output 1 is a uint for the start and
/// one for the end of each node, from a clock of any speed.
struct Decoder {
  enum Product : std::uint8_t { qkv, o, gate_up, down };
  static constexpr std::size_t layer_nodes = 5;
  static constexpr std::size_t layer_inputs = 4 * std::size_t{FullyConnected::inputs} + Attention::inputs;
  /// With more, the kernel's arguments would pass the 4 KiB that older drivers allow.
  static constexpr std::int64_t most_layers = 32;
  /// The kernel without launches, which stands for the nodes' own.
  static constexpr std::string_view separate = "decoder_separate";

  std::int64_t layers = 0;
  std::array<FullyConnected, 4> products = {};
  /// Of its geometry, only the scale and the first columns count.
  Attention attention = {};
  /// Why the nodes must run one by one, if they must.
  std::string hindrance = {};

  static constexpr std::size_t input_of(Product product, FullyConnected::Input input) {
    return std::size_t{product} * FullyConnected::inputs + (product == qkv ? 0 : std::size_t{Attention::inputs}) +
           input;
  }
  static constexpr std::size_t input_of(Attention::Input input) { return std::size_t{FullyConnected::inputs} + input; }
};

KernelList<Decoder> kernels(const Decoder&);

}  // namespace nibble::selector
