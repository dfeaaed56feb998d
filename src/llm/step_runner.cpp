#include "src/llm/step_runner.hpp"

#include <bit>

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
      sampler_(stream_, feed_.vocabulary()) {
  for (Slot& slot : slots_) slot.drawn = stream_.runtime().allocate(byte_size(DataType::i32, {max_sequences}));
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
  const Tensor encoded(DataType::i32, {std::ssize(words)}, words.data());
  stream_.runtime().reserve(slot.words, std::bit_ceil(std::max(encoded.get_byte_size(), least_step_bytes)));
  copies_.upload(encoded, slot.words);
  copies_.finish();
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

std::vector<std::int32_t> StepRunner::wait() {
  Slot& slot = slots_[received_++ % slots_.size()];
  const auto start = Clock::now();
  slot.done.wait();
  waiting += Clock::now() - start;
  slot.uploads.clear();
  std::vector<std::int32_t> tokens(static_cast<std::size_t>(slot.draws));
  if (!tokens.empty()) copies_.download(slot.drawn, Tensor(DataType::i32, {slot.draws}, tokens.data()));
  return tokens;
}

}  // namespace nibble::llm
