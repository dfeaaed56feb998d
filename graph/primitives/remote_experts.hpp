#pragma once

#include "graph/ocl/queue.hpp"
#include "graph/primitive.hpp"

namespace nibble::graph {

/// Has rows computed by their experts, in whichever process those are.
class ExpertService {
 public:
  struct Work {
    std::int64_t layer, tokens, top_k;
    const ocl::Buffer &rows, &experts, &results;
  };

  virtual ~ExpertService() = default;
  /// Takes its place in the queue's order, which means waiting for what is queued.
  virtual void compute(ocl::Queue& queue, const Work& work) = 0;
};

/// Stands for one layer's experts when this process holds only a share of them. Inputs: rows [tokens, K], their experts
/// [tokens, k], and then the weights and constants that `steps` read. The output is [tokens, k, width].
struct RemoteExperts final : Primitive {
  static constexpr std::size_t rows_input = 0, experts_input = 1;

  /// One of the nodes that it replaces: a product by expert, or an elementwise operation between two.
  struct Step {
    struct Link {
      enum class From : std::uint8_t { nothing, input, step };
      From from = From::nothing;
      std::size_t index = 0;
    };

    std::shared_ptr<const Primitive> primitive;
    std::vector<Link> inputs = {};
  };

  std::string_view name() const override { return "remote_experts"; }
  std::string details() const override;
  std::optional<Shape> output_shape(Operands in) const override { return Shape{in[1].shape[0], in[1].shape[1], width}; }
  selector::Selection select(Operands in, const Shape& out, const SelectionContext& context) const override;
  std::int64_t traffic(Operands in, const Shape& out) const override;

  std::shared_ptr<ExpertService> service;
  /// Among the model's nodes of this kind, in their order.
  std::int64_t layer = 0;
  /// Those of all processes, and of this one.
  std::int64_t experts = 0, own_experts = 0;
  std::int64_t input_width = 0, width = 0;
  /// In their order; none if the share is empty.
  std::vector<Step> steps;
  /// The inputs that are a share of a stack: weights and biases.
  std::vector<std::size_t> shares;
};

}  // namespace nibble::graph
