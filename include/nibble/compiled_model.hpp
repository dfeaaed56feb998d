#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "nibble/infer_request.hpp"

namespace nibble {

/// An input or output of a model.
struct PortInfo {
  /// At least one. An unnamed input has its layer's name, and an unnamed output is output_N.
  std::vector<std::string> names;
  DataType type;
  /// Sizes may be `dynamic`; none if the rank is too.
  std::optional<Shape> shape;

  const std::string& get_any_name() const { return names.front(); }
};

/// A model with its weights on a device. Copies share it, and any thread may use it.
class CompiledModel {
 public:
  struct Impl;
  explicit CompiledModel(std::shared_ptr<const Impl> impl) : impl_(std::move(impl)) {}

  const std::vector<PortInfo>& inputs() const;
  const std::vector<PortInfo>& outputs() const;
  /// The id of the device, such as GPU.0, or for a model that is cut those of its devices: GPU.0,CPU.0.
  const std::string& device() const;

  /// Each request has state and working memory of its own, and keeps the model alive. It has its own queue too, unless
  /// the model has a KV cache, whose pages and queue all requests share.
  InferRequest create_infer_request() const;

  const Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<const Impl> impl_;
};

}  // namespace nibble
