#pragma once

#include <limits>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernel_selector/selection.hpp"
#include "nibble/options.hpp"
#include "nibble/tensor.hpp"

namespace nibble::graph {

class Primitive;

/// Stands for an element of a shape operand that is not known until inference.
inline constexpr std::int64_t unknown = std::numeric_limits<std::int64_t>::min() + 0x5eed;

/// What is known of a node's input. Before inference, sizes may be `dynamic` and elements `unknown`.
struct Operand {
  /// Null for an optional input that is absent.
  const Primitive* producer = nullptr;
  DataType type = DataType::f32;
  Shape shape = {};
  /// Empty unless it is known on the host.
  Tensor value = {};

  explicit operator bool() const { return producer != nullptr; }
  std::int64_t rank() const { return std::ssize(shape); }

  /// The elements, some perhaps `unknown`; none if not even their number is known.
  std::optional<std::vector<std::int64_t>> partial_integers() const;
  /// The elements, if all are known.
  std::optional<std::vector<std::int64_t>> integers() const;
};

using Operands = std::span<const Operand>;

struct SelectionContext : selector::Context {
  Precision precision = Precision::automatic;
};

/// What the executor must do for a node, besides running the kernels that `Primitive::select` gives.
struct Needs {
  /// Where its output comes from.
  enum class Source : std::uint8_t {
    kernels,
    first_input,    ///< It passes that on as it is.
    host,           ///< `Primitive::evaluate`, from shapes and other values that the host has.
    input,          ///< The caller.
    constant,       ///< The model's file.
    variable,       ///< The request's variable `index`, or while that has no value the first input, or else zeros.
    kv_cache,       ///< The pages of variable `index`.
    kv_step,        ///< The Step that the caller has put on the device.
    loop,           ///< It runs body `index`, and has no output of its own.
    loop_variable,  ///< The last value of variable `index` of the loop that is its first input.
    loop_stack,     ///< Output `index` of that loop, from every turn.
    other_part,     ///< Its first input, which is on another device.
  };

  Source source = Source::kernels;
  std::size_t index = 0;
  /// Its output is variable `index` in the next inference.
  bool assigns = false;
  /// Its kernels write new rows into the KV cache's pages: the first two sizes of its output are the batch and tokens.
  bool appends = false;
  /// The shapes that it leaves depend on elements that only the device has, so no recording of it can run again.
  bool shapes_from_data = false;

  /// Whether kernels change variable `index` in place through it, so that all its readers must be on one device.
  bool stays() const { return source == Source::kv_cache; }
};

/// An operation of the graph. It is immutable, and everything it says follows from its fields and its operands.
class Primitive {
 public:
  virtual ~Primitive() = default;

  virtual std::string_view name() const = 0;
  /// Its fields in a few words, for dumps.
  virtual std::string details() const { return {}; }
  /// What dumps call an optional input that a pass has fused into it; empty for the others.
  virtual std::string_view fused_role(std::size_t /*input*/) const { return {}; }

  /// One type an output. Only the operands' types are valid here. Default: one output, like the first operand.
  virtual std::vector<DataType> output_types(Operands in) const { return {in[0].type}; }

  /// The shape of every output; none if not even the rank is known yet. It fails if the operands do not fit.
  virtual std::optional<Shape> output_shape(Operands in) const = 0;

  enum class Use : std::uint8_t {
    data,        ///< Its elements, on the device.
    host_value,  ///< Its elements, on the host, to find shapes.
    shape,       ///< Only its shape.
  };
  virtual Use use_of(std::size_t /*input*/) const { return Use::data; }

  /// Whether this input may be rows that an earlier node of the same region gives. A primitive that says so of its
  /// first input must select with one of selector::Decoder::Params.
  virtual bool takes_rows(std::size_t /*input*/) const { return false; }

  virtual Needs needs() const { return {}; }

  /// Whether the output is the first input's elements in the same order, so that nothing needs to run.
  virtual bool is_view(Operands /*in*/, const Shape& /*out*/) const { return false; }

  /// Whether `evaluate` works. Shape computations and constant folding need it.
  virtual bool runs_on_host() const { return false; }
  virtual void evaluate(Operands in, Tensor& out) const;
  /// Whether this input's elements reach the output unchanged, so that `unknown` ones can pass through `evaluate`.
  virtual bool only_moves(std::size_t /*input*/) const { return false; }

  /// Asks the kernel selector. Shapes may still be dynamic.
  virtual selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const;

  /// The bytes that must be read and written. Default: all data operands and outputs, once.
  virtual std::int64_t traffic(Operands in, const Shape& out) const;
};

}  // namespace nibble::graph
