#pragma once

#include "nibble/compiled_model.hpp"
#include "src/llm/request_cache.hpp"
#include "src/plugin/worker.hpp"

/// What lies behind the public handles.
namespace nibble {

struct CompiledModel::Impl {
  std::shared_ptr<const graph::Program> program;
  std::shared_ptr<llm::PagedCache> pages;
  std::shared_ptr<graph::SelectionDump> dump;
  std::vector<PortInfo> inputs, outputs;
  std::string device;
};

struct InferRequest::Impl {
  explicit Impl(const CompiledModel::Impl& model)
      : pages(model.pages),
        network(model.program, pages->pool, model.dump),
        caches(*pages, network),
        outputs(model.outputs.size()) {}

  /// Drops the copies of the last inference's outputs.
  void forget_outputs() { outputs.assign(outputs.size(), {}); }

  /// Returns when the device is done, also after a failure.
  void infer();

  std::shared_ptr<llm::PagedCache> pages;
  graph::Network network;
  llm::RequestCache caches;
  std::vector<Tensor> outputs;
  /// Last, so that it ends first.
  Worker worker;
};

}  // namespace nibble
