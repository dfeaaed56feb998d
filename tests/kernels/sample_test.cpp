#include <numeric>

#include "src/llm/sampler.hpp"
#include "src/plugin/settings.hpp"
#include "tests/support/support.hpp"

namespace nibble::test {
namespace {

struct Sample {
  std::int64_t vocabulary;
  float temperature = 0;
  std::int64_t top_k = 0;
  float top_p = 1, repetition_penalty = 1;
  std::uint64_t seed = 0;
  float min_p = 0;

  selector::Draw draw() const {
    return selector::make_draw(vocabulary, temperature, top_k, top_p, repetition_penalty, seed, min_p);
  }
};

/// Makes all draws at once, each for the slot of its own number.
Integers draw_together(llm::Sampler& sampler, ocl::Stream& stream, const Tensor& logits,
                       const std::vector<selector::Draw>& all) {
  llm::Sampler::Draws draws;
  std::int32_t slot = 0;
  for (const selector::Draw& draw : all)
    draws[{0, sampler.kernel_for(draw)}].draws.emplace_back(draw).token_slot = slot++;
  std::vector<std::int32_t> words(3);
  llm::Sampler::append(draws, words);
  const Tensor drawn(i32, {slot});
  const ocl::Buffer buffer = stream.upload(drawn);
  sampler.enqueue(draws, stream.upload(logits), stream.upload(Tensor(i32, {std::ssize(words)}, words.data())), buffer);
  stream.download(buffer, drawn);
  return drawn.to_integers();
}

/// The tokens for `count` positions. Under a penalty each depends on the last.
Integers draw(const std::shared_ptr<const ocl::Runtime>& runtime, const Tensor& logits, const Sample& settings,
              int count, const Integers& prompt = {}) {
  ocl::Stream stream(runtime);
  llm::Sampler sampler(stream, settings.vocabulary);
  llm::Sequence other{0, {}, {}}, sequence{1, {}, prompt};
  other.draw = sequence.draw = settings.draw();
  sampler.draw_of(other, 0);
  Integers tokens;
  while (std::ssize(tokens) < count) {
    std::vector<selector::Draw> draws(settings.repetition_penalty == 1 ? std::min(count, 100) : 1);
    for (std::size_t i = 0; i < draws.size(); ++i)
      draws[i] = sampler.draw_of(sequence, std::ssize(prompt) + static_cast<std::int64_t>(tokens.size() + i));
    std::ranges::copy(draw_together(sampler, stream, logits, draws), back_inserter(tokens));
  }
  return tokens;
}

Floats expected_probabilities(const Floats& logits, const Sample& settings) {
  std::vector<std::size_t> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, std::greater{}, [&](std::size_t i) { return logits[i]; });
  if (settings.top_k > 0) order.resize(settings.top_k);
  const auto weight = [&](std::size_t i) { return std::exp((logits[i] - logits[order[0]]) / settings.temperature); };
  double total = 0;
  for (const std::size_t i : order) total += weight(i);
  Floats result(logits.size());
  double kept = 0;
  for (const std::size_t i : order) {
    if (kept < settings.top_p * total && weight(i) >= settings.min_p) kept += result[i] = weight(i);
  }
  for (double& probability : result) probability /= kept;
  return result;
}

TEST(Sampling, GreedyTakesTheFirstOfTheBestAndPenalisesRepeats) {
  Tensor logits = Random(1).tensor(f32, {5003}, -3, 3);
  for (const auto& [token, logit] : {std::pair{4900, 9.0}, {17, 9.0}, {5002, 8.0}, {40, 7.0}})
    logits.set_float(token, logit);
  for (const auto& runtime : device_views()) {
    EXPECT_THAT(draw(runtime, logits, {5003}, 2), ElementsAre(17, 17));
    EXPECT_THAT(draw(runtime, logits, {5003, 0, 0, 1, 2}, 4, {5002}), ElementsAre(17, 4900, 40, 17));
  }
}

TEST(Sampling, DrawsFollowTheTruncatedSoftmax) {
  constexpr int draws = 1200;
  Tensor logits = Random(2).tensor(f32, {2100}, -9, -5);
  for (std::size_t i = 0; i < 8; ++i) logits.set_float(i * 297, 1.5 - 0.4 * static_cast<double>(i));
  for (auto runtime : device_views()) {
    // A CPU that poses as a GPU pays for every lane. The other tests have full work-groups.
    if (selector::DeviceCaps caps = runtime->caps(); caps.gpu && !runtime->device().caps().gpu) {
      caps.max_group_size = 64;
      Options narrow;
      narrow.device_caps = to_json(caps);
      runtime = open_runtime("", narrow);
    }
    for (const Sample& settings :
         {Sample{2100, 1}, {2100, 2, 6}, {2100, 0.7F, 0, 0.8F}, {2100, 1.5F, 5, 0.7F}, {2100, 2, 0, 1, 1, 0, 0.5F}}) {
      const Floats expected = expected_probabilities(logits.to_floats(), settings);
      Floats counts(expected.size());
      for (const std::int64_t token : draw(runtime, logits, settings, draws)) ++counts.at(token);
      for (std::size_t i = 0; i < counts.size(); ++i) {
        const double mean = draws * expected[i];
        ASSERT_NEAR(counts[i], mean, mean == 0 ? 0 : 4 * std::sqrt(mean) + 4)
            << "token " << i << " at temperature " << settings.temperature;
      }
    }
  }
}

TEST(Sampling, TheShortlistKeepsWhatTheRadixSearchKeeps) {
  // Spread out; so many ties at the top that the list overflows; all but three ruled out.
  std::vector<Tensor> cases{Random(4).tensor(f32, {5003}, -4, 4), Random(5).tensor(f32, {5003}, -4, 1),
                            filled({5003}, -INFINITY)};
  for (std::size_t i = 0; i < 5003; i += 7) cases[1].set_float(i, i < 30 ? 5 : 2);
  for (const std::size_t i : {0, 1, 5002}) cases[2].set_float(i, -1);
  Options on_cpu;
  on_cpu.device_caps = R"({"gpu": false, "ptx": 0})";
  const auto radix = open_runtime("", on_cpu);
  for (const auto& runtime : device_views()) {
    if (!runtime->caps().gpu || runtime->caps().ptx_emulated) continue;
    for (const Sample& settings : {Sample{5003, 1.5F, 50, 0.9F, 1.3F}, {5003, 3, 128}}) {
      ASSERT_EQ(selector::select(selector::Sample{{settings.draw()}}, {runtime->caps()}).winner().kernel,
                "sample_shortlist");
      ASSERT_EQ(selector::select(selector::Sample{{settings.draw()}}, {radix->caps()}).winner().kernel, "sample_radix");
      for (const Tensor& logits : cases)
        EXPECT_EQ(draw(runtime, logits, settings, 20), draw(radix, logits, settings, 20));
    }
  }
}

TEST(Sampling, MinPKeepsTheTokensNearTheTop) {
  Tensor logits = Random(9).tensor(f32, {2100}, -9, 0);
  // At this temperature, half the top's probability is 1.386 below it.
  for (const auto& [token, logit] : {std::pair{2099, 3.0}, {0, 1.62}, {700, 2.5}, {1400, 1.6}})
    logits.set_float(token, logit);
  for (const auto& runtime : device_views()) {
    for (const std::int64_t top_k : {0, 9}) {
      const Integers tokens = draw(runtime, logits, {2100, 2, top_k, 1, 1, 0, 0.5F}, 30);
      EXPECT_THAT(std::set(tokens.begin(), tokens.end()), ElementsAre(0, 700, 2099));
    }
  }
}

TEST(Sampling, LogitsThatAllowNoTokenFailTheirRowAlone) {
  constexpr std::int64_t width = 2100;
  Tensor logits = Random(7).tensor(f32, {4, width}, -1, 1);
  for (std::size_t i = 0; i < width; ++i) logits.set_float(i, NAN), logits.set_float(2 * width + i, -INFINITY);
  logits.set_float(2 * width - 1, NAN);
  logits.set_float(3 * width + 77, 90);
  for (const auto& runtime : device_views()) {
    ocl::Stream stream(runtime);
    llm::Sampler sampler(stream, width);
    for (const Sample& settings : {Sample{width}, {width, 1, 6}, {width, 1, 0, 0.8F}}) {
      std::vector<selector::Draw> draws(4, settings.draw());
      for (int row = 0; row < 4; ++row) draws[row].row = row;
      EXPECT_THAT(draw_together(sampler, stream, logits, draws), ElementsAre(-1, -1, -2, 77));
      // The failure leaves nothing behind for the next draw in its place.
      EXPECT_THAT(draw_together(sampler, stream, logits, {draws[3], draws[3]}), ElementsAre(77, 77));
    }
  }
}

TEST(Sampling, ADrawIsTheSameInAnyCompany) {
  const Tensor logits = Random(8).tensor(f32, {3, 2100}, -3, 3);
  std::vector<selector::Draw> draws;
  for (const Sample& settings : {Sample{2100},
                                 {2100, 1},
                                 {2100, 2, 6},
                                 {2100, 2, 300},
                                 {2100, 0.7F, 0, 0.3F},
                                 {2100, 1.5F, 100, 0.7F},
                                 {2100, 1, 0, 1, 1, 0, 0.8F}}) {
    for (int row = 0; row < 3; ++row) draws.emplace_back(settings.draw()).row = row;
  }
  for (const auto& runtime : device_views()) {
    ocl::Stream stream(runtime);
    llm::Sampler sampler(stream, 2100);
    Integers alone;
    for (const selector::Draw& one : draws) alone.push_back(draw_together(sampler, stream, logits, {one})[0]);
    EXPECT_EQ(draw_together(sampler, stream, logits, draws), alone);
  }
}

TEST(SmallKernels, SamplingStaysAmongTheTopK) {
  Tensor logits = Random(6).tensor(f32, {1031}, -1, 1);
  for (const std::size_t i : {0, 500, 1030}) logits.set_float(i, 2);
  EXPECT_THAT(draw(open_runtime("", {}), logits, {1031, 5, 3, 0.9F}, 1), ElementsAre(testing::AnyOf(0, 500, 1030)));
  EXPECT_THAT(draw(open_runtime("", {}), logits, {1031, 5, 0, 1, 1, 0, 1}, 1),
              ElementsAre(testing::AnyOf(0, 500, 1030)));
}

TEST(Sampling, TheSeedDecides) {
  const Tensor logits = Random(3).tensor(f32, {300});
  const auto with_seed = [&](std::uint64_t seed) {
    return draw(device_views()[0], logits, {300, 1, 0, 1, 1, seed}, 12);
  };
  EXPECT_EQ(with_seed(5), with_seed(5));
  EXPECT_NE(with_seed(5), with_seed(6));
}

}  // namespace
}  // namespace nibble::test
