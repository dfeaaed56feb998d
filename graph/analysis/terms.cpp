#include "graph/analysis/terms.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "base/fail.hpp"

namespace nibble::graph {
namespace {

using Kind = Expression::Kind;

constexpr int most_depth = 100;
constexpr std::size_t most_monomials = 64, most_degree = 8;

/// a + b * c.
std::int64_t checked(std::int64_t a, std::int64_t b, std::int64_t c) {
  if (__builtin_mul_overflow(b, c, &b) || __builtin_add_overflow(a, b, &a)) fail("a coefficient is beyond 64 bits");
  return a;
}

std::int64_t floor_divide(std::int64_t a, std::int64_t b) { return a / b - (a % b < 0 ? 1 : 0); }

std::int64_t constant_of(Term a) { return a->kind == Kind::sum ? a->number : 0; }

std::int64_t factor_of(Term a, std::size_t i) { return a->kind == Kind::sum ? a->factors[i] : 1; }

bool is_older(Term a, Term b) { return a->id < b->id; }

}  // namespace

std::optional<std::int64_t> Expression::integer() const {
  return kind == Kind::sum && operands.empty() ? std::optional(number) : std::nullopt;
}

std::optional<double> Expression::constant() const {
  if (kind == Kind::real) return std::bit_cast<double>(number);
  return integer() ? std::optional(static_cast<double>(number)) : std::nullopt;
}

std::string_view Expression::operation() const {
  return kind == Kind::apply ? static_cast<const selector::Operation*>(subject)->name : std::string_view();
}

TermList subterms(Term term, bool (*enter)(Term)) {
  TermList found;
  std::set<Term> seen;
  const std::function<void(Term)> visit = [&](Term a) {
    if (!seen.insert(a).second) return;
    if (enter(a)) std::ranges::for_each(a->operands, std::cref(visit));
    found.push_back(a);
  };
  visit(term);
  return found;
}

std::size_t Terms::Identity::operator()(const Expression& a) const {
  std::size_t hash = std::hash<const void*>()(a.subject) + static_cast<std::size_t>(a.kind);
  const auto mix = [&](std::size_t value) { hash = hash * 1000003 + value; };
  mix(a.number);
  mix(a.high != nullptr ? a.high->id : 0);
  for (const Term operand : a.operands) mix(operand->id);
  for (const std::int64_t factor : a.factors) mix(factor);
  return hash;
}

bool Terms::Identity::operator()(const Expression& a, const Expression& b) const {
  const auto key = [](const Expression& e) {
    return std::tie(e.kind, e.number, e.subject, e.operands, e.factors, e.type, e.low, e.high, e.own_mentions);
  };
  return key(a) == key(b);
}

Term Terms::intern(Expression expression) {
  expression.mentions = expression.own_mentions;
  for (const Term operand : expression.operands) {
    expression.mentions |= operand->mentions;
    expression.depth = std::max(expression.depth, operand->depth + 1);
  }
  if (expression.depth > most_depth) fail("a term is too deep");
  if (expression.boolean) expression.magnitude = 1;
  expression.id = all_.size();
  const Term term = &*all_.insert(std::move(expression)).first;
  const auto assumed = assumed_.conditions.find(term);
  return assumed == assumed_.conditions.end() ? term : integer(assumed->second ? 1 : 0);
}

Term Terms::integer(std::int64_t value) {
  Term& known = integers_[value];
  if (known != nullptr) return known;
  return known = intern({.kind = Kind::sum,
                         .number = value,
                         .magnitude = std::abs(static_cast<double>(value)),
                         .boolean = value == 0 || value == 1});
}

Term Terms::constant(double value) {
  if (std::abs(value) <= 0x1p53 && value == std::floor(value)) return integer(static_cast<std::int64_t>(value));
  return intern({.kind = Kind::real, .number = std::bit_cast<std::int64_t>(value)});
}

Term Terms::variable(std::int64_t name, Term low, Term high, unsigned mentions, double magnitude) {
  if (low != nullptr && low == high) return low;
  for (const Term bound : {low, high}) magnitude = std::max(magnitude, bound != nullptr ? *bound->magnitude : 0);
  return intern({.kind = Kind::variable,
                 .number = name,
                 .low = low,
                 .high = high,
                 .own_mentions = mentions,
                 .magnitude = magnitude});
}

Term Terms::opaque(const void* subject, std::int64_t name, TermList operands, unsigned mentions) {
  return intern({.kind = Kind::opaque,
                 .operands = std::move(operands),
                 .number = name,
                 .subject = subject,
                 .own_mentions = mentions});
}

Term Terms::opaque_boolean(const void* subject, TermList operands) {
  return intern({.kind = Kind::opaque,
                 .operands = std::move(operands),
                 .subject = subject,
                 .type = DataType::boolean,
                 .boolean = true});
}

Term Terms::opaque_index(const void* subject, std::int64_t name, Term operand, Term size) {
  if (size->integer() == 1) return integer(0);
  return intern({.kind = Kind::opaque,
                 .operands = {operand},
                 .number = name,
                 .subject = subject,
                 .low = integer(0),
                 .high = plus(size, -1),
                 .own_mentions = mentions::step,
                 .magnitude = size->magnitude});
}

Term Terms::fold(const void* subject, TermList operands, unsigned mentions) {
  return intern({.kind = Kind::fold, .operands = std::move(operands), .subject = subject, .own_mentions = mentions});
}

Term Terms::any(Term condition, Term variable) {
  if (condition->integer()) return condition;
  for (const Term witness : TermList(assumed_.witnesses)) {
    if (within(witness, plus(variable->high, 1))->integer() == 1 &&
        by_cases(rebuild(condition, {{variable, witness}}))->integer() == 1) {
      return integer(1);
    }
  }
  return intern({.kind = Kind::any,
                 .operands = {condition, variable},
                 .own_mentions = variable->high->mentions,
                 .boolean = true});
}

Term Terms::lookup(const Tensor& table, Term position) {
  const bool floats = is_floating(table.get_element_type());
  if (const auto at = position->integer()) {
    if (*at < 0 || std::cmp_greater_equal(*at, table.get_size())) return integer(0);
    return floats ? constant(table.get_float(*at)) : integer(table.get_integer(*at));
  }
  return intern({.kind = Kind::lookup,
                 .operands = {position},
                 .subject = &table,
                 .magnitude = floats ? std::nullopt : std::optional(std::exp2(bit_width(table.get_element_type()))),
                 .boolean = table.get_element_type() == DataType::boolean});
}

Term Terms::add(Term a, Term b, std::int64_t factor) {
  if (!a->is_integer() || !b->is_integer()) fail("a term is no integer");
  if (b->integer() == 0 || factor == 0) return a;
  if (a->integer() == 0 && factor == 1) return b;
  if (a->integer() && b->integer()) return integer(checked(a->number, b->number, factor));
  std::map<Term, std::int64_t, decltype(&is_older)> factors(is_older);
  for (const auto& [term, times] : {std::pair{a, std::int64_t{1}}, {b, factor}}) {
    const TermList parts = monomials_of(term);
    for (std::size_t i = 0; i < parts.size(); ++i)
      factors[parts[i]] = checked(factors[parts[i]], factor_of(term, i), times);
  }
  Expression sum{.kind = Kind::sum, .number = checked(constant_of(a), constant_of(b), factor)};
  sum.magnitude = std::abs(static_cast<double>(sum.number));
  for (const auto& [part, times] : factors) {
    if (times == 0) continue;
    sum.operands.push_back(part);
    sum.factors.push_back(times);
    *sum.magnitude += std::abs(static_cast<double>(times)) * *part->magnitude;
  }
  if (sum.operands.empty()) return integer(sum.number);
  if (sum.operands.size() > most_monomials) fail("a sum is too long");
  return sum.number == 0 && sum.factors == std::vector<std::int64_t>{1} ? sum.operands[0] : intern(std::move(sum));
}

Term Terms::monomial(TermList atoms) {
  if (atoms.size() < 2) return atoms.empty() ? integer(1) : atoms[0];
  if (atoms.size() > most_degree) fail("a product is too long");
  std::ranges::sort(atoms, is_older);
  double magnitude = 1;
  for (const Term atom : atoms) magnitude *= *atom->magnitude;
  const bool boolean = std::ranges::all_of(atoms, &Expression::boolean);
  return intern({.kind = Kind::product, .operands = std::move(atoms), .magnitude = magnitude, .boolean = boolean});
}

Term Terms::multiply(Term a, Term b) {
  Term result = scale(b, constant_of(a));
  const TermList left = monomials_of(a);
  const TermList right = monomials_of(b);
  for (std::size_t i = 0; i < left.size(); ++i) {
    result = add(result, left[i], checked(0, factor_of(a, i), constant_of(b)));
    for (std::size_t j = 0; j < right.size(); ++j) {
      TermList atoms = atoms_of(left[i]);
      std::ranges::copy(atoms_of(right[j]), std::back_inserter(atoms));
      result = add(result, monomial(atoms), checked(0, factor_of(a, i), factor_of(b, j)));
    }
  }
  return result;
}

Term Terms::product(const TermList& factors) {
  Term result = integer(1);
  for (const Term factor : factors) result = multiply(result, factor);
  return result;
}

std::pair<Term, Term> Terms::split(Term a, Term atom) {
  Term coefficient = integer(0);
  Term rest = a;
  const TermList parts = monomials_of(a);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    TermList atoms = atoms_of(parts[i]);
    const auto found = std::ranges::find(atoms, atom);
    if (found == atoms.end()) continue;
    atoms.erase(found);
    coefficient = add(coefficient, monomial(atoms), factor_of(a, i));
    rest = add(rest, parts[i], checked(0, factor_of(a, i), -1));
  }
  return {coefficient, rest};
}

Term Terms::quotient(Term a, Term divisor) {
  const auto fixed = divisor->integer();
  if (fixed && *fixed < 1) fail("a divisor is not positive");
  const TermList leading =
      fixed ? TermList{} : atoms_of(divisor->kind == Kind::sum ? divisor->operands.back() : divisor);
  const std::int64_t leading_factor = fixed ? *fixed : divisor->kind == Kind::sum ? divisor->factors.back() : 1;
  const auto next_part = [&](Term rest) -> Term {
    const TermList parts = monomials_of(rest);
    for (std::size_t i = 0; i < parts.size() && leading_factor > 0; ++i) {
      const TermList atoms = atoms_of(parts[i]);
      if (factor_of(rest, i) % leading_factor != 0 || !std::ranges::includes(atoms, leading, is_older)) continue;
      TermList others;
      std::ranges::set_difference(atoms, leading, std::back_inserter(others), is_older);
      return scale(monomial(others), factor_of(rest, i) / leading_factor);
    }
    return nullptr;
  };

  // Long division. What is left needs no rounding if it is shown to lie within one multiple of the divisor.
  Term whole = integer(fixed ? floor_divide(constant_of(a), *fixed) : 0);
  Term rest = subtract(a, multiply(whole, divisor));
  for (std::size_t turn = 0; turn < most_monomials; ++turn) {
    const Term part = next_part(rest);
    if (part == nullptr) break;
    whole = add(whole, part);
    rest = subtract(rest, multiply(part, divisor));
  }
  if (rest->integer() == 0) return whole;
  for (const std::int64_t more : {0, -1, 1}) {
    const Term left = add(rest, divisor, -more);
    if (is_nonnegative(left) && is_nonnegative(plus(subtract(divisor, left), -1))) return plus(whole, more);
  }
  return add(whole, intern({.kind = Kind::quotient, .operands = {rest, divisor}, .magnitude = rest->magnitude}));
}

Term Terms::at_most(Term a, Term b) {
  const Term slack = subtract(b, a);
  if (is_nonnegative(slack)) return integer(1);
  if (is_nonnegative(subtract(integer(-1), slack))) return integer(0);
  return intern({.kind = Kind::nonnegative, .operands = {slack}, .boolean = true});
}

Term Terms::select(Term condition, Term yes, Term no) {
  if (const auto known = condition->integer()) return *known != 0 ? yes : no;
  if (yes == no) return yes;
  if (yes->integer() == 1 && no->integer() == 0) return condition;
  const bool integers = yes->is_integer() && no->is_integer();
  // As in max(1, tokens), the condition may hold only where the two are equal.
  if (const Term slack = integers && condition->kind == Kind::nonnegative ? condition->operands[0] : nullptr) {
    const auto is_same = [&](Term zero) { return zero == subtract(yes, no) || zero == subtract(no, yes); };
    if (is_same(slack) && is_nonnegative(scale(slack, -1))) return no;
    if (is_same(plus(slack, 1)) && is_nonnegative(plus(slack, 1))) return yes;
  }
  return intern({.kind = Kind::select,
                 .operands = {condition, yes, no},
                 .magnitude = integers ? std::max(yes->magnitude, no->magnitude) : std::nullopt,
                 .boolean = yes->boolean && no->boolean});
}

Term Terms::rebuild(Term a, Substitution substitution) { return rebuild(a, substitution, false); }

Term Terms::without_wrapping(Term a) {
  Substitution done;
  return rebuild(a, done, true);
}

Term Terms::rebuild(Term a, Substitution& done, bool unwrap) {
  if (const auto found = done.find(a); found != done.end()) return found->second;
  if (a->operands.empty()) return a;
  if (--steps_left_ < 0) fail("the analysis takes too long");
  const auto operand = [&](std::size_t i) { return rebuild(a->operands[i], done, unwrap); };
  const auto all = [&] {
    TermList operands;
    for (std::size_t i = 0; i < a->operands.size(); ++i) operands.push_back(operand(i));
    return operands;
  };
  const auto anew = [&] {
    switch (a->kind) {
      case Kind::sum: {
        Term sum = integer(a->number);
        for (std::size_t i = 0; i < a->operands.size(); ++i) sum = add(sum, operand(i), a->factors[i]);
        return sum;
      }
      case Kind::product: return product(all());
      case Kind::nonnegative: return at_most(integer(0), operand(0));
      case Kind::select: {
        const Term condition = truth(operand(0));
        if (const auto known = condition->integer()) return operand(*known != 0 ? 1 : 2);
        return select(condition, operand(1), operand(2));
      }
      case Kind::quotient: return quotient(operand(0), operand(1));
      case Kind::wrapped: return unwrap && bit_width(a->type) >= 32 ? operand(0) : wrapped(operand(0), a->type);
      case Kind::apply:
        return apply(*static_cast<const selector::Operation*>(a->subject), a->type, static_cast<DataType>(a->number),
                     all());
      case Kind::lookup: return lookup(*static_cast<const Tensor*>(a->subject), operand(0));
      case Kind::any: return any(operand(0), a->operands[1]);
      default: {
        Expression copy = *a;
        copy.operands = all();
        copy.depth = 0;
        return intern(std::move(copy));
      }
    }
  };
  const Term result = anew();
  return done[a] = result;
}

}  // namespace nibble::graph
