#include "nibble/core.hpp"

#include <future>

#include "src/ir/reader.hpp"
#include "src/plugin/compile.hpp"
#include "src/plugin/explain.hpp"
#include "src/plugin/impl.hpp"
#include "src/plugin/settings.hpp"

namespace nibble {
namespace {

std::vector<PortInfo> describe_ports(const std::vector<graph::Port>& ports) {
  std::vector<PortInfo> result;
  for (const graph::Port& port : ports) {
    if (!port.preset) result.push_back({port.names, port.type, port.node->shape});
  }
  return result;
}

}  // namespace

std::vector<std::string> Core::get_available_devices() const {
  std::vector<std::string> ids;
  for (const ocl::Device* device : ocl::Device::all()) ids.push_back(device->id());
  return ids;
}

DeviceInfo Core::get_device_info(const std::string& device) const {
  ocl::Device& found = find_device(device);
  return {found.id(), found.caps().name, std::string(to_string(found.caps().tier())), to_json(found.caps())};
}

CompiledModel Core::compile_model(const std::filesystem::path& model, const std::string& device,
                                  const Options& options) const {
  return compile(model, device, options, {});
}

CompiledModel compile(const std::filesystem::path& model, const std::string& device, const Options& options,
                      const std::function<void(graph::Graph&)>& keep_share) {
  // Starting a GPU's driver takes about as long as reading a large graph.
  auto reading = std::async(std::launch::async, ir::read_model, model);
  const auto runtime = open_runtime(device, options);
  graph::Graph graph = reading.get();
  const auto impl = std::make_shared<CompiledModel::Impl>();
  impl->inputs = describe_ports(graph.inputs);
  const auto program = std::make_shared<graph::Program>(
      std::move(graph), std::vector{graph::Target{.caps = runtime->caps(), .keep_share = keep_share}},
      runtime->options());
  impl->outputs = describe_ports(program->graph().outputs);
  if (const auto& path = runtime->options().dump_selection; !path.empty())
    impl->dump = std::make_shared<graph::SelectionDump>(path);
  program->load(runtime);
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

const std::string& CompiledModel::device() const { return impl_->program->runtime()->device().id(); }

InferRequest CompiledModel::create_infer_request() const {
  return InferRequest(std::make_shared<InferRequest::Impl>(*impl_));
}

}  // namespace nibble
