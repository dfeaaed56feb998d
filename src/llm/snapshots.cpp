#include "src/llm/snapshots.hpp"

#include <ranges>

namespace nibble::llm {
namespace {

/// Beyond the least number, their states may take this share of the device's memory, and their texts so many tokens.
constexpr std::size_t least_snapshots = 8, most_snapshots = 256, most_tokens = 1 << 19;
constexpr std::int64_t states_share = 16;
/// More than a chat template takes back of the way that it has opened an answer.
constexpr std::int64_t rewritten_tokens = 16;

auto plain_variables(const graph::Program& program) {
  return std::views::iota(std::size_t{0}, program.graph().variables.size()) |
         std::views::filter([&program](std::size_t variable) { return !program.kv().caches.contains(variable); });
}

/// A plain variable has no value in the middle of a step.
bool takes_checkpoints(const graph::Program& program) {
  return program.kv().state_bytes() > 0 && plain_variables(program).empty();
}

}  // namespace

std::int64_t reusable_tokens(const KeptText& kept, Tokens text, std::int64_t regime, graph::Network& network,
                             const PageTables& tables) {
  const std::int64_t length = std::ssize(kept.tokens);
  const std::int64_t shared = tables.last_state(*kept.table, shared_start(kept.tokens, text));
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
  if (length == 0) kept.table->states.clear();
  kept.tokens.resize(static_cast<std::size_t>(length));
}

void plan_checkpoint(Sequence& sequence, const graph::Program& program) {
  const std::int64_t position = sequence.prompt_size - rewritten_tokens;
  if (takes_checkpoints(program) && position > sequence.table->length) sequence.checkpoints.insert(position);
}

std::vector<KeptText> take_checkpoints(Sequence& sequence, PageTables& tables) {
  std::vector<KeptText> starts;
  while (!sequence.checkpoints.empty() && *sequence.checkpoints.begin() <= sequence.computed) {
    const std::int64_t position = sequence.checkpoints.extract(sequence.checkpoints.begin()).value();
    // There may have been no slot for it.
    if (!sequence.table->states.contains(position)) continue;
    const Tokens text = sequence.computed_text().first(static_cast<std::size_t>(position));
    starts.push_back({{text.begin(), text.end()}, sequence.regime, tables.fork(*sequence.table)});
    tables.trim(*starts.back().table, position);
    starts.back().table->drop_earlier_states();
  }
  return starts;
}

Snapshots::Snapshots(graph::Network& network, PageTables& tables)
    : network_(network), tables_(tables), most_(least_snapshots) {
  const graph::Program& program = network.program();
  if (!takes_checkpoints(program)) return;
  const std::int64_t room = program.device().global_memory / states_share / program.kv().state_bytes();
  most_ = std::clamp(static_cast<std::size_t>(room), least_snapshots, most_snapshots);
}

void Snapshots::restore(Sequence& sequence, Tokens text) {
  const bool has_plain = !plain_variables(network_.program()).empty();
  sequence.table = std::make_shared<PageTable>(tables_);
  if (has_plain) sequence.plain = std::make_shared<PlainValues>();
  std::int64_t length = 0;
  auto best = kept_.end();
  for (auto kept = kept_.begin(); kept != kept_.end(); ++kept) {
    const std::int64_t own = reusable_tokens(kept->text, text, sequence.regime, network_, tables_);
    if (own > length) length = own, best = kept;
  }
  try {
    if (best != kept_.end()) {
      KeptText copy{best->text.tokens, sequence.regime, tables_.fork(*best->text.table)};
      if (has_plain) {
        const BorrowedState state(network_.state(), best->text.plain.get());
        copy.plain = std::make_shared<PlainValues>(PlainValues{network_.state().copy()});
      }
      rewind(copy, length, network_, tables_);
      sequence.table = copy.table;
      sequence.plain = copy.plain;
      kept_.splice(kept_.begin(), kept_, best);
    }
  } catch (const OutOfMemory&) {
    kept_.clear();
  }
  plan_checkpoints(sequence, text);
}

void Snapshots::plan_checkpoints(Sequence& sequence, Tokens text) const {
  if (!takes_checkpoints(network_.program())) return;
  plan_checkpoint(sequence, network_.program());
  std::int64_t shared = 0;
  for (const Snapshot& kept : kept_) {
    if (kept.text.regime == sequence.regime) shared = std::max(shared, shared_start(kept.text.tokens, text));
  }
  // The last tokens that two texts share may be chance, which a third does not repeat.
  const std::int64_t position = (shared - 1) / page_tokens * page_tokens;
  if (position >= sequence.table->length + page_tokens) sequence.checkpoints.insert(position);
}

void Snapshots::offer(Sequence& sequence, bool last) {
  for (KeptText& start : take_checkpoints(sequence, tables_)) keep(std::move(start), sequence.id);
  const Tokens text = sequence.computed_text();
  if (!last || text.empty()) return;
  sequence.table->drop_earlier_states();
  keep({{text.begin(), text.end()}, sequence.regime, sequence.table, sequence.plain}, sequence.id);
}

void Snapshots::keep(KeptText text, RequestId author) {
  // Among few snapshots, a conversation's earlier turn is of little use beside its latest. A checkpoint is there to be
  // the start of other texts.
  const bool replaces_starts = !takes_checkpoints(network_.program());
  std::erase_if(kept_, [&](const Snapshot& kept) {
    const std::vector<Token>& tokens = kept.text.tokens;
    return (replaces_starts || (tokens.size() == text.tokens.size() && kept.text.regime == text.regime)) &&
           shared_start(tokens, text.tokens) == std::ssize(tokens);
  });
  kept_.push_front({std::move(text), author});
  std::size_t tokens = 0;
  for (const Snapshot& kept : kept_) tokens += kept.text.tokens.size();
  for (; kept_.size() > most_ || (kept_.size() > least_snapshots && tokens > most_tokens); kept_.pop_back())
    tokens -= kept_.back().text.tokens.size();
}

void Snapshots::withdraw(Sequence& sequence) {
  std::erase_if(kept_, [&](const Snapshot& kept) { return kept.author == sequence.id; });
}

bool Snapshots::shed() {
  if (kept_.empty()) return false;
  kept_.pop_back();
  return true;
}

}  // namespace nibble::llm
