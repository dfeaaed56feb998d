#include "graph/passes/attention_inputs.hpp"

#include "graph/primitives/copies.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/rms_norm.hpp"
#include "graph/primitives/sources.hpp"

namespace nibble::graph {
namespace {

Node* concat_along(Value value, std::int64_t axis) {
  if (node_of<Concat>(value) == nullptr || value->inputs.size() != 2 || rank_of(value) != 4) return nullptr;
  return (value->as<Concat>()->axis + 4) % 4 == axis ? value.node : nullptr;
}

/// Whether nothing else reads the values from `last` up to, but without, `first`.
bool is_private_path(Value last, Value first) {
  for (; last != first; last = last->inputs[0]) {
    if (!has_one_reader(last)) return false;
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

std::optional<RotationMatch> match_whole_rotation(Value rotated) {
  for (const auto& [kept, turned] : either_order(rotated, "Add")) {
    for (const auto& [x, cosines] : either_order(kept, "Multiply")) {
      for (const auto& [halves, sines] : either_order(turned, "Multiply")) {
        if (is_half_rotation(halves, x)) return RotationMatch{x, cosines, sines, width_of(x)};
      }
    }
  }
  return std::nullopt;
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
  if (match.assign == nullptr || concat->readers().size() != 2 || !match.assign->users.empty()) return std::nullopt;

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
  const Node* partial = concat_along(rotated, 3);
  auto match = match_whole_rotation(partial != nullptr ? partial->inputs[0] : rotated);
  if (!match) return std::nullopt;
  if (partial != nullptr) {
    const Columns turned = columns_of(match->x);
    const Columns rest{turned.source, match->dim, width_of(turned.source) - match->dim};
    if (turned.first != 0 || !same_columns(columns_of(partial->inputs[1]), rest)) return std::nullopt;
    match->x = turned.source;
  }
  for (const Term sequences : {steps.batch, steps.terms.integer(1)}) {
    const TermList table{sequences, steps.terms.integer(1), steps.tokens, steps.terms.integer(match->dim)};
    if (steps.has_shape(match->cosines, table) && steps.has_shape(match->sines, table)) return match;
  }
  return std::nullopt;
}

HeadsMatch match_heads(Value heads, std::int64_t count, std::int64_t dim, bool takes_norm, SymbolicGraph& steps) {
  HeadsMatch match;
  const auto skip_norm = [&](Value value) {
    if (!takes_norm || match.gamma || node_of<RmsNorm>(value) == nullptr) return value;
    match.gamma = value->inputs[1];
    match.epsilon = value->as<RmsNorm>()->epsilon;
    return value->inputs[0];
  };
  const Value split = skip_norm(transposed_from(skip_norm(heads), {0, 2, 1, 3}));
  const Value joined = skip_views(split);
  Terms& terms = steps.terms;
  if (!steps.has_shape(split, {steps.batch, steps.tokens, terms.integer(count), terms.integer(dim)}) ||
      !steps.has_shape(joined, {steps.batch, steps.tokens, terms.integer(count * dim)})) {
    return {heads};
  }
  const Columns columns = columns_of(joined);
  match.source = columns.source;
  match.first = columns.first;
  return match;
}

}  // namespace nibble::graph
