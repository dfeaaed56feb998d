#pragma once

#include <list>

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
/// window, cannot take tokens back, so it serves only where it was kept.
std::int64_t reusable_tokens(const KeptText& kept, Tokens text, std::int64_t regime, graph::Network& network,
                             const PageTables& tables);

/// Takes tokens back from a kept text's table and plain variables, until it has a length that it can stand for.
void rewind(KeptText& kept, std::int64_t length, graph::Network& network, PageTables& tables);

/// Asks for a checkpoint shortly before the end of the sequence's prompt, if the model's states can be kept in
/// mid-step. A conversation's next prompt often leaves the last text there: chat templates open an answer in a way that
/// they do not repeat later, and drop its reasoning.
void plan_checkpoint(Sequence& sequence, const graph::Program& program);

/// The starts of the sequence's text at the checkpoints that it has passed, which leave its list.
std::vector<KeptText> take_checkpoints(Sequence& sequence, PageTables& tables);

/// Prefix caching for a model with state that pages do not hold. A snapshot is a text with its pages and the state
/// after it: at a sequence's end, or at a checkpoint. Besides the one of `plan_checkpoint`, a prompt has one where it
/// parts from a kept text, so that a system prompt is reused once it has been seen twice.
class Snapshots final : public TextCache {
 public:
  Snapshots(graph::Network& network, PageTables& tables);

  void restore(Sequence& sequence, Tokens text) override;
  void offer(Sequence& sequence, bool last) override;
  void withdraw(Sequence& sequence) override;
  bool shed() override;

 private:
  struct Snapshot {
    KeptText text;
    RequestId author;
  };

  void keep(KeptText text, RequestId author);
  void plan_checkpoints(Sequence& sequence, Tokens text) const;

  graph::Network& network_;
  PageTables& tables_;
  /// As many as their states leave room for.
  std::size_t most_;
  /// The most recently used first.
  std::list<Snapshot> kept_;
};

}  // namespace nibble::llm
