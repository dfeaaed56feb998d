#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace nibble::models {

enum class WeightFormat : std::uint8_t { int4, nf4, int8, f16, f32 };

/// RoPE: pair i of a head turns by its position times theta^(-2i / width) / stretch[i].
struct Rotation {
  double theta = 1e6;
  /// The elements of a head that turn; 0 for all.
  std::int64_t width = 0;
  /// Empty for none.
  std::vector<double> stretch = {};
  /// LongRoPE takes this one for a text of more than `short_length` tokens.
  std::vector<double> long_stretch = {};
  std::int64_t short_length = 0;
  /// A factor on the cosines and sines.
  double gain = 1;
};

/// A decoder-only language model, and how its weights are stored.
struct Architecture {
  std::int64_t vocabulary, hidden, intermediate, layers, heads, kv_heads, head_dim;
  /// Qwen2 has biases on q, k and v; Qwen3 normalises q and k.
  bool qkv_bias = false;
  bool qk_norm = false;
  bool tied_embeddings = false;
  /// With experts, `intermediate` is that of one.
  std::int64_t experts = 0, experts_per_token = 0;
  std::int64_t window = 0;

  /// These five mean what optimum-cli's options do. A group of -1 is a whole row.
  std::int64_t group = 128;
  bool symmetric = false;
  WeightFormat weight_format = WeightFormat::int4;
  double ratio = 1;
  bool all_layers = false;

  bool o_bias = false, mlp_bias = false;
  /// Phi-3 has one matrix for q, k and v, and one for gate and up.
  bool merged_projections = false;
  /// Whether the chosen experts' weights are scaled to add up to 1.
  bool normalised_routing = true;
  /// The layers without experts and their `intermediate`; and the layers without the window.
  std::set<std::int64_t> dense_layers = {};
  std::int64_t dense_intermediate = 0;
  std::set<std::int64_t> full_attention_layers = {};
  double epsilon = 1e-6;
  Rotation rotation = {};
};

std::vector<std::string> preset_names();

/// One of the presets, or else the model of a Hugging Face config.json, which may be named by its folder.
Architecture find_architecture(const std::string& name);

}  // namespace nibble::models
