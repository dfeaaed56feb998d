#include <algorithm>

#include "base/fail.hpp"
#include "graph/primitives/sources.hpp"
#include "src/plugin/impl.hpp"

namespace nibble {
namespace {

const graph::Graph& graph_of(const InferRequest& request) { return request.impl().network.program().graph(); }

std::span<const graph::Port> inputs_of(const InferRequest& request) {
  return request.impl().network.program().declared_inputs();
}

graph::Network& idle(const InferRequest& request) {
  request.impl().worker.require_idle();
  return request.impl().network;
}

void check_index(std::size_t index, std::span<const graph::Port> ports, std::string_view what) {
  if (index >= ports.size()) fail("the model has no {} {}; it has {}", what, index, ports.size());
}

}  // namespace

void InferRequest::set_tensor(const std::string& name, const Tensor& tensor) {
  idle(*this).inputs().set(find_port(inputs_of(*this), name, "input"), tensor);
}

void InferRequest::set_input_tensor(std::size_t index, const Tensor& tensor) {
  check_index(index, inputs_of(*this), "input");
  idle(*this).inputs().set(index, tensor);
}

Tensor InferRequest::get_tensor(const std::string& name) {
  const graph::Graph& graph = graph_of(*this);
  std::vector<graph::Port> ports = graph.outputs;
  ports.insert(ports.end(), inputs_of(*this).begin(), inputs_of(*this).end());
  const std::size_t index = find_port(ports, name, "tensor");
  if (index < graph.outputs.size()) return get_output_tensor(index);

  const std::size_t input = index - graph.outputs.size();
  const std::optional<Shape>& shape = ports[index].node->shape;
  if (!idle(*this).inputs().tensor(input)) {
    if (!shape || !is_static(*shape))
      fail("input '{}' has a dynamic shape, so it must be set before it can be got", name);
    idle(*this).inputs().set(input, Tensor(ports[index].type, *shape));
  }
  return idle(*this).inputs().tensor(input);
}

Tensor InferRequest::get_output_tensor(std::size_t index) {
  check_index(index, graph_of(*this).outputs, "output");
  graph::Network& network = idle(*this);
  if (!impl_->outputs[index]) impl_->outputs[index] = network.read_output(index);
  return impl_->outputs[index];
}

void InferRequest::Impl::infer() {
  try {
    forget_outputs();
    caches.enqueue();
  } catch (...) {
    // The caller may free the inputs as soon as this returns.
    network.finish();
    throw;
  }
  network.finish();
}

void InferRequest::infer() {
  idle(*this).cancel(false);
  impl_->infer();
}

void InferRequest::start_async() {
  idle(*this).cancel(false);
  impl_->worker.start([impl = impl_.get()] { impl->infer(); });
}

void InferRequest::wait() { impl_->worker.wait(std::nullopt); }

bool InferRequest::wait_for(std::chrono::milliseconds timeout) { return impl_->worker.wait(timeout); }

void InferRequest::set_callback(std::function<void(std::exception_ptr)> callback) {
  impl_->worker.set_callback(std::move(callback));
}

void InferRequest::cancel() { impl_->network.cancel(true); }

std::vector<VariableState> InferRequest::query_state() {
  std::vector<VariableState> states;
  for (std::size_t i = 0; i < graph_of(*this).variables.size(); ++i) states.emplace_back(*this, i);
  return states;
}

void InferRequest::reset_state() {
  for (VariableState& state : query_state()) state.reset();
}

void InferRequest::trim_state(std::int64_t tokens) {
  graph::State& plain = idle(*this).state();
  llm::RequestCache& caches = impl_->caches;
  const std::vector<graph::Variable>& variables = graph_of(*this).variables;
  if (tokens == 0) return;
  for (std::size_t i = 0; i < variables.size(); ++i) {
    const auto held = caches.holds(i) ? caches.length(i) : plain.tokens(i);
    if (!held) fail("cannot trim state '{}': its size is fixed, so it keeps no single tokens", variables[i].name);
    if (tokens < 0 || tokens > *held)
      fail("cannot trim {} tokens from state '{}', which holds {}", tokens, variables[i].name, *held);
  }
  for (std::size_t i = 0; i < variables.size(); ++i) {
    if (!caches.holds(i)) plain.trim(i, tokens);
  }
  caches.trim(tokens);
}

std::vector<ProfilingInfo> InferRequest::get_profiling_info() { return idle(*this).profile(); }

Explanation InferRequest::get_selection() const {
  return {idle(*this).program().device_names(), idle(*this).report(), report_batching(graph_of(*this))};
}

const std::string& VariableState::get_name() const { return graph_of(request_).variables[index_].name; }

Tensor VariableState::get_state() const {
  graph::State& plain = idle(request_).state();
  llm::RequestCache& caches = request_.impl().caches;
  if (!caches.holds(index_)) return plain.get(index_);
  return graph::converted(caches.get(index_), graph_of(request_).variables[index_].type);
}

void VariableState::set_state(const Tensor& value) {
  graph::State& plain = idle(request_).state();
  llm::RequestCache& caches = request_.impl().caches;
  const graph::Variable& declared = graph_of(request_).variables[index_];
  if (!value || value.get_element_type() != declared.type ||
      !graph::fits_declaration(value.get_shape(), declared.shape)) {
    fail("state '{}' must be {} {}, not {} {}", declared.name, to_string(declared.type),
         declared.shape ? to_string(*declared.shape) : "[...]", to_string(value.get_element_type()),
         to_string(value.get_shape()));
  }
  caches.holds(index_) ? caches.set(index_, value) : plain.set(index_, value);
}

void VariableState::reset() {
  graph::State& plain = idle(request_).state();
  llm::RequestCache& caches = request_.impl().caches;
  caches.holds(index_) ? caches.reset(index_) : plain.reset(index_);
}

}  // namespace nibble
