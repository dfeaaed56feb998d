#include "base/fail.hpp"
#include "graph/ocl/api.hpp"
#include "graph/ocl/transfers.hpp"

namespace nibble::ocl {
namespace {

/// Every call into the driver reaches its object through this.
template <class Handle>
Handle& live(const std::shared_ptr<Handle>& handle) {
  require_own_driver();
  return *handle;
}

Event new_event(std::shared_ptr<Courier> courier = {}) {
  return {std::make_shared<Event::Handle>(Event::Handle{{}, {}, std::move(courier)})};
}

std::uint64_t profiling_time(const Event& event, cl_profiling_info name) {
  cl_ulong time = 0;
  check(live(event.handle).event.getProfilingInfo(name, &time), "read a kernel's time");
  return time;
}

/// Runs `enqueue(event)`, and keeps track of the transfer if it is large.
template <class Enqueue>
void transfer(const Queue& queue, Direction direction, std::size_t bytes, Event event, std::string_view action,
              Enqueue enqueue) {
  if (bytes < large_transfer_bytes) return check(enqueue(event ? &event.handle->event : nullptr), action);
  if (!event) event = new_event();
  require_own_driver();
  track_transfer(queue, direction, [&] {
    check(enqueue(&event.handle->event), action);
    return event;
  });
}

}  // namespace

void Event::wait() const {
  check(live(handle).event.wait(), "wait for the device");
  if (handle->courier) handle->courier->check();
}

bool Event::done() const {
  cl_int state = CL_COMPLETE;
  check(live(handle).event.getInfo(CL_EVENT_COMMAND_EXECUTION_STATUS, &state), "query a command");
  return state <= CL_COMPLETE;
}

std::uint64_t Event::start_time() const {
  return handle->start ? handle->start.end_time() : profiling_time(*this, CL_PROFILING_COMMAND_START);
}

std::uint64_t Event::end_time() const { return profiling_time(*this, CL_PROFILING_COMMAND_END); }

Kernel::Kernel(const Program& program) {
  cl_int status = CL_SUCCESS;
  const std::string& name = program.handle->entry;
  handle_ = std::make_shared<Handle>(Handle{cl::Kernel(live(program.handle).program, name.c_str(), &status), name});
  check(status, "create a kernel");
}

void Kernel::set(std::size_t index, const Buffer& buffer) {
  cl_mem memory = buffer ? buffer.handle->buffer() : nullptr;
  set(index, std::string_view(reinterpret_cast<const char*>(&memory), sizeof(cl_mem)));
}

void Kernel::set(std::size_t index, std::string_view bytes) {
  const cl_int status = live(handle_).kernel.setArg(static_cast<cl_uint>(index), bytes.size(), bytes.data());
  if (status != CL_SUCCESS) check(status, fmt::format("set argument {} of {}", index, handle_->name));
}

Queue::Queue(Device& device, bool profiling) : device_(&device) {
  cl_int status = CL_SUCCESS;
  const cl_command_queue_properties properties = profiling ? CL_QUEUE_PROFILING_ENABLE : 0;
  handle_ = std::make_shared<Handle>();
  handle_->queue = cl::CommandQueue(device.handle().context, device.handle().device, properties, &status);
  check(status, "create a queue");
}

Queue Queue::shared(Device& device, bool profiling) {
  Queue queue(device, profiling);
  queue.shared_ = true;
  return queue;
}

void Queue::launch(const Kernel& kernel, const std::array<std::int64_t, 3>& groups, std::int64_t group_size,
                   Event* event) {
  const auto size = [](std::int64_t value) { return static_cast<std::size_t>(value); };
  if (event != nullptr) *event = new_event();
  const cl_int status = live(handle_).queue.enqueueNDRangeKernel(
      kernel.handle().kernel, cl::NullRange, {size(groups[0] * group_size), size(groups[1]), size(groups[2])},
      {size(group_size), 1, 1}, nullptr, event != nullptr ? &event->handle->event : nullptr);
  if (status == CL_SUCCESS) return;
  check(status, fmt::format("launch {} as {} x {} x {} groups of {}", kernel.handle().name, groups[0], groups[1],
                            groups[2], group_size));
}

void Queue::write(const Buffer& to, const void* from, std::size_t bytes, std::size_t offset) {
  if (bytes == 0) return;
  transfer(*this, Direction::upload, bytes, {}, "copy to the device", [&](cl::Event* event) {
    return live(handle_).queue.enqueueWriteBuffer(to.handle->buffer, CL_FALSE, offset, bytes, from, nullptr, event);
  });
}

Event Queue::read(const Buffer& from, void* to, std::size_t bytes, std::size_t offset) {
  if (bytes == 0) return marker();
  Event result = new_event(handle_->courier);
  transfer(*this, Direction::download, bytes, result, "copy from the device", [&](cl::Event* event) {
    return live(handle_).queue.enqueueReadBuffer(from.handle->buffer, CL_FALSE, offset, bytes, to, nullptr, event);
  });
  return result;
}

void Queue::copy(const Buffer& from, const Buffer& to, std::size_t bytes, std::size_t from_offset,
                 std::size_t to_offset) {
  if (bytes == 0) return;
  check(live(handle_).queue.enqueueCopyBuffer(from.handle->buffer, to.handle->buffer, from_offset, to_offset, bytes),
        "copy on the device");
}

void Queue::copy(const Buffer& from, const Buffer& to, const Lines& lines) {
  if (lines.count == 0 || lines.bytes == 0) return;
  check(live(handle_).queue.enqueueCopyBufferRect(from.handle->buffer, to.handle->buffer, {lines.from_offset, 0, 0},
                                                  {lines.to_offset, 0, 0}, {lines.bytes, lines.count, 1},
                                                  lines.from_pitch, 0, lines.to_pitch, 0),
        "copy on the device");
}

void Queue::fill(const Buffer& buffer, std::uint8_t byte, std::size_t bytes, std::size_t offset) {
  const cl_uint word = byte * 0x01010101U;
  check(live(handle_).queue.enqueueFillBuffer(buffer.handle->buffer, word, offset, bytes), "fill a buffer");
}

void* Queue::map(const Buffer& buffer, std::size_t bytes, bool for_writing) {
  cl_int status = CL_SUCCESS;
  void* pointer = live(handle_).queue.enqueueMapBuffer(buffer.handle->buffer, CL_TRUE,
                                                       for_writing ? CL_MAP_WRITE_INVALIDATE_REGION : CL_MAP_READ, 0,
                                                       bytes, nullptr, nullptr, &status);
  check(status, "map a buffer");
  note_mapped(pointer, bytes);
  return pointer;
}

std::vector<void*> Queue::start_mapping(std::span<const Buffer* const> buffers, std::size_t inputs,
                                        std::vector<Event>& by_others) {
  std::vector<void*> pointers(buffers.size());
  const auto start = [&](const Buffer& buffer, cl_map_flags flags, cl::Event* ready) {
    cl_int status = CL_SUCCESS;
    void* pointer = live(handle_).queue.enqueueMapBuffer(buffer.handle->buffer, CL_FALSE, flags, 0, buffer.size(),
                                                         nullptr, ready, &status);
    check(status, "map a buffer");
    return pointer;
  };
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i] == nullptr) continue;
    if (i >= inputs) {
      pointers[i] = start(*buffers[i], CL_MAP_WRITE_INVALIDATE_REGION, nullptr);
      continue;
    }
    auto& reading = live(buffers[i]->handle).reading;
    const std::scoped_lock lock(reading.mutex);
    if (reading.readers == 0) {
      reading.pointer = start(*buffers[i], CL_MAP_READ, &reading.ready);
    } else {
      by_others.emplace_back(new_event()).handle->event = reading.ready;
    }
    ++reading.readers;
    pointers[i] = reading.pointer;
  }
  return pointers;
}

std::vector<void*> Queue::map(std::span<const Buffer* const> buffers, std::size_t inputs) {
  std::vector<Event> by_others;
  std::vector<void*> pointers = start_mapping(buffers, inputs, by_others);
  finish();
  for (const Event& ready : by_others) ready.wait();
  return pointers;
}

void Queue::on_host(std::span<const Buffer* const> buffers, std::size_t inputs,
                    std::function<void(std::span<void* const>)> work) {
  std::vector<Event> ready;
  const std::vector<void*> pointers = defers_host_work ? start_mapping(buffers, inputs, ready) : map(buffers, inputs);
  const auto enqueue = [&] {
    ready.push_back(marker());
    cl_int status = CL_SUCCESS;
    cl::UserEvent gate(device_->handle().context, &status);
    check(status, "create an event");
    Courier::Job job{[ready, pointers, work = std::move(work)] {
                       for (const Event& event : ready) event.wait();
                       work(pointers);
                     },
                     [gate]() mutable { check(gate.setStatus(CL_COMPLETE), "release a queue"); }};
    flush();
    const std::vector<cl::Event> gates{gate};
    check(live(handle_).queue.enqueueBarrierWithWaitList(&gates), "hold a queue");
    return job;
  };
  try {
    defers_host_work ? handle_->courier->post(enqueue) : work(pointers);
  } catch (...) {
    unmap(buffers, inputs, pointers);
    throw;
  }
  unmap(buffers, inputs, pointers);
}

void Queue::unmap(std::span<const Buffer* const> buffers, std::size_t inputs, std::span<void* const> pointers) {
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i] == nullptr) continue;
    auto& reading = live(buffers[i]->handle).reading;
    const std::scoped_lock lock(reading.mutex);
    if (i < inputs && --reading.readers > 0) continue;
    if (i < inputs) reading.ready = cl::Event();
    unmap(*buffers[i], pointers[i]);
  }
}

void Queue::unmap(const Buffer& buffer, void* pointer) {
  require_own_driver();
  note_unmapped(pointer);
  check(live(handle_).queue.enqueueUnmapMemObject(buffer.handle->buffer, pointer), "unmap a buffer");
}

Event Queue::marker() {
  Event event = new_event(handle_->courier);
  check(live(handle_).queue.enqueueMarkerWithWaitList(nullptr, &event.handle->event), "queue a marker");
  return event;
}

Event Queue::marker_since(const Event& start) {
  Event event = marker();
  event.handle->start = start;
  return event;
}

void Queue::flush() { check(live(handle_).queue.flush(), "submit work to the device"); }

void Queue::finish() {
  if (shared_) return marker().wait();
  check(live(handle_).queue.finish(), "finish the device's work");
  handle_->courier->check();
}

}  // namespace nibble::ocl
