#pragma once

#include <atomic>

#include "graph/exec/crossings.hpp"
#include "graph/exec/inputs.hpp"
#include "graph/exec/recorder.hpp"
#include "graph/exec/report.hpp"
#include "graph/exec/state.hpp"
#include "graph/kv/kv_pool.hpp"

namespace nibble::graph {

class LoopRunner;

/// What an inference is told of the sequences whose KV caches it continues. The caller keeps their pages.
struct KvContext {
  /// The sequences and tokens that the graph's shapes are to see in each cache.
  std::int64_t batch = 0, length = 0;
  /// The tokens that attention will read from the cache for each entry of the batch, for profiles.
  std::int64_t cached_tokens = 0;
  /// Called with the batch and the tokens that attention takes, before it runs. By the time it returns, or before the
  /// inference if there is none, the Step must be on its way into each part's Network::step_buffer.
  std::function<void(std::int64_t batch, std::int64_t tokens)> prepare = {};
  /// Another inference may follow before this one ends, so `enqueue` should not wait at a cut.
  bool overlaps = false;
  /// A lent input whose elements are still on their way from another part.
  std::optional<Arrival> late_input = {};
};

/// Runs a loaded program for one request or engine, with inputs, state and working memory of its own. One thread at a
/// time may use it. An inference replays the recording that has its signature, or else makes one.
class Network : Recorder::Host {
 public:
  struct Counters {
    std::int64_t recordings = 0, replays = 0;
  };

  /// `pages` is null for a model without KV caches.
  Network(std::shared_ptr<const Program> program, std::shared_ptr<KvPool> pages, std::shared_ptr<SelectionDump> dump);
  /// For the body of one of `outer`'s loops. It shares that network's queue, and is cancelled with it.
  Network(std::shared_ptr<const Program> program, Network& outer);
  ~Network();
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  const Program& program() const { return *program_; }
  /// The inputs are on the first part's.
  ocl::Stream& stream(std::size_t part = 0) { return shared_->lanes[part].stream; }
  /// Waits for all parts.
  void finish();
  Inputs& inputs() { return inputs_; }
  State& state() { return state_; }
  ocl::Buffer& step_buffer(std::size_t part = 0) { return steps_[part]; }
  const Counters& counters() const { return counters_; }

  /// Queues an inference. If this fails, the state is as it was.
  void enqueue(KvContext context = {});
  /// Makes a running `enqueue` throw Cancelled. It may be called from any thread.
  void cancel(bool cancelled) { shared_->cancelled = cancelled; }

  /// `observer` is called after each kernel's task is queued, while its outputs are still in their buffers.
  void observe(std::function<void(const Task&)> observer) { observer_ = std::move(observer); }

  /// Valid until the next inference.
  const Placed& output(std::size_t output) const { return last().outputs[output]; }
  Tensor read_output(std::size_t output);

  /// Of the last inference, with each loop's last turn. The first waits for it.
  std::vector<ProfilingInfo> profile();
  std::vector<NodeReport> report() const;

 private:
  struct Shared {
    Shared(const ocl::Runtimes& runtimes, const KvPool* pages);
    Lanes lanes;
    std::atomic<bool> cancelled = false;
  };

  Network(std::shared_ptr<const Program> program, std::shared_ptr<KvPool> pages, std::shared_ptr<SelectionDump> dump,
          std::shared_ptr<Shared> shared);

  std::optional<Shape> held_shape(const Node& node, Operands in) const override;
  const ocl::Buffer* held_buffer(const Node& node) const override;
  Tensor input_value(const Node& node) const override;
  std::unique_lock<std::mutex> lock_pages() const override;
  void run(Recording& recording, std::size_t first) override;

  Signature signature() const;
  Recording& record(Signature signature);
  void run(Task& task);
  void defer_host_work(bool defer);
  void finish_inference();
  const Recording& last() const;
  std::vector<const Task*> kernel_tasks() const;

  std::shared_ptr<const Program> program_;
  std::shared_ptr<KvPool> pages_;
  std::shared_ptr<SelectionDump> dump_;
  std::shared_ptr<Shared> shared_;
  Inputs inputs_;
  State state_;
  std::vector<ocl::Buffer> steps_;
  /// Of the inference under way, or the last.
  KvContext context_;
  /// By the node's index.
  std::map<std::size_t, std::unique_ptr<LoopRunner>> loops_;
  Crossings crossings_{shared_->lanes};
  Choices choices_;
  RecordingCache recordings_;
  BufferPools pools_;
  Recording* last_ = nullptr;
  std::function<void(const Task&)> observer_;
  Counters counters_;
};

}  // namespace nibble::graph
