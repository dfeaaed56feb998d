#include "tools/models/synthetic.hpp"

#include <cmath>
#include <utility>

#include "tools/models/delta_writer.hpp"

namespace nibble::models {
namespace {

using enum DataType;

class Writer : DeltaWriter {
 public:
  using DeltaWriter::DeltaWriter;

  std::filesystem::path write(const std::function<void(std::size_t)>& approve) {
    ids_ = ir_.parameter("input_ids", i64, "?,?");
    attention_mask_ = ir_.parameter("attention_mask", i64, "?,?");
    Port positions = a_.takes_positions ? ir_.parameter("position_ids", i64, "?,?") : Port{};
    beams_ = ir_.parameter("beam_idx", i32, "?");
    if (!a_.takes_positions) positions = counted_positions();
    const Tables tables = rotation_tables(a_.rotation, positions);
    const Tables window_tables = a_.window_rotation ? rotation_tables(*a_.window_rotation, positions) : tables;

    // Tied weights also serve as the head, whose logits should stay moderate.
    const Port table = weights_.vocabulary_matrix(a_.tied_embeddings ? 2 : std::sqrt(a_.hidden) / a_.embedding_factor);
    Port x = ir_.named(ir_.op("Gather", {table, ir_.convert(ids_, i32), index(0)}), "embed_tokens");
    x = scaled(x, a_.embedding_factor);
    const auto added = [&](Port y) {
      return ir_.op("Add", {x, scaled(a_.post_norms ? rms_norm(y, a_.hidden, 3) : y, a_.residual_factor)});
    };
    for (std::int64_t layer = 0; layer < a_.layers; ++layer) {
      prefix_ = fmt::format("layers.{}.", layer);
      const bool is_full = a_.full_attention_layers.contains(layer);
      const Port normalised = rms_norm(x, a_.hidden, 3);
      x = added(a_.delta.layers.contains(layer)
                    ? delta_net(normalised, beams_)
                    : attention(normalised, is_full ? 0 : a_.window, is_full ? tables : window_tables));
      x = added(mlp(rms_norm(x, a_.hidden, 3), layer));
    }
    prefix_.clear();
    const Port head = a_.tied_embeddings ? table : weights_.vocabulary_matrix(2);
    ir_.result(product(rms_norm(x, a_.hidden, 3), head, "lm_head"), "logits");
    if (approve) approve(ir_.constant_bytes());
    return ir_.save();
  }

 private:
  struct Tables {
    Port cosines, sines;
  };

  Port range(Port start, Port stop) { return ir_.op("Range", {start, stop, index(1)}, {{"output_type", "i64"}}); }
  Port scaled(Port x, double factor) { return factor == 1 ? x : ir_.op("Multiply", {x, ir_.scalar(factor, f32, 3)}); }

  std::int64_t rotated_width() const { return a_.rotation.width > 0 ? a_.rotation.width : a_.head_dim; }

  Port frequencies(const Rotation& rotation, Port positions) {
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

  Tables rotation_tables(const Rotation& rotation, Port positions) {
    const Port angles =
        ir_.op("MatMul", {frequencies(rotation, positions), ir_.convert(unsqueeze(positions, {1}), f32)},
               {{"transpose_a", "false"}, {"transpose_b", "false"}});
    const Port by_token = ir_.op("Transpose", {angles, list({0, 2, 1})});
    const Port doubled = rotation.by_halves ? by_token : concat({by_token, by_token}, -1);
    const auto table = [&](const std::string& function) {
      return unsqueeze(scaled(ir_.op(function, {doubled}), rotation.gain), {1});
    };
    return {table("Cos"), table("Sin")};
  }

  Port rotate_halves(Port x, const Tables& by) {
    const Port low = ir_.op("VariadicSplit", {x, index(-1), list({rotated_width() / 2, -1})}, {}, 2);
    const auto turn = [&](const std::string& sum, Port kept, Port other) {
      return ir_.op(sum, {ir_.op("Multiply", {kept, by.cosines}), ir_.op("Multiply", {other, by.sines})});
    };
    return concat({turn("Subtract", low, low.next()), turn("Add", low.next(), low)}, -1);
  }

  Port rotate_whole(Port x, const Tables& by) {
    const std::int64_t half = rotated_width() / 2;
    const Port negated = ir_.op("Multiply", {slice(x, 3, half, to_the_end), ir_.convert(ir_.scalar(-1, i32), f32)});
    return ir_.op("Add", {ir_.op("Multiply", {x, by.cosines}),
                          ir_.op("Multiply", {concat({negated, slice(x, 3, 0, half)}, -1), by.sines})});
  }

  Port rotate(Port heads, const Tables& by) {
    const std::int64_t width = rotated_width();
    const Port x = width < a_.head_dim ? slice(heads, 3, 0, width) : heads;
    const Port turned = a_.rotation.by_halves ? rotate_halves(x, by) : rotate_whole(x, by);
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

  Port cache(const std::string& variable) {
    if (caches_.contains(variable)) return caches_.at(variable);
    const Port batch = unsqueeze(size_of(ids_, 0), {0});
    const Port empty =
        ir_.op("Broadcast", {ir_.scalar(0), concat({batch, list({a_.kv_heads, 0, a_.head_dim})})}, {{"mode", "numpy"}});
    const Port read = ir_.op("ReadValue", {empty},
                             {{"variable_id", variable},
                              {"variable_type", "f32"},
                              {"variable_shape", fmt::format("?,{},?,{}", a_.kv_heads, a_.head_dim)}});
    return caches_[variable] = ir_.op("Gather", {read, beams_, index(0)});
  }

  /// From the length of the first KV cache on.
  Port counted_positions() {
    std::int64_t layer = 0;
    while (a_.delta.layers.contains(layer)) ++layer;
    const Port past = size_of(cache(fmt::format("layers.{}.key", layer)), 2);
    return unsqueeze(range(past, ir_.op("Add", {past, size_of(ids_, 1)})), {0});
  }

  /// Appends to the variable, and returns all its rows with each head repeated for its group.
  Port append(const std::string& name, Port rows, Port x, std::int64_t window) {
    const Port batch = unsqueeze(size_of(ids_, 0), {0});
    const Port past = cache(prefix_ + name);
    if (!masks_.contains(window)) masks_[window] = write_mask(past, x, window);
    const Port all = concat({past, rows}, -2);
    ir_.op("Assign", {all}, {{"variable_id", prefix_ + name}});
    if (a_.heads == a_.kv_heads) return all;
    const Port target = concat(
        {batch, list({a_.kv_heads, a_.heads / a_.kv_heads}), unsqueeze(size_of(all, 2), {0}), list({a_.head_dim})});
    return reshape(expand(unsqueeze(all, {2}), target), list({0, a_.heads, -1, a_.head_dim}), true);
  }

  Port attend(Port q, Port k, Port v, Port mask) {
    const Port factor = ir_.scalar(a_.score_factor > 0 ? a_.score_factor : 1 / std::sqrt(a_.head_dim));
    if (a_.soft_cap == 0) {
      std::vector inputs{q, k, v, mask, factor};
      if (a_.sinks) inputs.push_back(weights_.uniform(f32, {1, a_.heads, 1, 1}, -2, 4));
      return ir_.op("ScaledDotProductAttention", inputs, {{"causal", "false"}});
    }
    const Port cap = ir_.scalar(a_.soft_cap);
    const Port scores = ir_.op("Multiply", {ir_.op("MatMul", {q, k}, {{"transpose_b", "true"}}), factor});
    const Port capped = ir_.op("Multiply", {ir_.op("Tanh", {ir_.op("Divide", {scores, cap})}), cap});
    return ir_.op("MatMul", {ir_.op("SoftMax", {ir_.op("Add", {capped, mask})}, {{"axis", "-1"}}), v});
  }

  Port attention(Port x, std::int64_t window, const Tables& tables) {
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
    const std::int64_t width = a_.heads * a_.head_dim;
    Port gated;
    if (a_.gated_attention) {
      const Port both = linear(x, {2 * width}, a_.hidden, 1, a_.qkv_bias, "q_proj");
      gated = split(reshape(both, list({0, 0, -1, 2 * a_.head_dim}), true), {a_.head_dim, -1});
    }
    const Port q = rotate(
        a_.gated_attention ? swap_heads(rms_norm(gated, a_.head_dim, 4)) : project("q_proj", a_.heads, a_.qk_norm),
        tables);
    const Port k = append("key", rotate(project("k_proj", a_.kv_heads, a_.qk_norm), tables), x, window);
    const Port v = append("value", project("v_proj", a_.kv_heads, false), x, window);
    const Port heads = ir_.named(attend(q, k, v, masks_.at(window)), prefix_ + "attention");
    const auto joined = [&](Port y) { return reshape(y, list({0, 0, width}), true); };
    Port rows = joined(swap_heads(heads));
    if (a_.gated_attention) rows = ir_.op("Multiply", {rows, ir_.op("Sigmoid", {joined(gated.next())})});
    return linear(rows, {a_.hidden}, width, 0.5, a_.o_bias, "o_proj");
  }

  Port ids_, attention_mask_, beams_;
  /// By variable, reordered by the beams.
  std::map<std::string, Port> caches_;
  /// By window.
  std::map<std::int64_t, Port> masks_;
};

}  // namespace

std::filesystem::path write_synthetic(const Architecture& architecture, const std::filesystem::path& folder,
                                      std::uint64_t seed, const std::function<void(std::size_t)>& approve) {
  return Writer(architecture, folder, seed).write(approve);
}

}  // namespace nibble::models
