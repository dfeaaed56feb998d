#include "kernel_selector/decoder/stage_refusal.hpp"

#include "kernel_selector/attention/common.hpp"
#include "kernel_selector/decoder/product_cut.hpp"

namespace nibble::selector {
namespace {

using Link = Decoder::Link;

/// A lane keeps ten vectors of a row that is normalised.
constexpr std::int64_t widest_norm = 32 * decoder_warps * 40;

/// Without what a kind of attention may have of its own.
Attention shared_part(Attention attention) {
  const std::int32_t queries = std::exchange(attention.geometry, {}).queries;
  attention.geometry.queries = queries;
  attention.window = attention.page_group = 0;
  return attention;
}

/// Looks at the nodes in their order.
class Checker {
 public:
  Checker(const Decoder& region, const DeviceCaps& device) : region_(region), device_(device) {}

  std::string refusal_of(std::size_t index) {
    index_ = index;
    const Decoder::Node& node = region_.body[index];
    for (std::size_t i = 0; i < node.inputs.size(); ++i) {
      const bool routed = node.inputs[i].from == Link::From::node &&
                          std::holds_alternative<ExpertRouting>(region_.body[node.inputs[i].index].params);
      const bool takes_routing =
          std::holds_alternative<ExpertProduct>(node.params)
              ? i == FullyConnected::experts_input
              : std::holds_alternative<ExpertCombine>(node.params) && i == ExpertCombine::weights_input;
      if (routed && !takes_routing) return "it reads a routing, which only products by expert and their combine can";
    }
    return std::visit(*this, node.params);
  }

  std::string operator()(const FullyConnected& fc) const {
    if (fc.rows != region_.rows) return other_rows(fc.rows);
    return of_product(fc);
  }

  std::string operator()(const ExpertProduct& product) const {
    if (product.routed == 0 || !is_routed(FullyConnected::experts_input, 1)) return unrouted();
    return of_product(product.each);
  }

  std::string operator()(const Attention& attention) {
    if (std::string reason = mma_refusal(attention, device_); !reason.empty()) return reason;
    if (head_group(attention) > 16) return fmt::format("{} heads share their keys; it takes 16", head_group(attention));
    if (attention.mask_type) return "its mask is a tensor";
    if (attention.looks_ahead || (!attention.causal && region_.rows > 1)) return "it is not causal";
    if (attention.gate_offset) return "its output has a gate";
    const Attention::Geometry& geometry = attention.geometry;
    for (const Attention::Strides& strides : {geometry.q, geometry.k, geometry.v}) {
      if (strides.start % 4 != 0 || strides.token % 4 != 0) return "its heads do not start at multiples of 4 columns";
      if (strides.head != attention.head_dim) return "its heads do not lie side by side";
    }
    if (attention.rotary_dim % 8 != 0 || geometry.rotation.batch % 4 != 0 || geometry.rotation.token % 4 != 0)
      return fmt::format("it rotates {} elements of a head, which is no multiple of 8", attention.rotary_dim);
    if (!is_settled({Attention::cosines_input, Attention::sines_input, Attention::q_gamma_input,
                     Attention::k_gamma_input, Attention::sinks_input}))
      return "its rotation, its sinks or its norms' weights are computed inside the region";
    if (!attention_) attention_ = shared_part(attention);
    return shared_part(attention) == *attention_ ? "" : "its heads differ from those of the first layer";
  }

  std::string operator()(const RmsNorm& norm) const {
    if (norm.rows != region_.rows) return other_rows(norm.rows);
    if (norm.width % 4 != 0 || norm.width > widest_norm)
      return fmt::format("it takes rows of a multiple of 4 elements, up to {}, not {}", widest_norm, norm.width);
    return is_settled({1}) ? "" : "its weight is computed inside the region";
  }

  std::string operator()(const Eltwise& given) const {
    const Eltwise eltwise = in_rows(given, region_.rows);
    if (eltwise.steps.back().type != DataType::f32 ||
        std::ranges::count(eltwise.types, DataType::f32) != std::ssize(eltwise.types))
      return "not all of its tensors are f32";
    const auto rows_of = [](const Shape& shape) {
      return shape.empty() ? 1 : element_count(Shape(shape.begin(), shape.end() - 1));
    };
    if (eltwise.shape.empty() || rows_of(eltwise.shape) != region_.rows) return other_rows(rows_of(eltwise.shape));
    if (eltwise.shape.back() > 1 << 22) return "its rows are too wide";
    for (const Shape& shape : eltwise.shapes) {
      if (rows_of(shape) != 1 && rows_of(shape) != region_.rows) return other_rows(rows_of(shape));
    }
    return {};
  }

  std::string operator()(const ExpertRouting& routing) {
    if (routing.tokens != region_.rows) return other_rows(routing.tokens);
    if (routing.top_k > 32 || routing.experts > 1024)
      return fmt::format("it picks {} of {} experts; the limit is 32 of 1024", routing.top_k, routing.experts);
    if (index_ + 1 == region_.body.size()) return "its experts are outside the region";
    if (routing_) {
      const auto& before = std::get<ExpertRouting>(region_.body[*routing_].params);
      if (before.experts != routing.experts || before.top_k != routing.top_k ||
          before.renormalise != routing.renormalise)
        return "it routes otherwise than the layer before";
    }
    routing_ = index_;
    return {};
  }

  std::string operator()(const ExpertCombine& combine) {
    if (combine.experts > 0 || combine.has_experts || !is_routed(ExpertCombine::weights_input, 0)) return unrouted();
    if (combine.width % 4 != 0) return fmt::format("its width {} is not a multiple of 4", combine.width);
    if (combine_width_ == 0) combine_width_ = combine.width;
    return combine.width == combine_width_ ? "" : "its width differs from that of the layer before";
  }

 private:
  std::string of_product(const FullyConnected& fc) const {
    if (!is_settled({FullyConnected::gamma_input, FullyConnected::bias_input}))
      return "its bias or its norm's weight is computed inside the region";
    return product_refusal(fc);
  }

  bool is_settled(std::initializer_list<std::size_t> inputs) const {
    return std::ranges::none_of(inputs,
                                [&](std::size_t i) { return region_.body[index_].input(i).from == Link::From::node; });
  }

  bool is_routed(std::size_t input, std::size_t port) const {
    return routing_ && region_.body[index_].input(input) == Link{Link::From::node, *routing_, port};
  }

  static std::string unrouted() { return "its experts are not chosen by the region's latest softmax and top k"; }
  std::string other_rows(std::int64_t rows) const {
    return fmt::format("it has {} rows, and the step {}", rows, region_.rows);
  }

  const Decoder& region_;
  const DeviceCaps& device_;
  std::size_t index_ = 0;
  std::optional<Attention> attention_;
  std::optional<std::size_t> routing_;
  std::int64_t combine_width_ = 0;
};

}  // namespace

std::string stage_refusal(const Decoder& region, const DeviceCaps& device) {
  Checker checker(region, device);
  for (std::size_t i = 0; i < region.body.size(); ++i) {
    if (const std::string reason = checker.refusal_of(i); !reason.empty())
      return fmt::format("'{}' cannot be a stage: {}", region.body[i].name, reason);
  }
  return {};
}

}  // namespace nibble::selector
