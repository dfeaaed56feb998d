#include "tools/models/synthetic.hpp"

#include <cmath>
#include <limits>
#include <utility>

#include "tools/models/random_weights.hpp"

namespace nibble::models {
namespace {

using Port = IrBuilder::Port;
using enum DataType;

constexpr std::int64_t to_the_end = std::numeric_limits<std::int64_t>::max();

class Writer {
 public:
  Writer(const Architecture& architecture, const std::filesystem::path& folder, std::uint64_t seed)
      : a_(architecture), ir_(folder), weights_(ir_, architecture, seed) {}

  std::filesystem::path write(const std::function<void(std::size_t)>& approve) {
    ids_ = ir_.parameter("input_ids", i64, "?,?");
    attention_mask_ = ir_.parameter("attention_mask", i64, "?,?");
    const Port positions = ir_.parameter("position_ids", i64, "?,?");
    beams_ = ir_.parameter("beam_idx", i32, "?");
    write_rotation_tables(positions);

    // Tied weights also serve as the head, whose logits should stay moderate.
    const Port table = weights_.vocabulary_matrix(a_.tied_embeddings ? 2 : std::sqrt(a_.hidden));
    Port x = ir_.named(ir_.op("Gather", {table, ir_.convert(ids_, i32), index(0)}), "embed_tokens");
    for (std::int64_t layer = 0; layer < a_.layers; ++layer) {
      prefix_ = fmt::format("layers.{}.", layer);
      x = ir_.op("Add",
                 {x, attention(rms_norm(x, a_.hidden, 3), a_.full_attention_layers.contains(layer) ? 0 : a_.window)});
      const Port normalised = rms_norm(x, a_.hidden, 3);
      const bool dense = a_.experts == 0 || a_.dense_layers.contains(layer);
      const std::int64_t width = a_.experts > 0 ? a_.dense_intermediate : a_.intermediate;
      x = ir_.op("Add", {x, dense ? feed_forward(normalised, width, {}) : mixture(normalised)});
    }
    prefix_.clear();
    const Port head = a_.tied_embeddings ? table : weights_.vocabulary_matrix(2);
    ir_.result(product(rms_norm(x, a_.hidden, 3), head, "lm_head"), "logits");
    if (approve) approve(ir_.constant_bytes());
    return ir_.save();
  }

 private:
  Port index(std::int64_t value) { return ir_.scalar(static_cast<double>(value), i64); }
  Port list(const std::vector<std::int64_t>& values) { return ir_.integers(values); }
  Port reshape(Port x, Port shape, bool special_zero = false) {
    return ir_.op("Reshape", {x, shape}, {{"special_zero", special_zero ? "true" : "false"}});
  }
  Port concat(const std::vector<Port>& parts, int axis = 0) {
    return ir_.op("Concat", parts, {{"axis", std::to_string(axis)}});
  }
  Port unsqueeze(Port x, const std::vector<std::int64_t>& axes) { return ir_.op("Unsqueeze", {x, list(axes)}); }
  Port shape_of(Port x) { return ir_.op("ShapeOf", {x}, {{"output_type", "i64"}}); }
  Port size_of(Port x, std::int64_t axis) { return ir_.op("Gather", {shape_of(x), index(axis), index(0)}); }
  Port range(Port start, Port stop) { return ir_.op("Range", {start, stop, index(1)}, {{"output_type", "i64"}}); }
  Port expand(Port x, Port shape) { return ir_.op("Broadcast", {x, shape}, {{"mode", "bidirectional"}}); }
  Port swap_heads(Port x) { return ir_.op("Transpose", {x, list({0, 2, 1, 3})}); }
  Port reduce(const std::string& type, Port x, std::int64_t axis, bool keep) {
    return ir_.op(type, {x, list({axis})}, {{"keep_dims", keep ? "true" : "false"}});
  }
  Port product(Port x, Port weights, const std::string& name) {
    return ir_.named(ir_.op("MatMul", {x, weights}, {{"transpose_a", "false"}, {"transpose_b", "true"}}),
                     prefix_ + name);
  }
  Port slice(Port x, std::int64_t axis, std::int64_t start, std::int64_t stop) {
    return ir_.op("Slice", {x, list({start}), list({stop}), list({1}), list({axis})});
  }
  Port linear(Port x, const Shape& rows, std::int64_t k, double gain, bool bias, const std::string& name) {
    const Port y = product(x, weights_.matrix(rows, k, gain), name);
    return bias ? ir_.op("Add", {y, weights_.uniform(f32, {1, 1, rows.back()}, -0.3, 0.3)}) : y;
  }

  Port rms_norm(Port x, std::int64_t width, std::size_t rank) {
    const Port mean = reduce("ReduceMean", ir_.op("Power", {x, ir_.scalar(2, f32, rank)}), -1, true);
    const Port root = ir_.op("Sqrt", {ir_.op("Add", {mean, ir_.scalar(a_.epsilon, f32, rank)})});
    Shape shape(rank, 1);
    shape.back() = width;
    const Port normalised = ir_.op("Multiply", {x, ir_.op("Divide", {ir_.scalar(1, f32, rank), root})});
    return ir_.op("Multiply", {weights_.uniform(f32, shape, 0.7, 1.3), normalised});
  }

  std::int64_t rotated_width() const { return a_.rotation.width > 0 ? a_.rotation.width : a_.head_dim; }

  Port frequencies(Port positions) {
    const Rotation& rotation = a_.rotation;
    const std::int64_t pairs = rotated_width() / 2;
    const auto table = [&](const std::vector<double>& values) {
      return ir_.constant(Tensor::from_floats(f32, {pairs}, values));
    };
    const bool switches = !rotation.long_stretch.empty();
    std::vector<double> values(static_cast<std::size_t>(pairs));
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = std::pow(rotation.theta, (switches ? 1 : -1) * static_cast<double>(i) / static_cast<double>(pairs));
      if (!switches && !rotation.stretch.empty()) values[i] /= rotation.stretch[i];
    }
    if (!switches) return ir_.constant(Tensor::from_floats(f32, {1, pairs, 1}, values));
    const Port last = ir_.op("ReduceMax", {positions, list({0, 1})}, {{"keep_dims", "false"}});
    const Port is_long = ir_.op("Greater", {ir_.op("Add", {last, index(1)}), index(rotation.short_length)});
    const Port stretch = ir_.op("Select", {is_long, table(rotation.long_stretch), table(rotation.stretch)});
    return unsqueeze(unsqueeze(ir_.op("Power", {ir_.op("Multiply", {stretch, table(values)}), ir_.scalar(-1)}), {0}),
                     {2});
  }

  void write_rotation_tables(Port positions) {
    const Port angles = ir_.op("MatMul", {frequencies(positions), ir_.convert(unsqueeze(positions, {1}), f32)},
                               {{"transpose_a", "false"}, {"transpose_b", "false"}});
    const Port by_token = ir_.op("Transpose", {angles, list({0, 2, 1})});
    const Port doubled = concat({by_token, by_token}, -1);
    const auto table = [&](const std::string& function) {
      const Port values = ir_.op(function, {doubled});
      const double gain = a_.rotation.gain;
      return unsqueeze(gain == 1 ? values : ir_.op("Multiply", {values, ir_.scalar(gain, f32, 3)}), {1});
    };
    cosines_ = table("Cos");
    sines_ = table("Sin");
  }

  Port rotate(Port heads) {
    const std::int64_t width = rotated_width();
    const Port x = width < a_.head_dim ? slice(heads, 3, 0, width) : heads;
    const Port negated =
        ir_.op("Multiply", {slice(x, 3, width / 2, to_the_end), ir_.convert(ir_.scalar(-1, i32), f32)});
    const Port turned = ir_.op("Add", {ir_.op("Multiply", {x, cosines_}),
                                       ir_.op("Multiply", {concat({negated, slice(x, 3, 0, width / 2)}, -1), sines_})});
    return width < a_.head_dim ? concat({turned, slice(heads, 3, width, to_the_end)}, -1) : turned;
  }

  Port write_mask(Port past_keys, Port x, std::int64_t window) {
    const Port past = size_of(past_keys, 2);
    const Port total = ir_.op("Add", {past, size_of(x, 1)});
    const Port keys = unsqueeze(range(index(0), total), {0, 1, 2});
    const Port queries = unsqueeze(range(past, total), {0, 1, 3});
    Port seen = ir_.op("LessEqual", {keys, queries});
    if (window > 0)
      seen = ir_.op("BitwiseAnd", {ir_.op("Greater", {keys, ir_.op("Add", {queries, index(-window)})}), seen});
    const Port starts =
        ir_.op("Multiply", {unsqueeze(range(index(0), size_of(x, 0)), {1, 2, 3}), size_of(attention_mask_, 1)});
    const Port present = ir_.op("Gather", {reshape(ir_.convert(attention_mask_, boolean), list({-1})),
                                           ir_.op("Add", {keys, starts}), index(0)});
    return ir_.op("Select", {ir_.op("BitwiseAnd", {seen, present}), ir_.scalar(0), ir_.scalar(-65504)});
  }

  /// Appends to the variable, and returns all its rows with each head repeated for its group.
  Port append(const std::string& name, Port rows, Port x, std::int64_t window) {
    const Port batch = unsqueeze(size_of(ids_, 0), {0});
    const Port empty =
        ir_.op("Broadcast", {ir_.scalar(0), concat({batch, list({a_.kv_heads, 0, a_.head_dim})})}, {{"mode", "numpy"}});
    const Port read = ir_.op("ReadValue", {empty},
                             {{"variable_id", prefix_ + name},
                              {"variable_type", "f32"},
                              {"variable_shape", fmt::format("?,{},?,{}", a_.kv_heads, a_.head_dim)}});
    const Port past = ir_.op("Gather", {read, beams_, index(0)});
    if (!masks_.contains(window)) masks_[window] = write_mask(past, x, window);
    const Port all = concat({past, rows}, -2);
    ir_.op("Assign", {all}, {{"variable_id", prefix_ + name}});
    if (a_.heads == a_.kv_heads) return all;
    const Port target = concat(
        {batch, list({a_.kv_heads, a_.heads / a_.kv_heads}), unsqueeze(size_of(all, 2), {0}), list({a_.head_dim})});
    return reshape(expand(unsqueeze(all, {2}), target), list({0, a_.heads, -1, a_.head_dim}), true);
  }

  Port attention(Port x, std::int64_t window) {
    const Port merged = a_.merged_projections ? linear(x, {(a_.heads + 2 * a_.kv_heads) * a_.head_dim}, a_.hidden, 1,
                                                       a_.qkv_bias, "qkv_proj")
                                              : Port{};
    std::int64_t taken = 0;
    const auto project = [&](const std::string& name, std::int64_t heads, bool normalised) {
      const std::int64_t first = std::exchange(taken, taken + heads * a_.head_dim);
      Port y = a_.merged_projections ? slice(merged, 2, first, taken)
                                     : linear(x, {taken - first}, a_.hidden, 1, a_.qkv_bias, name);
      y = reshape(y, list({0, 0, heads, a_.head_dim}), true);
      return swap_heads(normalised ? rms_norm(y, a_.head_dim, 4) : y);
    };
    const Port q = rotate(project("q_proj", a_.heads, a_.qk_norm));
    const Port k = append("key", rotate(project("k_proj", a_.kv_heads, a_.qk_norm)), x, window);
    const Port v = append("value", project("v_proj", a_.kv_heads, false), x, window);
    const Port heads =
        ir_.named(ir_.op("ScaledDotProductAttention",
                         {q, k, v, masks_.at(window), ir_.scalar(1 / std::sqrt(a_.head_dim))}, {{"causal", "false"}}),
                  prefix_ + "attention");
    const std::int64_t width = a_.heads * a_.head_dim;
    return linear(reshape(swap_heads(heads), list({0, 0, width}), true), {a_.hidden}, width, 0.5, a_.o_bias, "o_proj");
  }

  Port feed_forward(Port x, std::int64_t width, const Shape& experts) {
    const auto project = [&](Port input, std::int64_t n, std::int64_t k, double gain, const std::string& name) {
      Shape rows = experts;
      rows.push_back(n);
      return linear(input, rows, k, gain, a_.mlp_bias, name);
    };
    const Port gate =
        a_.merged_projections
            ? ir_.op("VariadicSplit",
                     {project(x, 2 * width, a_.hidden, 1, "gate_up_proj"), index(-1), list({width, -1})}, {}, 2)
            : project(x, width, a_.hidden, 1, "gate_proj");
    const Port activated = ir_.op("Swish", {gate});
    const Port up = a_.merged_projections ? gate.next() : project(x, width, a_.hidden, 1, "up_proj");
    return project(ir_.op("Multiply", {activated, up}), a_.hidden, width, 0.5, "down_proj");
  }

  Port mixture(Port x) {
    const Port tokens = reshape(x, list({-1, a_.hidden}));
    const Port rows =
        feed_forward(reshape(ir_.op("Tile", {tokens, list({a_.experts, 1})}), list({a_.experts, -1, a_.hidden})),
                     a_.intermediate, {a_.experts});
    const Port scores =
        ir_.op("SoftMax", {product(tokens, weights_.matrix({a_.experts}, a_.hidden, 2), "router")}, {{"axis", "-1"}});
    const Port top = ir_.op(
        "TopK", {scores, index(a_.experts_per_token)},
        {{"axis", "-1"}, {"mode", "max"}, {"sort", "value"}, {"index_element_type", "i64"}, {"stable", "false"}}, 2);
    const Port chosen = ir_.convert(top.next(), i32);
    const Port zeros =
        ir_.op("Broadcast", {ir_.scalar(0), concat({unsqueeze(size_of(chosen, 0), {0}), list({a_.experts})})},
               {{"mode", "numpy"}});
    const Port weights = a_.normalised_routing ? ir_.op("Divide", {top, reduce("ReduceSum", top, -1, true)}) : top;
    const Port dense = ir_.op("ScatterElementsUpdate", {zeros, chosen, weights, index(1)},
                              {{"reduction", "none"}, {"use_init_val", "true"}});
    const Port weighted = ir_.op("Multiply", {rows, unsqueeze(ir_.op("Transpose", {dense, list({1, 0})}), {2})});
    return reshape(ir_.named(reduce("ReduceSum", weighted, 0, false), prefix_ + "experts"), shape_of(x));
  }

  const Architecture& a_;
  IrBuilder ir_;
  RandomWeights weights_;
  std::string prefix_;
  Port ids_, attention_mask_, beams_, cosines_, sines_;
  /// By window.
  std::map<std::int64_t, Port> masks_;
};

}  // namespace

std::filesystem::path write_synthetic(const Architecture& architecture, const std::filesystem::path& folder,
                                      std::uint64_t seed, const std::function<void(std::size_t)>& approve) {
  return Writer(architecture, folder, seed).write(approve);
}

}  // namespace nibble::models
