// Inequalities between terms, by Fourier-Motzkin elimination of the youngest atom, and case analysis on top of that.
#include <algorithm>

#include "base/fail.hpp"
#include "graph/analysis/terms.hpp"

namespace nibble::graph {
namespace {

using Kind = Expression::Kind;

constexpr int most_proof_steps = 300, most_splits = 200;
constexpr std::size_t most_inequalities = 100;

Term youngest_atom(Term a) {
  Term youngest = nullptr;
  for (const Term part : monomials_of(a)) {
    const Term atom = atoms_of(part).back();
    if (youngest == nullptr || atom->id > youngest->id) youngest = atom;
  }
  return youngest;
}

/// A condition with no other inside it that is to be split on; null if there is none.
Term first_condition(Term a, unsigned only) {
  const auto is_free = [](Term term) { return term->kind != Kind::fold && term->kind != Kind::any; };
  for (const Term term : subterms(a, is_free)) {
    const bool is_joined = term->kind == Kind::sum || term->kind == Kind::product || term->kind == Kind::select;
    if (term->boolean && !is_joined && (only == 0 || term->has(only))) return term;
  }
  return nullptr;
}

}  // namespace

/// Terms that are at least 0, and whose youngest atom this is.
TermList Terms::bounds_of(Term atom) {
  TermList bounds;
  for (const Term inequality : assumed_.inequalities) {
    if (youngest_atom(inequality) == atom) bounds.push_back(inequality);
  }
  if (atom->low != nullptr) bounds.push_back(subtract(atom, atom->low));
  if (atom->high != nullptr) bounds.push_back(subtract(atom->high, atom));
  if (atom->boolean) bounds.insert(bounds.end(), {atom, subtract(integer(1), atom)});
  if (const auto divisor = atom->kind == Kind::quotient ? atom->operands[1]->integer() : std::nullopt) {
    const Term rest = add(atom->operands[0], atom, -*divisor);
    bounds.insert(bounds.end(), {rest, subtract(integer(*divisor - 1), rest)});
  }
  return bounds;
}

bool Terms::is_nonnegative(Term a) {
  int steps_left = most_proof_steps;
  try {
    return prove(a, steps_left);
  } catch (const Error&) {
    return false;
  }
}

bool Terms::prove(Term a, int& steps_left) {
  if (const auto value = a->integer()) return *value >= 0;
  if (--steps_left < 0 || --steps_left_ < 0) return false;
  const Term atom = youngest_atom(a);
  const auto [coefficient, rest] = split(a, atom);
  const int sign = prove(coefficient, steps_left) ? 1 : prove(scale(coefficient, -1), steps_left) ? -1 : 0;
  for (const Term bound : sign != 0 ? bounds_of(atom) : TermList{}) {
    const auto [slope, offset] = split(bound, atom);
    const std::int64_t times = *scale(slope, sign)->integer();
    if (times <= 0) continue;
    // `a` is an integer, so it is enough that `times` times it is above -times.
    if (prove(plus(add(scale(rest, times), multiply(coefficient, offset), -sign), times - 1), steps_left)) return true;
  }
  if (atom->kind != Kind::select) return false;
  for (const bool holds : {true, false}) {
    const Scope scope(*this);
    const Term branch = atom->operands[holds ? 1 : 2];
    if (assume(atom->operands[0], holds) && !prove(add(multiply(coefficient, branch), rest), steps_left)) return false;
  }
  return true;
}

bool Terms::assume_nonnegative(Term a) {
  if (const auto value = a->integer()) return *value >= 0;
  const Term atom = youngest_atom(a);
  const auto slope = split(a, atom).first->integer();
  TermList& known = assumed_.inequalities;
  if (!slope || known.size() >= most_inequalities || std::ranges::count(known, a) > 0) return true;
  const TermList others = bounds_of(atom);
  known.push_back(a);
  // Two opposite bounds on the atom say something about the older ones.
  return std::ranges::all_of(others, [&](Term other) {
    const std::int64_t other_slope = *split(other, atom).first->integer();
    if ((other_slope > 0) == (*slope > 0)) return true;
    const Term difference = add(scale(a, other_slope), scale(other, *slope), -1);
    return assume_nonnegative(other_slope > 0 ? difference : scale(difference, -1));
  });
}

bool Terms::assume(Term condition, bool holds) {
  if (const auto known = condition->integer()) return (*known != 0) == holds;
  if (const auto found = assumed_.conditions.find(condition); found != assumed_.conditions.end())
    return found->second == holds;
  const Term slack = condition->kind == Kind::nonnegative ? condition->operands[0] : plus(condition, -1);
  if (!assume_nonnegative(holds ? slack : subtract(integer(-1), slack))) return false;
  assumed_.conditions[condition] = holds;
  return true;
}

Term Terms::by_cases(Term a, unsigned only) {
  int splits_left = most_splits;
  return by_cases(rebuild(a), only, splits_left);
}

Term Terms::by_cases(Term a, unsigned only, int& splits_left) {
  const Term condition = first_condition(a, only);
  if (condition == nullptr || --splits_left < 0) return a;
  const auto where = [&](bool holds, Term term, bool splits) -> Term {
    const Scope scope(*this);
    if (!assume(condition, holds)) return nullptr;
    return splits ? by_cases(rebuild(term), only, splits_left) : rebuild(term);
  };
  const Term yes = where(true, a, true);
  const Term no = where(false, a, true);
  if (yes == nullptr || no == nullptr) return yes != nullptr ? yes : no != nullptr ? no : a;
  // One outcome's result may be a special case of the other's.
  if (where(true, no, false) == yes) return no;
  if (where(false, yes, false) == no) return yes;
  return select(condition, yes, no);
}

}  // namespace nibble::graph
