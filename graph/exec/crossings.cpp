#include "graph/exec/crossings.hpp"

namespace nibble::graph {

void Crossings::begin(const std::optional<Arrival>& input, bool overlaps) {
  unsent_.clear();
  arrival_ = input;
  overlaps_ = overlaps;
}

void Crossings::announce(const Task& transfer) { unsent_.emplace(transfer.node->inputs[0]->index, &transfer); }

void Crossings::send_made(const Task& next) {
  std::map<std::size_t, ocl::Event> made;
  for (; !unsent_.empty() && unsent_.begin()->first < next.node->index; unsent_.erase(unsent_.begin())) {
    const Task& transfer = *unsent_.begin()->second;
    const Value from = transfer.node->inputs[0];
    ocl::Stream& sender = lanes_[from->part].stream;
    const std::size_t bytes = byte_size(from.type(), transfer.shape);
    ocl::Crossing& crossing = crossings_[transfer.node->index];
    make_way_for(*transfer.inputs[0]);
    // Unless a transfer is next, a GPU has more to do, and should not stop for a copy.
    if (is_transfer(next) || overlaps_ || !sender.runtime().caps().gpu) {
      crossing.send(sender, *transfer.inputs[0], bytes);
      continue;
    }
    ocl::Event& marker = made[from->part];
    if (!marker) marker = sender.queue().marker();
    crossing.leave(sender, *transfer.inputs[0], bytes, marker);
  }
}

void Crossings::receive(const Task& transfer) {
  take_in();
  arrival_ = {&crossings_.at(transfer.node->index), transfer.node->part, transfer.outputs[0]};
  // After this task the sender's buffer may be used for something else.
  if (arrival_->crossing->was_left()) take_in();
}

void Crossings::make_way_for(const Command& command) {
  if (arrival_ && command.touches(*arrival_->buffer)) take_in();
}

void Crossings::make_way_for(const ocl::Buffer& buffer) {
  if (arrival_ && arrival_->buffer->id() == buffer.id()) take_in();
}

void Crossings::take_in() {
  if (const std::optional<Arrival> arrival = std::exchange(arrival_, {}))
    arrival->crossing->receive(lanes_[arrival->part].stream, *arrival->buffer);
}

}  // namespace nibble::graph
