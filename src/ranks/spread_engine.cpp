#include "src/ranks/spread_engine.hpp"

#include "base/arithmetic.hpp"
#include "base/fail.hpp"
#include "graph/ocl/fork.hpp"
#include "src/llm/engine.hpp"
#include "src/llm/request_checks.hpp"
#include "src/ranks/team.hpp"

namespace nibble::ranks {
namespace {

using Clock = std::chrono::steady_clock;

/// How long a step waits for a mask when it has nothing else to do. The caller may be the one who owes it.
constexpr Clock::duration idle_wait = std::chrono::milliseconds(20);

class LivingEngines {
 public:
  std::int64_t add() {
    const std::scoped_lock lock(mutex_);
    return numbers_.emplace_back(++last_);
  }
  void remove(std::int64_t number) {
    const std::scoped_lock lock(mutex_);
    std::erase(numbers_, number);
  }
  std::vector<std::int64_t> list() {
    const std::scoped_lock lock(mutex_);
    return numbers_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::int64_t> numbers_;
  std::int64_t last_ = 0;
};

/// Never destroyed, since an engine may outlive the statics.
LivingEngines& living_engines = *new LivingEngines;

/// The times are rank 0's.
EngineStatistics sum_of(std::span<const StepReply> replies) {
  using S = EngineStatistics;
  S sum = replies[0].statistics;
  for (const StepReply& reply : replies.subspan(1)) {
    for (const auto count : {&S::running, &S::waiting, &S::computed_tokens, &S::preemptions, &S::used_pages,
                             &S::cached_pages, &S::free_pages, &S::kv_cache_bytes, &S::late_masks, &S::drafted_tokens,
                             &S::accepted_tokens, &S::failed_drafts})
      sum.*count += reply.statistics.*count;
  }
  return sum;
}

}  // namespace

EngineOptions SpreadEngine::options_of_a_part(EngineOptions options) {
  if (options.draft.model)
    fail("an engine whose experts are split across ranks can draft by lookup, but not with a model");
  options.max_sequences = ceil_div(options.max_sequences, place().size);
  return options;
}

SpreadEngine::SpreadEngine(Team& team, Engine::Impl& own, const EngineOptions& options)
    : team_(team),
      own_(own),
      part_(own),
      options_(options),
      number_(living_engines.add()),
      balancer_(place().size, options.max_sequences),
      orders_(static_cast<std::size_t>(place().size)) {}

SpreadEngine::~SpreadEngine() { living_engines.remove(number_); }

RequestId SpreadEngine::add(std::span<const std::int64_t> prompt, const GenerationOptions& options, TokenMask allowed) {
  own_.check(prompt, options, allowed);
  StepOrder::Request request{0, {prompt.begin(), prompt.end()}, options, {allowed.begin(), allowed.end()}};
  for (PromptEmbeddings& given : request.options.embeddings) {
    given.rows = given.rows.clone();
    if (given.positions) given.positions = given.positions.clone();
  }
  const std::scoped_lock lock(mutex_);
  const int rank = balancer_.add(prompt.first(options_.prefix_caching ? prompt.size() : 0));
  team_.count_request(rank);
  request.id = ++last_id_;
  open_[request.id] = {rank, !allowed.empty()};
  orders_[rank].added.push_back(std::move(request));
  ++statistics_.waiting;
  ordered_.notify_one();
  return last_id_;
}

void SpreadEngine::allow(RequestId request, TokenMask allowed) {
  llm::check_mask(allowed, own_.feed().vocabulary());
  const std::scoped_lock lock(mutex_);
  if (!open_.contains(request)) return;
  orders_[open_.at(request).rank].masks.push_back({request, {allowed.begin(), allowed.end()}});
  lacking_masks_.erase(request);
  ordered_.notify_one();
}

void SpreadEngine::cancel(RequestId request) {
  const std::scoped_lock lock(mutex_);
  if (!open_.contains(request)) return;
  orders_[open_.at(request).rank].cancelled.push_back(request);
  lacking_masks_.erase(request);
  ordered_.notify_one();
}

/// Masks reach a rank only with its order, and a request that lacks one sits the step out.
void SpreadEngine::await_masks(std::unique_lock<std::mutex>& lock) {
  ordered_.wait_for(lock, idle_wait, [this] { return open_.size() > lacking_masks_.size(); });
  ordered_.wait_for(lock, std::min(last_step_ / 4, idle_wait), [this] { return lacking_masks_.empty(); });
}

std::vector<StepReply> SpreadEngine::command(std::vector<StepOrder> orders) {
  const std::vector living = living_engines.list();
  std::vector<std::string> messages;
  for (StepOrder& order : orders) {
    order.engine = number_, order.living = living, order.options = options_;
    messages.push_back(to_message(order));
  }
  std::vector<StepReply> replies;
  const auto obey = [&](const std::string& /*message*/) { return to_message(part_.step(orders[0])); };
  for (const std::string& reply : team_.command(messages, obey)) replies.push_back(from_message<StepReply>(reply));
  return replies;
}

void SpreadEngine::note(const EngineEvent& event) {
  const Open open = open_.at(event.request);
  if (event.end) {
    balancer_.remove(open.rank);
    open_.erase(event.request);
    lacking_masks_.erase(event.request);
  } else if (open.constrained && event.token) {
    lacking_masks_.insert(event.request);
  }
}

std::vector<EngineEvent> SpreadEngine::step() {
  ocl::require_own_driver();
  std::unique_lock lock(mutex_);
  if (open_.empty()) return {};
  await_masks(lock);
  std::vector orders = std::exchange(orders_, std::vector<StepOrder>(orders_.size()));
  lock.unlock();
  const auto start = Clock::now();
  std::vector<StepReply> replies(1);
  try {
    replies = command(std::move(orders));
    lock.lock();
  } catch (const Error&) {
    // The other ranks have left.
    lock.lock();
    for (const auto& [id, open] : open_)
      replies[0].events.push_back({.request = id, .end = EngineEvent::End::failed, .error = std::current_exception()});
    orders_.assign(orders_.size(), {});
  }
  last_step_ = Clock::now() - start;

  std::vector<EngineEvent> events;
  for (StepReply& reply : replies) std::ranges::move(reply.events, std::back_inserter(events));
  for (const EngineEvent& event : events) note(event);
  const EngineStatistics before = std::exchange(statistics_, sum_of(replies));
  statistics_.steps = before.steps + (statistics_.computed_tokens > before.computed_tokens ? 1 : 0);
  for (const StepOrder& order : orders_) statistics_.waiting += std::ssize(order.added);
  return events;
}

bool SpreadEngine::idle() const {
  const std::scoped_lock lock(mutex_);
  return open_.empty();
}

EngineStatistics SpreadEngine::statistics() const {
  const std::scoped_lock lock(mutex_);
  return statistics_;
}

}  // namespace nibble::ranks
