#include "src/llm/step_runner.hpp"

#include <bit>
#include <cstring>

#include "src/llm/words.hpp"

namespace nibble::llm {
namespace {

using Clock = std::chrono::steady_clock;

/// It serves a hundred sequences of a few thousand tokens, so that it seldom grows.
constexpr std::size_t least_step_bytes = 1 << 16;

StepLayout lay_out(const Batch& batch, const graph::Program& program) {
  if (!program.graph().step_rules.cannot_share.empty()) return lay_out_alone(batch);
  return (batch.has_drafts() ? lay_out_drafted : lay_out_shared)(batch, program.device().gpu);
}

std::deque<ocl::Stream> new_streams(const ocl::Runtimes& runtimes) { return {runtimes.begin(), runtimes.end()}; }

}  // namespace

StepRunner::StepRunner(graph::Network& network, std::int64_t most_draws)
    : network_(network),
      part_(network.program().graph().outputs.at(0).node->part),
      stream_(network.stream(part_)),
      copies_(new_streams(network.program().runtimes())),
      feed_(network),
      sampler_(stream_, feed_.vocabulary()),
      host_drawn_(stream_.runtime(), copies_[part_].queue(), byte_size(DataType::i32, {most_draws})) {
  for (Slot& slot : slots_) {
    slot.drawn = stream_.runtime().allocate(host_drawn_.size());
    slot.words.resize(copies_.size());
  }
}

Sampler::Draws StepRunner::append_draws(const Batch& batch, Slot& slot, std::vector<std::int32_t>& words) {
  Sampler::Draws draws;
  slot.draws = 0;
  slot.scorer.begin(feed_.vocabulary());
  auto first_score = slot.layout.first_scores.begin();
  for (const Batch::Entry& entry : batch.entries) {
    Sequence& sequence = *entry.sequence;
    const std::int64_t first_row = entry.scored_rows > 0 ? *first_score++ : 0;
    for (std::int64_t i = 0; i < entry.scored_rows && !entry.void_draw; ++i) {
      slot.scorer.add(first_row + i, sequence.tokens[static_cast<std::size_t>(entry.first_scored + i + 1)],
                      *sequence.options.prompt_logprobs);
    }
    const std::int64_t first_slot = std::exchange(slot.draws, slot.draws + entry.draw_count());
    for (std::int64_t i = 0; i < entry.draw_count() && !entry.void_draw; ++i) {
      selector::Draw draw = sampler_.draw_of(sequence, entry.past + entry.rows - std::ssize(entry.draft) + i);
      draw.token_slot = static_cast<std::int32_t>(first_slot + i);
      draw.row = static_cast<std::int32_t>(slot.layout.first_draw) + draw.token_slot;
      if (sequence.constrained) draw.mask_at = append_words(words, sequence.mask);
      // Penalties count the tokens before, so those draws follow one another.
      const bool waits = i > 0 && draw.counts_tokens();
      if (waits) draw.after = static_cast<std::int32_t>(entry.draft[static_cast<std::size_t>(i - 1)]);
      draws[{waits ? i : 0, sequence.sampling_kernel}].draws.push_back(draw);
      if (sequence.options.logprobs) slot.scorer.add(draw.row, ~draw.token_slot, *sequence.options.logprobs);
    }
  }
  Sampler::append(draws, words);
  slot.scorer.append(words);
  return draws;
}

void StepRunner::upload(std::span<const std::int32_t> words, std::size_t part, ocl::Buffer& buffer) {
  const std::size_t room = std::bit_ceil(std::max(words.size_bytes(), least_step_bytes));
  if (!host_words_ || host_words_->size() < room) host_words_.emplace(copies_[0].runtime(), copies_[0].queue(), room);
  std::memcpy(host_words_->data(), words.data(), words.size_bytes());
  copies_[part].runtime().reserve(buffer, room);
  copies_[part].upload(Tensor(DataType::i32, {std::ssize(words)}, host_words_->data()), buffer);
  copies_[part].finish();
}

std::optional<graph::Arrival> StepRunner::set_inputs(const StepLayout& layout, std::int64_t rows_at) {
  feed_.given().set(layout.given, layout.rows);
  // A step whose tokens are all known need not wait for the part that draws.
  if (std::ranges::all_of(layout.rows, [](std::int32_t token) { return token >= 0; }))
    return feed_.set(layout.sizes, rows_at, {}, 0);
  return feed_.set(layout.sizes, rows_at, slots_[(sent_ + 1) % slots_.size()].drawn, part_);
}

void StepRunner::sample(const Sampler::Draws& draws, Slot& slot, const ocl::Buffer& words) {
  const ocl::Buffer& logits = network_.output(0).held;
  sampler_.enqueue(draws, logits, words, slot.drawn);
  slot.scorer.enqueue(stream_, logits, words, slot.drawn);
  slot.done.clear();
  for (std::size_t part = 0; part < copies_.size(); ++part) {
    ocl::Stream& stream = network_.stream(part);
    slot.done.push_back(stream.queue().marker());
    std::ranges::move(stream.take_uploads(), back_inserter(slot.uploads));
    stream.queue().flush();
  }
  ++sent_;
}

void StepRunner::abandon(const Batch& batch) {
  // Some draws may have been made, and counted.
  for (const Batch::Entry& entry : batch.entries) {
    entry.sequence->seen_slot.reset();
    entry.sequence->offset_slot.reset();
  }
  // The next step takes this one's slot, which the device may still be reading.
  network_.finish();
}

void StepRunner::enqueue(const Batch& batch) try {
  Slot& slot = slots_[sent_ % slots_.size()];
  latest_ = &slot;
  const StepLayout& layout = slot.layout = lay_out(batch, network_.program());
  std::vector<std::int32_t> words = layout.step.to_words(network_.program().kv().needs_runs);
  const std::int64_t rows_at = append_words(words, layout.rows);
  const Sampler::Draws draws = batch.draws_later ? Sampler::Draws() : append_draws(batch, slot, words);

  for (std::size_t part = 0; part < copies_.size(); ++part) {
    upload(words, part, slot.words[part]);
    network_.step_buffer(part) = slot.words[part];
  }
  const std::optional<graph::Arrival> late_tokens = set_inputs(layout, rows_at);
  const bool overlaps = !std::ranges::any_of(batch.entries, &Batch::Entry::draws);
  std::int64_t cached_tokens = 0;
  for (const Batch::Entry& entry : batch.entries) cached_tokens += entry.past;
  {
    const BorrowedState state(network_.state(), batch.entries[0].sequence->plain.get());
    const auto start = Clock::now();
    network_.enqueue({1, layout.sizes.past, cached_tokens, {}, overlaps, late_tokens});
    launching += Clock::now() - start;
  }
  if (batch.draws_later) return stream_.queue().flush();
  sample(draws, slot, slot.words[part_]);
} catch (...) {
  abandon(batch);
  throw;
}

void StepRunner::enqueue_draws(const Batch& batch) try {
  Slot& slot = slots_[sent_ % slots_.size()];
  std::vector<std::int32_t> words;
  const Sampler::Draws draws = append_draws(batch, slot, words);
  if (!words.empty()) upload(words, part_, slot.later_words);
  sample(draws, slot, slot.later_words);
} catch (...) {
  abandon(batch);
  throw;
}

StepRunner::Result StepRunner::wait() {
  Slot& slot = slots_[received_++ % slots_.size()];
  const auto start = Clock::now();
  const Tensor tokens(DataType::i32, {slot.draws}, host_drawn_.data());
  // With no step behind this one, the copy can follow it on the device, and the host waits only once.
  const bool is_last = &slot == latest_;
  if (slot.draws > 0 && is_last) stream_.download(slot.drawn, tokens);
  for (const ocl::Event& done : slot.done) done.wait();
  if (slot.draws > 0 && !is_last) copies_[part_].download(slot.drawn, tokens);
  const std::span<const std::int32_t> drawn(tokens.data<std::int32_t>(), tokens.get_size());
  Result result{drawn, slot.scorer.read(copies_[part_], drawn)};
  waiting += Clock::now() - start;
  slot.uploads.clear();
  return result;
}

}  // namespace nibble::llm
