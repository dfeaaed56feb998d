#pragma once

#include <functional>
#include <string_view>

#include "graph/graph.hpp"
#include "kernel_selector/weights/format.hpp"

/// Each pass is one rewrite of a tidy graph. They match structure, never names, and what they miss still runs right.
namespace nibble::graph {

struct PassSettings {
  /// One of the devices that a model is cut among.
  struct Part {
    SelectionContext selection;
    std::int64_t free_bytes;
    std::optional<std::int64_t> most_weights;
  };

  /// With several devices, what all of them can do.
  SelectionContext selection;
  bool fusion = true;
  std::optional<selector::Layout> forced_layout = {};
  /// Kernels that are forced on single nodes, by the node's name.
  std::multimap<std::string, std::string> forced_by_node = {};
  bool dumps_tensors = false;
  /// Empty if there is only one.
  std::vector<Part> parts = {};
  /// The room that a cut leaves in the KV cache for each element of a token's keys and values.
  double kv_bytes_per_element = 0;
};

/// Runs all passes in order, and calls `after` with each one's name.
void run_passes(Graph& graph, const PassSettings& settings, const std::function<void(std::string_view)>& after);

/// Products with, and rows of, constant matrices become FullyConnected and Embedding on Weights that stay compressed.
void recognise_weights(Graph& graph, const PassSettings& settings);
void fold_constants(Graph& graph, const PassSettings& settings);
/// Removes what changes nothing, and spells some operations more cheaply.
void simplify(Graph& graph, const PassSettings& settings);
void fuse_rms_norm(Graph& graph, const PassSettings& settings);
/// A factor and an addend for each column join the LayerNorm before them.
void fuse_layer_norm(Graph& graph, const PassSettings& settings);
/// A bias, a residual and an activation join the convolution before them.
void fuse_convolution(Graph& graph, const PassSettings& settings);
/// Lets a stateful model compute its logits from `Graph::first_position` on only.
void slice_positions(Graph& graph, const PassSettings& settings);
/// A bias and an activation, or a gated activation of two products, join the product.
void fuse_fc_activation(Graph& graph, const PassSettings& settings);
/// Products of one input, such as q, k and v, become one.
void merge_sibling_fcs(Graph& graph, const PassSettings& settings);
/// Attention takes in its KV caches, RoPE, the norms of q and k, the expansion of grouped heads and a causal mask.
void fuse_attention(Graph& graph, const PassSettings& settings);
/// A mixture of experts that computes every expert becomes one that computes the chosen ones.
void fuse_experts(Graph& graph, const PassSettings& settings);
/// An RMSNorm that only products read moves into them.
void fuse_fc_norm(Graph& graph, const PassSettings& settings);
/// An addition joins the product or the RMSNorm beside it. Such a norm also takes in two norms whose sum it reads, and
/// a factor on its result.
void fuse_residuals(Graph& graph, const PassSettings& settings);
/// Fills in `Graph::step_rules`, and gives a model that looks at the length of the whole text an input for that.
void find_step_rules(Graph& graph, const PassSettings& settings);
/// Kernels that handle f16 and bf16 themselves take in the conversions around them.
void absorb_conversions(Graph& graph, const PassSettings& settings);
void fuse_eltwise(Graph& graph, const PassSettings& settings);
/// An elementwise expression reads what a gather of one constant index would copy for it.
void gather_in_place(Graph& graph, const PassSettings& settings);
/// Gives each device as many layers as it has room for, in order, and puts a Transfer on what passes between them.
void cut_layers(Graph& graph, const PassSettings& settings);
/// Fixes each weight matrix's one layout.
void choose_layouts(Graph& graph, const PassSettings& settings);

}  // namespace nibble::graph
