#pragma once

#include "graph/passes/passes.hpp"

/// The passes for models that mix recurrent layers with attention, such as Qwen3-Next, Qwen3.5 and LFM2.
namespace nibble::graph {

/// A convolution of each channel over a variable and the step's rows becomes a ShortConvolution.
void fuse_short_convolutions(Graph& graph, const PassSettings& settings);
/// A loop that is the gated delta rule becomes a DeltaRule, with the norms and gates around it.
void fuse_delta_rules(Graph& graph, const PassSettings& settings);
/// Recurrent layers read the columns of a merged product where they lie.
void read_columns_in_place(Graph& graph, const PassSettings& settings);
/// Multimodal RoPE's scatters, which take each frequency's angle from one of several positions, become one gather.
void gather_rotation_angles(Graph& graph, const PassSettings& settings);
/// A model without position_ids takes its positions from the step, and not from the length of its KV cache.
void take_positions_from_step(Graph& graph, const PassSettings& settings);

}  // namespace nibble::graph
