#pragma once

#include "graph/graph.hpp"

namespace nibble::ir {

/// The preset inputs of a joined model, which are empty in a step of plain text.
namespace given {
/// f32 [batch, tokens, width], in place of the tokens' embeddings where `marks` [batch, tokens, 1] holds.
inline constexpr std::string_view rows = "given_rows", marks = "given_marks";
/// [axes, batch, tokens] in place of position_ids, if the language model's positions have several axes (M-RoPE).
inline constexpr std::string_view positions = "given_positions";
}  // namespace given

/// Makes the language model of a multimodal export look like a text model, with input_ids and position_ids
/// [batch, tokens]. The parts that `read_part` gives, such as "text_embeddings", compute what it takes instead.
void join_parts(graph::Graph& language, const std::function<graph::Graph(std::string_view part)>& read_part);

}  // namespace nibble::ir
