#include "graph/exec/recording.hpp"

#include <algorithm>
#include <set>

namespace nibble::graph {

Recording::~Recording() {
  for (Task& task : tasks) {
    for (Command& command : task.commands) lanes[task.node->part].launcher.recycle(std::move(command));
  }
}

Recording* RecordingCache::find(const Signature& signature) {
  const auto found =
      std::ranges::find_if(entries_, [&](const Entry& entry) { return entry.recording->signature == signature; });
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return entries_.front().recording.get();
}

void RecordingCache::make_room() {
  constexpr std::size_t most_recordings = 48;
  std::size_t count = 0;
  std::size_t bytes = 0;
  entries_.remove_if([&](const Entry& entry) {
    if (count + 1 == most_recordings || bytes + entry.bytes > most_bytes_) return true;
    ++count, bytes += entry.bytes;
    return false;
  });
}

Recording& RecordingCache::add(std::unique_ptr<Recording> recording) {
  std::set<std::uint64_t> seen;
  std::size_t bytes = 0;
  for (const ocl::Buffer& buffer : recording->buffers) bytes += seen.insert(buffer.id()).second ? buffer.size() : 0;
  return *entries_.emplace_front(Entry{std::move(recording), bytes}).recording;
}

}  // namespace nibble::graph
