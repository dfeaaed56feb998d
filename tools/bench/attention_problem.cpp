#include <cmath>
#include <numeric>

#include "base/arithmetic.hpp"
#include "tools/bench/problem.hpp"
#include "tools/models/random.hpp"

namespace nibble::bench {
namespace {

using selector::Attention;
using enum Attention::Input;
using Vector = std::vector<double>;

double at(const Tensor& tensor, std::int64_t index) { return tensor.get_float(static_cast<std::size_t>(index)); }

std::int64_t offset(const Attention::Strides& s, std::int64_t batch, std::int64_t head, std::int64_t token) {
  return s.start + batch * s.batch + head * s.head + token * s.token;
}

Tensor random_cache(models::Random& random, DataType type, std::int64_t rows, std::int64_t dim, double magnitude) {
  if (type == DataType::f32) return random.tensor(type, {rows, dim}, -magnitude, magnitude);
  // The scales follow the elements, in the room of two more f16 a row.
  Tensor cache = random.tensor(type, {rows * (dim + 2)}, -2, 2);
  Tensor scales(DataType::f32, {rows}, cache.data() + 2 * rows * dim);
  for (std::size_t row = 0; row < scales.get_size(); ++row)
    scales.set_float(row, std::ldexp(1, std::ilogb(magnitude) - static_cast<int>(random.integer(0, 2))));
  return cache;
}

class Reference {
 public:
  Reference(const Attention& attention, std::vector<Tensor> in, ocl::CacheExtent extent)
      : a_(attention), g_(attention.geometry), in_(std::move(in)), extent_(extent) {}

  Vector output(std::int64_t batch, std::int64_t head, std::int64_t token) const {
    const std::int64_t kv_head = head / (a_.heads / a_.kv_heads);
    const std::int64_t position = extent_.length + token;
    const Vector query = prepared(q_input, g_.q, batch, head, token);
    std::vector<std::pair<std::int64_t, double>> scores;
    double top = -std::numeric_limits<double>::infinity();
    for (std::int64_t key = 0; key < (a_.cache_type ? extent_.length + g_.queries : g_.keys); ++key) {
      const double entry = a_.mask_type ? at(in_[mask_input], offset(g_.mask, batch, head, token) + key) : 0;
      if ((a_.causal && key > position) || (a_.window > 0 && position - key >= a_.window) ||
          (a_.mask_type == DataType::boolean && entry == 0) ||
          (a_.padding && at(in_[mask_input], batch * extent_.capacity + key) == 0)) {
        continue;
      }
      const Vector k = row(false, batch, kv_head, key);
      scores.emplace_back(key, std::inner_product(k.begin(), k.end(), query.begin(), 0.0) * g_.scale +
                                   (a_.mask_type == DataType::f32 ? entry : 0));
      top = std::max(top, scores.back().second);
    }
    double total = 0;
    for (auto& [key, score] : scores) total += score = std::exp(score - top);
    Vector result(static_cast<std::size_t>(a_.value_dim));
    for (const auto& [key, weight] : scores) {
      const Vector v = row(true, batch, kv_head, key);
      for (std::size_t d = 0; d < v.size(); ++d) result[d] += weight / total * v[d];
    }
    return result;
  }

 private:
  Vector prepared(Attention::Input input, const Attention::Strides& strides, std::int64_t batch, std::int64_t head,
                  std::int64_t token) const {
    Vector x;
    for (std::int64_t d = 0; d < (input == v_input ? a_.value_dim : a_.head_dim); ++d)
      x.push_back(at(in_[input], offset(strides, batch, head, token) + d));
    if (input == v_input) return x;
    if (const auto epsilon = input == q_input ? a_.q_epsilon : a_.k_epsilon) {
      const double root =
          std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / static_cast<double>(x.size()) + *epsilon);
      for (std::size_t d = 0; d < x.size(); ++d)
        x[d] *= in_[input == q_input ? q_gamma_input : k_gamma_input].get_float(d) / root;
    }
    Vector rotated = x;
    const auto half = static_cast<std::size_t>(a_.rotary_dim / 2);
    for (std::size_t d = 0; d < 2 * half; ++d) {
      const std::int64_t entry = offset(g_.rotation, batch, 0, token) + static_cast<std::int64_t>(d);
      rotated[d] =
          x[d] * at(in_[cosines_input], entry) + (d < half ? -x[d + half] : x[d - half]) * at(in_[sines_input], entry);
    }
    return rotated;
  }

  Vector row(bool is_value, std::int64_t batch, std::int64_t head, std::int64_t key) const {
    if (key >= extent_.length)
      return prepared(is_value ? v_input : k_input, is_value ? g_.v : g_.k, batch, head, key - extent_.length);
    const Tensor& cache = in_[is_value ? v_cache_input : k_cache_input];
    const std::int64_t dim = is_value ? a_.value_dim : a_.head_dim;
    const std::int64_t rows = a_.batch * a_.kv_heads * extent_.capacity;
    const std::int64_t index = (batch * a_.kv_heads + head) * extent_.capacity + key;
    const double scale =
        a_.cache_type == DataType::f16 ? at(Tensor(DataType::f32, {rows}, cache.data() + 2 * rows * dim), index) : 1;
    Vector x;
    for (std::int64_t d = 0; d < dim; ++d) x.push_back(at(cache, index * dim + d) * scale);
    return x;
  }

  Attention a_;
  Attention::Geometry g_;
  std::vector<Tensor> in_;
  ocl::CacheExtent extent_;
};

}  // namespace

Tensor attention_reference(const Attention& attention, const std::vector<Tensor>& in, ocl::CacheExtent extent) {
  const Reference reference(attention, in, extent);
  Vector all;
  for (std::int64_t head = 0; head < attention.heads; ++head)
    std::ranges::copy(reference.output(0, head, 0), back_inserter(all));
  return Tensor::from_floats(DataType::f32, {std::ssize(all)}, all);
}

Problem attention_problem(Attention a, std::int64_t past, double magnitude, std::uint64_t seed) {
  Attention::Geometry& g = a.geometry;
  const std::int64_t queries = g.queries;
  const std::int64_t new_keys = a.cache_type ? queries : g.keys;
  const std::int64_t keys = past + new_keys;
  const ocl::CacheExtent extent{static_cast<std::int32_t>(past), static_cast<std::int32_t>(round_up(keys + 1, 8))};
  models::Random random(seed);
  std::vector<Tensor> in(Attention::inputs);
  const auto heads = [&](Attention::Input input, std::int64_t count, std::int64_t tokens, std::int64_t dim,
                         double size) {
    in[input] = random.tensor(DataType::f32, {a.batch, count, tokens, dim}, -size, size);
    return a.cache_type ? Attention::Strides{0, tokens * count * dim, dim, count * dim}
                        : Attention::Strides{0, count * tokens * dim, tokens * dim, dim};
  };
  g.scale = static_cast<float>(1 / std::sqrt(a.head_dim));
  g.q = heads(q_input, a.heads, queries, a.head_dim, 3 / magnitude);
  g.k = heads(k_input, a.kv_heads, new_keys, a.head_dim, magnitude);
  g.v = heads(v_input, a.kv_heads, new_keys, a.value_dim, magnitude);
  g.output = {0, queries * a.heads * a.value_dim, a.value_dim, a.heads * a.value_dim};
  g.rotation = {0, queries * a.rotary_dim, 0, a.rotary_dim};
  g.mask = {0, queries * keys, 0, keys};
  g.mask_key_stride = 1;
  if (a.cache_type) {
    in[k_cache_input] =
        random_cache(random, *a.cache_type, a.batch * a.kv_heads * extent.capacity, a.head_dim, magnitude);
    in[v_cache_input] =
        random_cache(random, *a.cache_type, a.batch * a.kv_heads * extent.capacity, a.value_dim, magnitude);
  }
  if (a.padding) in[mask_input] = random.tensor(DataType::boolean, {a.batch, extent.capacity}, 0, 3);
  if (a.mask_type) in[mask_input] = random.tensor(*a.mask_type, {a.batch, queries, keys}, 0, 3);
  for (const auto input : {cosines_input, sines_input})
    in[input] = random.tensor(DataType::f32, {a.batch, queries, a.rotary_dim});
  for (const auto input : {q_gamma_input, k_gamma_input})
    in[input] = random.tensor(DataType::f32, {a.head_dim}, 0.5, 1.5);

  Problem problem{[a](const selector::Context& context) { return selector::select(a, context); },
                  in,
                  {},
                  {{DataType::f32, {a.batch, queries, a.heads, a.value_dim}}},
                  extent};
  problem.bytes = a.batch * a.kv_heads * keys * (a.head_dim + a.value_dim) * (a.cache_type == DataType::f16 ? 2 : 4);
  problem.error = [a, keys, reference = Reference(a, in, extent)](const std::vector<Tensor>& out) {
    ErrorSum sum;
    const std::int64_t tokens = a.geometry.queries;
    for (const std::int64_t row :
         sample_positions(a.batch * tokens * a.heads, std::max<std::int64_t>(4, 40000 / (keys + 1)))) {
      const Vector expected = reference.output(row / a.heads / tokens, row % a.heads, row / a.heads % tokens);
      for (std::int64_t d = 0; d < a.value_dim; ++d)
        sum.add(at(out[0], row * a.value_dim + d), expected[static_cast<std::size_t>(d)]);
    }
    return sum.value();
  };
  return problem;
}

}  // namespace nibble::bench
