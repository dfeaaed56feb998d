#include "src/llm/snapshots.hpp"

#include <ranges>

namespace nibble::llm {
namespace {

constexpr std::size_t most_snapshots = 8;

auto plain_variables(const graph::Program& program) {
  return std::views::iota(std::size_t{0}, program.graph().variables.size()) |
         std::views::filter([&program](std::size_t variable) { return !program.kv().caches.contains(variable); });
}

}  // namespace

std::int64_t reusable_tokens(const KeptText& kept, Tokens text, std::int64_t regime, graph::Network& network,
                             const PageTables& tables) {
  const std::int64_t length = std::ssize(kept.tokens);
  const std::int64_t shared = shared_start(kept.tokens, text);
  if (kept.regime != regime || kept.table->length != length || !tables.reaches(*kept.table, shared)) return 0;
  const BorrowedState state(network.state(), kept.plain.get());
  for (const std::size_t variable : plain_variables(network.program())) {
    if (shared < length && network.state().tokens(variable) != length) return 0;
  }
  return shared;
}

void rewind(KeptText& kept, std::int64_t length, graph::Network& network, PageTables& tables) {
  const std::int64_t count = std::ssize(kept.tokens) - length;
  const BorrowedState state(network.state(), kept.plain.get());
  for (const std::size_t variable : plain_variables(network.program())) {
    if (length == 0) network.state().reset(variable);
    if (length > 0 && count > 0) network.state().trim(variable, count);
  }
  tables.trim(*kept.table, length);
  kept.tokens.resize(static_cast<std::size_t>(length));
}

void Snapshots::restore(Sequence& sequence, Tokens text) {
  sequence.table = std::make_shared<PageTable>(tables_);
  sequence.plain = std::make_shared<PlainValues>();
  const auto reusable = [&](const KeptText& kept) {
    return reusable_tokens(kept, text, sequence.regime, network_, tables_);
  };
  const auto best = std::ranges::max_element(kept_, {}, reusable);
  if (best == kept_.end() || reusable(*best) == 0) return;
  try {
    KeptText copy{best->tokens, best->regime, tables_.fork(*best->table), std::make_shared<PlainValues>()};
    {
      const BorrowedState state(network_.state(), best->plain.get());
      copy.plain->values = network_.state().copy();
    }
    rewind(copy, reusable(*best), network_, tables_);
    sequence.table = copy.table;
    sequence.plain = copy.plain;
  } catch (const OutOfMemory&) {
    kept_.clear();
  }
}

void Snapshots::offer(Sequence& sequence, bool last) {
  const Tokens text = sequence.computed_text();
  if (!last || text.empty()) return;
  // A conversation's earlier turn is of little use beside its latest.
  std::erase_if(kept_,
                [&](const KeptText& kept) { return shared_start(kept.tokens, text) == std::ssize(kept.tokens); });
  if (kept_.size() == most_snapshots) kept_.pop_back();
  kept_.push_front({{text.begin(), text.end()}, sequence.regime, sequence.table, sequence.plain});
}

bool Snapshots::shed() {
  if (kept_.empty()) return false;
  kept_.pop_back();
  return true;
}

}  // namespace nibble::llm
