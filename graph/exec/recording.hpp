#pragma once

#include <deque>
#include <list>

#include "graph/exec/choices.hpp"
#include "graph/exec/lane.hpp"

namespace nibble::graph {

/// A node's part in a recording: the commands of its kernel, a loop, or a transfer.
struct Task {
  const Node* node;
  std::vector<Operand> operands;
  Shape shape;
  /// Null for a loop or a transfer.
  std::shared_ptr<Choice> choice;
  std::vector<Command> commands = {};
  /// One for each command, when profiling.
  std::vector<ocl::Event> events = {};
  std::vector<const ocl::Buffer*> inputs = {}, outputs = {};
  /// It reads or writes the KV cache's pages.
  bool uses_pages = false;
  /// Buffers that are filled with NaN after it, for BufferReuse::poison, each with its part.
  std::vector<std::pair<const ocl::Buffer*, std::size_t>> poisoned = {};
};

/// A buffer with the shape of its contents.
struct Placed {
  const ocl::Buffer* buffer;
  Shape shape;
  /// What `buffer` was when the last inference ended.
  ocl::Buffer held = {};
};

/// All that the shapes of an inference depend on.
using Signature = std::vector<std::int64_t>;

/// One inference as a list of tasks with their buffers bound, which can run again for the same signature.
struct Recording {
  explicit Recording(Lanes& lanes) : lanes(lanes) {}
  /// Hands its kernel objects on to later recordings.
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  Lanes& lanes;
  Signature signature;
  std::deque<Task> tasks;
  /// Those that tasks point to. Recordings share the ones from the pool, since only one runs at a time.
  std::deque<ocl::Buffer> buffers;
  std::vector<Placed> outputs;
  std::vector<std::pair<std::size_t, Placed>> assignments;
  /// The batch and the tokens that it appends to the KV caches, if it does.
  std::optional<std::pair<std::int64_t, std::int64_t>> appended;
  /// Its entry in the selection dump, once made.
  std::string report;
};

/// A network's recent recordings, within a number and a size.
class RecordingCache {
 public:
  /// Beside the latest recording, the others may hold `most_bytes` of the device's memory.
  explicit RecordingCache(std::size_t most_bytes) : most_bytes_(most_bytes) {}

  /// Makes it the latest, or gives null.
  Recording* find(const Signature& signature);
  /// Drops the oldest until there is room for a new one. Call it first, so that the new one can take their memory.
  void make_room();
  Recording& add(std::unique_ptr<Recording> recording);
  void clear() { entries_.clear(); }

 private:
  struct Entry {
    std::unique_ptr<Recording> recording;
    std::size_t bytes;
  };

  std::size_t most_bytes_;
  /// The latest first.
  std::list<Entry> entries_;
};

}  // namespace nibble::graph
