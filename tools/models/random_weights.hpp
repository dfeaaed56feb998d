#pragma once

#include "tools/models/architecture.hpp"
#include "tools/models/ir_builder.hpp"
#include "tools/models/random.hpp"

namespace nibble::models {

/// The seeded constants of a synthetic model, with its matrices compressed as NNCF does it.
class RandomWeights {
 public:
  using Port = IrBuilder::Port;

  RandomWeights(IrBuilder& ir, const Architecture& architecture, std::uint64_t seed)
      : ir_(ir), a_(architecture), random_(seed) {}

  Port uniform(DataType type, const Shape& shape, double low, double high);
  /// f32 weights [rows..., k] that give a product about `gain` times the size of its input.
  Port matrix(const Shape& rows, std::int64_t k, double gain);
  /// The same for the embedding or the head, which get 4 bits only with `all_layers`.
  Port vocabulary_matrix(double gain);

 private:
  Port stored(const Shape& rows, std::int64_t k, double gain, bool four_bits);
  Port dense(DataType type, const Shape& shape, double bound);
  Port codes(DataType type, const Shape& shape);

  IrBuilder& ir_;
  const Architecture& a_;
  Random random_;
  /// How many more weights `ratio` asks for in 4 bits than have got them.
  double owed_ = 0;
};

}  // namespace nibble::models
