#include "graph/passes/attention_inputs.hpp"

#include <algorithm>

#include "graph/primitives/copies.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/rms_norm.hpp"
#include "graph/primitives/sources.hpp"
#include "graph/primitives/views.hpp"

namespace nibble::graph {
namespace {

Node* concat_along(Value value, std::int64_t axis) {
  if (node_of<Concat>(value) == nullptr || value->inputs.size() != 2 || rank_of(value) != 4) return nullptr;
  return (value->as<Concat>()->axis + 4) % 4 == axis ? value.node : nullptr;
}

/// Whether nothing else reads the values between `last` and `first`.
bool is_private_path(Value last, Value first) {
  for (Value value = last; value != first; value = value->inputs[0]) {
    if (value != last && !has_one_reader(value)) return false;
  }
  return true;
}

Value negated_from(Value value) {
  if (const Node* negative = eltwise_of(value, "Negative")) return negative->inputs[0];
  for (const auto& [x, factor] : either_order(value, "Multiply")) {
    if (scalar_of(factor) == -1) return x;
  }
  return {};
}

bool same_columns(const Columns& a, const Columns& b) {
  return a.source == b.source && a.first == b.first && a.count == b.count;
}

bool is_half_rotation(Value value, Value x) {
  const Node* concat = concat_along(value, 3);
  const Columns all = columns_of(x);
  if (concat == nullptr || all.count <= 0 || all.count % 2 != 0) return false;
  const std::int64_t half = all.count / 2;
  return same_columns(columns_of(negated_from(concat->inputs[0])), {all.source, all.first + half, half}) &&
         same_columns(columns_of(concat->inputs[1]), {all.source, all.first, half});
}

/// The other factor of a product with `table`.
Value times(Value product, Value table) {
  for (const auto& [x, factor] : either_order(product, "Multiply")) {
    if (factor == table) return x;
  }
  return {};
}

/// concat(low * cosines - high * sines, high * cosines + low * sines), as gpt-oss spells it.
std::optional<RotationMatch> match_rotation_of_halves(Value rotated) {
  const Node* concat = concat_along(rotated, 3);
  const Node* first = concat != nullptr ? eltwise_of(concat->inputs[0], "Subtract") : nullptr;
  if (first == nullptr) return std::nullopt;
  for (const auto& [low, cosines] : either_order(first->inputs[0], "Multiply")) {
    for (const auto& [high, sines] : either_order(first->inputs[1], "Multiply")) {
      const Value x = columns_of(low).source;
      const std::int64_t half = width_of(low);
      if (half <= 0 || width_of(x) != 2 * half || !same_columns(columns_of(low), {x, 0, half}) ||
          !same_columns(columns_of(high), {x, half, half}))
        continue;
      for (const auto& [kept, turned] : either_order(concat->inputs[1], "Add")) {
        if (times(kept, cosines) == high && times(turned, sines) == low)
          return RotationMatch{{x}, cosines, sines, 2 * half, true};
      }
    }
  }
  return std::nullopt;
}

std::optional<RotationMatch> match_whole_rotation(Value rotated) {
  for (const auto& [kept, turned] : either_order(rotated, "Add")) {
    for (const auto& [x, cosines] : either_order(kept, "Multiply")) {
      for (const auto& [halves, sines] : either_order(turned, "Multiply")) {
        if (is_half_rotation(halves, x)) return RotationMatch{{x}, cosines, sines, width_of(x)};
      }
    }
  }
  return match_rotation_of_halves(rotated);
}

/// The same heads by token, if `by_head` is their transposition. That of a single head is spelled as a reshape.
Value by_token(Value by_head, SymbolicGraph& steps) {
  if (const Value transposed = transposed_from(by_head, {0, 2, 1, 3})) return transposed;
  const Term one = steps.terms.integer(1);
  const Term dim = steps.terms.integer(width_of(by_head));
  const bool is_one_head = node_of<ViewPrimitive>(by_head) != nullptr &&
                           steps.has_shape(by_head, {steps.batch, one, steps.tokens, dim}) &&
                           steps.has_shape(by_head->inputs[0], {steps.batch, steps.tokens, one, dim});
  return is_one_head ? by_head->inputs[0] : Value{};
}

std::optional<RotationMatch> match_any_rotation(Value rotated) {
  if (auto whole = match_whole_rotation(rotated)) return whole;
  const Node* partial = concat_along(rotated, 3);
  auto match = partial != nullptr ? match_whole_rotation(partial->inputs[0]) : std::nullopt;
  if (!match) return std::nullopt;
  const Columns turned = columns_of(match->x.value);
  const Columns rest{turned.source, match->dim, width_of(turned.source) - match->dim};
  if (turned.first != 0 || !same_columns(columns_of(partial->inputs[1]), rest)) return std::nullopt;
  match->x.value = turned.source;
  return match;
}

}  // namespace

std::optional<CacheMatch> match_cache(Value keys, std::int64_t query_heads, SymbolicGraph& steps) {
  const Node* repeat = node_of<Broadcast>(skip_views(keys));
  const Value all_rows = repeat != nullptr ? skip_views(repeat->inputs[0]) : keys;
  const Node* concat = concat_along(all_rows, 2);
  if (concat == nullptr || all_rows.type() != DataType::f32 || !is_private_path(keys, all_rows)) return std::nullopt;

  CacheMatch match{
      nullptr, nullptr, concat->inputs[0], {}, concat->inputs[1], (*concat->shape)[1], (*concat->shape)[3]};
  const Node* reorder = node_of<Gather>(match.past);
  if (reorder != nullptr) match.beams = reorder->inputs[1];
  if (reorder != nullptr && (scalar_of(reorder->inputs[2]) != 0 || reorder->as<Gather>()->batch_dims != 0 ||
                             node_of<Parameter>(match.beams) == nullptr || rank_of(match.beams) != 1)) {
    return std::nullopt;
  }
  match.read = node_of<ReadValue>(reorder != nullptr ? reorder->inputs[0] : match.past);
  if (match.read == nullptr || !has_one_reader(match.read->output()) || !has_one_reader(match.past))
    return std::nullopt;
  for (Node* reader : concat->readers()) {
    if (reader->as<Assign>() != nullptr && reader->as<Assign>()->variable == match.read->as<ReadValue>()->variable)
      match.assign = reader;
  }
  if (match.assign == nullptr || (keys != all_rows && concat->readers().size() != 2) || !match.assign->users.empty())
    return std::nullopt;

  const std::int64_t heads = match.heads;
  const std::int64_t dim = match.dim;
  if (heads <= 0 || dim <= 0 || query_heads % heads != 0) return std::nullopt;
  const auto has = [&](Value value, const Shape& middle, Term length) {
    TermList shape = steps.integers(middle);
    shape.insert(shape.begin(), steps.batch);
    shape.insert(shape.end(), {length, steps.terms.integer(dim)});
    return steps.has_shape(value, shape);
  };
  const bool starts_empty = has(match.read->input(0), {heads}, steps.terms.integer(0));
  const bool appends = has(match.new_rows, {heads}, steps.tokens) && has(all_rows, {heads}, steps.keys);
  const bool groups = repeat == nullptr
                          ? heads == query_heads || heads == 1
                          : has(repeat->inputs[0], {heads, 1}, steps.keys) && has(keys, {query_heads}, steps.keys) &&
                                has(skip_views(keys), {heads, query_heads / heads}, steps.keys);
  return starts_empty && appends && groups ? std::optional(match) : std::nullopt;
}

std::optional<RotationMatch> match_rotation(Value rotated, SymbolicGraph& steps) {
  const Value transposed = by_token(rotated, steps);
  auto match = match_any_rotation(transposed ? transposed : rotated);
  if (!match) return std::nullopt;
  match->x.by_token = bool(transposed);
  const Term one = steps.terms.integer(1);
  for (const Term sequences : {steps.batch, one}) {
    TermList table{sequences, one, steps.tokens, steps.terms.integer(match->dim / (match->half_tables ? 2 : 1))};
    if (transposed) std::swap(table[1], table[2]);
    if (steps.has_shape(match->cosines, table) && steps.has_shape(match->sines, table)) return match;
  }
  return std::nullopt;
}

std::optional<HeadsMatch> match_columns(Value split, std::int64_t count, std::int64_t dim, SymbolicGraph& steps) {
  Terms& terms = steps.terms;
  Value joined = skip_views(split);
  Columns within{joined, 0, dim};
  std::int64_t stride = dim;
  if (steps.has_shape(joined, {steps.batch, steps.tokens, terms.integer(count), terms.integer(dim)})) {
    within = columns_of(joined);
    stride = width_of(within.source);
    joined = skip_views(within.source);
  }
  if (!steps.has_shape(joined, {steps.batch, steps.tokens, terms.integer(count * stride)})) return std::nullopt;
  const Columns columns = columns_of(joined);
  return HeadsMatch{{columns.source}, columns.first + within.first, stride};
}

HeadsMatch match_heads(Heads heads, std::int64_t count, std::int64_t dim, HeadNorms norms, SymbolicGraph& steps) {
  HeadsMatch match;
  const auto skip_norm = [&](Value value) {
    if (norms == HeadNorms::none || match.gamma || node_of<RmsNorm>(value) == nullptr) return value;
    const auto is_one = [](double weight) { return weight == 1; };
    if (norms == HeadNorms::unweighted && !std::ranges::all_of(value->inputs[1]->known.to_floats(), is_one))
      return value;
    match.gamma = value->inputs[1];
    match.epsilon = value->as<RmsNorm>()->epsilon;
    return value->inputs[0];
  };
  Terms& terms = steps.terms;
  Value split = skip_norm(heads.value);
  // A single head may be reshaped straight from its columns.
  const bool is_flat = count == 1 && !heads.by_token && !by_token(split, steps) &&
                       steps.has_shape(split, {steps.batch, terms.integer(1), steps.tokens, terms.integer(dim)});
  if (!heads.by_token && !is_flat) split = skip_norm(by_token(split, steps));
  if (!is_flat && !steps.has_shape(split, {steps.batch, steps.tokens, terms.integer(count), terms.integer(dim)}))
    return {heads};
  auto columns = match_columns(split, count, dim, steps);
  if (!columns) return {heads};
  columns->gamma = match.gamma;
  columns->epsilon = match.epsilon;
  return *columns;
}

}  // namespace nibble::graph
