// The elementwise operations on terms.
#include <algorithm>

#include <cmath>

#include "graph/analysis/terms.hpp"
#include "graph/primitives/eltwise.hpp"

namespace nibble::graph {
namespace {

using Kind = Expression::Kind;

/// The type holds every integer from 0, or if it has a sign from the negative of this, up to this.
double largest_exact(DataType type) {
  switch (type) {
    case DataType::bf16: return 0x1p8;
    case DataType::f16: return 0x1p11;
    case DataType::f32: return 0x1p24;
    case DataType::f64: return 0x1p53;
    default: return std::exp2(std::min(62, bit_width(type) - (is_signed_integer(type) ? 1 : 0))) - 1;
  }
}

Term element_of(Terms& terms, const Tensor& scalar) { return terms.lookup(scalar, terms.integer(0)); }

Term on_constants(Terms& terms, const selector::Operation& operation, DataType type, DataType operand_type,
                  const TermList& x) {
  selector::Step step{&operation, {}, type};
  std::vector<Operand> in;
  for (const Term constant : x) {
    Tensor value(operand_type, {});
    constant->integer() && !is_floating(operand_type) ? value.set_integer(0, *constant->integer())
                                                      : value.set_float(0, *constant->constant());
    step.operands.push_back(in.size());
    in.push_back({.type = operand_type, .value = value});
  }
  Tensor result;
  Eltwise({step}).evaluate(in, result);
  return element_of(terms, result);
}

}  // namespace

Term Terms::truth(Term a) {
  if (a->boolean) return a;
  if (const auto value = a->constant()) return integer(*value != 0 ? 1 : 0);
  if (a->is_integer()) return negation(equal(a, integer(0)));
  return apply(selector::operation("NotEqual"), DataType::boolean, DataType::f64, {a, integer(0)});
}

Term Terms::wrapped(Term a, DataType type) {
  if (type == DataType::boolean) return truth(a);
  if (*a->magnitude <= largest_exact(type) && (is_signed_integer(type) || is_nonnegative(a))) return a;
  if (const auto value = a->integer()) return element_of(*this, Tensor::from_integers(type, {}, {&*value, 1}));
  return intern({.kind = Kind::wrapped, .operands = {a}, .type = type, .magnitude = std::exp2(bit_width(type))});
}

/// The result on integers of any size; null if there is no rule.
Term Terms::exactly(std::string_view operation, bool floats, const TermList& x) {
  const Term a = x.front();
  const Term b = x.back();
  if (operation == "Convert" || operation == "Floor" || operation == "Ceiling") return a;
  if (operation == "Add") return add(a, b);
  if (operation == "Subtract") return subtract(a, b);
  if (operation == "Multiply") return multiply(a, b);
  if (operation == "Negative") return scale(a, -1);
  if (operation == "Abs") return maximum(a, scale(a, -1));
  if (operation == "ReLU") return maximum(a, integer(0));
  if (operation == "Maximum") return maximum(a, b);
  if (operation == "Minimum") return minimum(a, b);
  if (operation == "Equal") return equal(a, b);
  if (operation == "NotEqual") return negation(equal(a, b));
  if (operation == "Less") return less(a, b);
  if (operation == "LessEqual") return at_most(a, b);
  if (operation == "Greater") return less(b, a);
  if (operation == "GreaterEqual") return at_most(b, a);

  const bool truncates = operation == "TruncatingDivide" || operation == "Mod";
  const bool divides = operation == "TruncatingDivide" || operation == "Divide";
  if (floats || !(truncates || divides || operation == "FloorMod")) return nullptr;
  if (!is_nonnegative(plus(b, -1)) || (truncates && !is_nonnegative(a))) return nullptr;
  return divides ? quotient(a, b) : remainder(a, b);
}

Term Terms::apply(const selector::Operation& operation, DataType type, DataType operand_type, const TermList& x) {
  const std::string_view name = operation.name;
  if (name == "Select") return select(truth(x[0]), x[1], x[2]);
  if (std::ranges::all_of(x, [](Term a) { return a->constant().has_value(); }))
    return on_constants(*this, operation, type, operand_type, x);
  if (name == "Convert" && type == operand_type) return x[0];
  if (name == "Convert" && type == DataType::boolean) return truth(x[0]);

  const bool bits = operand_type == DataType::boolean || std::ranges::all_of(x, &Expression::boolean);
  if (name == "LogicalNot") return negation(truth(x[0]));
  if (name == "LogicalAnd" || (name == "BitwiseAnd" && bits)) return both(truth(x[0]), truth(x[1]));
  if (name == "LogicalOr" || (name == "BitwiseOr" && bits)) return select(truth(x[0]), integer(1), truth(x[1]));
  if (name == "LogicalXor" || (name == "BitwiseXor" && bits))
    return select(truth(x[0]), negation(truth(x[1])), truth(x[1]));

  // A u64 of 2^63 or more is held as its bits.
  const auto is_number = [&](Term a) {
    return a->is_integer() && (operand_type != DataType::u64 || is_nonnegative(a));
  };
  if (std::ranges::all_of(x, is_number)) {
    const Term exact = exactly(name, is_floating(operand_type), x);
    if (exact != nullptr && !is_floating(type) &&
        (!is_floating(operand_type) || wrapped(exact, type) == exact || type == DataType::boolean))
      return wrapped(exact, type);
    if (exact != nullptr && is_floating(type) && *exact->magnitude <= largest_exact(type)) return exact;
  }
  return intern({.kind = Kind::apply,
                 .operands = x,
                 .number = static_cast<std::int64_t>(operand_type),
                 .subject = &operation,
                 .type = type,
                 .boolean = type == DataType::boolean});
}

}  // namespace nibble::graph
