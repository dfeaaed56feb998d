#include "nibble/core.hpp"

#include <fmt/core.h>

#include <future>

#include "src/ir/reader.hpp"
#include "src/plugin/compile.hpp"
#include "src/plugin/explain.hpp"
#include "src/plugin/impl.hpp"
#include "src/plugin/settings.hpp"
#include "src/plugin/targets.hpp"

namespace nibble {
namespace {

std::vector<PortInfo> describe_ports(const std::vector<graph::Port>& ports) {
  std::vector<PortInfo> result;
  for (const graph::Port& port : ports) {
    if (!port.preset) result.push_back({port.names, port.type, port.node->shape});
  }
  return result;
}

std::string ids_of(std::span<const NamedTarget> targets) {
  std::string ids;
  for (const NamedTarget& named : targets) ids += (ids.empty() ? "" : ",") + named.name;
  return ids;
}

}  // namespace

std::vector<std::string> Core::get_available_devices() const {
  std::vector<std::string> ids;
  for (const ocl::Device* device : ocl::Device::all()) ids.push_back(device->id());
  return ids;
}

DeviceInfo Core::get_device_info(const std::string& device) const {
  const std::vector<NamedTarget> targets = find_targets(device, {});
  DeviceInfo info{ids_of(targets), {}, {}, to_json(targets[0].target.caps)};
  for (const NamedTarget& named : targets) {
    const std::string joint = &named == targets.data() ? "" : " + ";
    info.name += joint + named.target.caps.name;
    info.tier += joint + std::string(to_string(named.target.caps.tier()));
  }
  return info;
}

CompiledModel Core::compile_model(const std::filesystem::path& model, const std::string& device,
                                  const Options& options) const {
  return compile(model, device, options, {});
}

CompiledModel compile(const std::filesystem::path& model, const std::string& device, const Options& options,
                      const std::function<void(graph::Graph&)>& keep_share) {
  // Starting a GPU's driver takes about as long as reading a large graph.
  auto reading = std::async(std::launch::async, ir::read_model, model);
  const Options completed = complete(options);
  std::vector<NamedTarget> targets = find_targets(device, completed);
  const auto impl = std::make_shared<CompiledModel::Impl>();
  targets[0].target.keep_share = keep_share;
  const auto program = compile_for(targets, completed, [&] {
    graph::Graph graph = reading.valid() ? reading.get() : ir::read_model(model);
    impl->inputs = describe_ports(graph.inputs);
    return graph;
  });
  if (const auto shortage = find_shortage(*program, targets))
    throw OutOfMemory(
        fmt::format("out of device memory, since {}: {}; {}", shortage->what, shortage->why, shortage->remedy));
  impl->device = ids_of(targets);
  impl->outputs = describe_ports(program->graph().outputs);
  if (const auto& path = completed.dump_selection; !path.empty())
    impl->dump = std::make_shared<graph::SelectionDump>(path);
  program->load(open_runtimes(targets, completed));
  impl->program = program;
  impl->pages = std::make_shared<llm::PagedCache>(*program);
  return CompiledModel(impl);
}

Explanation Core::explain(const std::filesystem::path& model, const std::string& device, const Options& options,
                          const std::map<std::string, Shape>& shapes) const {
  return nibble::explain(model, device, options, {shapes});
}

Explanation Core::explain_step(const std::filesystem::path& model, const ExplainedStep& step, const std::string& device,
                               const Options& options) const {
  return nibble::explain(model, device, options, {.step = step});
}

const std::vector<PortInfo>& CompiledModel::inputs() const { return impl_->inputs; }

const std::vector<PortInfo>& CompiledModel::outputs() const { return impl_->outputs; }

const std::string& CompiledModel::device() const { return impl_->device; }

InferRequest CompiledModel::create_infer_request() const {
  return InferRequest(std::make_shared<InferRequest::Impl>(*impl_));
}

}  // namespace nibble
