#pragma once

#include "tools/models/layer_writer.hpp"

namespace nibble::models {

/// Writes the half of a layer that follows attention: one MLP, or a mixture of experts as its family's exports spell
/// it.
class MlpWriter : public LayerWriter {
 public:
  using LayerWriter::LayerWriter;

 protected:
  /// `x` and the result are [batch, tokens, hidden].
  Port mlp(Port x, std::int64_t layer);

 private:
  /// [tokens, k] both.
  struct Routing {
    Port weights, experts;
  };

  Port activated(Port gate);
  Port gated_halves(Port both, std::int64_t width);
  Port feed_forward(Port x, std::int64_t width, const Shape& experts, const std::string& name = "");
  Port clamped_feed_forward(Port x);
  Port top_k(Port x, Port count, const std::string& mode);
  Routing route(Port tokens);
  Port zeros(Port like, std::int64_t width);
  Port scatter(Port data, Port indices, Port updates, std::int64_t axis, const std::string& reduction = "none");
  Port dense_mixture(Port tokens);
  Port sorted_mixture(Port tokens);
};

}  // namespace nibble::models
