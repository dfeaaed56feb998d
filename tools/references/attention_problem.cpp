#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/arithmetic.hpp"
#include "graph/kv/host_pages.hpp"
#include "graph/kv/step.hpp"
#include "tools/models/random.hpp"
#include "tools/references/attention_reference.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {
namespace {

using selector::Attention;
using selector::page_tokens;
using enum Attention::Input;

/// A step whose sequences have their pages in no order, among pages that nobody owns.
class PagedStep {
 public:
  /// A sequence with a negative past only fills the step up. Tables and padding are the same for equal sequences.
  /// With `page_groups` it has so many whole tables, each in an order of its own, for layers that differ.
  PagedStep(const Attention& attention, std::vector<graph::Step::Sequence> sequences, std::int64_t page_groups)
      : step_{std::move(sequences)},
        tables_(step_.sequences.size()),
        group_(static_cast<std::size_t>(attention.page_group)) {
    for (const auto& sequence : step_.sequences) pages_ += ceil_div(sequence.past + sequence.rows, page_tokens);
    std::vector<graph::Page> free(static_cast<std::size_t>(pages_));
    std::iota(free.begin(), free.end(), 0);
    models::Random random(5);
    for (std::int64_t i = 1; i < pages_; ++i) std::iter_swap(free.begin() + i, free.begin() + random.integer(0, i));
    const auto bits = [&] { return static_cast<std::uint32_t>(random.integer(0, UINT32_MAX)); };
    for (std::size_t i = 0; i < tables_.size(); ++i) {
      graph::Step::Sequence& sequence = step_.sequences[i];
      if (sequence.past < 0 || sequence.rows == 0) {
        sequence.past = 0;
        continue;
      }
      const std::int64_t keys = sequence.past + sequence.rows;
      tables_[i].assign(static_cast<std::size_t>(attention.page_group + 1),
                        std::vector(static_cast<std::size_t>(ceil_div(keys, page_tokens)), graph::no_page));
      const std::int64_t unseen =
          attention.window > 0 && page_groups == 0 ? (sequence.past + 1 - attention.window) / page_tokens : 0;
      for (auto page = tables_[i].back().begin() + std::max<std::int64_t>(unseen, 0); page != tables_[i].back().end();
           free.pop_back())
        *page++ = free.back();
      if (page_groups > 0) tables_[i].assign(static_cast<std::size_t>(page_groups), std::vector(tables_[i].back()));
      for (std::size_t group = 1; std::cmp_less(group, page_groups); ++group) {
        std::vector<graph::Page>& table = tables_[i][group];
        std::rotate(table.begin(), table.begin() + static_cast<std::ptrdiff_t>(group % table.size()), table.end());
      }
      sequence.tables = tables_[i];
      // A quarter of the keys.
      for (std::int64_t word = 0; attention.padding && word < ceil_div(keys, 32); ++word)
        sequence.padding.emplace_back(bits()) &= bits();
    }
  }

  Tensor words() const {
    const std::vector<std::int32_t> words = step_.to_words();
    return Tensor::from_integers(DataType::i32, {std::ssize(words)},
                                 std::vector<std::int64_t>(words.begin(), words.end()));
  }

  /// Random rows for the past tokens, and NaN everywhere else.
  Tensor cache(const selector::KvFormat& format, models::Random& random, double magnitude) const {
    graph::HostPages cache(format, pages_);
    std::fill_n(cache.bytes().data(), cache.bytes().get_byte_size(), std::byte{0xff});
    for (const graph::Step::Sequence& sequence : step_.sequences) {
      for (std::int64_t row = 0; row < sequence.past * format.heads; ++row) {
        const std::int64_t key = row / format.heads;
        const graph::Page page = sequence.tables[group_][static_cast<std::size_t>(key / page_tokens)];
        if (page == graph::no_page) continue;
        const double size = std::ldexp(magnitude, static_cast<int>(random.integer(-1, 1)));
        cache.set(row % format.heads, page * page_tokens + key % page_tokens,
                  random.tensor(DataType::f32, {format.dim}, -size, size).data<float>());
      }
    }
    return cache.bytes();
  }

 private:
  graph::Step step_;
  std::vector<std::vector<std::vector<graph::Page>>> tables_;
  std::size_t group_;
  std::int64_t pages_ = 2;
};

Problem problem_of(Attention& a, const std::vector<graph::Step::Sequence>& sequences, double magnitude,
                   std::uint64_t seed, std::int64_t page_groups = 0) {
  Attention::Geometry& g = a.geometry;
  const std::int64_t queries = g.queries;
  const std::int64_t new_keys = a.cache_type ? queries : g.keys;
  const std::int64_t longest = std::ranges::max(sequences, {}, &graph::Step::Sequence::past).past + new_keys;
  models::Random random(seed);
  std::vector<Tensor> in(Attention::inputs);
  const auto heads = [&](Attention::Input input, std::int64_t count, std::int64_t tokens, std::int64_t dim,
                         double size) {
    in[input] = random.tensor(DataType::f32, {a.batch, count, tokens, dim}, -size, size);
    return a.cache_type ? Attention::Strides{0, tokens * count * dim, dim, count * dim}
                        : Attention::Strides{0, count * tokens * dim, tokens * dim, dim};
  };
  g.scale = static_cast<float>(1 / std::sqrt(a.head_dim));
  g.q = heads(q_input, a.heads, queries, a.head_dim + a.gate_offset.value_or(0), 3 / magnitude);
  g.k = heads(k_input, a.kv_heads, new_keys, a.head_dim, magnitude);
  g.v = heads(v_input, a.kv_heads, new_keys, a.value_dim, magnitude);
  g.output = {0, queries * a.heads * a.value_dim, a.value_dim, a.heads * a.value_dim};
  g.rotation = {0, queries * a.rotary_dim, 0, a.rotary_dim};
  g.mask = {0, queries * longest, 0, longest};
  g.mask_key_stride = 1;
  if (a.cache_type) {
    const PagedStep step(a, sequences, page_groups);
    in[step_input] = step.words();
    in[k_cache_input] = step.cache({*a.cache_type, a.kv_heads, a.head_dim}, random, magnitude);
    in[v_cache_input] = step.cache({*a.cache_type, a.kv_heads, a.value_dim}, random, magnitude);
  }
  if (a.mask_type) in[mask_input] = random.tensor(*a.mask_type, {a.batch, queries, longest}, 0, 3);
  for (const auto input : {cosines_input, sines_input})
    in[input] = random.tensor(DataType::f32, {a.batch, queries, a.rotary_dim});
  for (const auto input : {q_gamma_input, k_gamma_input})
    in[input] = random.tensor(DataType::f32, {a.head_dim}, 0.5, 1.5);
  // From one that changes nothing to one that outweighs hundreds of keys.
  if (a.sinks) in[sinks_input] = random.tensor(DataType::f32, {a.heads}, -2, 8);

  Problem problem{[a](const selector::Context& context) { return selector::select(a, context); },
                  in,
                  {},
                  {{DataType::f32, {a.batch, queries, a.heads, a.value_dim}}}};
  for (const graph::Step::Sequence& sequence : sequences) {
    const std::int64_t keys = a.cache_type ? sequence.past + sequence.rows : new_keys;
    problem.bytes +=
        a.kv_heads * keys * (a.head_dim + a.value_dim) * bit_width(a.cache_type.value_or(DataType::f32)) / 8;
  }
  problem.error = [a, longest, reference = AttentionReference(a, in)](const std::vector<Tensor>& out) {
    ErrorSum sum;
    for (const std::int64_t row :
         sample_positions(a.batch * a.geometry.queries * a.heads, std::max<std::int64_t>(4, 40000 / (longest + 1)))) {
      auto next = static_cast<std::size_t>(row * a.value_dim);
      for (const double expected : reference.output(row / a.heads, row % a.heads))
        sum.add(out[0].get_float(next++), expected);
    }
    return sum.value();
  };
  return problem;
}

}  // namespace

Tensor attention_reference(const Attention& attention, const std::vector<Tensor>& in) {
  const AttentionReference reference(attention, in);
  std::vector<double> all;
  const std::int64_t rows = attention.batch * attention.geometry.queries;
  for (std::int64_t i = 0; i < rows * attention.heads; ++i)
    std::ranges::copy(reference.output(i / attention.heads, i % attention.heads), back_inserter(all));
  return Tensor::from_floats(DataType::f32, {rows, std::ssize(all) / rows}, all);
}

std::vector<Tensor> step_inputs(Attention& attention, const std::vector<std::pair<int, std::int64_t>>& given,
                                std::uint64_t seed) {
  constexpr std::int64_t page_groups = 2;
  std::vector<graph::Step::Sequence> sequences;
  attention.batch = 1, attention.geometry.queries = 0;
  for (const auto& [rows, past] : given) {
    sequences.insert(sequences.begin(), {attention.geometry.queries, rows, past});
    attention.geometry.queries += rows;
  }
  return problem_of(attention, sequences, 1, seed, page_groups).inputs;
}

Problem attention_problem(Attention attention, std::int64_t past, double magnitude, std::uint64_t seed) {
  std::vector<graph::Step::Sequence> sequences;
  const std::int64_t queries = attention.geometry.queries;
  for (std::int64_t i = 0; i < attention.batch; ++i) sequences.push_back({i * queries, queries, past});
  return problem_of(attention, sequences, magnitude, seed);
}

Problem ragged_attention_problem(Attention attention, const std::vector<std::pair<int, std::int64_t>>& given) {
  std::vector<graph::Step::Sequence> sequences;
  for (int prompts = 0; const auto& [rows, past] : given) {
    sequences.push_back({0, rows, past});
    if (attention.looks_ahead && rows > 1) sequences.back().look_ahead = static_cast<LookAhead>(++prompts % 3);
  }
  attention.decoding = std::ranges::count(sequences, 1, &graph::Step::Sequence::rows) + 1;
  const bool has_prompts = attention.decoding <= std::ssize(sequences);
  sequences.insert(sequences.begin() + attention.decoding - 1, {0, has_prompts ? 0 : 1, -1});
  if (has_prompts) sequences.push_back({0, 3, -1});
  attention.prompts = has_prompts ? std::ssize(sequences) - attention.decoding + 2 : 0;
  // The rows lie in the opposite order of the list.
  attention.batch = 1, attention.geometry.queries = 0;
  for (auto sequence = sequences.rbegin(); sequence != sequences.rend(); ++sequence) {
    sequence->first_row = sequence->rows > 0 ? attention.geometry.queries : 0;
    attention.geometry.queries += static_cast<std::int32_t>(sequence->rows);
  }
  return problem_of(attention, sequences, 1, 13);
}

}  // namespace nibble::bench
