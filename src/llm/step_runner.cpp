#include "src/llm/step_runner.hpp"

#include <bit>
#include <cstring>

#include "src/llm/step_layout.hpp"

namespace nibble::llm {
namespace {

using Clock = std::chrono::steady_clock;

/// It serves a hundred sequences of a few thousand tokens, so that it seldom grows.
constexpr std::size_t least_step_bytes = 1 << 16;

}  // namespace

StepRunner::StepRunner(graph::Network& network, std::int64_t max_sequences)
    : network_(network),
      stream_(network.stream()),
      copies_(stream_.shared_runtime()),
      feed_(network),
      sampler_(stream_, feed_.vocabulary()),
      host_drawn_(stream_.runtime(), copies_.queue(), byte_size(DataType::i32, {max_sequences})) {
  for (Slot& slot : slots_) slot.drawn = stream_.runtime().allocate(host_drawn_.size());
}

Sampler::Draws StepRunner::draws_of(const Batch& batch, std::int64_t first_row) {
  Sampler::Draws draws;
  std::int32_t index = 0;
  for (const Batch::Entry& entry : batch.entries) {
    if (!entry.draws) continue;
    Sequence& sequence = *entry.sequence;
    selector::Draw& draw = draws[sequence.sampling_kernel].draws.emplace_back(sequence.draw);
    if (draw.penalty != 1 && !sequence.seen_slot) sequence.seen_slot = sampler_.remember(sequence.tokens);
    draw.seen_slot = sequence.seen_slot ? *sequence.seen_slot : 0;
    draw.position = static_cast<std::int32_t>(sequence.length());
    draw.row = static_cast<std::int32_t>(first_row) + index;
    draw.token_slot = index++;
  }
  return draws;
}

void StepRunner::upload(Slot& slot, std::span<const std::int32_t> words) {
  const std::size_t room = std::bit_ceil(std::max(words.size_bytes(), least_step_bytes));
  if (!host_words_ || host_words_->size() < room) host_words_.emplace(stream_.runtime(), copies_.queue(), room);
  std::memcpy(host_words_->data(), words.data(), words.size_bytes());
  stream_.runtime().reserve(slot.words, room);
  copies_.upload(Tensor(DataType::i32, {std::ssize(words)}, host_words_->data()), slot.words);
  copies_.finish();
}

void StepRunner::enqueue(const Batch& batch) try {
  const graph::Program& program = network_.program();
  const StepLayout layout = program.graph().step_rules.cannot_share.empty()
                                ? lay_out_shared(batch, program.device().gpu)
                                : lay_out_alone(batch);
  Sampler::Draws draws = draws_of(batch, layout.first_draw);
  std::vector<std::int32_t> words = layout.step.to_words();
  const std::int64_t rows_at = std::ssize(words);
  words.insert(words.end(), layout.rows.begin(), layout.rows.end());
  Sampler::append(draws, words);

  Slot& slot = slots_[sent_ % slots_.size()];
  upload(slot, words);
  network_.step_buffer() = slot.words;
  feed_.set(layout.sizes, rows_at, slots_[(sent_ + 1) % slots_.size()].drawn);
  std::int64_t cached_tokens = 0;
  for (const Batch::Entry& entry : batch.entries) cached_tokens += entry.past;
  {
    const BorrowedState state(network_.state(), batch.entries[0].sequence->plain.get());
    const auto start = Clock::now();
    network_.enqueue({1, layout.sizes.past, cached_tokens});
    launching += Clock::now() - start;
  }
  sampler_.enqueue(draws, network_.output(0).held, slot.words, slot.drawn);
  slot.draws = std::ranges::count(batch.entries, true, &Batch::Entry::draws);
  slot.done = stream_.queue().marker();
  slot.uploads = stream_.take_uploads();
  stream_.queue().flush();
  ++sent_;
} catch (...) {
  // The next step takes this one's slot, which the device may still be reading.
  stream_.finish();
  throw;
}

std::span<const std::int32_t> StepRunner::wait() {
  Slot& slot = slots_[received_++ % slots_.size()];
  const auto start = Clock::now();
  slot.done.wait();
  const Tensor tokens(DataType::i32, {slot.draws}, host_drawn_.data());
  if (slot.draws > 0) copies_.download(slot.drawn, tokens);
  waiting += Clock::now() - start;
  slot.uploads.clear();
  return {tokens.data<std::int32_t>(), tokens.get_size()};
}

}  // namespace nibble::llm
