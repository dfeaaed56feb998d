#include "graph/exec/command.hpp"

#include "kernel_selector/library.hpp"

namespace nibble::graph {

void Command::enqueue(ocl::Queue& queue, ocl::Event* event) {
  if (auto* kernel = std::get_if<ocl::Stream::Bound>(&item_)) return kernel->enqueue(queue, event);
  const ocl::Event start = event != nullptr ? queue.marker() : ocl::Event{};
  if (const auto* library = std::get_if<LibraryCall>(&item_)) library->call(queue, library->buffers);
  if (const auto* copy = std::get_if<Copy>(&item_)) queue.copy(*copy->from, *copy->to, copy->bytes);
  if (event != nullptr) *event = queue.marker_since(start);
}

bool Command::touches(const ocl::Buffer& buffer) const {
  const auto* kernel = std::get_if<ocl::Stream::Bound>(&item_);
  return kernel == nullptr || kernel->touches(buffer);
}

Command Launcher::bind(const selector::Item& item, const ocl::Bindings& bindings) {
  const auto buffer = [&](const selector::Arg& arg) { return stream_.buffer_for(arg, bindings); };
  if (const auto* launch = std::get_if<selector::Launch>(&item)) return Command(stream_.bind(*launch, bindings));
  if (const auto* copy = std::get_if<selector::Copy>(&item))
    return Command(Command::Copy{buffer(copy->args[0]), buffer(copy->args[1]), static_cast<std::size_t>(copy->bytes)});
  const auto& call = std::get<selector::LibraryCall>(item);
  const auto* prepared = std::any_cast<onednn::Call>(&call.work->prepared);
  Command::LibraryCall library{
      prepared != nullptr ? *prepared : onednn::prepare(*call.work, stream_.runtime(), workspace_), {}};
  for (const selector::Arg& arg : call.args) library.buffers.push_back(buffer(arg));
  return Command(std::move(library));
}

void Launcher::recycle(Command command) {
  if (auto* kernel = std::get_if<ocl::Stream::Bound>(&command.item_)) stream_.recycle(std::move(*kernel));
}

}  // namespace nibble::graph
