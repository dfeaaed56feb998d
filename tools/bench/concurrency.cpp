#include "tools/bench/concurrency.hpp"

#include <algorithm>
#include <cmath>

#include "base/fail.hpp"
#include "nibble/engine.hpp"
#include "tools/bench/language.hpp"
#include "tools/bench/rig.hpp"

namespace nibble::bench {
namespace {

using Tokens = std::vector<std::int64_t>;

double percentile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values.at(static_cast<std::size_t>(std::ceil(share * static_cast<double>(values.size()))) - 1);
}

struct Request {
  Tokens prompt, answer = {};
  std::vector<double> times = {};
};

/// The clock, the tokens so far and the engine's counts after a step.
struct Mark {
  double seconds;
  std::int64_t tokens;
  EngineStatistics statistics;
};

/// The requests join while the first are decoding already, and none leaves until all have decoded `max_new_tokens` more
/// tokens together. Those steps give the rate of decoding.
Report time_round(Engine& engine, std::vector<Request>& requests, GenerationOptions options) {
  const std::int64_t together = std::max<std::int64_t>(options.max_new_tokens, 3);
  options.max_new_tokens = std::numeric_limits<std::int32_t>::max();
  std::map<RequestId, Request*> running;
  const Stopwatch clock;
  for (Request& request : requests) {
    running[engine.add(request.prompt, options)] = &request;
    ++options.seed;
  }
  std::vector<double> first, gaps;
  std::int64_t tokens = 0;
  std::optional<Mark> begin;
  const auto shortest = [&] {
    return std::ssize(std::ranges::min_element(requests, {}, [](const Request& r) { return r.answer.size(); })->answer);
  };
  while (shortest() < together) {
    for (const EngineEvent& event : engine.step()) {
      if (event.error) std::rethrow_exception(event.error);
      if (event.end) fail("a request has outgrown the KV cache; raise --kv-cache-tokens, or lower --concurrency");
      Request& request = *running.at(event.request);
      const double now = clock.seconds();
      request.times.empty() ? first.push_back(now) : gaps.push_back(now - request.times.back());
      request.times.push_back(now);
      request.answer.push_back(*event.token);
      ++tokens;
    }
    if (!begin && shortest() > 0) begin = {clock.seconds(), tokens, engine.statistics()};
  }
  const Mark end{clock.seconds(), tokens, engine.statistics()};
  for (const auto& [id, request] : running) engine.cancel(id);
  while (!engine.idle()) engine.step();

  const auto steps = static_cast<double>(end.statistics.steps - begin->statistics.steps);
  return {{"requests", requests.size()},
          {"context", requests[0].prompt.size()},
          {"decode_tokens_per_s", static_cast<double>(end.tokens - begin->tokens) / (end.seconds - begin->seconds)},
          {"total_tokens_per_s", static_cast<double>(end.tokens) / end.seconds},
          {"first_token_median_ms", 1e3 * median(first)},
          {"first_token_p99_ms", 1e3 * percentile(first, 0.99)},
          {"between_tokens_median_ms", 1e3 * median(gaps)},
          {"between_tokens_p99_ms", 1e3 * percentile(gaps, 0.99)},
          {"host_ms_per_step", 1e3 * (end.statistics.host_seconds - begin->statistics.host_seconds) / steps},
          {"launch_ms_per_step", 1e3 * (end.statistics.launch_seconds - begin->statistics.launch_seconds) / steps}};
}

/// How far below the best logit a greedy answer's tokens lie at the worst, when its sequence is computed alone, in
/// standard deviations of the logits. Near ties leave a little; a token that was wrong lies several below.
double worst_shortfall(const CompiledModel& model, const Request& request, std::int64_t chunk) {
  Tokens text = request.prompt;
  text.insert(text.end(), request.answer.begin(), request.answer.end() - 1);
  InferRequest alone = model.create_infer_request();
  const Tensor logits = forced_logits(alone, text, std::ssize(request.prompt), chunk);
  const std::int64_t width = logits.get_shape()[1];
  double worst = 0;
  for (std::int64_t i = 0; i < std::ssize(request.answer); ++i) {
    const std::span row(logits.data<float>() + i * width, static_cast<std::size_t>(width));
    double sum = 0;
    double squares = 0;
    for (const double logit : row) sum += logit, squares += logit * logit;
    const double deviation = std::sqrt((squares - sum * sum / static_cast<double>(width)) / static_cast<double>(width));
    const float chosen = row[static_cast<std::size_t>(request.answer[static_cast<std::size_t>(i)])];
    worst = std::max(worst, (std::ranges::max(row) - chosen) / deviation);
  }
  return worst;
}

}  // namespace

Report time_concurrency(const CompiledModel& model, const ModelSettings& settings) {
  constexpr double allowed_shortfall = 0.25;
  const GenerationOptions& options = settings.generation;
  const std::int64_t most = std::ranges::max(settings.concurrency);
  Engine engine(model, {.step_rows = options.prefill_chunk, .max_sequences = most, .prefix_caching = false});
  Report rows = Report::array();
  std::uint64_t seed = 0;
  for (const std::int64_t context :
       settings.concurrency_contexts.empty() ? settings.contexts : settings.concurrency_contexts) {
    for (const std::int64_t count : settings.concurrency) {
      std::vector<Request> requests;
      Report row;
      // The first round builds kernels, makes recordings and grows the KV cache.
      for (int round = 0; round < 2; ++round) {
        requests.clear();
        while (std::ssize(requests) < count) requests.push_back({random_tokens(model, context, ++seed)});
        row = time_round(engine, requests, options);
      }
      if (settings.check && options.temperature == 0 && options.repetition_penalty == 1) {
        const double worst = std::max(worst_shortfall(model, requests.front(), options.prefill_chunk),
                                      worst_shortfall(model, requests.back(), options.prefill_chunk));
        if (!(worst <= allowed_shortfall))
          fail("among {} requests, one got a token {:.2g} standard deviations below its best logit", count, worst);
        row["worst_shortfall"] = worst;
      }
      rows.push_back(row);
    }
  }
  return rows;
}

}  // namespace nibble::bench
