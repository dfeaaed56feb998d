#include "graph/ocl/stream.hpp"

#include <algorithm>
#include <cstring>
#include <deque>

namespace nibble::ocl {
namespace {

using selector::Arg;

const Buffer* entry(const std::vector<const Buffer*>& buffers, std::size_t index) {
  return index < buffers.size() ? buffers[index] : nullptr;
}

}  // namespace

void Stream::Bound::enqueue(Queue& queue, Event* event) {
  for (Bound& filler : fillers_) {
    if (filler.is_stale()) filler.launch(queue, nullptr);
  }
  launch(queue, event);
}

bool Stream::Bound::touches(const Buffer& buffer) const {
  const auto has_it = [&](const Bound& bound) {
    return std::ranges::any_of(bound.pointers_, [&](const Pointer& own) { return own.buffer->id() == buffer.id(); });
  };
  return has_it(*this) || (follows_addresses_ && std::ranges::any_of(fillers_, has_it));
}

bool Stream::Bound::is_stale() const {
  return std::ranges::any_of(pointers_, [](const Pointer& pointer) { return pointer.id != pointer.buffer->id(); });
}

void Stream::Bound::launch(Queue& queue, Event* event) {
  for (Pointer& pointer : pointers_) {
    if (pointer.id == pointer.buffer->id()) continue;
    kernel_->set(pointer.index, *pointer.buffer);
    pointer.id = pointer.buffer->id();
  }
  queue.launch(*kernel_, groups_, group_size_, event);
}

Stream::Stream(std::shared_ptr<const Runtime> runtime, const std::optional<Queue>& queue)
    : runtime_(std::move(runtime)),
      queue_(queue ? *queue : Queue(runtime_->device(), runtime_->options().profiling)),
      counters_(runtime_->allocate(4 * selector::max_counters)) {
  queue_.fill(counters_, 0);
}

Stream::~Stream() { wait_quietly(); }

void Stream::wait_quietly() {
  try {
    finish();
  } catch (const Error&) {
    // The failure belongs to work that nobody is waiting for.
  }
}

const Buffer* Stream::buffer_for(const Arg& arg, const Bindings& bindings) const {
  switch (arg.kind) {
    case Arg::Kind::input: return entry(bindings.inputs, arg.index);
    case Arg::Kind::output: return entry(bindings.outputs, arg.index);
    case Arg::Kind::scratch: return entry(bindings.scratch, arg.index);
    case Arg::Kind::counters: return &counters_;
    default: return nullptr;
  }
}

const Buffer& Stream::make_table(const Arg& arg, const Bindings& bindings, Bound& bound) {
  const Tensor words(DataType::u32, {std::ssize(arg.bytes) / 4});
  std::memcpy(words.data(), arg.bytes.data(), arg.bytes.size());
  if (arg.kind == Arg::Kind::table) return bound.tables_.emplace_back(upload(words));
  const std::span listed(words.data<std::uint32_t>(), words.get_size());
  constexpr std::size_t batch = 16;
  const Buffer& table = bound.tables_.emplace_back(runtime_->allocate(8 * (listed.size() + batch)));
  for (std::size_t first = 0; first < listed.size(); first += batch) {
    selector::Launch launch("store_addresses", runtime_->caps(), selector::Tier::portable, 1);
    launch.args = {Arg::output(), Arg::int32(static_cast<std::int64_t>(first))};
    for (std::size_t i = first; i < first + batch; ++i)
      launch.args.push_back(i < listed.size() ? Arg::input(listed[i]) : Arg::none());
    bound.fillers_.emplace_back(bind(launch, {bindings.inputs, {&table}})).launch(queue_, nullptr);
  }
  return table;
}

Stream::Bound Stream::bind(const selector::Launch& launch, const Bindings& bindings) {
  Bound bound;
  bound.program_ = runtime_->program(launch);
  const auto idle = idle_kernels_.extract(bound.program_.handle.get());
  Kernel& kernel = bound.kernel_.emplace(idle ? idle.mapped().second : Kernel(bound.program_));
  bound.groups_ = launch.groups;
  bound.group_size_ = launch.group_size;
  bound.follows_addresses_ = !launch.passes_addresses_on;

  for (std::size_t i = 0; i < launch.args.size(); ++i) {
    const Arg& arg = launch.args[i];
    if (arg.kind == Arg::Kind::value) {
      kernel.set(i, arg.bytes);
    } else {
      const bool is_table = arg.kind == Arg::Kind::table || arg.kind == Arg::Kind::addresses;
      const Buffer* buffer = is_table ? &make_table(arg, bindings, bound) : buffer_for(arg, bindings);
      kernel.set(i, buffer != nullptr ? *buffer : Buffer{});
      if (buffer != nullptr) bound.pointers_.push_back({i, buffer, buffer->id()});
    }
  }
  return bound;
}

void Stream::recycle(Bound bound) {
  // A launch that is still queued does not keep the buffers whose addresses it has.
  if (!bound.fillers_.empty()) wait_quietly();
  for (Bound& filler : bound.fillers_) recycle(std::move(filler));
  idle_kernels_.emplace(bound.program_.handle.get(), std::pair(bound.program_, std::move(*bound.kernel_)));
}

void Stream::run(const selector::Plan& plan, Bindings bindings) {
  std::deque<Buffer> scratch;
  for (const std::int64_t bytes : plan.scratch_bytes) {
    bindings.scratch.push_back(&scratch.emplace_back(runtime_->allocate(static_cast<std::size_t>(bytes))));
  }
  for (const selector::Item& item : plan.items) {
    Bound bound = bind(std::get<selector::Launch>(item), bindings);
    bound.enqueue(queue_);
    recycle(std::move(bound));
  }
}

void Stream::finish() {
  queue_.finish();
  uploading_.clear();
}

}  // namespace nibble::ocl
