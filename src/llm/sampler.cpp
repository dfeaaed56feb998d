#include "src/llm/sampler.hpp"

#include <algorithm>
#include <bit>

#include "graph/exec/fallback.hpp"
#include "kernel_selector/selection.hpp"
#include "src/llm/words.hpp"

namespace nibble::llm {

std::string_view Sampler::kernel_for(const selector::Draw& draw) const {
  const ocl::Runtime& runtime = stream_.runtime();
  return selector::select(selector::Sample{{draw}}, {runtime.caps(), runtime.options().force_kernel}).winner().kernel;
}

void Sampler::prepare(Sequence& sequence) const {
  const GenerationOptions& options = sequence.options;
  sequence.draw = selector::make_draw(vocabulary_, options.temperature, options.top_k, options.top_p,
                                      options.repetition_penalty, options.seed, options.min_p);
  sequence.draw.presence_penalty = options.presence_penalty;
  sequence.draw.frequency_penalty = options.frequency_penalty;
  sequence.sampling_kernel = kernel_for(sequence.draw);
}

Tensor Sampler::seen_row(const Sequence& sequence) const {
  using selector::Seen;
  Tensor row(DataType::u8, {vocabulary_});
  auto* seen = row.data<std::uint8_t>();
  for (const Token token : sequence.tokens) seen[token] = Seen::in_text;
  for (const Token token : sequence.answer()) seen[token] |= Seen::in_answer;
  for (const Token token : sequence.options.stop_tokens) {
    if (token >= 0 && token < vocabulary_) seen[token] |= Seen::is_stop;
  }
  return row;
}

Tensor Sampler::offset_row(const Sequence& sequence) const {
  const GenerationOptions& options = sequence.options;
  Tensor row(DataType::f32, {vocabulary_});
  auto* offsets = row.data<float>();
  for (const auto& [token, bias] : options.logit_bias) offsets[token] = bias;
  std::set<Token> met;
  for (const Token token : sequence.answer())
    offsets[token] -= options.frequency_penalty + (met.insert(token).second ? options.presence_penalty : 0);
  return row;
}

selector::Draw Sampler::draw_of(Sequence& sequence, std::int64_t position) {
  selector::Draw draw = sequence.draw;
  draw.position = static_cast<std::int32_t>(position);
  draw.bans_stops = position - sequence.prompt_size < sequence.options.min_new_tokens ? 1 : 0;
  if (draw.reads_seen()) {
    if (!sequence.seen_slot) sequence.seen_slot = seen_.add(stream_, seen_row(sequence));
    draw.seen_slot = *sequence.seen_slot;
  }
  if (draw.presence_penalty != 0 || draw.frequency_penalty != 0 || !sequence.options.logit_bias.empty()) {
    if (!sequence.offset_slot) sequence.offset_slot = offsets_.add(stream_, offset_row(sequence));
    draw.offset_slot = *sequence.offset_slot;
  }
  return draw;
}

void Sampler::append(Draws& draws, std::vector<std::int32_t>& words) {
  for (auto& [launch, sample] : draws) sample.draws_at = append_words(words, sample.draws);
}

void Sampler::enqueue(const Draws& draws, const ocl::Buffer& logits, const ocl::Buffer& words,
                      const ocl::Buffer& drawn) {
  const ocl::Runtime& runtime = stream_.runtime();
  for (const auto& [launch, sample] : draws) {
    const std::string_view kernel = launch.second;
    if (const std::size_t bytes = std::bit_ceil(sample.draws.size()) * selector::sample_state_bytes;
        states_.size() < bytes) {
      runtime.reserve(states_, bytes);
      stream_.queue().fill(states_, 0);
    }
    const selector::Context context{runtime.caps(), runtime.options().force_kernel};
    selector::Selection selection = selector::select(sample, context);
    selector::Plan plan = selection.plan();
    if (built_.insert({kernel, plan.items.size()}).second) runtime.build(std::array{&plan});
    graph::settle(selection, plan, runtime);
    stream_.run(plan, {{&logits, &seen_.buffer(), &states_, &words, &offsets_.buffer()}, {&drawn}});
  }
}

}  // namespace nibble::llm
