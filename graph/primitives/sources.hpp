#pragma once

#include "graph/primitive.hpp"

/// Primitives that run no kernel: the network itself provides or keeps their tensors.
namespace nibble::graph {

struct Parameter final : Primitive {
  Parameter(DataType type, std::optional<Shape> shape) : type(type), shape(std::move(shape)) {}
  std::string_view name() const override { return "parameter"; }
  Needs needs() const override { return {Needs::Source::input}; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {type}; }
  std::optional<Shape> output_shape(Operands /*in*/) const override { return shape; }

  DataType type;
  std::optional<Shape> shape;
};

/// Whether a shape is one of those that a declaration allows.
bool fits_declaration(const Shape& shape, const std::optional<Shape>& declared);
/// Fails unless it is, for the input called `name`.
void check_input_shape(std::string_view name, const Shape& given, const std::optional<Shape>& declared);

struct Result final : Primitive {
  std::string_view name() const override { return "result"; }
  Needs needs() const override { return {Needs::Source::first_input}; }
  std::optional<Shape> output_shape(Operands in) const override { return in[0].shape; }
  bool is_view(Operands /*in*/, const Shape& /*out*/) const override { return true; }
};

struct Constant final : Primitive {
  explicit Constant(Tensor value) : value(std::move(value)) {}
  std::string_view name() const override { return "constant"; }
  Needs needs() const override { return {Needs::Source::constant}; }
  std::string details() const override;
  std::vector<DataType> output_types(Operands /*in*/) const override { return {value.get_element_type()}; }
  std::optional<Shape> output_shape(Operands /*in*/) const override { return value.get_shape(); }
  bool runs_on_host() const override { return true; }
  void evaluate(Operands /*in*/, Tensor& out) const override { out = value; }

  Tensor value;
};

struct ShapeOf final : Primitive {
  explicit ShapeOf(DataType type) : type(type) {}
  std::string_view name() const override { return "shape_of"; }
  Needs needs() const override { return {Needs::Source::host}; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {type}; }
  std::optional<Shape> output_shape(Operands in) const override { return Shape{in[0].rank()}; }
  Use use_of(std::size_t /*input*/) const override { return Use::shape; }
  bool runs_on_host() const override { return true; }
  void evaluate(Operands in, Tensor& out) const override {
    out = Tensor::from_integers(type, out.get_shape(), in[0].shape);
  }

  DataType type;
};

/// A variable's value. While it has none, that of the optional input, or else zeros.
struct ReadValue final : Primitive {
  ReadValue(std::size_t variable, DataType type, std::optional<Shape> shape)
      : variable(variable), type(type), shape(std::move(shape)) {}
  std::string_view name() const override { return "read_value"; }
  Needs needs() const override { return {Needs::Source::variable, variable}; }
  std::vector<DataType> output_types(Operands in) const override;
  std::optional<Shape> output_shape(Operands /*in*/) const override { return shape; }

  std::size_t variable;
  DataType type;
  std::optional<Shape> shape;
};

/// Gives a variable the value that the next inference reads.
struct Assign final : Primitive {
  explicit Assign(std::size_t variable) : variable(variable) {}
  std::string_view name() const override { return "assign"; }
  Needs needs() const override { return {.source = Needs::Source::first_input, .index = variable, .assigns = true}; }
  std::optional<Shape> output_shape(Operands in) const override { return in[0].shape; }
  bool is_view(Operands /*in*/, const Shape& /*out*/) const override { return true; }

  std::size_t variable;
};

/// A variable [batch, heads, length, dim] that attention appends to in place. Inputs: its empty initial value, and
/// optionally the parameter that reorders the batch first.
struct KvCache final : Primitive {
  KvCache(std::size_t variable, DataType storage, std::int64_t heads, std::int64_t dim)
      : variable(variable), storage(storage), heads(heads), dim(dim) {}
  std::string_view name() const override { return "kv_cache"; }
  Needs needs() const override { return {Needs::Source::kv_cache, variable}; }
  std::string details() const override { return std::string(to_string(storage)); }
  std::optional<Shape> output_shape(Operands /*in*/) const override { return Shape{dynamic, heads, dynamic, dim}; }
  Use use_of(std::size_t /*input*/) const override { return Use::shape; }

  std::size_t variable;
  DataType storage;
  std::int64_t heads, dim;
};

/// The device's copy of the Step, whose size no shape depends on.
struct KvStep final : Primitive {
  std::string_view name() const override { return "kv_step"; }
  Needs needs() const override { return {Needs::Source::kv_step}; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {DataType::i32}; }
  std::optional<Shape> output_shape(Operands /*in*/) const override { return Shape{0}; }
};

/// The keys that an attention-mask parameter [batch, length] marks as padding. It stands for attention's mask until
/// page_kv_caches has the step carry them.
struct KeyPadding final : Primitive {
  std::string_view name() const override { return "key_padding"; }
  std::vector<DataType> output_types(Operands /*in*/) const override { return {DataType::boolean}; }
  std::optional<Shape> output_shape(Operands in) const override { return in[0].shape; }
  Use use_of(std::size_t /*input*/) const override { return Use::shape; }
};

}  // namespace nibble::graph
