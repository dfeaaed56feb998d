#pragma once

#include "src/llm/given_rows.hpp"

namespace nibble::llm {

/// Fills a language model's inputs for one step, as a batch of one: input_ids, and where it has them position_ids,
/// attention_mask and beam_idx. It fails for a model that is not such a one.
class ModelFeed {
 public:
  struct Sizes {
    /// `past` is how long the graph is told that the context is.
    std::int64_t rows, past;
    /// The logits are those of the rows from this one on.
    std::int64_t first_logits;
    /// As in selector::Attention.
    std::int64_t decoding, prompts;
    std::int64_t text_length;
    bool looks_ahead = false;

    /// The value of graph::KvLayout::sizes_input.
    std::vector<std::int64_t> for_attention() const { return {decoding, prompts, looks_ahead ? 1 : 0}; }
  };

  explicit ModelFeed(graph::Network& network);

  std::int64_t vocabulary() const { return vocabulary_; }
  GivenInputs& given() { return given_; }

  /// Queues selector::StepInputs on the words in the network's step buffers, and sets the other inputs. The tokens are
  /// put together on `part`, where `drawn` lies. If they are then on their way from there, this gives the next
  /// inference's graph::KvContext::late_input.
  [[nodiscard]] std::optional<graph::Arrival> set(const Sizes& sizes, std::int64_t rows_at, const ocl::Buffer& drawn,
                                                  std::size_t part);
  /// Leaves the preset inputs as a plain inference needs them, with the logits of its last row.
  void restore_presets();

 private:
  DataType type_of(std::size_t input) const { return network_.program().graph().inputs[input].type; }
  std::optional<graph::Arrival> fill_rows(std::int64_t rows, std::int64_t rows_at, const ocl::Buffer& drawn,
                                          std::size_t part);
  void set_mask(std::size_t input, std::int64_t keys);
  void set_integers(std::size_t input, const Shape& shape, const std::vector<std::int64_t>& values);

  graph::Network& network_;
  GivenInputs given_{network_};
  std::int64_t vocabulary_ = 0;
  std::size_t ids_ = 0, first_position_ = 0;
  std::optional<std::size_t> mask_, positions_, beams_;
  ocl::Buffer token_buffer_, position_buffer_;
  /// The tokens on a later part, and their way to the first.
  ocl::Buffer far_tokens_;
  ocl::Crossing way_back_;
  Tensor ones_;
};

}  // namespace nibble::llm
