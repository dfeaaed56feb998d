#pragma once

#include <list>
#include <mutex>

#include "graph/exec/network.hpp"
#include "nibble/generator.hpp"
#include "src/llm/prefix_tree.hpp"

/// The embeddings that requests bring for parts of their prompts, such as pictures.
namespace nibble::llm {

/// Consecutive rows of a step that belong to a sequence with embeddings.
struct GivenSpan {
  std::span<const PromptEmbeddings> embeddings;
  std::int64_t first_row, past, rows;
};

/// Checks embeddings against a model, and fills the inputs that ir::join_parts has added for them.
class GivenInputs {
 public:
  explicit GivenInputs(graph::Network& network);

  void check(std::span<const PromptEmbeddings> embeddings, std::int64_t prompt_size) const;
  /// `rows` has a token and a position for each of the step's rows.
  void set(std::span<const GivenSpan> spans, std::span<const std::int32_t> rows);

 private:
  const graph::Port& port(std::size_t input) const { return network_.program().graph().inputs[input]; }
  void check_look_ahead(const PromptEmbeddings& given, std::int64_t prompt_size) const;
  void set_rows(std::span<const GivenSpan> spans, std::int64_t count);
  void set_positions(std::span<const GivenSpan> spans, std::span<const std::int32_t> rows);

  graph::Network& network_;
  std::optional<std::size_t> rows_, marks_, positions_;
};

/// Gives a prompt the keys by which its pages are cached: a token's own number, or where embeddings stand in for it a
/// negative one. Embeddings have the keys of earlier ones only if all their bytes are the same, for which the latest
/// are kept. No key is ever given out again, so one that is forgotten costs a miss and nothing else.
class EmbeddingKeys {
 public:
  explicit EmbeddingKeys(std::size_t most_bytes = 256 << 20) : most_bytes_(most_bytes) {}

  /// Also replaces the caller's tensors with copies. Any thread may call it.
  std::vector<Token> keys_of(Tokens prompt, std::span<PromptEmbeddings> embeddings);

 private:
  struct Known {
    Tensor rows, positions;
    LookAhead look_ahead;
    std::vector<Token> tokens;
    Token key;
  };

  const Known& find_or_add(const PromptEmbeddings& given, Tokens tokens);

  std::mutex mutex_;
  std::size_t most_bytes_, bytes_ = 0;
  /// The most recently used first.
  std::list<Known> known_;
};

}  // namespace nibble::llm
