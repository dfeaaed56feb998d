#pragma once

#include "graph/exec/recording.hpp"
#include "graph/ocl/crossing.hpp"

namespace nibble::graph {

/// What has been sent through `crossing`, and is yet to be received into a buffer of that part.
struct Arrival {
  ocl::Crossing* crossing;
  std::size_t part;
  const ocl::Buffer* buffer;
};

/// Carries a network's tensors from part to part while its tasks are queued.
///
/// Receiving makes the host wait for the sender, and the receiver is then idle until its next launches are queued. So
/// the last tensor is taken in only when something is about to touch its buffer, and all before that is queued ahead.
class Crossings {
 public:
  explicit Crossings(Lanes& lanes) : lanes_(lanes) {}

  /// Starts an inference. If it `overlaps` with the next, the queues hold their own work back and nobody waits.
  void begin(const std::optional<Arrival>& input, bool overlaps);
  /// Notes a transfer that is among the tasks to run.
  void announce(const Task& transfer);
  /// Sends the announced tensors that are made before `next`.
  void send_made(const Task& next);
  void receive(const Task& transfer);

  /// These take in what is on its way: if it would be touched, or in any case.
  void make_way_for(const Command& command);
  void make_way_for(const ocl::Buffer& buffer);
  void take_in();

 private:
  Lanes& lanes_;
  /// By the transfer's index.
  std::map<std::size_t, ocl::Crossing> crossings_;
  /// By the index of the node that makes the tensor.
  std::multimap<std::size_t, const Task*> unsent_;
  std::optional<Arrival> arrival_;
  bool overlaps_ = false;
};

inline bool is_transfer(const Task& task) { return task.node->primitive->needs().source == Needs::Source::other_part; }

}  // namespace nibble::graph
