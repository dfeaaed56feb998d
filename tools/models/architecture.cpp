#include "tools/models/architecture.hpp"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <numbers>

#include "base/fail.hpp"
#include "base/files.hpp"
#include "base/text.hpp"

namespace nibble::models {
namespace {

using Json = nlohmann::json;

/// A name, and members of a config.json.
struct Entry {
  std::string_view name, members;
};

/// The families, with what transformers takes where a config is silent.
constexpr Entry families[] = {
    {"llama", R"("vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32)"},
    {"mistral", R"("vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
      "num_key_value_heads": 8, "sliding_window": 4096)"},
    {"mixtral", R"("vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
      "num_key_value_heads": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "rms_norm_eps": 1e-5,
      "rope_theta": 1e6)"},
    {"phi3", R"("vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32,
      "rms_norm_eps": 1e-5)"},
    {"qwen2", R"("vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
      "sliding_window": 4096)"},
    {"qwen3", R"("vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016, "num_hidden_layers": 32,
      "head_dim": 128, "sliding_window": 4096)"},
    {"qwen3_5", R"("vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 32,
      "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25)"},
    {"qwen3_next", R"("vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48,
      "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
      "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
      "shared_expert_intermediate_size": 512, "norm_topk_prob": true)"},
    {"qwen3_moe", R"("vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24,
      "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
      "sliding_window": 4096)"},
    {"qwen2_moe", R"("vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24,
      "num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4,
      "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632, "sliding_window": 4096)"},
    {"gpt_oss", R"("vocab_size": 201088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36,
      "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 128,
      "num_experts_per_tok": 4, "sliding_window": 128, "sliding_window_pattern": 2, "rms_norm_eps": 1e-5,
      "rope_theta": 1.5e5)"},
    {"granitemoe", R"("vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32,
      "num_local_experts": 8, "num_experts_per_tok": 2, "attention_multiplier": 1)"},
    {"gemma3", R"("vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
      "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
      "sliding_window": 4096, "sliding_window_pattern": 6, "tie_word_embeddings": true, "rope_theta": 1e6)"}};

/// Model types whose text decoder is that of a family.
constexpr std::pair<std::string_view, std::string_view> relatives[] = {{"ministral", "mistral"},
                                                                       {"qwen2_vl", "qwen2"},
                                                                       {"qwen2_5_vl", "qwen2"},
                                                                       {"qwen3_vl", "qwen3"},
                                                                       {"qwen3_vl_moe", "qwen3_moe"}};

constexpr Entry presets[] = {
    {"gpt-oss-20b", R"("model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, "rope_scaling": {
      "rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096})"},
    {"llama-3-8b", R"("model_type": "llama", "vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8,
      "rms_norm_eps": 1e-5, "rope_theta": 5e5)"},
    {"llama-3.2-1b", R"("model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
      "num_hidden_layers": 16, "num_key_value_heads": 8, "tie_word_embeddings": true, "rms_norm_eps": 1e-5,
      "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1,
      "high_freq_factor": 4, "original_max_position_embeddings": 8192})"},
    {"mistral-7b", R"("model_type": "mistral", "vocab_size": 32768, "sliding_window": null, "rms_norm_eps": 1e-5,
      "rope_theta": 1e6)"},
    {"mixtral-8x7b", R"("model_type": "mixtral")"},
    {"phi-3-mini", R"("model_type": "phi3", "sliding_window": 2047)"},
    {"qwen2-7b", R"("model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944,
      "num_hidden_layers": 28, "num_attention_heads": 28, "num_key_value_heads": 4, "rope_theta": 1e6)"},
    {"qwen3-4b", R"("model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36,
      "num_key_value_heads": 8, "tie_word_embeddings": true, "rope_theta": 1e6)"},
    {"qwen3-32b", R"("model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64,
      "num_attention_heads": 64, "num_key_value_heads": 8, "rope_theta": 1e6)"},
    {"qwen3-30b-a3b", R"("model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": true,
      "rope_theta": 1e6)"},
    {"qwen3.5-9b", R"("model_type": "qwen3_5", "rope_theta": 1e7)"},
    {"qwen3-next-80b-a3b", R"("model_type": "qwen3_next", "rope_theta": 1e7)"},
    {"qwen3-next-tiny", R"("model_type": "qwen3_next", "vocab_size": 1000, "hidden_size": 256,
      "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_hidden_layers": 3,
      "full_attention_interval": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "num_experts": 8,
      "num_experts_per_tok": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32,
      "linear_value_head_dim": 64)"},
    {"qwen2-tiny", R"("model_type": "qwen2", "vocab_size": 1000, "hidden_size": 256, "intermediate_size": 384,
      "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "rope_theta": 1e6)"},
    {"qwen3-moe-tiny", R"("model_type": "qwen3_moe", "vocab_size": 1000, "hidden_size": 256,
      "moe_intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
      "num_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": true, "rope_theta": 1e6)"}};

constexpr std::int64_t most_layers = 1 << 10, most_heads = 1 << 10, most_experts = 1 << 12, most_taps = 16;
constexpr std::int64_t widest_head = 1 << 10, widest_hidden = 1 << 16, widest_intermediate = 1 << 18;
constexpr std::int64_t largest_vocabulary = 1 << 22, longest_text = (std::int64_t{1} << 31) - 1;

Json members_of(const Entry& entry) { return Json::parse(fmt::format("{{{}}}", entry.members)); }

std::vector<std::string> names_of(std::span<const Entry> entries) {
  std::vector<std::string> names;
  for (const Entry& entry : entries) names.emplace_back(entry.name);
  return names;
}

[[noreturn]] void refuse(const std::string& key, const Json& value, std::string_view expected) {
  fail("'{}' must be {}, not {:.60}", key, expected, value.dump(-1, ' ', true));
}

/// A JSON object, in which a null counts as absent.
class Fields {
 public:
  explicit Fields(Json object) : object_(std::move(object)) {}

  bool has(const std::string& key) const { return object_.contains(key) && !object_[key].is_null(); }

  std::int64_t size(const std::string& key, std::int64_t most, std::int64_t least = 1) const {
    const Json& value = at(key);
    if (!value.is_number() || !(value.get<double>() >= least && value.get<double>() <= most) ||
        value.get<double>() != std::floor(value.get<double>()))
      refuse(key, value, fmt::format("a whole number from {} to {}", least, most));
    return value.get<std::int64_t>();
  }
  std::int64_t size_or(std::int64_t absent, const std::string& key, std::int64_t most, std::int64_t least = 1) const {
    return has(key) ? size(key, most, least) : absent;
  }
  double positive(const std::string& key) const { return checked_positive(key, at(key)); }
  double positive_or(double absent, const std::string& key) const { return has(key) ? positive(key) : absent; }
  std::vector<double> positives(const std::string& key, std::int64_t count) const {
    std::vector<double> values;
    for (const Json& value : list(key)) values.push_back(checked_positive(key, value));
    if (std::ssize(values) != count) fail("'{}' must have {} entries, not {}", key, count, values.size());
    return values;
  }
  bool flag(const std::string& key) const { return of_kind(key, false, "true or false"); }
  std::string text(const std::string& key, const std::string& absent = "") const {
    return of_kind(key, absent, "a string");
  }
  Json list(const std::string& key) const { return of_kind(key, Json::array(), "a list"); }
  Json object(const std::string& key) const { return of_kind(key, Json::object(), "an object"); }

 private:
  const Json& at(const std::string& key) const {
    if (!has(key)) fail("'{}' is missing", key);
    return object_[key];
  }
  Json of_kind(const std::string& key, const Json& absent, std::string_view kind) const {
    if (has(key) && at(key).type() != absent.type()) refuse(key, at(key), kind);
    return has(key) ? at(key) : absent;
  }
  static double checked_positive(const std::string& key, const Json& value) {
    if (!value.is_number() || !(value.get<double>() >= 1e-20 && value.get<double>() <= 1e20))
      refuse(key, value, "a number from 1e-20 to 1e20");
    return value.get<double>();
  }

  Json object_;
};

/// The stretch of each pair, given the share of its frequency that `factor` leaves alone.
std::vector<double> blended(const Rotation& rotation, double factor, const std::function<double(double)>& kept_of) {
  std::vector<double> stretch;
  for (std::int64_t i = 0; i < rotation.width / 2; ++i) {
    const double kept = std::clamp(kept_of(static_cast<double>(i)), 0.0, 1.0);
    stretch.push_back(1 / (kept + (1 - kept) / factor));
  }
  return stretch;
}

Rotation read_rotation(const Fields& config, std::int64_t head_dim) {
  // transformers 5 keeps in `rope_parameters` what 4 spreads over `rope_scaling` and the config itself.
  const Fields rope(config.object(config.has("rope_scaling") ? "rope_scaling" : "rope_parameters"));
  const auto setting = [&](double absent, const std::string& key) {
    return rope.positive_or(config.positive_or(absent, key), key);
  };
  const double share = setting(1, "partial_rotary_factor");
  Rotation rotation{setting(1e4, "rope_theta"),
                    static_cast<std::int64_t>(std::min(share, 2.0) * static_cast<double>(head_dim))};
  if (rotation.theta <= 1) refuse("rope_theta", rotation.theta, "above 1");
  if (rotation.width < 2 || rotation.width > head_dim || rotation.width % 2 != 0)
    fail("RoPE turns pairs, so it cannot turn {} of a head's {} elements", rotation.width, head_dim);

  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  // Dynamic scaling starts beyond the trained length, and for text M-RoPE's three positions are equal.
  if (type == "default" || type == "dynamic" || type == "mrope") return rotation;
  const auto width = static_cast<double>(rotation.width);
  const double longest = config.positive_or(4096, "max_position_embeddings");
  const double trained = setting(longest, "original_max_position_embeddings");
  if (trained < 2 || trained > longest_text) refuse("original_max_position_embeddings", trained, "a text's length");
  const double turns = trained / (2 * std::numbers::pi);
  if (type == "linear") {
    rotation.stretch = blended(rotation, rope.positive("factor"), [](double) { return 0; });
  } else if (type == "llama3") {
    const double low = rope.positive("low_freq_factor");
    const double span = std::max(rope.positive("high_freq_factor") - low, 1e-9);
    rotation.stretch = blended(rotation, rope.positive("factor"), [&](double i) {
      return (turns * std::pow(rotation.theta, -2 * i / width) - low) / span;
    });
  } else if (type == "yarn") {
    const double factor = rope.positive_or(longest / trained, "factor");
    const auto pair_with = [&](double count) { return width * std::log(turns / count) / std::log(rotation.theta) / 2; };
    const double first = std::max(std::floor(pair_with(rope.positive_or(32, "beta_fast"))), 0.0);
    const double last = std::min(std::ceil(pair_with(rope.positive_or(1, "beta_slow"))), width - 1);
    rotation.stretch =
        blended(rotation, factor, [&](double i) { return 1 - (i - first) / std::max(last - first, 1e-3); });
    rotation.gain = rope.positive_or(1 + 0.1 * std::log(std::max(factor, 1.0)), "attention_factor");
  } else if (type == "longrope" || type == "su") {
    const double factor = std::max(rope.positive_or(longest / trained, "factor"), 1.0);
    rotation.stretch = rope.positives("short_factor", rotation.width / 2);
    rotation.long_stretch = rope.positives("long_factor", rotation.width / 2);
    rotation.short_length = static_cast<std::int64_t>(trained);
    rotation.gain = rope.positive_or(std::sqrt(1 + std::log(factor) / std::log(trained)), "attention_factor");
  } else {
    refuse("rope_type", type, "default, linear, dynamic, llama3, yarn, longrope or mrope");
  }
  return rotation;
}

void read_window(Architecture& a, const Fields& config, std::string_view family) {
  const bool qwen = family.starts_with("qwen");
  if (family == "llama" || family == "granitemoe" || (qwen && !config.flag("use_sliding_window"))) return;
  a.window = config.size_or(0, "sliding_window", longest_text, 0);
  const Json types = config.list("layer_types");
  if (!types.empty() && std::ssize(types) < a.layers)
    fail("'layer_types' has {} entries for {} layers", types.size(), a.layers);
  const std::int64_t first = qwen && a.experts == 0 ? config.size_or(28, "max_window_layers", longest_text, 0) : 0;
  const std::int64_t period = config.size_or(most_layers + 1, "sliding_window_pattern", most_layers);
  for (std::int64_t layer = 0; layer < a.layers; ++layer) {
    const bool is_full = layer < first || (layer + 1) % period == 0;
    const Json type = types.empty() ? Json(is_full ? "full_attention" : "sliding_attention") : types[layer];
    if (type != "full_attention" && type != "sliding_attention")
      refuse("layer_types", type, "full_attention or sliding_attention");
    if (type == "full_attention") a.full_attention_layers.insert(layer);
  }
}

void read_experts(Architecture& a, const Fields& config, std::string_view family) {
  if (family != "mixtral" && family != "gpt_oss" && family != "qwen3_next" && !family.ends_with("moe")) return;
  a.experts = config.size(config.has("num_local_experts") ? "num_local_experts" : "num_experts", most_experts);
  a.experts_per_token = config.size("num_experts_per_tok", a.experts);
  if (family == "gpt_oss") a.expert_spelling = ExpertSpelling::gpt_oss;
  if (family == "granitemoe") a.expert_spelling = ExpertSpelling::sorted;
  if (!family.starts_with("qwen")) return;
  if (family == "qwen2_moe" || family == "qwen3_next")
    a.shared_intermediate = config.size("shared_expert_intermediate_size", widest_intermediate);
  a.dense_intermediate = std::exchange(a.intermediate, config.size("moe_intermediate_size", widest_intermediate));
  a.normalised_routing = config.flag("norm_topk_prob");
  const std::int64_t step = config.size_or(1, "decoder_sparse_step", most_layers);
  const Json dense = config.list("mlp_only_layers");
  for (std::int64_t layer = 0; layer < a.layers; ++layer) {
    if ((layer + 1) % step != 0 || std::find(dense.begin(), dense.end(), layer) != dense.end())
      a.dense_layers.insert(layer);
  }
}

/// Gemma 3 has one rotation for the layers with a window and one for the others.
void read_gemma(Architecture& a, Json all) {
  a.gelu = a.post_norms = a.qk_norm = true;
  const Fields config(all);
  a.embedding_factor = std::sqrt(a.hidden);
  a.score_factor = 1 / std::sqrt(config.positive("query_pre_attn_scalar"));
  const Fields by_type(config.object("rope_parameters"));
  if (by_type.has("full_attention")) all["rope_parameters"] = by_type.object("full_attention");
  a.rotation = read_rotation(Fields(all), a.head_dim);
  const Json local{{"rope_theta", config.positive_or(1e4, "rope_local_base_freq")},
                   {"rope_parameters", by_type.object("sliding_attention")}};
  a.window_rotation = read_rotation(Fields(local), a.head_dim);
}

void read_granite(Architecture& a, const Fields& config) {
  a.embedding_factor = config.positive_or(1, "embedding_multiplier");
  a.residual_factor = config.positive_or(1, "residual_multiplier");
  a.score_factor = config.positive("attention_multiplier");
}

void read_delta_net(Architecture& a, const Fields& config, std::string_view family) {
  a.gated_attention = true;
  a.takes_positions = family != "qwen3_next";
  DeltaNet& d = a.delta;
  d.grouped_projections = family == "qwen3_next";
  d.key_heads = config.size_or(16, "linear_num_key_heads", most_heads);
  d.heads = config.size_or(32, "linear_num_value_heads", most_heads);
  if (d.heads % d.key_heads != 0)
    fail("'linear_num_value_heads', {}, is no multiple of 'linear_num_key_heads', {}", d.heads, d.key_heads);
  d.key_dim = config.size_or(128, "linear_key_head_dim", widest_head);
  d.value_dim = config.size_or(128, "linear_value_head_dim", widest_head);
  d.taps = config.size_or(4, "linear_conv_kernel_dim", most_taps);
  const Json types = config.list("layer_types");
  if (!types.empty() && std::ssize(types) < a.layers)
    fail("'layer_types' has {} entries for {} layers", types.size(), a.layers);
  const std::int64_t period = config.size_or(4, "full_attention_interval", most_layers);
  for (std::int64_t layer = 0; layer < a.layers; ++layer) {
    const Json type =
        types.empty() ? Json((layer + 1) % period == 0 ? "full_attention" : "linear_attention") : types[layer];
    if (type != "full_attention" && type != "linear_attention")
      refuse("layer_types", type, "full_attention or linear_attention");
    if (type == "linear_attention") d.layers.insert(layer);
  }
}

const Entry& find_family(const Fields& config) {
  const std::string type = config.text("model_type");
  std::string_view name = type;
  if (name.ends_with("_text")) name.remove_suffix(5);
  for (const auto& [relative, family] : relatives) {
    if (name == relative) name = family;
  }
  const Entry* family = std::ranges::find(families, name, &Entry::name);
  if (type.empty()) fail("'model_type' is missing");
  if (family == std::end(families)) refuse("model_type", type, "one of " + join(names_of(families)));
  return *family;
}

/// transformers leaves the defaults out of a nested config only, so in any other a missing size is a mistake.
Architecture read_config(const Json& given, bool needs_sizes) {
  if (const Fields outer(given); outer.has("text_config")) {
    Json inner = outer.object("text_config");
    for (const char* key : {"model_type", "tie_word_embeddings"}) {
      if (outer.has(key) && !Fields(inner).has(key)) inner[key] = given[key];
    }
    return read_config(inner, false);
  }
  const Entry& family = find_family(Fields(given));
  Json all = members_of(family);
  all.emplace("num_attention_heads", 32);
  for (const char* key : {"vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"}) {
    if (needs_sizes) all.erase(key);
  }
  if (needs_sizes) all.erase(all.contains("moe_intermediate_size") ? "moe_intermediate_size" : "intermediate_size");
  all.update(given);
  const Fields config(all);
  if (const std::string activation = config.text("hidden_act", "silu"); activation != "silu" && activation != "swish")
    refuse("hidden_act", activation, "silu");

  Architecture a{};
  a.vocabulary = config.size("vocab_size", largest_vocabulary);
  a.hidden = config.size("hidden_size", widest_hidden);
  a.intermediate = config.size("intermediate_size", widest_intermediate);
  a.layers = config.size("num_hidden_layers", most_layers);
  a.heads = config.size("num_attention_heads", most_heads);
  a.kv_heads = config.size_or(a.heads, "num_key_value_heads", most_heads);
  if (a.heads % a.kv_heads != 0)
    fail("'num_attention_heads', {}, is no multiple of 'num_key_value_heads', {}", a.heads, a.kv_heads);
  a.head_dim = config.size_or(a.hidden / a.heads, "head_dim", widest_head);
  if (a.head_dim < 2 || a.head_dim > widest_head)
    fail("a head must have 2 to {} elements, not {}", widest_head, a.head_dim);
  a.qk_norm = family.name.starts_with("qwen3");
  a.sinks = family.name == "gpt_oss";
  a.o_bias = a.sinks || ((a.qk_norm || family.name == "llama") && config.flag("attention_bias"));
  a.qkv_bias = a.o_bias || family.name.starts_with("qwen2");
  a.mlp_bias = family.name == "llama" && config.flag("mlp_bias");
  a.merged_projections = family.name == "phi3";
  a.tied_embeddings = config.flag("tie_word_embeddings");
  a.epsilon = config.positive_or(1e-6, "rms_norm_eps");
  a.rotation = read_rotation(config, a.head_dim);
  a.rotation.by_halves = family.name == "gpt_oss";
  if (family.name == "gemma3") read_gemma(a, all);
  if (family.name == "qwen3_5" || family.name == "qwen3_next") read_delta_net(a, config, family.name);
  if (family.name == "granitemoe") read_granite(a, config);
  if (a.rotation.width == a.head_dim) a.rotation.width = 0;
  // The exporter's own preset for it has these too, since 128 does not divide its width.
  if (family.name == "gpt_oss") a.group = 32;
  read_experts(a, config, family.name);
  read_window(a, config, family.name);
  return a;
}

Json parse_config(std::string_view text) {
  constexpr std::size_t most_bytes = 1 << 20;
  constexpr int deepest = 32;
  if (text.size() > most_bytes) fail("it has {} bytes, and a config.json may have {}", text.size(), most_bytes);
  try {
    Json config = Json::parse(text, [&](int depth, Json::parse_event_t /*event*/, const Json& /*parsed*/) {
      if (depth > deepest) fail("it nests deeper than {} levels", deepest);
      return true;
    });
    if (!config.is_object()) fail("it is not a JSON object");
    return config;
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail("it is not JSON in UTF-8: {:.200}", printable(std::string(message.substr(message.find(' ') + 1))));
  }
}

}  // namespace

std::vector<std::string> preset_names() { return names_of(presets); }

Architecture find_architecture(const std::string& name) {
  if (const Entry* preset = std::ranges::find(presets, lower_case(name), &Entry::name); preset != std::end(presets))
    return read_config(members_of(*preset), false);
  std::filesystem::path path = name;
  std::error_code ignored;
  if (!exists(path, ignored))
    fail("there is no synthetic model '{}'; give a config.json, its folder, or one of {}", name, join(preset_names()));
  if (is_directory(path, ignored)) path /= "config.json";
  const MappedFile file(path);
  try {
    return read_config(parse_config(file.bytes()), true);
  } catch (const Error& error) {
    fail("cannot build a model from {}: {}", path.string(), error.what());
  }
}

}  // namespace nibble::models
