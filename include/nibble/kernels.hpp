#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "nibble/explanation.hpp"
#include "nibble/options.hpp"
#include "nibble/reduction.hpp"
#include "nibble/tensor.hpp"

namespace nibble {

/// A row-major array in a device's memory. Copies share it.
class DeviceTensor {
 public:
  DataType get_element_type() const { return type_; }
  const Shape& get_shape() const { return shape_; }
  /// The elements from one row, along the last axis, to the next.
  std::int64_t row_stride() const { return row_stride_; }

  /// The first `width` elements of each row, in the same memory. Of the kernels only RMSNorm takes such rows.
  DeviceTensor columns(std::int64_t width) const;

 private:
  friend class Kernels;
  struct Memory;
  DeviceTensor(DataType type, Shape shape, std::shared_ptr<Memory> memory);

  DataType type_;
  Shape shape_;
  std::int64_t row_stride_;
  std::shared_ptr<Memory> memory_;
};

/// Nibble's kernels on their own, chosen by the same selector as in a model. Calls are queued in order and return at
/// once, but for those that take or give a host tensor. Copies share the queue, which one thread at a time may use.
class Kernels {
 public:
  explicit Kernels(const std::string& device = {}, const Options& options = {});

  DeviceTensor allocate(DataType type, const Shape& shape);
  DeviceTensor upload(const Tensor& tensor);
  /// Overwrites a dense tensor of the same type and shape.
  void upload(const Tensor& tensor, const DeviceTensor& to);
  Tensor download(const DeviceTensor& tensor);
  void finish();

  /// In place, in f16, bf16 or f32, with s = f32(x) + f32(residual): the residual becomes s, and x becomes
  /// s * rsqrt(mean(s^2) + epsilon) * (weight_offset + weight), from the unrounded s. Gemma's weight_offset is 1.
  void add_rms_norm(const DeviceTensor& x, const DeviceTensor& residual, const DeviceTensor& weight, float epsilon,
                    float weight_offset = 0);
  /// The same with s = x.
  void rms_norm(const DeviceTensor& x, const DeviceTensor& weight, float epsilon, float weight_offset = 0);

  /// Without `axes`, over the whole tensor. argmax and argmin give i64 positions, flattened over neighbouring axes.
  DeviceTensor reduce(const DeviceTensor& x, Reduction reduction,
                      const std::optional<std::vector<std::int64_t>>& axes = {}, bool keep_dims = false);
  /// The k largest or smallest along an axis, best first, and their i64 positions.
  std::pair<DeviceTensor, DeviceTensor> top_k(const DeviceTensor& x, std::int64_t k, std::int64_t axis = -1,
                                              bool largest = true);

  /// out[t] = the sum over k of weights[t, k] * rows[experts[t, k], t], in f32. Rows are [experts, tokens, width],
  /// weights f32 and experts i32. An expert of -1 is skipped, and its row is not read.
  DeviceTensor combine_by_expert(const DeviceTensor& rows, const DeviceTensor& weights, const DeviceTensor& experts);
  /// The same for rows [tokens, k, width], where `experts` only marks those to skip.
  DeviceTensor combine(const DeviceTensor& rows, const DeviceTensor& weights,
                       const std::optional<DeviceTensor>& experts = {});

  /// What the selector chose for the last call that ran a kernel.
  NodeReport last_selection() const;

  class Impl;
  Impl& impl() const { return *impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

}  // namespace nibble
