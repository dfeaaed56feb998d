#pragma once

#include "tools/models/mlp_writer.hpp"

namespace nibble::models {

/// Writes the Gated DeltaNet that Qwen3-Next and Qwen3.5 have in place of attention in most layers.
class DeltaWriter : public MlpWriter {
 public:
  using MlpWriter::MlpWriter;

 protected:
  /// `x` and the result are [batch, tokens, hidden].
  Port delta_net(Port x, Port beams);
  Port rms_norm(Port x, std::int64_t width, std::size_t rank);
  Port swap_heads(Port x) { return ir_.op("Transpose", {x, list({0, 2, 1, 3})}); }
  /// The outputs follow the first.
  Port split(Port x, const Shape& widths);

 private:
  /// All are [batch, tokens, ...].
  struct Projections {
    Port qkv, z, b, a;
  };

  Projections project(Port x);
  Port read(const std::string& name, const Shape& sizes, Port x, Port beams);
  void assign(const std::string& name, Port value) { ir_.op("Assign", {value}, {{"variable_id", prefix_ + name}}); }
  Port convolve(Port x, Port beams);
  Port unit_heads(Port x);
  std::vector<Port> one_token(const std::vector<Port>& in);
};

}  // namespace nibble::models
