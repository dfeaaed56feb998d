#include "tools/bench/rig.hpp"

#include <algorithm>

#include "base/fail.hpp"
#include "graph/exec/upload_weights.hpp"

namespace nibble::bench {
namespace {

using selector::Arg;

constexpr std::size_t guard_bytes = 256;
constexpr std::uint8_t poison = 0xff;

std::int64_t cold_bytes(const selector::DeviceCaps& device) {
  return std::min<std::int64_t>(600'000'000, device.global_memory / 8);
}

/// Runs `chain` once to warm up, then up to nine times while that is quick, and gives the median in seconds. The clock
/// starts when `lead` is done, if there is one.
double time_chain(ocl::Stream& stream, const std::function<void()>& chain, const std::function<void()>& lead = {}) {
  std::vector<double> times;
  chain();
  stream.finish();
  for (const Stopwatch total; times.size() < 9 && total.seconds() < 0.5;) {
    Stopwatch watch;
    if (lead) lead();
    const ocl::Event start = lead ? stream.queue().marker() : ocl::Event{};
    chain();
    stream.queue().flush();
    // If the lead has ended already, its end was missed, and the whole of it counts.
    if (start && !start.done()) {
      start.wait();
      watch = {};
    }
    stream.finish();
    times.push_back(watch.seconds());
  }
  return median(times);
}

/// Reads a buffer of random words, as fast as the device can.
class Reader {
 public:
  Reader(ocl::Stream& stream, std::int64_t most_bytes)
      : bytes(
            std::min({most_bytes, stream.runtime().caps().max_allocation, stream.runtime().caps().global_memory / 4}) >>
            20 << 20),
        stream_(stream),
        data_(stream.runtime().allocate(static_cast<std::size_t>(bytes))),
        result_(stream.runtime().allocate(4)) {
    const selector::DeviceCaps& device = stream.runtime().caps();
    selector::Launch fill("fill_random", device, selector::Tier::portable, selector::plain_group_size(device));
    fill.cover(bytes / 4);
    fill.args = {Arg::output(), Arg::int64(bytes / 4)};
    stream.run({{fill}}, {{}, {&data_}});
  }

  void read(std::size_t times) {
    const selector::DeviceCaps& device = stream_.runtime().caps();
    const std::int64_t loads = device.gpu ? 8 : 16384;
    selector::Launch launch("read_bandwidth", device, selector::Tier::portable,
                            device.gpu ? selector::plain_group_size(device) : 1);
    launch.defines.integer("LOADS", loads);
    launch.cover(bytes / 16 / loads);
    launch.args = {Arg::input(0), Arg::output()};
    stream_.run({std::vector<selector::Item>(times, launch)}, {{&data_}, {&result_}});
  }

  const std::int64_t bytes;

 private:
  ocl::Stream& stream_;
  ocl::Buffer data_, result_;
};

/// The time of one of `run`'s runs. A short kernel on a GPU takes less time than the host needs to queue it. In a model
/// the host is ahead by then, so here other work holds the device back while the chain is queued.
double time_runs(ocl::Stream& stream, const std::function<void(std::size_t)>& run) {
  constexpr double chain_seconds = 4e-3;
  constexpr double lead_seconds = 8e-3;
  const double alone = time_chain(stream, [&] { run(1); });
  const std::size_t runs = std::min<std::size_t>(static_cast<std::size_t>(chain_seconds / alone) + 1, 200);
  if (!stream.runtime().caps().gpu || alone > 60e-6)
    return time_chain(stream, [&] { run(runs); }) / static_cast<double>(runs);
  Reader reader(stream, std::int64_t{1} << 30);
  const auto reads = static_cast<std::size_t>(lead_seconds / time_chain(stream, [&] { reader.read(1); })) + 1;
  return time_chain(
             stream, [&] { run(runs); }, [&] { reader.read(reads); }) /
         static_cast<double>(runs);
}

}  // namespace

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values.at(values.size() / 2);
}

Rig::Rig(ocl::Stream& stream, Problem problem)
    : stream_(stream), launcher_(stream), problem_(std::move(problem)), copies_(1) {
  ocl::Bindings& bindings = copies_[0];
  for (const Tensor& input : problem_.inputs)
    bindings.inputs.push_back(input ? &buffers_.emplace_back(stream.upload(input)) : nullptr);
  for (const auto& [input, weights] : problem_.weights)
    bindings.inputs[input] =
        &buffers_.emplace_back(graph::upload_weights({&weights}, stream.shared_runtime())[0].buffer);
  for (const auto& [type, shape] : problem_.outputs) {
    bindings.outputs.push_back(&buffers_.emplace_back(stream.runtime().allocate(byte_size(type, shape) + guard_bytes)));
  }
  stream.finish();
}

std::vector<Tensor> Rig::run(const selector::Plan& plan) {
  ocl::Bindings bindings = copies_[0];
  std::deque<ocl::Buffer> scratch;
  std::vector<std::pair<const ocl::Buffer*, std::size_t>> guarded;
  for (std::size_t i = 0; i < problem_.outputs.size(); ++i)
    guarded.emplace_back(bindings.outputs[i], byte_size(problem_.outputs[i].first, problem_.outputs[i].second));
  for (const std::int64_t bytes : plan.scratch_bytes) {
    bindings.scratch.push_back(
        &scratch.emplace_back(stream_.runtime().allocate(static_cast<std::size_t>(bytes) + guard_bytes)));
    guarded.emplace_back(bindings.scratch.back(), bytes);
  }
  for (const auto& [buffer, bytes] : guarded) stream_.queue().fill(*buffer, poison);
  for (const selector::Item& item : plan.items) {
    graph::Command command = launcher_.bind(item, bindings);
    command.enqueue(stream_.queue());
    launcher_.recycle(std::move(command));
  }

  for (const auto& [buffer, bytes] : guarded) {
    std::array<std::uint8_t, guard_bytes> guard{};
    stream_.queue().read(*buffer, guard.data(), guard.size(), bytes).wait();
    if (std::ranges::count(guard, poison) != guard_bytes)
      fail("a kernel wrote past the end of a buffer of {} bytes", bytes);
  }
  std::vector<Tensor> results;
  for (const auto& [type, shape] : problem_.outputs) {
    const ocl::Buffer& buffer = *bindings.outputs[results.size()];
    stream_.download(buffer, results.emplace_back(type, shape));
  }
  return results;
}

void Rig::make_copies() {
  constexpr std::int64_t most_copies = 256;
  const std::int64_t count = std::clamp<std::int64_t>(
      cold_bytes(stream_.runtime().caps()) / std::max<std::int64_t>(problem_.bytes, 1) + 1, 1, most_copies);
  const auto duplicate = [&](const ocl::Buffer*& buffer) {
    const ocl::Buffer& copy = buffers_.emplace_back(stream_.runtime().allocate(buffer->size()));
    stream_.queue().copy(*buffer, copy, buffer->size());
    buffer = &copy;
  };
  // Small operands stay where they are: in a model the kernel before has just written them.
  const auto is_large = [&](const ocl::Buffer* buffer) {
    return buffer != nullptr && std::cmp_greater_equal(buffer->size(), problem_.bytes / 10);
  };
  while (std::ssize(copies_) < count) {
    ocl::Bindings& copy = copies_.emplace_back(ocl::Bindings(copies_[0]));
    for (auto* buffers : {&copy.inputs, &copy.outputs}) {
      for (const ocl::Buffer*& buffer : *buffers) {
        if (is_large(buffer)) duplicate(buffer);
      }
    }
  }
  stream_.finish();
  cold_ = true;
}

double Rig::microseconds(const selector::Plan& plan) {
  if (!cold_) make_copies();
  std::deque<ocl::Buffer> scratch;
  for (const std::int64_t bytes : plan.scratch_bytes)
    scratch.push_back(stream_.runtime().allocate(static_cast<std::size_t>(bytes)));
  std::vector<graph::Command> launches;
  for (ocl::Bindings bindings : copies_) {
    for (const ocl::Buffer& buffer : scratch) bindings.scratch.push_back(&buffer);
    for (const selector::Item& item : plan.items) launches.push_back(launcher_.bind(item, bindings));
  }
  std::size_t next = 0;
  const auto run_next = [&](std::size_t runs) {
    for (std::size_t i = 0; i < runs * plan.items.size(); ++i)
      launches[next++ % launches.size()].enqueue(stream_.queue());
  };
  const Stopwatch first;
  run_next(1);
  stream_.finish();
  const double seconds = first.seconds() < 2 ? time_runs(stream_, run_next) : first.seconds();
  for (graph::Command& launch : launches) launcher_.recycle(std::move(launch));
  return 1e6 * seconds;
}

double read_ceiling(ocl::Stream& stream) {
  constexpr int runs = 4;
  Reader reader(stream, std::int64_t{stream.runtime().caps().gpu ? 2048 : 512} << 20);
  return runs * static_cast<double>(reader.bytes) / time_chain(stream, [&] { reader.read(runs); });
}

}  // namespace nibble::bench
