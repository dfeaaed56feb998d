#include "src/llm/engine.hpp"

#include <cmath>

#include "base/fail.hpp"
#include "graph/ocl/fork.hpp"
#include "src/llm/snapshots.hpp"

namespace nibble {
namespace {

/// Each holds a whole state of its own, which no bound on the pages covers.
constexpr std::int64_t most_plain_sequences = 16;

EngineOptions checked(const EngineOptions& options) {
  if (options.step_rows < 1) fail("step_rows cannot be {}", options.step_rows);
  if (options.max_sequences < 1 || options.max_sequences > selector::max_counters)
    fail("max_sequences must be between 1 and {}, not {}", selector::max_counters, options.max_sequences);
  return options;
}

void check(const GenerationOptions& options) {
  if (options.max_new_tokens < 0) fail("max_new_tokens cannot be {}", options.max_new_tokens);
  if (options.prefill_chunk < 1) fail("prefill_chunk cannot be {}", options.prefill_chunk);
  if (!std::isfinite(options.temperature) || options.temperature < 0)
    fail("the temperature cannot be {}", options.temperature);
  if (options.top_k < 0) fail("top_k cannot be {}", options.top_k);
  if (!(options.top_p > 0 && options.top_p <= 1)) fail("top_p must be above 0 and at most 1, not {}", options.top_p);
  if (!std::isfinite(options.repetition_penalty) || options.repetition_penalty <= 0)
    fail("the repetition penalty cannot be {}", options.repetition_penalty);
}

std::unique_ptr<llm::TextCache> usual_cache(graph::Network& network, llm::PageTables& tables, bool only_pages) {
  if (only_pages) return std::make_unique<llm::PrefixCache>(tables);
  return std::make_unique<llm::Snapshots>(network, tables);
}

}  // namespace

Engine::Impl::Impl(InferRequest request, const EngineOptions& options, llm::TextCache* cache)
    : request_(std::move(request)),
      pages_(*request_.impl().pages),
      only_pages_(network().program().kv().caches.size() == network().program().graph().variables.size()),
      runner_(network(), checked(options).max_sequences),
      own_cache_(cache != nullptr ? nullptr : usual_cache(network(), pages_.tables, only_pages_)),
      scheduler_(pages_.tables, cache != nullptr ? *cache : *own_cache_,
                 rules(options, cache == nullptr || network().program().options().kv_cache_tokens)) {}

llm::Scheduler::Rules Engine::Impl::rules(const EngineOptions& options, bool slides) const {
  const graph::StepRules& model = network().program().graph().step_rules;
  return {.step_rows = options.step_rows,
          .max_sequences = only_pages_ ? options.max_sequences : std::min(options.max_sequences, most_plain_sequences),
          .can_share = model.cannot_share.empty(),
          .longest_cut = model.cannot_cut.empty() ? std::numeric_limits<std::int64_t>::max() : model.cuts_up_to,
          .slides = slides,
          .caches = options.prefix_caching,
          .regime = model.regime,
          .shortage = [this](std::int64_t tokens) { return std::make_exception_ptr(pages_.shortage(tokens)); }};
}

RequestId Engine::Impl::add(std::span<const std::int64_t> prompt, const GenerationOptions& options) {
  ocl::require_own_driver();
  check(options);
  if (prompt.empty()) fail("the prompt has no tokens");
  const std::int64_t vocabulary = runner_.feed().vocabulary();
  for (const std::int64_t token : prompt) {
    if (token < 0 || token >= vocabulary) fail("token {} is outside the model's vocabulary of {}", token, vocabulary);
  }
  auto sequence = std::make_shared<llm::Sequence>(llm::Sequence{0, options, {prompt.begin(), prompt.end()}});
  if (const auto longest = pages_.longest_sequence()) {
    if (sequence->prompt_size > *longest) {
      throw OutOfMemory(fmt::format("the prompt has {} tokens, and the KV cache is bounded to {} (--kv-cache-tokens)",
                                    prompt.size(), *longest));
    }
    // The last token needs no room.
    sequence->options.max_new_tokens = std::min(options.max_new_tokens, *longest - sequence->prompt_size + 1);
  }
  sequence->draw = selector::make_draw(vocabulary, options.temperature, options.top_k, options.top_p,
                                       options.repetition_penalty, options.seed);
  sequence->sampling_kernel = runner_.sampler().kernel_for(sequence->draw);

  const std::scoped_lock lock(mutex_);
  busy_ = true;
  return added_.emplace_back(std::move(sequence))->id = ++last_id_;
}

void Engine::Impl::cancel(RequestId request) {
  const std::scoped_lock lock(mutex_);
  if (busy_) cancelled_.push_back(request);
}

void Engine::Impl::take_orders() {
  std::unique_lock lock(mutex_);
  auto added = std::exchange(added_, {});
  const auto cancelled = std::exchange(cancelled_, {});
  statistics_.waiting += std::ssize(added);
  lock.unlock();
  for (auto& sequence : added) scheduler_.add(std::move(sequence));
  for (const RequestId request : cancelled) scheduler_.cancel(request);
}

void Engine::Impl::queue_step() {
  const bool ahead = !queued_.empty();
  llm::Batch batch = scheduler_.next(ahead);
  if (batch.entries.empty()) return;
  try {
    runner_.enqueue(batch);
  } catch (...) {
    // A step that is under way delivers its tokens first, and then this one is tried again. Plain variables move on
    // with the model, before the sampler can fail.
    if (!ahead) scheduler_.failed(batch, std::current_exception(), only_pages_);
    return;
  }
  scheduler_.queued(batch);
  queued_.push_back(std::move(batch));
}

std::vector<EngineEvent> Engine::Impl::step() {
  ocl::require_own_driver();
  const auto start = std::chrono::steady_clock::now();
  take_orders();
  try {
    if (queued_.empty()) queue_step();
    if (!queued_.empty()) {
      // Behind a chunk of a prompt nothing is queued: it is long, and whatever arrives meanwhile would wait for two.
      if (only_pages_ && std::ranges::any_of(queued_[0].entries, &llm::Batch::Entry::draws)) queue_step();
      const llm::Batch batch = std::move(queued_.front());
      queued_.pop_front();
      scheduler_.completed(batch, runner_.wait());
    }
  } catch (...) {
    scheduler_.lost(std::current_exception());
  }

  const llm::PageTables::Counts pages = pages_.tables.counts();
  const std::int64_t bytes = pages_.byte_size();
  const std::scoped_lock lock(mutex_);
  EngineStatistics& s = statistics_;
  scheduler_.count(s);
  s.used_pages = pages.used, s.cached_pages = pages.cached, s.free_pages = pages.free, s.kv_cache_bytes = bytes;
  const double before = s.launch_seconds + s.wait_seconds;
  s.launch_seconds = runner_.launching.count(), s.wait_seconds = runner_.waiting.count();
  s.host_seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() -
                    (s.launch_seconds + s.wait_seconds - before);
  busy_ = s.running + s.waiting > 0 || !added_.empty() || !queued_.empty();
  return scheduler_.take_events();
}

bool Engine::Impl::idle() const {
  const std::scoped_lock lock(mutex_);
  return !busy_;
}

EngineStatistics Engine::Impl::statistics() const {
  const std::scoped_lock lock(mutex_);
  EngineStatistics statistics = statistics_;
  statistics.waiting += std::ssize(added_);
  return statistics;
}

Engine::Engine(const CompiledModel& model, const EngineOptions& options)
    : impl_(std::make_shared<Impl>(model.create_infer_request(), options)) {}

RequestId Engine::add(std::span<const std::int64_t> prompt, const GenerationOptions& options) {
  return impl_->add(prompt, options);
}

void Engine::cancel(RequestId request) { impl_->cancel(request); }

std::vector<EngineEvent> Engine::step() { return impl_->step(); }

bool Engine::idle() const { return impl_->idle(); }

EngineStatistics Engine::statistics() const { return impl_->statistics(); }

std::string Engine::batching() const { return report_batching(impl_->network().program().graph()); }

}  // namespace nibble
