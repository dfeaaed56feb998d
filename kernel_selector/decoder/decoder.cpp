#include "kernel_selector/decoder/decoder.hpp"

#include "base/text.hpp"
#include "kernel_selector/attention/common.hpp"
#include "kernel_selector/fully_connected/common.hpp"

namespace nibble::selector {
namespace {

using enum Decoder::Product;

/// Attention needs nearly all of a lane's registers, and then a compute unit holds eight warps. One of them is the
/// producer, which fetches the weights for these consumers.
constexpr std::int64_t warps = 7;
constexpr std::int64_t most_splits = 40;
constexpr std::int64_t roll_words = 32;

/// An even share for each compute unit, if its pairs of outputs have an item each.
std::int64_t job_tiles(const WeightsFormat& weights, const DeviceCaps& device) {
  return std::min(ceil_div(weights.n / 16, device.compute_units), 4 * warps);
}

struct Sizes {
  std::int64_t chunks = 0, tiles = 0, slots = 0;
};

/// The ring gets what local memory the rest leaves.
Sizes sizes_of(const Decoder& decoder, const DeviceCaps& device) {
  Sizes sizes;
  for (const FullyConnected& fc : decoder.products) {
    sizes.chunks = std::max(sizes.chunks, ceil_div(fc.weights.k, 128));
    sizes.tiles = std::max(sizes.tiles, job_tiles(fc.weights, device));
  }
  const std::int64_t product_bytes =
      (256 + 1024 / decoder.products[qkv].weights.group) * sizes.chunks + 64 * warps * sizes.tiles;
  const std::int64_t new_row_bytes = 4 * (head_group(decoder.attention) + 2) * decoder.attention.head_dim;
  const std::int64_t attention_bytes = walk_local_bytes(decoder.attention, warps, true) + new_row_bytes;
  const std::int64_t left =
      device.bulk_local_memory - std::max(product_bytes, attention_bytes) - 112 * decoder.layers - 512;
  sizes.slots =
      std::min<std::int64_t>(16, left / (round_up(warps * (32 * decoder.products[qkv].weights.group + 192), 128) + 16));
  return sizes;
}

std::string product_refusal(const FullyConnected& fc, const WeightsFormat& first, const DeviceCaps& device) {
  const WeightsFormat& weights = fc.weights;
  if (std::string reason = mma_refusal(fc, device); !reason.empty()) return reason;
  if (weights.layout != Layout::mma) return fmt::format("it cannot read weights in {}", to_string(weights.layout));
  if (bit_width(weights.type) != 4 || (weights.group != 64 && weights.group != 128) ||
      weights.scale_type != DataType::f16 || weights.zero_type == DataType::f32) {
    return fmt::format("it takes 4-bit weights in groups of 64 or 128 with f16 scales, not {}", weights.key());
  }
  if (weights.type != first.type || weights.group != first.group || weights.zero_type != first.zero_type ||
      weights.zero != first.zero) {
    return fmt::format("a layer mixes {} with {}", first.key(), weights.key());
  }
  if (weights.byte_size() >= std::int64_t{1} << 31) return fmt::format("{} is too large", weights.key());
  return {};
}

/// Whether attention reads every output of the first product, which the order in the exchange rests on.
bool reads_all_of_qkv(const Decoder& decoder) {
  const Attention& a = decoder.attention;
  std::array parts{std::pair{a.geometry.q.start, a.heads}, std::pair{a.geometry.k.start, a.kv_heads},
                   std::pair{a.geometry.v.start, a.kv_heads}};
  std::ranges::sort(parts);
  std::int64_t end = 0;
  for (const auto& [start, heads] : parts) {
    if (start != end) return false;
    end += heads * a.head_dim;
  }
  return end == decoder.products[qkv].weights.n;
}

Verdict accepts(const Decoder& decoder, const DeviceCaps& device) {
  if (device.bulk_local_memory == 0 || device.max_group_size < 256)
    return refuse("the device has no bulk copies to local memory (inline PTX, compute capability 9.0)");
  if (!decoder.hindrance.empty()) return refuse("{}", decoder.hindrance);
  if (Verdict one_row = accept_one_row(decoder.products[qkv], Priority::specialised); !one_row) return one_row;
  for (const FullyConnected& fc : decoder.products) {
    if (const std::string reason = product_refusal(fc, decoder.products[qkv].weights, device); !reason.empty())
      return refuse("{}", reason);
  }
  const Attention& attention = decoder.attention;
  if (const std::string reason = mma_refusal(attention, device); !reason.empty()) return refuse("{}", reason);
  if (head_group(attention) > 16) return refuse("{} heads share their keys; it takes 16", head_group(attention));
  if (!reads_all_of_qkv(decoder)) return refuse("attention does not read each output of its product once");
  if (sizes_of(decoder, device).slots < 2) return refuse("the layer leaves too little local memory for its weights");
  return accept(Priority::specialised);
}

void define_products(Defines& defines, const Decoder& decoder, const DeviceCaps& device,
                     const std::array<std::int64_t, 4>& inputs_at, std::int64_t qkv_at) {
  const WeightsFormat& first = decoder.products[qkv].weights;
  define_codes(defines, first);
  const std::array outputs_at{qkv_at, inputs_at[gate_up], inputs_at[down], inputs_at[qkv]};
  std::vector<std::string> matrices;
  for (const Decoder::Product which : {qkv, o, gate_up, down}) {
    const WeightsFormat& w = decoder.products[which].weights;
    matrices.push_back(fmt::format("{{{}, {}, {}, {}, {}, {}, {}, {}}}", w.n / 16, w.groups(), job_tiles(w, device),
                                   w.scales_at(), w.zeros_at(), inputs_at[which], outputs_at[which],
                                   float_literal(decoder.products[which].prologue.norm_epsilon.value_or(0))));
  }
  const Sizes sizes = sizes_of(decoder, device);
  defines.text("MATRICES", join(matrices)).integer("HIDDEN", first.k);
  defines.text("ACTIVATION(a)", fmt::format("({})", decoder.products[gate_up].epilogue.activation->float_code));
  defines.integer("MOST_CHUNKS", sizes.chunks).integer("MOST_TILES", sizes.tiles).integer("SLOTS", sizes.slots);
}

void add_layers(Launch& launch, std::int64_t layers) {
  std::string list;
  for (std::size_t layer = 0; std::cmp_less(layer, layers); ++layer) {
    list += fmt::format(" X({})", layer);
    const auto add = [&](std::size_t input) {
      launch.args.push_back(Arg::input(layer * Decoder::layer_inputs + input));
    };
    for (const auto input : {FullyConnected::weights_input, FullyConnected::bias_input}) {
      for (const Decoder::Product which : {qkv, o, gate_up, down}) add(Decoder::input_of(which, input));
    }
    for (const Decoder::Product which : {qkv, gate_up}) add(Decoder::input_of(which, FullyConnected::gamma_input));
    for (const auto input :
         {Attention::q_gamma_input, Attention::k_gamma_input, Attention::k_cache_input, Attention::v_cache_input})
      add(Decoder::input_of(input));
  }
  launch.defines.integer("LAYERS", layers).text("FOR_LAYERS(X)", list);
}

Plan plan(const Decoder& decoder, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const Attention& attention = decoder.attention;
  const std::int64_t splits = std::clamp<std::int64_t>(device.compute_units / attention.kv_heads, 1, most_splits);
  std::int64_t words = roll_words;
  const auto reserve = [&](std::int64_t count) { return std::exchange(words, words + round_up(count, 32)); };
  std::array<std::int64_t, 4> inputs_at{};
  for (const Decoder::Product which : {qkv, o, gate_up, down})
    inputs_at[which] = reserve(decoder.products[which].weights.k);
  const std::int64_t qkv_at = reserve(decoder.products[qkv].weights.n);
  const std::int64_t partials_at = reserve(attention.heads * splits * (attention.head_dim + 8));
  Plan plan;
  const Arg exchange = plan.add_scratch(4 * words);

  Launch begin("decoder_begin", device, Tier::ptx, 256);
  begin.defines.integer("WORDS", words).integer("X_AT", inputs_at[qkv]);
  begin.defines.integer("HIDDEN", decoder.products[qkv].weights.k);
  begin.cover(words);
  begin.args = {Arg::input(Decoder::input_of(qkv, FullyConnected::x_input)), exchange};

  Launch launch("decoder_persistent_mma", device, Tier::ptx, 32 * (device.ptx_emulated ? warps : warps + 1));
  launch.defines.integer("WORKERS", 32 * warps);
  define_products(launch.defines, decoder, device, inputs_at, qkv_at);
  define_attention(launch.defines, attention);
  const Attention::Geometry& geometry = attention.geometry;
  launch.defines.integer("SPLITS", splits).flag("APPENDS", true).integer("PARTIALS_AT", partials_at);
  launch.defines.integer("Q_START", geometry.q.start).integer("K_START", geometry.k.start);
  launch.defines.integer("V_START", geometry.v.start).real("SCORE_SCALE", geometry.scale);
  add_layers(launch, decoder.layers);
  for (const auto input : {Attention::step_input, Attention::cosines_input, Attention::sines_input})
    launch.args.push_back(Arg::input(Decoder::input_of(input)));
  launch.args.insert(launch.args.end(), {exchange, Arg::output(0), Arg::output(1)});
  launch.groups[0] = device.compute_units;
  plan.items = {begin, launch};
  return plan;
}

Plan no_launches(const Decoder& /*decoder*/, const DeviceCaps& /*device*/, const Knobs& /*knobs*/) { return {}; }

const Kernel<Decoder> persistent{"decoder_persistent_mma", accepts, plan, nullptr, 2e-3};
const Kernel<Decoder> separate{Decoder::separate, accept_all<Priority::reference>, no_launches};

}  // namespace

KernelList<Decoder> kernels(const Decoder& /*decoder*/) {
  static constexpr std::array list{&persistent, &separate};
  return list;
}

}  // namespace nibble::selector
