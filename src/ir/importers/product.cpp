#include <algorithm>

#include "base/text.hpp"
#include "graph/primitives/attention.hpp"
#include "graph/primitives/host_table.hpp"
#include "graph/primitives/matmul.hpp"
#include "graph/primitives/reduce.hpp"
#include "graph/primitives/restride.hpp"
#include "graph/primitives/slices.hpp"
#include "graph/primitives/views.hpp"
#include "kernel_selector/walk.hpp"
#include "src/ir/importers/families.hpp"

namespace nibble::ir {
namespace {

/// What to add to the scores [..., queries, keys], for any kind of mask and for causality.
Value additive_mask(Layer& layer, Value q, Value k, Value mask, bool causal) {
  const auto scores = [](Operands in) {
    if (std::min(in[0].rank(), in[1].rank()) < 2) fail("q and k need two axes at least");
    return Shape{in[0].shape.rbegin()[1], in[1].shape.rbegin()[1]};
  };
  const Value zero = layer.scalar_like(q, 0);
  const Value lowest = layer.scalar_like(q, -std::numeric_limits<double>::infinity());
  if (causal) {
    const HostTable hidden(DataType::boolean, Shape{dynamic, dynamic}, 2, [scores](Operands in) {
      const std::int64_t keys = scores(in)[1];
      Tensor table = new_table(DataType::boolean, scores(in));
      for (std::int64_t i = 0; std::cmp_less(i, table.get_size()); ++i) table.data<bool>()[i] = i % keys > i / keys;
      return table;
    });
    return layer.eltwise("Select", {layer.add(hidden, {q, k}), lowest, zero});
  }
  const HostTable shape(DataType::i64, Shape{2}, 2, [scores](Operands in) { return shape_table(scores(in)); });
  const Value addend = !mask                              ? zero
                       : mask.type() == DataType::boolean ? layer.eltwise("Select", {mask, zero, lowest})
                                                          : mask;
  return layer.add(Broadcast(Broadcast::Mode::bidirectional), {addend, layer.add(shape, {q, k})});
}

/// Whether the sinks are one number for each head, which the kernels take as they are.
bool has_a_sink_a_head(const Values& inputs, Value sink) {
  const auto heads_of = [](Value value) { return rank_of(value) < 3 ? dynamic : value->shape->rbegin()[2]; };
  const std::int64_t heads = heads_of(sink);
  return heads > 0 && element_count(*sink->shape) == heads && sink.type() == DataType::f32 &&
         rank_of(sink) <= rank_of(inputs[0]) && heads_of(inputs[0]) == heads &&
         (heads > 1 || (heads_of(inputs[1]) == 1 && heads_of(inputs[2]) == 1));
}

/// Any other sink is one more key, which is zero like its value, and whose score comes from the mask.
void add_sink(Layer& layer, Values& inputs, Value sink, bool causal) {
  Value& mask = inputs[Attention::mask_input];
  mask = additive_mask(layer, inputs[0], inputs[1], mask, causal);
  const auto resized = [&](Value value, std::optional<std::int64_t> columns) {
    const HostTable shape(
        DataType::i64,
        Shape{std::min(rank_of(mask), rank_of(sink)) == dynamic ? dynamic : std::max(rank_of(mask), rank_of(sink))}, 2,
        [columns](Operands in) {
          Shape both = broadcast_shapes(in[0].shape, in[1].shape);
          both.back() = columns.value_or(both.back());
          return shape_table(both);
        });
    return layer.add(Broadcast(Broadcast::Mode::numpy), {value, layer.add(shape, {mask, sink})});
  };
  mask = layer.add(Concat(-1), {resized(mask, std::nullopt), resized(sink, 1)});
  for (Value& rows : std::span(inputs).subspan(1, 2)) {
    const Value first = layer.add(Slice(), {rows, layer.list({0}), layer.list({1}), layer.list({1}), layer.list({-2})});
    rows = layer.add(Concat(-2), {rows, layer.filled_like(first, 0)});
  }
}

Values attention(Layer& layer) {
  Values inputs = layer.inputs;
  inputs.resize(5);
  inputs.insert(inputs.begin() + 3, {Value{}, Value{}});
  // A scalar in the mask's place means that there is none.
  Value& mask = inputs[Attention::mask_input];
  if (mask && mask->shape && mask->shape->empty()) mask = {};
  bool causal = layer.flag("causal", false);
  if (const Value sink = layer.inputs.size() > 5 ? layer.inputs[5] : Value{}; sink && has_a_sink_a_head(inputs, sink)) {
    inputs.resize(Attention::sinks_input);
    inputs.push_back(sink);
  } else if (sink) {
    add_sink(layer, inputs, sink, std::exchange(causal, false));
  }
  return {layer.add(Attention(causal), inputs)};
}

/// A tensor with a letter for each axis. The axes of an ellipsis get the characters from 1 on, counted from its end.
struct Term {
  Value value;
  std::string letters;
};

bool has(std::string_view letters, char letter) { return letters.find(letter) != std::string_view::npos; }

/// The letters of `from`, once each, for which `wanted` holds.
template <class Wanted>
std::string those(std::string_view from, Wanted wanted) {
  std::string letters;
  for (const char letter : from) {
    if (wanted(letter) && !has(letters, letter)) letters += letter;
  }
  return letters;
}

std::string expanded(std::string letters, std::int64_t hidden_axes) {
  const std::size_t dots = letters.find("...");
  if (dots != std::string::npos) letters.erase(dots, 3);
  if (!std::ranges::all_of(letters, [](char c) { return (c | 32) >= 'a' && (c | 32) <= 'z'; }))
    fail("its equation is not valid");
  for (char axis = 1; dots != std::string::npos && axis <= hidden_axes; ++axis) letters.insert(dots, 1, axis);
  return letters;
}

/// Orders the axes as `letters`, of which each is one of the term's, and takes the diagonal where the term repeats one.
Value arranged(Layer& layer, const Term& term, const std::string& letters) {
  return layer.add(Restride(
                       [from = term.letters, letters](Operands in) {
                         const Shape strides = selector::dense_view(in[0].shape).strides;
                         Restride::Reading reading{Shape(letters.size(), dynamic), {0, Shape(letters.size())}, {}};
                         for (std::size_t axis = 0; axis < from.size(); ++axis) {
                           const std::size_t to = letters.find(from[axis]);
                           reading.walk[to] = same_size(reading.walk[to], in[0].shape[axis], "the sizes of a diagonal");
                           reading.from.strides[to] += strides[axis];
                         }
                         reading.shape = reading.walk;
                         return reading;
                       },
                       letters.size()),
                   {term.value});
}

/// Sums over the axes that `kept` does not name.
Term summed(Layer& layer, const Term& term, const std::string& kept) {
  const std::string letters = those(term.letters, [&](char c) { return has(kept, c); });
  const std::string others = those(term.letters, [&](char c) { return !has(kept, c); });
  if (letters == term.letters) return term;
  Shape axes;
  for (std::int64_t i = 1; i <= std::ssize(others); ++i) axes.push_back(-i);
  const Value value = arranged(layer, term, letters + others);
  return {axes.empty() ? value : layer.add(Reduce(Reduction::sum, false), {value, layer.list(axes)}), letters};
}

Term multiplied(Layer& layer, Term a, Term b, const std::string& kept) {
  a = summed(layer, a, kept + b.letters);
  b = summed(layer, b, kept + a.letters);
  const std::string batch = those(a.letters, [&](char c) { return has(b.letters, c) && has(kept, c); });
  const std::string inner = those(a.letters, [&](char c) { return !has(kept, c); });
  const std::array lines{those(a.letters, [&](char c) { return !has(b.letters, c); }),
                         those(b.letters, [&](char c) { return !has(a.letters, c); })};
  const std::size_t first = batch.size();
  const std::array ends{first + lines[0].size(), first + lines[1].size()};
  const Values sides{arranged(layer, a, batch + lines[0] + inner), arranged(layer, b, batch + lines[1] + inner)};
  const auto as_matrices = [&](std::size_t side) {
    return layer.reshape(
        sides[side], std::ssize(batch) + 2, {sides[side]}, {}, [first, end = ends.at(side)](Operands in) {
          const Shape& shape = in[0].shape;
          return joined(sizes(shape, 0, first), {product(shape, first, end), product(shape, end, shape.size())});
        });
  };
  const Value matrices = layer.add(MatMul(false, true), {as_matrices(0), as_matrices(1)});
  const std::string letters = batch + lines[0] + lines[1];
  return {layer.reshape(matrices, std::ssize(letters), {sides[0], sides[1], matrices}, {},
                        [first, ends](Operands in) {
                          return joined(joined(sizes(in[2].shape, 0, first), sizes(in[0].shape, first, ends[0])),
                                        sizes(in[1].shape, first, ends[1]));
                        }),
          letters};
}

Value einsum(Layer& layer) {
  std::string equation = layer.raw_text("equation");
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  const std::string left = equation.substr(0, arrow);
  std::vector<std::string_view> given = split(left, ',');
  if (given.empty()) given.emplace_back();
  same_size(std::ssize(given), std::ssize(layer.inputs), "the terms of its equation and its inputs");
  std::vector<Term> terms;
  std::string all;
  std::int64_t hidden_axes = 0;
  for (const Value input : layer.inputs) {
    if (rank_of(input) == dynamic) fail("the ranks of its inputs must be known");
    const std::string letters(given[terms.size()]);
    const std::int64_t hidden = rank_of(input) - std::ssize(expanded(letters, 0));
    all += terms.emplace_back(Term{input, expanded(letters, hidden)}).letters;
    same_size(std::ssize(terms.back().letters), rank_of(input), "the letters of a term and the axes of its input");
    hidden_axes = std::max(hidden_axes, hidden);
  }
  std::string unrepeated = those(all, [&](char c) { return c >= 'A' && std::ranges::count(all, c) == 1; });
  std::ranges::sort(unrepeated);
  const std::string result =
      expanded(arrow == std::string::npos ? "..." + unrepeated : equation.substr(arrow + 2), hidden_axes);
  if (those(result, [&](char c) { return has(all, c); }) != result)
    fail("its equation's result repeats a letter or has a new one");

  for (; terms.size() > 1; terms.erase(terms.begin())) {
    std::string kept = result;
    for (const Term& later : std::span(terms).subspan(2)) kept += later.letters;
    terms[1] = multiplied(layer, terms[0], terms[1], kept);
  }
  return arranged(layer, summed(layer, terms[0], result), result);
}

}  // namespace

std::vector<Importer> product_importers() {
  return {
      {"MatMul", 2, 2, direct([](const Layer& layer) {
         return MatMul(layer.flag("transpose_a", false), layer.flag("transpose_b", false));
       })},
      {"ScaledDotProductAttention", 3, 6, attention},
      {"Einsum", 1, 32, single(einsum)},
  };
}

}  // namespace nibble::ir
