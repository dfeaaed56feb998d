#include "src/ranks/team.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "graph/ocl/fork.hpp"
#include "src/plugin/impl.hpp"
#include "src/ranks/agreement.hpp"
#include "src/ranks/messages.hpp"

namespace nibble::ranks {
namespace {

constexpr std::int64_t no_layer = std::numeric_limits<std::int64_t>::max();

std::atomic<bool> leads_a_team = false;

Departures no_departures() { return {{}, 1, 1, place().rank, place().size}; }

}  // namespace

void require_no_team() {
  if (leads_a_team) fail("the other ranks are serving a split model, and take no other call until that is gone");
}

// NOLINTNEXTLINE(bugprone-exception-escape): a failure to dismiss the others ends the process anyway.
Team::~Team() { dismiss(); }

Team* Team::of(const graph::Program& program) {
  for (const graph::Node* node : program.nodes()) {
    if (const auto* remote = node->as<graph::RemoteExperts>()) return dynamic_cast<Team*>(remote->service.get());
  }
  return nullptr;
}

void Team::attach(const CompiledModel& model) {
  const graph::Program& program = *model.impl().program;
  const graph::KvPool* pool = model.impl().pages->pool.get();
  device_.emplace(program, pool != nullptr ? std::optional(pool->queue()) : std::nullopt);
  infos_ = {{place().host, model.device(), device_->experts.byte_size(), program.weight_bytes()}};
}

void Team::begin() {
  const std::vector<std::string> messages = swap_messages({to_message(infos_[0])});
  active_ = true;
  if (place().rank != 0) return;
  leads_a_team = true;
  before_leaving([this] { dismiss(); });
  requests_ = std::vector<std::atomic<std::int64_t>>(messages.size());
  for (std::size_t rank = 1; rank < messages.size(); ++rank) infos_.push_back(from_message<RankInfo>(messages[rank]));
}

std::vector<RankInfo> Team::describe() const {
  std::vector<RankInfo> infos = infos_;
  for (std::size_t rank = 0; rank < infos.size(); ++rank) infos[rank].requests = requests_[rank];
  return infos;
}

void Team::run_experts(std::int64_t layer, const Departures& departures, const Arrivals& arrivals) {
  if (arrivals.slots.total == 0) return;
  const graph::RemoteExperts& remote = device_->experts.layer(layer);
  const std::int64_t rows = bucket_of(arrivals.slots.total);
  std::vector sources = arrivals.sources;
  std::vector experts = arrivals.experts;
  // The padding goes to an expert whose weights are read anyway.
  sources.resize(static_cast<std::size_t>(rows), no_row);
  experts.resize(static_cast<std::size_t>(rows), arrivals.experts.back());
  device_->out.unpack(departures.rows, arrivals.rows, 4 * remote.input_width, sources,
                      device_->experts.prepare(layer, rows));
  device_->back.pack(device_->experts.run(layer, experts), arrivals.places, arrivals.slots, 4 * remote.width);
}

std::optional<Team::Round> Team::take_round(std::int64_t layer, const Departures& departures) {
  std::vector<Announcement> announced = announce(layer, departures);
  Round round{std::ranges::min(announced, {}, &Announcement::topic).topic};
  if (round.layer == no_layer) return std::nullopt;
  for (Announcement& one : announced) {
    if (one.topic != round.layer) one.rows = one.slots = 0;
  }
  const Departures none = no_departures();
  const Departures& sent = layer == round.layer ? departures : none;
  const graph::RemoteExperts& remote = device_->experts.layer(round.layer);
  const Arrivals arrivals = send_rows(device_->out, sent, announced, remote.own_experts, 4 * remote.input_width);
  try {
    agree([&] {
      run_experts(round.layer, sent, arrivals);
      return Premises{};
    });
  } catch (const Error&) {
    round.failure = std::current_exception();
    return round;
  }
  return_results(device_->back, sent, arrivals, 4 * remote.width);
  round.returned = arrivals.slots;
  return round;
}

void Team::require_others() const {
  if (!active_) fail("the other ranks have left, and their experts with them");
}

void Team::compute(ocl::Queue& queue, const Work& work) {
  const std::scoped_lock lock(mutex_);
  require_others();
  ocl::Stream& stream = device_->stream;
  // Only a model with a KV cache has one queue for all its requests.
  const bool other_queue = &queue.handle() != &stream.queue().handle();
  if (other_queue) queue.finish();
  const graph::RemoteExperts& remote = device_->experts.layer(work.layer);
  const Tensor experts(DataType::i32, {work.tokens, work.top_k});
  stream.download(work.experts, experts);
  const std::span chosen(experts.data<std::int32_t>(), experts.get_size());
  // As the products do, for scores that were NaN. That is for the sampler to report, which knows whose row it is.
  for (std::int32_t& expert : chosen) expert = std::clamp(expert, 0, static_cast<std::int32_t>(remote.experts - 1));
  const Departures departures(chosen, work.top_k, remote.experts, place().rank, place().size);
  device_->out.pack(work.rows, departures.tokens, departures.rows, 4 * remote.input_width);

  const Round round = without_fail([&] {
    while (true) {
      if (Round next = *take_round(work.layer, departures); next.layer == work.layer) return next;
    }
  });
  if (round.failure) std::rethrow_exception(round.failure);
  device_->back.unpack(round.returned, departures.slots, 4 * remote.width, departures.places, work.results);
  if (other_queue) stream.finish();
}

void Team::meet() {
  const Departures none = no_departures();
  while (take_round(no_layer, none)) {
  }
}

std::vector<std::string> Team::obey_and_reply(const std::string& order, const Obey& obey) {
  const std::string reply = obey(order);
  meet();
  return swap_messages({reply});
}

std::vector<std::string> Team::command(const std::vector<std::string>& orders, const Obey& obey) {
  const std::scoped_lock lock(mutex_);
  require_others();
  return without_fail([&] {
    meet();
    return obey_and_reply(swap_messages(orders)[0], obey);
  });
}

void Team::follow(const Obey& obey) {
  without_fail([&] {
    while (true) {
      meet();
      const std::string order = swap_messages({})[0];
      if (order.empty()) return;
      obey_and_reply(order, obey);
    }
  });
  active_ = false;
}

void Team::dismiss() {
  // A forked child has no part in the ranks.
  if (ocl::driver_is_inherited()) return;
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(active_, false)) return;
  without_fail([&] {
    meet();
    swap_messages({});
  });
  leads_a_team = false;
  before_leaving(nullptr);
}

}  // namespace nibble::ranks
