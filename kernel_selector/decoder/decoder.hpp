#pragma once

#include <variant>

#include "kernel_selector/attention/attention.hpp"
#include "kernel_selector/eltwise/eltwise.hpp"
#include "kernel_selector/experts/expert_product.hpp"
#include "kernel_selector/experts/experts.hpp"
#include "kernel_selector/rms_norm/rms_norm.hpp"

namespace nibble::selector {

/// A region: nodes that one kernel may serve together, such as all of a model's layers. They define its result, and run
/// one by one where no such kernel does.
///
/// Its inputs are those of all the nodes, in their order. Output 0 is the last node's. Output 1 is a trace of
/// uints: the start and each node's end, from a clock of any speed, and then the experts that each routing chose.
struct Decoder {
  using Params = std::variant<FullyConnected, ExpertProduct, Attention, RmsNorm, Eltwise, ExpertRouting, ExpertCombine>;

  /// Where an input of a node comes from.
  struct Link {
    enum class From : std::uint8_t {
      nowhere,
      model,  ///< The region's input `index`, which lasts as long as the model does: a constant or a KV cache.
      input,  ///< Any other input `index`. Links to one tensor have one index.
      node,   ///< Output `port` of node `index`.
    };
    From from = From::nowhere;
    std::size_t index = 0, port = 0;

    bool operator==(const Link&) const = default;
  };

  struct Node {
    std::string name;
    Params params;
    std::vector<Link> inputs;

    Link input(std::size_t i) const { return i < inputs.size() ? inputs[i] : Link{}; }
  };

  /// The kernel without launches, which stands for the nodes' own.
  static constexpr std::string_view separate = "decoder_separate";

  static constexpr std::int64_t most_rows = 8;

  std::vector<Node> body;
  /// The tokens that pass through it.
  std::int64_t rows = dynamic;
  /// Why the nodes must run one by one, if they must.
  std::string hindrance = {};

  std::int64_t trace_words() const;
};

/// The same expression with just `rows` rows, if each of those has several of its own, one for each chosen expert.
Eltwise in_rows(Eltwise eltwise, std::int64_t rows);

/// What the persistent kernel can have on this device; 0 if it cannot run there.
std::int64_t decoder_local_memory(const DeviceCaps& device);

KernelList<Decoder> kernels(const Decoder&);
std::string tuning_key(const Decoder& region);

}  // namespace nibble::selector
