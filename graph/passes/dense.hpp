#pragma once

#include "graph/passes/passes.hpp"

/// The rewrites for models without state, on devices where `--precision` lets tensor cores multiply in f16.
namespace nibble::graph {

/// A convolution's f16 filters become Weights, which stay f16 on the device.
void pack_filters(Graph& graph, const PassSettings& settings);
/// Attention takes in the slices, reshapes and transposes around it.
void fuse_dense_attention(Graph& graph, const PassSettings& settings);
/// A tensor that its reader would first narrow to f16 is written that way, and as f32 only if another reader needs it.
void keep_narrow(Graph& graph, const PassSettings& settings);

/// Whether they apply.
bool is_dense_on_tensor_cores(const Graph& graph, const PassSettings& settings);

/// Whether that kernel would serve the node if none were forced, as far as the shapes are known.
bool is_served_by(const Node& node, std::string_view kernel, const PassSettings& settings);

}  // namespace nibble::graph
