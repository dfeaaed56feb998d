#include "src/llm/draft/speculator.hpp"

#include "base/fail.hpp"
#include "src/llm/draft/draft_model.hpp"
#include "src/llm/draft/lookup.hpp"

namespace nibble::llm {
namespace {

/// With the last token that makes eight rows.
constexpr std::int64_t longest_draft = 7;

bool only_decodes(const Batch& batch) { return std::ranges::all_of(batch.entries, &Batch::Entry::decodes); }

}  // namespace

void require_drafts(const graph::Program& program, std::string_view what) {
  const graph::Graph& graph = program.graph();
  if (program.kv().caches.size() != graph.variables.size()) {
    fail(
        "speculative decoding takes rejected tokens back from a paged KV cache, and {} has other state: its "
        "recurrent layers or its attention are not fused",
        what);
  }
  if (!graph.step_rules.cannot_cut.empty() && graph.step_rules.cuts_up_to <= 1)
    fail("speculative decoding is of no use, since {} computes its whole text for each token", what);
}

std::unique_ptr<Speculator> Speculator::make(const DraftOptions& options, const graph::Program& program,
                                             std::int64_t vocabulary, Scheduler& scheduler) {
  if (options.lookup && options.model) fail("drafts come from lookup or from a model, not from both");
  if (options.tokens && (*options.tokens < 1 || *options.tokens > longest_draft))
    fail("a draft has between 1 and {} tokens, not {}", longest_draft, *options.tokens);
  if (!options.lookup && !options.model) return nullptr;
  require_drafts(program, "the model");
  return std::make_unique<Speculator>(
      options.model ? make_draft_model(*options.model, vocabulary) : std::make_unique<Lookup>(), options.tokens,
      program.device().gpu, scheduler);
}

std::vector<Drafter::Wish> Speculator::wishes(const Batch& batch) {
  const std::int64_t rows = std::min(most_drafted_rows, scheduler_.step_rows());
  const std::int64_t most = std::min(fixed_tokens_.value_or(longest_draft), rows / std::ssize(batch.entries) - 1);
  // A mask is computed while the next step's model runs, and no step can be queued behind one with drafts.
  if (most < 1 || !only_decodes(batch) || scheduler_.any_constrained()) return {};
  std::vector<std::vector<double>> chances;
  std::vector<std::int64_t> lengths;
  for (const Batch::Entry& entry : batch.entries) {
    chances.push_back(drafter_->chances(*entry.sequence, scheduler_.draft_room(*entry.sequence, most)));
    lengths.push_back(std::ssize(chances.back()));
  }
  if (!fixed_tokens_) lengths = planner_.plan(chances);
  std::vector<Drafter::Wish> wishes;
  for (std::size_t i = 0; i < lengths.size(); ++i) {
    if (lengths[i] > 0) wishes.push_back({batch.entries[i].sequence.get(), lengths[i]});
  }
  return wishes;
}

void Speculator::add_drafts(Batch& batch) {
  const std::vector<Drafter::Wish> wanted = wishes(batch);
  if (wanted.empty()) return;
  const auto start = Clock::now();
  std::vector<std::vector<Token>> drafts = drafter_->draft(wanted);
  drafting_ += Clock::now() - start;
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    // A failure counts as a wrong draft, so that a drafter that keeps failing is left alone.
    if (std::ssize(drafts[i]) < wanted[i].tokens) ++failed_, drafter_->judged(1, 0);
    scheduler_.add_draft(batch, *wanted[i].sequence, std::move(drafts[i]));
  }
}

void Speculator::completed(const Batch& batch) {
  const auto now = Clock::now();
  const double drafting = std::exchange(drafting_, {}).count();
  const double seconds = std::chrono::duration<double>(now - std::exchange(last_step_, now)).count();
  if (!only_decodes(batch)) return;
  DraftPlanner::Outcome outcome{std::ssize(batch.entries), 0, 0, 0, drafting, seconds - drafting};
  for (const Batch::Entry& entry : batch.entries) {
    const std::int64_t drafted = std::ssize(entry.draft);
    if (drafted == 0) continue;
    // Its text had `past` + 1 tokens, and the model adds one of its own.
    const std::int64_t accepted = std::max<std::int64_t>(std::ssize(entry.sequence->tokens) - entry.past - 2, 0);
    if (!entry.sequence->ended) drafter_->judged(drafted, accepted);
    outcome.drafted += drafted, outcome.accepted += accepted, outcome.longest = std::max(outcome.longest, drafted);
  }
  drafted_ += outcome.drafted, accepted_ += outcome.accepted;
  if (planner_.record(outcome)) drafter_->doubt();
}

void Speculator::count(EngineStatistics& statistics) const {
  statistics.drafted_tokens = drafted_, statistics.accepted_tokens = accepted_, statistics.failed_drafts = failed_;
}

}  // namespace nibble::llm
