#include "graph/exec/command.hpp"

namespace nibble::graph {

void Command::enqueue(ocl::Queue& queue, ocl::Event* event) {
  if (auto* kernel = std::get_if<ocl::Stream::Bound>(&item_)) return kernel->enqueue(queue, event);
  const LibraryCall& library = std::get<LibraryCall>(item_);
  const ocl::Event start = event != nullptr ? queue.marker() : ocl::Event{};
  library.call(queue, library.buffers);
  if (event != nullptr) *event = queue.marker_since(start);
}

Command Launcher::bind(const selector::Launch& launch, const ocl::Bindings& bindings) {
  if (!launch.library) return Command(stream_.bind(launch, bindings));
  Command::LibraryCall library{onednn::prepare(*launch.library, stream_.runtime(), workspace_), {}};
  for (const selector::Arg& arg : launch.args) library.buffers.push_back(stream_.buffer_for(arg, bindings));
  return Command(std::move(library));
}

void Launcher::recycle(Command command) {
  if (auto* kernel = std::get_if<ocl::Stream::Bound>(&command.item_)) stream_.recycle(std::move(*kernel));
}

}  // namespace nibble::graph
