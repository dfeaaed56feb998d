#include "src/llm/engine.hpp"

#include "base/fail.hpp"
#include "graph/ocl/fork.hpp"
#include "src/llm/request_checks.hpp"
#include "src/llm/snapshots.hpp"
#include "src/ranks/spread_engine.hpp"
#include "src/ranks/team.hpp"

namespace nibble {
namespace {

using Clock = std::chrono::steady_clock;

/// Each holds a whole state of its own, which no bound on the pages covers.
constexpr std::int64_t most_plain_sequences = 16;
/// For the logits of the prompts in a step that scores one.
constexpr std::int64_t scoring_bytes = 128 << 20;
constexpr double share_for_masks = 0.75;
/// How long a step waits for a mask when it has nothing else to do. The caller may be the one who owes it.
constexpr std::chrono::milliseconds idle_wait(20);

EngineOptions checked(const EngineOptions& options) {
  if (options.step_rows < 1) fail("step_rows cannot be {}", options.step_rows);
  if (options.max_sequences < 1 || options.max_sequences > selector::max_counters)
    fail("max_sequences must be between 1 and {}, not {}", selector::max_counters, options.max_sequences);
  return options;
}

std::unique_ptr<llm::TextCache> usual_cache(graph::Network& network, llm::PageTables& tables, bool only_pages) {
  if (only_pages && !tables.has_states()) return std::make_unique<llm::PrefixCache>(tables);
  return std::make_unique<llm::Snapshots>(network, tables);
}

}  // namespace

Engine::Impl::Impl(InferRequest request, const EngineOptions& options, llm::TextCache* cache)
    : request_(std::move(request)),
      pages_(*request_.impl().pages),
      only_pages_(network().program().kv().caches.size() == network().program().graph().variables.size()),
      split_(ranks::Team::of(network().program()) != nullptr),
      runner_(network(), std::max(checked(options).max_sequences, llm::most_drafted_rows)),
      own_cache_(cache != nullptr ? nullptr : usual_cache(network(), pages_.tables, only_pages_)),
      scheduler_(pages_.tables, cache != nullptr ? *cache : *own_cache_,
                 rules(options, cache == nullptr || network().program().options().kv_cache_tokens)) {
  speculator_ = llm::Speculator::make(options.draft, network().program(), feed().vocabulary(), scheduler_);
}

llm::Scheduler::Rules Engine::Impl::rules(const EngineOptions& options, bool slides) const {
  const graph::StepRules& model = network().program().graph().step_rules;
  const std::int64_t logits_bytes = 4 * network().program().graph().outputs[0].node->shape->back();
  return {
      .step_rows = options.step_rows,
      .max_sequences = only_pages_ ? options.max_sequences : std::min(options.max_sequences, most_plain_sequences),
      .can_share = model.cannot_share.empty(),
      .longest_cut = model.cannot_cut.empty() ? std::numeric_limits<std::int64_t>::max() : model.cuts_up_to,
      .slides = slides,
      .caches = options.prefix_caching,
      .regime = model.regime,
      .shortage = [this](std::int64_t tokens) { return std::make_exception_ptr(pages_.shortage(tokens)); },
      .scoring_rows = std::max(scoring_bytes / logits_bytes / llm::page_tokens * llm::page_tokens, llm::page_tokens)};
}

void Engine::Impl::check(std::span<const std::int64_t> prompt, const GenerationOptions& options, TokenMask allowed) {
  ocl::require_own_driver();
  llm::check_request(prompt, options, feed().vocabulary());
  if (!allowed.empty()) llm::check_mask(allowed, feed().vocabulary());
  feed().given().check(options.embeddings, std::ssize(prompt));
  if (const auto longest = pages_.longest_sequence(); longest && std::ssize(prompt) > *longest) {
    throw OutOfMemory(fmt::format("the prompt has {} tokens, and the KV cache is bounded to {} (--kv-cache-tokens)",
                                  prompt.size(), *longest));
  }
}

RequestId Engine::Impl::add(std::span<const std::int64_t> prompt, const GenerationOptions& options, TokenMask allowed) {
  check(prompt, options, allowed);
  auto sequence = std::make_shared<llm::Sequence>(llm::Sequence{0, options, {prompt.begin(), prompt.end()}});
  if (const auto longest = pages_.longest_sequence()) {
    // The last token needs no room.
    sequence->options.max_new_tokens = std::min(options.max_new_tokens, *longest - sequence->prompt_size + 1);
  }
  if (!options.embeddings.empty()) sequence->keys = embedding_keys_.keys_of(prompt, sequence->options.embeddings);
  sequence->only_scores = options.max_new_tokens == 0 && sequence->scoring();
  if (sequence->only_scores) sequence->options.max_new_tokens = 1;
  sequence->constrained = !allowed.empty();
  sequence->mask.assign(allowed.begin(), allowed.end());
  runner_.sampler().prepare(*sequence);

  const std::scoped_lock lock(mutex_);
  busy_ = true;
  ordered_.notify_one();
  return added_.emplace_back(std::move(sequence))->id = ++last_id_;
}

void Engine::Impl::allow(RequestId request, TokenMask allowed) {
  llm::check_mask(allowed, feed().vocabulary());
  std::vector mask(allowed.begin(), allowed.end());
  const std::scoped_lock lock(mutex_);
  if (busy_) masks_.emplace_back(request, std::move(mask));
  ordered_.notify_one();
}

void Engine::Impl::cancel(RequestId request) {
  const std::scoped_lock lock(mutex_);
  if (busy_) cancelled_.push_back(request);
  ordered_.notify_one();
}

void Engine::Impl::take_orders() {
  std::unique_lock lock(mutex_);
  auto added = std::exchange(added_, {});
  auto masks = std::exchange(masks_, {});
  const auto cancelled = std::exchange(cancelled_, {});
  statistics_.waiting += std::ssize(added);
  lock.unlock();
  for (auto& sequence : added) scheduler_.add(std::move(sequence));
  for (auto& [request, mask] : masks) scheduler_.allow(request, std::move(mask));
  for (const RequestId request : cancelled) scheduler_.cancel(request);
}

/// Takes the next orders, unless none come in time.
bool Engine::Impl::await_orders(Clock::time_point limit) {
  const auto start = Clock::now();
  std::unique_lock lock(mutex_);
  const bool came =
      ordered_.wait_until(lock, limit, [this] { return !added_.empty() || !masks_.empty() || !cancelled_.empty(); });
  lock.unlock();
  awaiting_masks_ += Clock::now() - start;
  if (came) take_orders();
  return came;
}

/// The device is running the batch's model. The host may spend most of the time that it has lately had to spare in a
/// step, and still queue the next before the device runs dry.
void Engine::Impl::await_masks(const llm::Batch& batch) {
  const auto start = Clock::now();
  const auto patience = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(share_for_masks * std::ranges::min(spare_seconds_)));
  const auto lacks_mask = [](const llm::Batch::Entry& entry) { return entry.sequence->lacks_mask(); };
  while (std::ranges::any_of(batch.entries, lacks_mask)) {
    const bool holds_up_others = !scheduler_.all_lack_masks() || scheduler_.may_admit();
    if (!await_orders(start + (holds_up_others ? patience : std::max<Clock::duration>(patience, idle_wait)))) return;
  }
}

void Engine::Impl::queue_step() {
  const bool ahead = !queued_.empty();
  llm::Batch batch = scheduler_.next(ahead);
  if (batch.entries.empty() || (speculator_ && ahead && speculator_->wants(batch))) return;
  if (speculator_ && !ahead) speculator_->add_drafts(batch);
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

void Engine::Impl::queue_draws() {
  llm::Batch& batch = queued_.front();
  await_masks(batch);
  scheduler_.drop_unmasked(batch);
  try {
    runner_.enqueue_draws(batch);
  } catch (...) {
    scheduler_.take_back(batch);
    scheduler_.failed(batch, std::current_exception(), true);
    queued_.pop_front();
  }
}

void Engine::Impl::advance() {
  if (!queued_.empty() && queued_.front().draws_later) queue_draws();
  if (queued_.empty()) queue_step();
  if (queued_.empty() && !split_ && scheduler_.all_lack_masks() && await_orders(Clock::now() + idle_wait)) queue_step();
  if (queued_.empty()) return;
  // Behind a chunk of a prompt nothing is queued: it is long, and whatever arrives meanwhile would wait for two. A
  // model that is cut does queue the next chunk, which keeps its other devices busy.
  // Behind drafts nothing can be, since it is not known where the texts go on.
  const bool draws = std::ranges::any_of(queued_[0].entries, &llm::Batch::Entry::draws);
  if (only_pages_ && !split_ && (draws || network().program().parts() > 1) && !queued_[0].has_drafts()) queue_step();
  const llm::Batch batch = std::move(queued_.front());
  queued_.pop_front();
  llm::StepRunner::Result result = runner_.wait();
  scheduler_.completed(batch, result.drawn, std::move(result.logprobs));
  if (speculator_) speculator_->completed(batch);
}

std::vector<EngineEvent> Engine::Impl::step() {
  ocl::require_own_driver();
  const auto start = Clock::now();
  take_orders();
  try {
    advance();
  } catch (...) {
    scheduler_.lost(std::current_exception());
  }

  const llm::PageTables::Counts pages = pages_.tables.counts();
  const std::int64_t bytes = pages_.byte_size();
  const std::scoped_lock lock(mutex_);
  EngineStatistics& s = statistics_;
  scheduler_.count(s);
  if (speculator_) speculator_->count(s);
  s.used_pages = pages.used, s.cached_pages = pages.cached, s.free_pages = pages.free, s.kv_cache_bytes = bytes;
  const double before = s.launch_seconds + s.wait_seconds;
  const double waited = (runner_.waiting + awaiting_masks_).count();
  spare_seconds_ = {waited - s.wait_seconds, spare_seconds_[0]};
  s.launch_seconds = runner_.launching.count(), s.wait_seconds = waited;
  s.host_seconds +=
      std::chrono::duration<double>(Clock::now() - start).count() - (s.launch_seconds + s.wait_seconds - before);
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

Engine::Engine(const CompiledModel& model, const EngineOptions& options) {
  ranks::Team* team = ranks::Team::of(*model.impl().program);
  const EngineOptions own = team != nullptr ? ranks::SpreadEngine::options_of_a_part(checked(options)) : options;
  impl_ = std::make_shared<Impl>(model.create_infer_request(), own);
  if (team != nullptr) impl_->spread = std::make_shared<ranks::SpreadEngine>(*team, *impl_, own);
}

RequestId Engine::add(std::span<const std::int64_t> prompt, const GenerationOptions& options, TokenMask allowed) {
  return impl_->spread ? impl_->spread->add(prompt, options, allowed) : impl_->add(prompt, options, allowed);
}

void Engine::allow(RequestId request, TokenMask allowed) {
  impl_->spread ? impl_->spread->allow(request, allowed) : impl_->allow(request, allowed);
}

void Engine::cancel(RequestId request) { impl_->spread ? impl_->spread->cancel(request) : impl_->cancel(request); }

std::vector<EngineEvent> Engine::step() { return impl_->spread ? impl_->spread->step() : impl_->step(); }

bool Engine::idle() const { return impl_->spread ? impl_->spread->idle() : impl_->idle(); }

EngineStatistics Engine::statistics() const {
  return impl_->spread ? impl_->spread->statistics() : impl_->statistics();
}

std::string Engine::batching() const { return report_batching(impl_->network().program().graph()); }

}  // namespace nibble
