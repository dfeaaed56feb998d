// Penalties, biases and masks in the sampling kernels, and the kernels for log probabilities.
#include <numeric>

#include "base/arithmetic.hpp"
#include "kernel_selector/sample/logprobs.hpp"
#include "src/llm/sampler.hpp"
#include "src/llm/words.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

using Runtime = std::shared_ptr<const ocl::Runtime>;
using Words = std::vector<std::int32_t>;

ocl::Buffer upload(ocl::Stream& stream, Words& words) {
  return stream.upload(Tensor(i32, {std::ssize(words)}, words.data()));
}

bool allows(const llm::Sequence& sequence, std::size_t token) {
  return sequence.mask.empty() || (sequence.mask[token / 32] >> token % 32 & 1U) != 0;
}

Floats adjusted(Floats logits, const llm::Sequence& sequence) {
  const GenerationOptions& options = sequence.options;
  for (const std::int64_t token : std::set(sequence.tokens.begin(), sequence.tokens.end()))
    logits[token] *= logits[token] > 0 ? 1.0 / options.repetition_penalty : options.repetition_penalty;
  for (const std::int64_t token : std::set(sequence.answer().begin(), sequence.answer().end()))
    logits[token] -= options.presence_penalty;
  for (const std::int64_t token : sequence.answer()) logits[token] -= options.frequency_penalty;
  for (const auto& [token, bias] : options.logit_bias) logits[token] += bias;
  for (const std::int64_t token : options.stop_tokens) {
    if (std::ssize(sequence.answer()) < options.min_new_tokens) logits[token] = -INFINITY;
  }
  for (std::size_t token = 0; token < logits.size(); ++token) {
    if (!allows(sequence, token)) logits[token] = -INFINITY;
  }
  return logits;
}

/// All sequences draw together from the same logits. Each token must be the best of the reference's adjusted ones: a
/// top-p this small keeps no other.
void expect_adjusted(const Runtime& runtime, std::int64_t width, std::string_view kernel, int steps) {
  Tensor logits = Random(11).tensor(f32, {width}, -6, -1);
  const Integers likely{3, 64, width - 1, width / 2, 31};
  for (std::size_t i = 0; i < likely.size(); ++i) logits.set_float(likely[i], 4 - 0.37 * static_cast<double>(i));
  std::vector<llm::Sequence> sequences;
  for (GenerationOptions options : std::vector<GenerationOptions>{
           {},
           {.presence_penalty = 0.9F},
           {.frequency_penalty = 0.23F},
           {.presence_penalty = -0.31F, .frequency_penalty = 0.47F},
           {.stop_tokens = {3, 64}, .min_new_tokens = 3},
           {.frequency_penalty = 1.3F, .logit_bias = {{3, -INFINITY}, {7, 11}, {width - 1, 1.1F}}},
           {.stop_tokens = {64}, .repetition_penalty = 1.4F, .presence_penalty = 0.2F, .min_new_tokens = 5},
           {}}) {
    options.temperature = 1, options.top_k = 9, options.top_p = 1e-6F;
    sequences.push_back({0, options, {3, 31}});
  }
  ocl::Stream stream(runtime);
  llm::Sampler sampler(stream, width);
  const ocl::Buffer on_device = stream.upload(logits);
  Random random(12);
  for (int step = 0; step < steps; ++step) {
    llm::Sampler::Draws draws;
    Words words(1);
    for (std::size_t i = 0; i < sequences.size(); ++i) {
      llm::Sequence& sequence = sequences[i];
      sampler.prepare(sequence);
      // As after a step that failed.
      if (step == 6) sequence.seen_slot.reset(), sequence.offset_slot.reset();
      selector::Draw& draw =
          draws[{0, kernel}].draws.emplace_back(sampler.draw_of(sequence, std::ssize(sequence.tokens)));
      draw.token_slot = static_cast<std::int32_t>(i);
      if (i + 2 < sequences.size()) continue;
      sequence.mask.resize(ceil_div(width, 32));
      for (std::uint32_t& word : sequence.mask) word = random.integer(0, UINT32_MAX);
      draw.mask_at = llm::append_words(words, sequence.mask);
    }
    llm::Sampler::append(draws, words);
    const Tensor drawn(i32, {std::ssize(sequences)});
    const ocl::Buffer output = stream.upload(drawn);
    sampler.enqueue(draws, on_device, upload(stream, words), output);
    stream.download(output, drawn);
    for (std::size_t i = 0; i < sequences.size(); ++i) {
      const Floats expected = adjusted(logits.to_floats(), sequences[i]);
      const std::int64_t best = std::ranges::max_element(expected) - expected.begin();
      ASSERT_EQ(drawn.to_integers()[i], best) << kernel << ", sequence " << i << ", step " << step;
      sequences[i].tokens.push_back(best);
    }
  }
}

TEST(Sampling, PenaltiesBiasesAndMasksAreEachDrawsOwn) {
  for (const Runtime& runtime : device_views()) {
    expect_adjusted(runtime, 2101, "sample_radix", 10);
    if (runtime->caps().gpu && !runtime->caps().ptx_emulated) expect_adjusted(runtime, 2101, "sample_shortlist", 10);
  }
}

TEST(SmallKernels, SamplingAdjustsLogits) { expect_adjusted(open_runtime("", {}), 70, "sample_radix", 1); }

constexpr std::int32_t guard = 0x5a5a5a5a;

/// The output, after a guard word and before one. The last score's token is a drawn one.
Words score(const Runtime& runtime, const Tensor& logits, std::vector<selector::Score>& scores) {
  std::int32_t end = 1;
  for (selector::Score& one : scores) one.output_at = end, end = one.output_end();
  selector::Logprobs wanted{logits.get_shape()[1], scores};
  Words drawn{-1, std::exchange(wanted.scores.back().token, ~1)};
  Words words(5), output(end + 1, guard), working(wanted.working_bytes() / 4 + 1, guard);
  wanted.scores_at = llm::append_words(words, wanted.scores);
  ocl::Stream stream(runtime);
  const std::array buffers{stream.upload(logits), upload(stream, words), upload(stream, working), upload(stream, drawn),
                           upload(stream, output)};
  stream.run(plan(wanted, runtime->caps()), {{buffers.data(), &buffers[1], &buffers[2], &buffers[3]}, {&buffers[4]}});
  stream.download(buffers[2], Tensor(i32, {std::ssize(working)}, working.data()));
  stream.download(buffers[4], Tensor(i32, {std::ssize(output)}, output.data()));
  EXPECT_THAT((Words{output.front(), output.back(), working.back()}), testing::Each(guard));
  return output;
}

void expect_logprobs(const Runtime& runtime, std::int32_t width) {
  // Spread out; far from 0, with ties; all but two ruled out.
  Tensor logits = Random(width).tensor(f32, {3, width}, -12, 12);
  for (std::int32_t i = 0; i < width; ++i) {
    logits.set_float(width + i, 900 + i * 7 % 13);
    if (i > 0 && i < width - 1) logits.set_float(2 * width + i, -INFINITY);
  }
  const std::int32_t most = std::min(width, 20);
  std::vector<selector::Score> scores{{0, width - 1, most}, {2, 1, 3}, {1, 0, most}, {0, 2, 0}, {2, width - 1, 1}};
  const Words output = score(runtime, logits, scores);
  const Floats all = logits.to_floats();
  for (const selector::Score& one : scores) {
    const std::span row(&all[one.row * width], width);
    const double highest = std::ranges::max(row);
    double total = 0;
    for (const double logit : row) total += std::exp(logit - highest);
    const auto expect_logprob = [&](std::int32_t at, std::int32_t token) {
      const double expected = row[token] - highest - std::log(total);
      const auto found = std::bit_cast<float>(output[at]);
      EXPECT_TRUE(found == expected || std::abs(found - expected) < 1e-5) << found << " for " << expected;
    };
    Words order(width);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, std::greater{}, [&](std::int32_t token) { return row[token]; });
    expect_logprob(one.output_at, one.token);
    for (std::int32_t i = 0; i < one.top; ++i) {
      EXPECT_EQ(output[one.output_at + 1 + 2 * i], order[i]) << "row " << one.row << " of " << width;
      expect_logprob(one.output_at + 2 + 2 * i, order[i]);
    }
  }
}

TEST(Sampling, LogprobsAreTheLogSoftmax) {
  for (const Runtime& runtime : device_views()) {
    for (const std::int32_t width : {3, 2049, 151'937}) expect_logprobs(runtime, width);
  }
}

TEST(SmallKernels, Logprobs) { expect_logprobs(open_runtime("", {}), 5); }

TEST(Sampling, RowsWithoutASoftmaxScoreNan) {
  constexpr std::int64_t width = 4100;
  Tensor logits = filled({3, width}, 0);
  logits.set_float(width - 1, NAN);
  for (std::size_t i = 0; i < width; ++i) logits.set_float(width + i, -INFINITY);
  logits.set_float(2 * width + 9, INFINITY);
  for (const Runtime& runtime : device_views()) {
    std::vector<selector::Score> scores{{0, 0, 2}, {1, 0, 2}, {2, 9, 0}, {2, -1, 0}};
    const Words output = score(runtime, logits, scores);
    std::vector<float> found;
    for (const selector::Score& one : scores) found.push_back(std::bit_cast<float>(output[one.output_at]));
    EXPECT_THAT(found, ElementsAre(testing::IsNan(), testing::IsNan(), 0, testing::IsNan()));
  }
}

}  // namespace
}  // namespace nibble::test
