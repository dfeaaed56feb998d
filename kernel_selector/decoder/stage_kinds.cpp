#include "kernel_selector/decoder/stage_kinds.hpp"

#include <fmt/format.h>

#include "base/text.hpp"
#include "kernel_selector/attention/common.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t workers = 32 * decoder_warps;
/// Of one row's keys. A lane of the merge waits for an eighth of them at once.
constexpr std::int64_t most_key_splits = 40;

/// The kinds of one type of stage: for each an initialiser of its constants, and the code that goes with it.
class Kinds {
 public:
  std::size_t number_of(std::string constants, std::string code = {}) {
    const std::pair kind(std::move(constants), std::move(code));
    const auto found = std::ranges::find(all_, kind);
    if (found != all_.end()) return static_cast<std::size_t>(found - all_.begin());
    all_.push_back(kind);
    return all_.size() - 1;
  }

  std::int64_t size() const { return std::ssize(all_); }

  void define(Defines& defines, std::string_view name) const {
    std::vector<std::string> constants;
    for (const auto& kind : all_) constants.push_back(kind.first);
    if (!all_.empty()) defines.text(name, join(constants));
  }

  /// `form` takes a kind's number and its code.
  std::string each(fmt::format_string<std::size_t, std::string> form) const {
    std::string text;
    for (std::size_t i = 0; i < all_.size(); ++i)
      text += fmt::format(form, std::size_t{i}, std::string(all_[i].second));
    return text;
  }

 private:
  std::vector<std::pair<std::string, std::string>> all_;
};

/// Turns nodes into stages, and gathers what they need of the kernel.
class Collector {
 public:
  Collector(std::int64_t rows, const CutLimits& limits) : rows_(rows), limits_(limits) {}

  Stage operator()(const FullyConnected& fc) { return product(*product_of(fc)); }
  Stage operator()(const ExpertProduct& experts) { return product(*product_of(experts)); }

  Stage operator()(const Attention& attention) {
    attention_ = attention;
    const Attention::Geometry& g = attention.geometry;
    const std::size_t kind = attentions_.number_of(
        fmt::format("{{{}, {}, {}, {{{}, {}, {}}}, {{{}, {}, {}}}, {}, {}}}",
                    attention.window > 0 ? std::min<std::int64_t>(attention.window, 1 << 30) : 1 << 30,
                    attention.page_group, float_literal(g.scale), g.q.start, g.k.start, g.v.start, g.q.token, g.k.token,
                    g.v.token, g.rotation.batch, g.rotation.token));
    return {Stage::attention,
            kind,
            slots() * attention.kv_heads,
            {rows_ * attention.heads * attention.head_dim},
            attention.heads * slots() * (attention.head_dim + 8)};
  }

  Stage operator()(const RmsNorm& norm) {
    const bool before = norm.residual == RmsNorm::Residual::before;
    raise("NORM_QUADS", ceil_div(norm.width, 4 * workers));
    const std::size_t kind = norms_.number_of(
        fmt::format("{{{}, {:d}, {:d}, {}, {}}}", norm.width, before, norm.residual == RmsNorm::Residual::after,
                    float_literal(norm.epsilon), float_literal(norm.weight_offset)));
    return {Stage::norm, kind, rows_, {rows_ * norm.width, before ? rows_ * norm.width : 0}};
  }

  Stage operator()(const Eltwise& given) {
    const Eltwise eltwise = in_rows(given, rows_);
    const std::int64_t width = eltwise.shape.back();
    std::vector<std::int64_t> row_strides;
    std::vector<int> column_strides;
    for (const Shape& shape : eltwise.shapes) {
      const std::int64_t columns = shape.empty() ? 1 : shape.back();
      row_strides.push_back(element_count(shape) == columns ? 0 : columns);
      column_strides.push_back(columns == 1 ? 0 : 1);
    }
    const std::size_t kind =
        eltwises_.number_of(fmt::format("{{{}, {}, {{{}}}, {{{}}}}}", width, eltwise.shapes.size(),
                                        fmt::join(row_strides, ", "), fmt::join(column_strides, ", ")),
                            statements(eltwise));
    return {Stage::eltwise, kind, ceil_div(width, workers), {rows_ * width}};
  }

  Stage operator()(const ExpertRouting& routing) {
    raise("EXPERTS", routing.experts), raise("TOP_K", routing.top_k), raise("RENORMALISE", routing.renormalise ? 1 : 0);
    return {Stage::routing};
  }

  Stage operator()(const ExpertCombine& combine) {
    constexpr std::int64_t job_words = 256;
    raise("COMBINE_WIDTH", combine.width);
    return {Stage::combine, 0, ceil_div(rows_ * combine.width, job_words), {rows_ * combine.width}};
  }

  StageKinds finish(std::vector<Stage> stages) {
    StageKinds result{std::move(stages), {}, products_.size(), local_bytes(), round_bytes_, slack_};
    Defines& defines = result.defines;
    for (const auto& [name, value] : largest_) defines.integer(name, value);
    products_.define(defines, "MATRICES");
    defines.text("FOR_PRODUCTS(X)", products_.each("X({0}) "))
        .text("ACTIVATIONS", products_.each("kind == {} ? (float)({}) : ") + "a");
    defines.text("NF4_VALUES", code_table(DataType::nf4)).text("E2M1_VALUES", code_table(DataType::f4e2m1));
    norms_.define(defines, "NORM_KINDS");
    eltwises_.define(defines, "ELTWISE_KINDS");
    defines.text("EXPRESSIONS", eltwises_.each("case {}: {{ {}; return result; }} "));

    attentions_.define(defines, "ATTENTION_KINDS");
    attention_.window = attention_.page_group = 0;
    define_attention(defines, attention_);
    defines.flag("APPENDS", true).integer("SLOTS", slots()).integer("SPLITS", std::min(slots(), most_key_splits));
    defines.integer("TOKENS", attention_.geometry.queries).integer("ROWS", rows_);
    return result;
  }

 private:
  /// Most layers repeat the products of the first.
  Stage product(const DecoderProduct& product) {
    const auto known = std::ranges::find_if(known_, [&](const auto& entry) {
      const FullyConnected& a = entry.first.fc;
      const FullyConnected& b = product.fc;
      return a.weights == b.weights && entry.first.copies_of_row == product.copies_of_row &&
             a.prologue.norm_epsilon == b.prologue.norm_epsilon && a.epilogue.activation == b.epilogue.activation &&
             a.epilogue.gated == b.epilogue.gated && a.epilogue.clamp == b.epilogue.clamp;
    });
    return known != known_.end() ? known->second : known_.emplace_back(product, new_product(product)).second;
  }

  Stage new_product(const DecoderProduct& product) {
    const ProductCut cut = cut_product(product, limits_);
    const FullyConnected& fc = product.fc;
    raise(cut.fixed ? "MOST_DIGITS" : "MOST_TF32_VECTORS", cut.fixed ? cut.digits : cut.vectors);
    raise("MOST_PARTS", cut.parts), raise("MOST_IN_FLIGHT", cut.in_flight), raise("MOST_SPLITS", cut.splits);
    raise("MOST_ROUND_TILES", cut.round_tiles), raise("BATCH_SHEETS", ceil_div(fc.rows, 4) * cut.batch_tiles);
    round_bytes_ = std::max(round_bytes_, cut.round_bytes), slack_ = std::max(slack_, cut.slack);
    const std::string_view activation = fc.epilogue.activation != nullptr ? fc.epilogue.activation->float_code : "a";
    const std::int64_t rows = product.copies * fc.rows;
    return {Stage::product,
            products_.number_of(matrix_text(product, cut), std::string(activation)),
            cut.jobs,
            {rows * (fc.epilogue.gated ? fc.weights.n / 2 : fc.weights.n)},
            cut.splits > 1 ? 4 * cut.splits * rows * ceil_div(fc.weights.n, 2) : 0};
  }

  void raise(const std::string& name, std::int64_t value) { largest_[name] = std::max(largest_[name], value); }

  std::int64_t slots() const {
    return std::clamp(limits_.compute_units / attention_.kv_heads, rows_, rows_ * most_key_splits);
  }

  /// The kernel's Memory, and what lies beside it.
  std::int64_t local_bytes() {
    const std::int64_t product_bytes = decoder_warps * (512 * largest_["BATCH_SHEETS"] + 32);
    const std::int64_t new_row_bytes = 4 * rows_ * (attention_.head_dim + 2);
    const std::int64_t attention_bytes = walk_local_bytes(attention_, decoder_warps, true) + new_row_bytes;
    const std::int64_t row_keys_bytes = 52 * rows_ * attentions_.size();
    const std::int64_t routing_bytes = 8 * rows_ * largest_["TOP_K"];
    const std::int64_t mbarriers_and_padding = 1024;
    return std::max(product_bytes, attention_bytes) + row_keys_bytes + routing_bytes + mbarriers_and_padding;
  }

  std::int64_t rows_;
  CutLimits limits_;
  Kinds products_, attentions_, norms_, eltwises_;
  std::vector<std::pair<DecoderProduct, Stage>> known_;
  /// Any of them, since they differ only in their kinds.
  Attention attention_;
  std::map<std::string, std::int64_t> largest_{
      {"MOST_DIGITS", 1}, {"MOST_TF32_VECTORS", 1}, {"TOP_K", 1}, {"COMBINE_WIDTH", 4}};
  std::int64_t round_bytes_ = 0, slack_ = 0;
};

}  // namespace

StageKinds find_stage_kinds(const Decoder& region, const CutLimits& limits) {
  Collector collector(region.rows, limits);
  std::vector<Stage> stages;
  stages.reserve(region.body.size());
  for (const Decoder::Node& node : region.body) stages.push_back(std::visit(collector, node.params));
  return collector.finish(std::move(stages));
}

}  // namespace nibble::selector
