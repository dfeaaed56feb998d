#pragma once

#include <map>
#include <optional>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "kernel_selector/eltwise/operations.hpp"
#include "nibble/tensor.hpp"

namespace nibble::graph {

struct Expression;
/// Terms that are built alike are the same pointer. Integer terms are polynomials in a normal form.
using Term = const Expression*;
using TermList = std::vector<Term>;

/// What a term mentions anywhere inside it.
namespace mentions {
inline constexpr unsigned step = 1;          ///< Where the step starts, or how long it is.
inline constexpr unsigned past = 2;          ///< The cache's length.
inline constexpr unsigned unknown_size = 4;  ///< A size that no rule gives.
inline constexpr unsigned data = 8;          ///< An input's elements.
inline constexpr unsigned state = 16;        ///< A variable's elements.
inline constexpr unsigned text_length = 32;
}  // namespace mentions

struct Expression {
  enum class Kind : std::uint8_t {
    sum,          ///< `number` plus each operand times its factor; without operands, an integer.
    product,      ///< Of integers that are neither sums nor products.
    real,         ///< A constant that is no small integer; `number` holds its bits.
    variable,     ///< An integer.
    nonnegative,  ///< 1 if the operand is at least 0, else 0.
    select,       ///< A condition, the value where it holds, the value elsewhere.
    quotient,     ///< Rounded down.
    wrapped,      ///< An integer that may not fit `type`.
    apply,        ///< The Operation `subject`, on operands of the type `number`.
    lookup,       ///< An element of the Tensor `subject`.
    any,          ///< Whether the first operand holds for some value of the second, a variable.
    opaque,       ///< Some function of the operands, named by `subject` and `number`.
    fold,         ///< The same, where operands range over variables of their own.
  };

  Kind kind;
  TermList operands = {};
  std::int64_t number = 0;
  const void* subject = nullptr;
  DataType type = DataType::i64;
  std::vector<std::int64_t> factors = {};
  /// Bounds on a variable or an opaque integer; either may be null.
  Term low = nullptr, high = nullptr;
  /// Without those of the operands.
  unsigned own_mentions = 0;

  /// A bound on the absolute value of a term that is an integer, whatever its tensor's type; else none.
  std::optional<double> magnitude = {};
  bool boolean = false;
  unsigned mentions = 0;
  /// Above that of every term inside it.
  std::size_t id = 0;
  int depth = 0;

  bool has(unsigned any_of) const { return (mentions & any_of) != 0; }
  bool is_integer() const { return magnitude.has_value(); }
  std::optional<std::int64_t> integer() const;
  std::optional<double> constant() const;
  /// The name of an applied operation; else empty.
  std::string_view operation() const;
};

/// Every distinct term inside `term`, each after its operands, but for those inside a term that `enter` refuses.
TermList subterms(Term term, bool (*enter)(Term));

/// Makes terms, and simplifies each as far as it can prove from the variables' bounds and the present assumptions.
/// It fails on a term that grows beyond its limits.
class Terms {
 public:
  /// Once it has taken `most_steps`, it proves nothing more and fails to rebuild.
  explicit Terms(std::int64_t most_steps) : steps_left_(most_steps) {}

  Term integer(std::int64_t value);
  Term constant(double value);
  /// `magnitude` stands in for a missing upper bound when the range of a type is checked.
  Term variable(std::int64_t name, Term low, Term high, unsigned mentions = 0, double magnitude = 0);
  Term opaque(const void* subject, std::int64_t name, TermList operands, unsigned mentions = 0);
  Term opaque_boolean(const void* subject, TermList operands);
  /// An integer below `size`, and not negative.
  Term opaque_index(const void* subject, std::int64_t name, Term operand, Term size);
  Term fold(const void* subject, TermList operands, unsigned mentions = 0);
  Term any(Term condition, Term variable);
  Term lookup(const Tensor& table, Term position);

  Term add(Term a, Term b, std::int64_t factor = 1);
  Term plus(Term a, std::int64_t b) { return add(a, integer(b)); }
  Term subtract(Term a, Term b) { return add(a, b, -1); }
  Term scale(Term a, std::int64_t factor) { return add(integer(0), a, factor); }
  Term multiply(Term a, Term b);
  Term product(const TermList& factors);
  /// For a positive divisor.
  Term quotient(Term a, Term divisor);
  Term remainder(Term a, Term divisor) { return subtract(a, multiply(quotient(a, divisor), divisor)); }
  /// `a` as coefficient * atom + rest.
  std::pair<Term, Term> split(Term a, Term atom);

  Term at_most(Term a, Term b);
  Term less(Term a, Term b) { return at_most(plus(a, 1), b); }
  Term equal(Term a, Term b) { return both(at_most(a, b), at_most(b, a)); }
  Term within(Term a, Term size) { return both(at_most(integer(0), a), less(a, size)); }
  Term both(Term a, Term b) { return select(a, b, integer(0)); }
  Term negation(Term a) { return select(a, integer(0), integer(1)); }
  Term select(Term condition, Term yes, Term no);
  Term minimum(Term a, Term b) { return select(at_most(a, b), a, b); }
  Term maximum(Term a, Term b) { return select(at_most(b, a), a, b); }
  /// Whether it is not 0.
  Term truth(Term a);

  /// One step of an elementwise expression, with the rounding and the overflow of its types.
  Term apply(const selector::Operation& operation, DataType type, DataType operand_type, const TermList& x);
  Term wrapped(Term a, DataType type);

  using Substitution = std::map<Term, Term>;
  /// Builds it anew under the present assumptions, with variables replaced.
  Term rebuild(Term a, Substitution substitution = {});
  /// For a size or an index, which cannot pass 32 bits without the tensor doing so.
  Term without_wrapping(Term a);
  /// Rebuilds it for each outcome of its conditions, or of those that mention one of `only`, and joins equal results.
  Term by_cases(Term a, unsigned only = 0);

  /// False if it is not proved, which does not prove the opposite.
  bool is_nonnegative(Term a);

  /// False if the condition cannot have that outcome.
  bool assume(Term condition, bool holds = true);
  /// Offers a value at which to try the conditions of `any`.
  void add_witness(Term value) { assumed_.witnesses.push_back(value); }

 private:
  struct Assumptions {
    /// Each is at least 0.
    TermList inequalities;
    std::map<Term, bool> conditions;
    TermList witnesses;
  };

 public:
  /// Ends the assumptions that are made while it lives.
  class Scope {
   public:
    explicit Scope(Terms& terms) : terms_(terms), before_(terms.assumed_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { terms_.assumed_ = std::move(before_); }

   private:
    Terms& terms_;
    Assumptions before_;
  };

 private:
  /// Hashes and compares what an expression is built from.
  struct Identity {
    std::size_t operator()(const Expression& a) const;
    bool operator()(const Expression& a, const Expression& b) const;
  };

  Term intern(Expression expression);
  Term monomial(TermList atoms);
  Term exactly(std::string_view operation, bool floats, const TermList& x);
  Term rebuild(Term a, Substitution& done, bool unwrap);
  Term by_cases(Term a, unsigned only, int& splits_left);
  bool prove(Term a, int& steps_left);
  bool assume_nonnegative(Term a);
  TermList bounds_of(Term atom);

  std::unordered_set<Expression, Identity, Identity> all_;
  std::unordered_map<std::int64_t, Term> integers_;
  Assumptions assumed_;
  std::int64_t steps_left_;
};

/// The factors of one of a sum's operands.
inline TermList atoms_of(Term monomial) {
  return monomial->kind == Expression::Kind::product ? monomial->operands : TermList{monomial};
}

/// What a sum adds to its constant, without the factors.
inline TermList monomials_of(Term a) { return a->kind == Expression::Kind::sum ? a->operands : TermList{a}; }

}  // namespace nibble::graph
