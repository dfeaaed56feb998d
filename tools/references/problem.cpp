#include "tools/references/problem.hpp"

#include <cmath>

namespace nibble::bench {

void ErrorSum::add(double got, double expected) {
  if (got == expected && std::isinf(got)) return;
  difference_ += (got - expected) * (got - expected);
  size_ += expected * expected;
}

double ErrorSum::value() const {
  const double error = difference_ == 0 ? 0 : std::sqrt(difference_ / size_);
  return std::isnan(error) ? INFINITY : error;
}

double relative_error(const Tensor& got, const Tensor& expected) {
  if (got.get_shape() != expected.get_shape()) return INFINITY;
  ErrorSum sum;
  for (std::size_t i = 0; i < got.get_size(); ++i) sum.add(got.get_float(i), expected.get_float(i));
  return sum.value();
}

std::vector<std::int64_t> sample_positions(std::int64_t count, std::int64_t most) {
  std::vector<std::int64_t> positions;
  const std::int64_t taken = std::min(count, most);
  for (std::int64_t i = 0; i < taken; ++i) positions.push_back(taken == 1 ? count - 1 : i * (count - 1) / (taken - 1));
  return positions;
}

}  // namespace nibble::bench
