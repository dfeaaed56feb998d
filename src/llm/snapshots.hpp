#pragma once

#include <deque>

#include "src/llm/step_runner.hpp"

namespace nibble::llm {

/// A text that has been computed, with the pages that it left.
struct KeptText {
  std::vector<Token> tokens = {};
  std::int64_t regime = 0;
  std::shared_ptr<PageTable> table = {};
  /// Null if its plain variables are the network's own.
  std::shared_ptr<PlainValues> plain = {};
};

/// How many tokens at the start of `text` a kept text can stand for. A recurrent state, or a cache that is cut to a
/// window, cannot take tokens back, so it serves whole or not at all.
std::int64_t reusable_tokens(const KeptText& kept, Tokens text, std::int64_t regime, graph::Network& network,
                             const PageTables& tables);

/// Takes tokens back from a kept text's table and plain variables, until it has a length that it can stand for.
void rewind(KeptText& kept, std::int64_t length, graph::Network& network, PageTables& tables);

/// Prefix caching for a model with plain variables, which no page holds: the whole states of the last few texts.
class Snapshots final : public TextCache {
 public:
  Snapshots(graph::Network& network, PageTables& tables) : network_(network), tables_(tables) {}

  void restore(Sequence& sequence, Tokens text) override;
  void offer(Sequence& sequence, bool last) override;
  bool shed() override;

 private:
  graph::Network& network_;
  PageTables& tables_;
  /// The latest first.
  std::deque<KeptText> kept_;
};

}  // namespace nibble::llm
