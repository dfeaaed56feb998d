// Layers that search through their data, which the host does.
#include <algorithm>
#include <compare>
#include <numeric>

#include "base/elements.hpp"
#include "graph/primitives/gather.hpp"
#include "graph/primitives/host_table.hpp"
#include "graph/primitives/views.hpp"
#include "kernel_selector/walk.hpp"
#include "src/ir/importers/families.hpp"

namespace nibble::ir {
namespace {

HostTable non_zero(const Layer& layer) {
  const DataType type = layer.index_type("output_type", DataType::i64);
  const std::int64_t rank = rank_of(layer.inputs[0]);
  HostTable indices{type, Shape{rank == 0 ? 1 : rank, dynamic}, 0, [type](Operands in) {
                      const Shape shape = in[0].shape.empty() ? Shape{1} : in[0].shape;
                      Shape found;
                      for (std::size_t i = 0; i < in[0].value.get_size(); ++i) {
                        if (in[0].value.get_float(i) != 0) found.push_back(static_cast<std::int64_t>(i));
                      }
                      Tensor table(type, {std::ssize(shape), std::ssize(found)});
                      const Shape strides = selector::dense_view(shape).strides;
                      for (std::size_t i = 0; i < table.get_size(); ++i)
                        table.set_integer(
                            i, found[i % found.size()] / strides[i / found.size()] % shape[i / found.size()]);
                      return table;
                    }};
  indices.lists_non_zeros = true;
  return indices;
}

/// The different slices of a tensor along an axis.
struct Distinct {
  /// For each of them, where it first occurs and how often; and for each slice, which of them it is.
  Shape firsts, inverse, counts;

  Distinct(const Operand& data, std::size_t axis, bool sorted) : inverse(static_cast<std::size_t>(data.shape[axis])) {
    const auto inner = static_cast<std::size_t>(product(data.shape, axis + 1, data.shape.size()));
    const std::size_t length = inverse.empty() ? 0 : data.value.get_size() / inverse.size();
    std::vector<long double> slices(data.value.get_size());
    for (std::size_t i = 0; i < slices.size(); ++i)
      slices[i / inner % inverse.size() * length + i / inner / inverse.size() * inner + i % inner] =
          exact_element(data.value, i);
    const auto before = [&](std::size_t a, std::size_t b) {
      const long double* first = slices.data() + a * length;
      const long double* second = slices.data() + b * length;
      return std::lexicographical_compare_three_way(first, first + length, second, second + length, std::weak_order) <
             0;
    };
    std::vector<std::size_t> order(inverse.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, before);

    std::vector<std::span<const std::size_t>> groups;
    for (auto first = order.cbegin(); first != order.cend(); first += std::ssize(groups.back()))
      groups.emplace_back(first,
                          std::find_if(first, order.cend(), [&](std::size_t other) { return before(*first, other); }));
    if (!sorted) std::ranges::sort(groups, {}, [](const auto& group) { return group[0]; });
    for (const auto& group : groups) {
      for (const std::size_t place : group) inverse[place] = std::ssize(firsts);
      firsts.push_back(static_cast<std::int64_t>(group[0]));
      counts.push_back(std::ssize(group));
    }
  }
};

Values unique(Layer& layer) {
  const bool is_flat = layer.inputs.size() == 1;
  const Value data = is_flat ? layer.add(Reshape(false), {layer.inputs[0], layer.list({-1})}) : layer.inputs[0];
  const Value axis = is_flat ? layer.list({0}) : layer.inputs[1];
  const auto table = [&, sorted = layer.flag("sorted", true)](Shape Distinct::*part, const char* attribute) {
    const DataType type = layer.index_type(attribute, DataType::i64);
    return layer.add(HostTable(type, Shape{dynamic}, 0,
                               [=](Operands in) {
                                 const std::size_t along =
                                     normalise_axis(single_integer(in[1], "the axis"), in[0].rank());
                                 check_table({in[0].shape[along]});
                                 const Shape found = Distinct(in[0], along, sorted).*part;
                                 return Tensor::from_integers(type, {std::ssize(found)}, found);
                               }),
                     {data, axis});
  };
  const Value firsts = table(&Distinct::firsts, "index_element_type");
  return {layer.add(Gather(), {data, firsts, axis}), firsts, table(&Distinct::inverse, "index_element_type"),
          table(&Distinct::counts, "count_element_type")};
}

/// Follows each beam back through its parents. Inputs: the tokens and their parents [steps, batch, beams], each
/// sequence's length, and the end token, which fills what lies behind an end.
HostTable gather_tree(const Layer& layer) {
  return {
      layer.inputs[0].type(), layer.inputs[0]->shape, 0, [](Operands in) {
        const Shape& shape = in[0].shape;
        if (shape.size() != 3 || in[1].shape != shape || in[2].shape != Shape{shape[1]} || in[3].value.get_size() != 1)
          fail("its inputs do not fit tokens of shape {}", to_string(shape));
        const long double end = exact_element(in[3].value, 0);
        Tensor tokens = new_table(in[0].type, shape);
        for (std::int64_t line = 0; tokens.get_size() > 0 && line < shape[1] * shape[2]; ++line) {
          const std::int64_t sequence = line / shape[2];
          const auto at = [&](std::int64_t step, std::int64_t beam) {
            if (beam < 0 || beam >= shape[2]) fail("a token's parent is beam {} of {}", beam, shape[2]);
            return static_cast<std::size_t>((step * shape[1] + sequence) * shape[2] + beam);
          };
          const std::int64_t own = line % shape[2];
          const std::int64_t length =
              std::clamp<std::int64_t>(in[2].value.get_integer(static_cast<std::size_t>(sequence)), 0, shape[0]);
          for (std::int64_t step = length, beam = own; step-- > 0; beam = in[1].value.get_integer(at(step, beam)))
            convert_element(in[0].value, at(step, beam), tokens, at(step, own));
          for (std::int64_t step = 0; step < shape[0]; ++step) {
            if (step >= length || (step > 0 && exact_element(tokens, at(step - 1, own)) == end))
              convert_element(in[3].value, 0, tokens, at(step, own));
          }
        }
        return tokens;
      }};
}

}  // namespace

std::vector<Importer> search_importers() {
  return {
      {"NonZero", 1, 1, direct(non_zero)},
      {"Unique", 1, 2, unique},
      {"GatherTree", 4, 4, direct(gather_tree)},
  };
}

}  // namespace nibble::ir
