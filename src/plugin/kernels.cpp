#include "nibble/kernels.hpp"

#include <algorithm>
#include <cstring>

#include "base/elements.hpp"
#include "graph/exec/fallback.hpp"
#include "graph/exec/report.hpp"
#include "graph/ocl/stream.hpp"
#include "graph/primitives/experts.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/shapes.hpp"
#include "kernel_selector/catalogue.hpp"
#include "kernel_selector/reduce/reduce.hpp"
#include "kernel_selector/rms_norm/rms_norm.hpp"
#include "src/plugin/kernels_access.hpp"
#include "src/plugin/settings.hpp"

namespace nibble {

struct DeviceTensor::Memory {
  ocl::Buffer buffer;
  const ocl::Device* device;
};

DeviceTensor::DeviceTensor(DataType type, Shape shape, std::shared_ptr<Memory> memory)
    : type_(type),
      shape_(std::move(shape)),
      row_stride_(shape_.empty() ? 1 : shape_.back()),
      memory_(std::move(memory)) {}

DeviceTensor DeviceTensor::columns(std::int64_t width) const {
  if (shape_.empty() || width < 0 || width > shape_.back())
    fail("shape {} has no {} columns", to_string(shape_), width);
  DeviceTensor result = *this;
  result.shape_.back() = width;
  return result;
}

class Kernels::Impl {
 public:
  explicit Impl(const std::shared_ptr<const ocl::Runtime>& runtime)
      : stream(runtime), context{{runtime->caps(), runtime->options().force_kernel}, *runtime->options().precision} {
    for (const std::string& name : context.forced) selector::check_kernel_name(name);
  }

  const ocl::Buffer* strided(const DeviceTensor& tensor) const {
    if (tensor.memory_->device != &stream.runtime().device())
      fail("a tensor is on {}, not on {}", tensor.memory_->device->id(), stream.runtime().device().id());
    return &tensor.memory_->buffer;
  }

  const ocl::Buffer* dense(const DeviceTensor& tensor) const {
    if (!tensor.shape_.empty() && tensor.row_stride_ != tensor.shape_.back())
      fail("this needs a dense tensor, not some columns of one");
    return strided(tensor);
  }

  void run(std::string_view primitive, selector::Selection selection, const Shape& shape,
           const ocl::Bindings& bindings) {
    if (element_count(shape) == 0) return;
    selector::Plan plan = graph::build_winner(selection, stream.runtime());
    stream.run(plan, bindings);
    last = {primitive, shape, std::move(selection), std::move(plan)};
  }

  void rms_norm(const DeviceTensor& x, const DeviceTensor* residual, const DeviceTensor& weight, float epsilon,
                float weight_offset) {
    const Shape& shape = x.shape_;
    if (shape.empty() || !is_floating(x.type_) || !is_floating(weight.type_) ||
        element_count(weight.shape_) != shape.back()) {
      fail("RMSNorm takes floating-point rows and a weight as wide, not {} {} and {} {}", to_string(x.type_),
           to_string(shape), to_string(weight.type_), to_string(weight.shape_));
    }
    if (residual != nullptr &&
        (residual->type_ != x.type_ || residual->shape_ != shape || residual->memory_ == x.memory_)) {
      fail("the residual must be another tensor of {} {}, not {} {}", to_string(x.type_), to_string(shape),
           to_string(residual->type_), to_string(residual->shape_));
    }
    using Residual = selector::RmsNorm::Residual;
    const selector::RmsNorm norm{x.type_,
                                 weight.type_,
                                 graph::product(shape, 0, shape.size() - 1),
                                 shape.back(),
                                 epsilon,
                                 weight_offset,
                                 residual != nullptr ? Residual::before : Residual::none,
                                 x.row_stride_,
                                 residual != nullptr ? residual->row_stride_ : 0};
    const ocl::Buffer* sum = residual != nullptr ? strided(*residual) : nullptr;
    run("rms_norm", selector::select(norm, context), shape, {{strided(x), dense(weight), sum}, {strided(x), sum}});
  }

  DeviceTensor combine(Kernels& kernels, bool by_expert, const std::array<const DeviceTensor*, 3>& inputs) {
    const graph::ExpertCombine primitive(by_expert);
    std::vector<graph::Operand> operands(4);
    ocl::Bindings bindings;
    for (std::size_t i = 0; i < inputs.size() && inputs[i] != nullptr; ++i) {
      operands[i] = {&primitive, inputs[i]->type_, inputs[i]->shape_};
      bindings.inputs.push_back(dense(*inputs[i]));
    }
    DeviceTensor result = kernels.allocate(inputs[0]->type_, *primitive.output_shape(operands));
    bindings.outputs = {dense(result)};
    run(primitive.name(), primitive.select(operands, result.shape_, context), result.shape_, bindings);
    return result;
  }

  struct Call {
    std::string_view primitive;
    Shape shape;
    selector::Selection selection;
    selector::Plan plan;
  };

  ocl::Stream stream;
  graph::SelectionContext context;
  std::optional<Call> last;
};

ocl::Stream& stream_of(const Kernels& kernels) { return kernels.impl().stream; }

const ocl::Buffer& buffer_of(const Kernels& kernels, const DeviceTensor& tensor) {
  return *kernels.impl().dense(tensor);
}

Kernels::Kernels(const std::string& device, const Options& options)
    : impl_(std::make_shared<Impl>(open_runtime(device, options))) {}

DeviceTensor Kernels::allocate(DataType type, const Shape& shape) {
  if (is_packed(type) || type == DataType::f64) fail("a device tensor cannot be {}", to_string(type));
  const ocl::Runtime& runtime = impl_->stream.runtime();
  return {type, shape,
          std::make_shared<DeviceTensor::Memory>(
              DeviceTensor::Memory{runtime.allocate(byte_size(type, shape)), &runtime.device()})};
}

DeviceTensor Kernels::upload(const Tensor& tensor) {
  DeviceTensor result = allocate(tensor.get_element_type(), tensor.get_shape());
  upload(tensor, result);
  return result;
}

void Kernels::upload(const Tensor& tensor, const DeviceTensor& to) {
  if (!tensor || tensor.get_element_type() != to.type_ || tensor.get_shape() != to.shape_) {
    fail("cannot upload {} {} into {} {}", to_string(tensor.get_element_type()), to_string(tensor.get_shape()),
         to_string(to.type_), to_string(to.shape_));
  }
  impl_->stream.upload(tensor, *impl_->dense(to));
  finish();
}

Tensor Kernels::download(const DeviceTensor& tensor) {
  Shape stored = tensor.shape_;
  if (!stored.empty()) stored.back() = tensor.row_stride_;
  Tensor whole(tensor.type_, stored);
  impl_->stream.download(*impl_->strided(tensor), whole);
  if (stored == tensor.shape_) return whole;
  Tensor result(tensor.type_, tensor.shape_);
  const std::size_t row_bytes = byte_size(tensor.type_, {tensor.shape_.back()});
  for (std::size_t row = 0; row * row_bytes < result.get_byte_size(); ++row) {
    std::memcpy(result.data() + row * row_bytes, whole.data() + row * byte_size(tensor.type_, {stored.back()}),
                row_bytes);
  }
  return result;
}

void Kernels::finish() { impl_->stream.finish(); }

void Kernels::add_rms_norm(const DeviceTensor& x, const DeviceTensor& residual, const DeviceTensor& weight,
                           float epsilon, float weight_offset) {
  impl_->rms_norm(x, &residual, weight, epsilon, weight_offset);
}

void Kernels::rms_norm(const DeviceTensor& x, const DeviceTensor& weight, float epsilon, float weight_offset) {
  impl_->rms_norm(x, nullptr, weight, epsilon, weight_offset);
}

DeviceTensor Kernels::reduce(const DeviceTensor& x, Reduction reduction,
                             const std::optional<std::vector<std::int64_t>>& axes, bool keep_dims) {
  const std::vector<bool> reduced =
      axes ? graph::axis_mask(*axes, std::ssize(x.shape_)) : std::vector(x.shape_.size(), true);
  const bool positions = reduction == Reduction::argmax || reduction == Reduction::argmin;
  Shape shape;
  int runs = 0;
  for (std::size_t axis = 0; axis < reduced.size(); ++axis) {
    if (!reduced[axis] || keep_dims) shape.push_back(reduced[axis] ? 1 : x.shape_[axis]);
    if (reduced[axis] && (axis == 0 || !reduced[axis - 1])) ++runs;
    if (positions && reduced[axis] && x.shape_[axis] == 0) fail("an empty axis has no argmax or argmin");
  }
  if (positions && runs > 1) fail("argmax and argmin take neighbouring axes, not {}", to_string(*axes));
  DeviceTensor result = allocate(positions ? DataType::i64 : x.type_, shape);
  const ocl::Buffer* output = impl_->dense(result);
  impl_->run("reduce", selector::select(selector::Reduce{reduction, x.type_, x.shape_, reduced}, impl_->context), shape,
             {{impl_->dense(x)}, {positions ? nullptr : output, positions ? output : nullptr}});
  return result;
}

std::pair<DeviceTensor, DeviceTensor> Kernels::top_k(const DeviceTensor& x, std::int64_t k, std::int64_t axis,
                                                     bool largest) {
  const graph::TopK primitive(axis, largest, false, DataType::i64);
  const std::vector<graph::Operand> operands{
      {&primitive, x.type_, x.shape_},
      {&primitive, DataType::i64, {}, Tensor::from_integers(DataType::i64, {}, {&k, 1})}};
  const Shape shape = *primitive.output_shape(operands);
  std::pair result(allocate(x.type_, shape), allocate(DataType::i64, shape));
  impl_->run(primitive.name(), primitive.select(operands, shape, impl_->context), shape,
             {{impl_->dense(x)}, {impl_->dense(result.first), impl_->dense(result.second)}});
  return result;
}

DeviceTensor Kernels::combine_by_expert(const DeviceTensor& rows, const DeviceTensor& weights,
                                        const DeviceTensor& experts) {
  return impl_->combine(*this, true, {&rows, &weights, &experts});
}

DeviceTensor Kernels::combine(const DeviceTensor& rows, const DeviceTensor& weights,
                              const std::optional<DeviceTensor>& experts) {
  return impl_->combine(*this, false, {&rows, &weights, experts ? &*experts : nullptr});
}

NodeReport Kernels::last_selection() const {
  if (!impl_->last) fail("no kernel has run yet");
  return graph::report_selection(impl_->last->primitive, impl_->last->shape, impl_->last->selection,
                                 &impl_->last->plan);
}

}  // namespace nibble
