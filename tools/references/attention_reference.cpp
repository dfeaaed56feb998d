#include "tools/references/attention_reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.hpp"
#include "nibble/generator.hpp"

namespace nibble::bench {
namespace {

using selector::Attention;
using selector::page_tokens;
using enum Attention::Input;
using Vector = AttentionReference::Vector;

std::int64_t offset(const Attention::Strides& s, std::int64_t batch, std::int64_t head, std::int64_t token) {
  return s.start + batch * s.batch + head * s.head + token * s.token;
}

/// What a row is worth once it is in the cache. That rounding would otherwise hide the faults of a kernel's arithmetic.
Vector as_stored(Vector x, DataType type) {
  const double largest = std::abs(std::ranges::max(x, {}, [](double element) { return std::abs(element); }));
  for (double& element : x) {
    if (type == DataType::f32 || element == 0) continue;
    const double step = type == DataType::u8 ? largest / 127 : std::ldexp(1.0, std::ilogb(element) - 10);
    element = std::rint(element / step) * step;
  }
  return x;
}

}  // namespace

std::int64_t AttentionReference::word(std::int64_t index) const {
  return in_[step_input].get_integer(static_cast<std::size_t>(index));
}

AttentionReference::Sequence AttentionReference::sequence_of(std::int64_t row) const {
  if (!a_.cache_type) return {row - row % a_.geometry.queries, 0, a_.geometry.keys, 0, 0};
  for (std::int64_t at = 8; at <= 8 * word(0); at += 8) {
    if (row < word(at) || row >= word(at) + word(at + 1)) continue;
    Sequence found{word(at), word(at + 3), word(at + 4), word(at + 5) + a_.page_group * word(at + 6), word(at + 7)};
    const auto where = static_cast<LookAhead>(a_.looks_ahead ? word(word(4) + at / 8 - 1) : 0);
    found.looks_ahead = where == LookAhead::everywhere || (where == LookAhead::in_windows && a_.window > 0);
    return found;
  }
  fail("row {} is in no sequence of the step", row);
}

Vector AttentionReference::prepared(Attention::Input input, std::int64_t batch, std::int64_t head,
                                    std::int64_t token) const {
  const Attention::Geometry& g = a_.geometry;
  Vector x;
  for (std::int64_t d = 0; d < (input == v_input ? a_.value_dim : a_.head_dim); ++d)
    x.push_back(at(input, offset(input == q_input ? g.q : input == k_input ? g.k : g.v, batch, head, token) + d));
  if (const auto epsilon = input == q_input ? a_.q_epsilon : input == k_input ? a_.k_epsilon : a_.v_epsilon) {
    const double root =
        std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()) + *epsilon);
    for (std::size_t d = 0; d < x.size(); ++d)
      x[d] *= (input == v_input ? 1 : in_[input == q_input ? q_gamma_input : k_gamma_input].get_float(d)) / root;
  }
  if (input == v_input) return x;
  Vector rotated = x;
  const auto half = static_cast<std::size_t>(a_.rotary_dim / 2);
  for (std::size_t d = 0; d < 2 * half; ++d) {
    const std::int64_t entry = offset(g.rotation, batch, 0, token) + static_cast<std::int64_t>(d);
    rotated[d] = x[d] * at(cosines_input, entry) + (d < half ? -x[d + half] : x[d - half]) * at(sines_input, entry);
  }
  return rotated;
}

Vector AttentionReference::key_or_value(bool is_value, const Sequence& sequence, std::int64_t head,
                                        std::int64_t key) const {
  if (key >= sequence.past) {
    const std::int64_t queries = a_.geometry.queries;
    const Vector x = prepared(is_value ? v_input : k_input, sequence.first_row / queries, head,
                              sequence.first_row % queries + key - sequence.past);
    return as_stored(x, a_.cache_type.value_or(DataType::f32));
  }
  const selector::KvFormat format{*a_.cache_type, a_.kv_heads, is_value ? a_.value_dim : a_.head_dim};
  std::byte* start = in_[is_value ? v_cache_input : k_cache_input].data() +
                     word(sequence.table_at + key / page_tokens) * format.page_bytes() + head * format.head_bytes();
  const auto slot = static_cast<std::size_t>(key % page_tokens);
  const Tensor elements(format.type, {page_tokens, format.dim}, start);
  const double scale =
      format.has_scales() ? Tensor(DataType::f32, {page_tokens}, start + format.scales_at()).get_float(slot) : 1;
  Vector x(static_cast<std::size_t>(format.dim));
  for (std::size_t d = 0; d < x.size(); ++d)
    x[d] = (elements.get_float(slot * x.size() + d) - (format.type == DataType::u8 ? 128 : 0)) * scale;
  return x;
}

Vector AttentionReference::output(std::int64_t row, std::int64_t head) const {
  const Attention::Geometry& g = a_.geometry;
  const Sequence sequence = sequence_of(row);
  const std::int64_t kv_head = head / (a_.heads / a_.kv_heads);
  const std::int64_t position = sequence.past + row - sequence.first_row;
  const Vector query = prepared(q_input, row / g.queries, head, row % g.queries);
  std::vector<std::pair<std::int64_t, double>> scores;
  double top = a_.sinks ? at(sinks_input, head) : -std::numeric_limits<double>::infinity();
  for (std::int64_t key = 0; key < sequence.keys; ++key) {
    const double entry =
        a_.mask_type ? at(mask_input, offset(g.mask, row / g.queries, head, row % g.queries) + key) : 0;
    const bool out_of_sight = (a_.causal && key > position) || (a_.window > 0 && position - key >= a_.window);
    if ((out_of_sight && !(sequence.looks_ahead && key >= sequence.past)) ||
        (a_.mask_type == DataType::boolean && entry == 0) ||
        (sequence.padding_at != 0 && (word(sequence.padding_at + key / 32) >> key % 32 & 1) != 0)) {
      continue;
    }
    const Vector k = key_or_value(false, sequence, kv_head, key);
    double score = std::inner_product(k.begin(), k.end(), query.begin(), 0.0) * g.scale;
    if (a_.soft_cap > 0) score = a_.soft_cap * std::tanh(score / a_.soft_cap);
    scores.emplace_back(key, score + (a_.mask_type == DataType::f32 ? entry : 0));
    top = std::max(top, scores.back().second);
  }
  double total = a_.sinks ? std::exp(at(sinks_input, head) - top) : 0;
  for (auto& [key, score] : scores) total += score = std::exp(score - top);
  Vector result(static_cast<std::size_t>(a_.value_dim));
  for (const auto& [key, weight] : scores) {
    const Vector v = key_or_value(true, sequence, kv_head, key);
    for (std::size_t d = 0; d < v.size(); ++d) result[d] += weight / total * v[d];
  }
  const std::int64_t first = offset(g.q, row / g.queries, head, row % g.queries);
  for (std::size_t d = 0; a_.gate_offset && d < result.size(); ++d)
    result[d] /= 1 + std::exp(-at(q_input, first + *a_.gate_offset + static_cast<std::int64_t>(d)));
  return result;
}

}  // namespace nibble::bench
