#pragma once

#include "graph/exec/network.hpp"

namespace nibble::llm {

/// Feeds one sequence to a language model's inputs: input_ids, and where it has them attention_mask, position_ids and
/// beam_idx. It fails for a model that is not such a one.
class StepInputs {
 public:
  explicit StepInputs(graph::Network& network);

  /// Sets all inputs for `tokens` that follow `past` others.
  void set(std::span<const std::int64_t> tokens, std::int64_t past);
  /// The same for one token that a kernel has written, with its position, into the buffers below.
  void set_from_device(std::int64_t past);
  /// Whether that is possible: no shape depends on those values.
  bool can_come_from_device() const;
  /// Tells a model that looks at it how long the text is that the next steps are a part of.
  void set_text_length(std::int64_t length);

  const ocl::Buffer& token_buffer() const { return network_.input_buffer(ids_); }
  const ocl::Buffer& position_buffer() const { return positions_ ? network_.input_buffer(*positions_) : none_; }
  DataType token_type() const { return type_of(ids_); }
  DataType position_type() const { return type_of(positions_.value_or(ids_)); }

 private:
  DataType type_of(std::size_t input) const { return network_.program().graph().inputs[input].type; }

  graph::Network& network_;
  std::size_t ids_ = 0;
  std::optional<std::size_t> mask_, positions_, beams_;
  Tensor ones_;
  ocl::Buffer none_;
};

}  // namespace nibble::llm
