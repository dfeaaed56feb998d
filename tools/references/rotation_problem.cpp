#include "tools/references/rotation_problem.hpp"

#include <cmath>

#include "tools/models/random.hpp"

namespace nibble::bench {

Problem rotation_problem(const selector::RotationTables& tables) {
  models::Random random(3);
  const Tensor positions = random.tensor(tables.position_type, {tables.rows}, 0, 1e6);
  const Tensor frequencies = random.tensor(DataType::f32, {tables.frequencies}, 0, 1);
  const Shape shape{tables.rows, tables.copies * tables.frequencies};
  const auto error = [=](const std::vector<Tensor>& out) {
    ErrorSum sum;
    for (std::size_t i = 0; i < out[0].get_size(); ++i) {
      const double angle = static_cast<float>(positions.get_float(i / static_cast<std::size_t>(shape[1])) *
                                              frequencies.get_float(i % frequencies.get_size()));
      sum.add(out[0].get_float(i), tables.factor * std::cos(angle));
      sum.add(out[1].get_float(i), tables.factor * std::sin(angle));
    }
    return sum.value();
  };
  return {[=](const selector::Context& context) { return selector::select(tables, context); },
          {positions, frequencies},
          {},
          {{DataType::f32, shape}, {DataType::f32, shape}},
          error};
}

}  // namespace nibble::bench
