#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace nibble::models {

enum class WeightFormat : std::uint8_t { int4, nf4, int8, f16, f32, mxfp4 };

/// How an export spells a mixture of experts.
enum class ExpertSpelling : std::uint8_t {
  dense,    ///< Every expert for every token, weighted by the top k of a softmax.
  gpt_oss,  ///< The same with biases, a clamped gate that alternates with up, and the softmax of the top k.
  sorted,   ///< Granite's: the rows sorted by expert, and a matrix for each slice of them.
};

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
  /// The tables are half as wide, and each half of a head is computed on its own.
  bool by_halves = false;
};

/// The layers that have the gated delta rule in place of attention.
struct DeltaNet {
  std::set<std::int64_t> layers = {};
  std::int64_t key_heads = 0, heads = 0, key_dim = 0, value_dim = 0, taps = 0;
  /// Qwen3-Next has one matrix for q, k, v and z and one for b and a, each ordered by head of keys.
  bool grouped_projections = false;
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

  ExpertSpelling expert_spelling = ExpertSpelling::dense;
  /// Of an expert that every token takes, with a gate of its own; 0 for none.
  std::int64_t shared_intermediate = 0;
  bool sinks = false;
  /// Of attention's scores; 0 for none. With one, attention is spelled out in products and a softmax.
  double soft_cap = 0;
  /// Granite's factors on the embedding and on what a block adds. The scores' is 1 / sqrt(head_dim) if it is 0.
  double embedding_factor = 1, residual_factor = 1, score_factor = 0;
  /// Gemma has GeGLU, a norm after each block too, and another rotation in the layers with a window.
  bool gelu = false, post_norms = false;
  std::optional<Rotation> window_rotation = {};

  DeltaNet delta = {};
  /// Each head's query comes with a gate for its result.
  bool gated_attention = false;
  /// Otherwise the positions count on from the KV cache's length.
  bool takes_positions = true;
};

std::vector<std::string> preset_names();

/// One of the presets, or else the model of a Hugging Face config.json, which may be named by its folder.
Architecture find_architecture(const std::string& name);

}  // namespace nibble::models
