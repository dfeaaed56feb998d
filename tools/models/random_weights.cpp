#include "tools/models/random_weights.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.hpp"

namespace nibble::models {

using enum DataType;
using Port = IrBuilder::Port;

static_assert(IrBuilder::piece_size == Random::stretch);

Port RandomWeights::uniform(DataType type, const Shape& shape, double low, double high) {
  return ir_.constant(type, shape, [=, seed = random_.bits()](std::size_t number, Tensor& piece) {
    Random::for_stretch(seed, number).fill(piece, 0, piece.get_size(), low, high);
  });
}

Port RandomWeights::codes(DataType type, const Shape& shape) {
  const Random start = random_;
  random_.skip(byte_size(type, shape));
  return ir_.constant(type, shape, [=](std::size_t number, Tensor& piece) {
    Random own = start;
    own.skip(number * byte_size(type, {IrBuilder::piece_size}));
    own.fill({piece.data(), piece.get_byte_size()});
    // Without the top bit of its fraction no f8e4m3 is NaN.
    for (std::size_t i = 0; type == f8e4m3 && i < piece.get_size(); ++i) piece.data()[i] &= std::byte{0xfb};
  });
}

/// Random bytes pick among 256 values, which is many times quicker than rounding each weight to its type.
Port RandomWeights::dense(DataType type, const Shape& shape, double bound) {
  Tensor levels(type, {256});
  for (std::size_t i = 0; i < 256; ++i) levels.set_float(i, bound * (static_cast<double>(i) - 127.5) / 128);
  return ir_.constant(type, shape, [=, seed = random_.bits()](std::size_t number, Tensor& piece) {
    const Tensor picks = Random::for_stretch(seed, number).codes(u8, piece.get_shape());
    const auto look_up = [&]<class T>(const T* values) {
      std::transform(picks.data<std::uint8_t>(), picks.data<std::uint8_t>() + picks.get_size(), piece.data<T>(),
                     [values](std::uint8_t pick) { return values[pick]; });
    };
    type == f16 ? look_up(levels.data<std::uint16_t>()) : look_up(levels.data<float>());
  });
}

Port RandomWeights::stored(const Shape& rows, std::int64_t k, double gain, bool four_bits) {
  const auto shaped = [&](const Shape& columns) {
    Shape shape = rows;
    shape.insert(shape.end(), columns.begin(), columns.end());
    return shape;
  };
  const double bound = gain * std::sqrt(3.0 / static_cast<double>(k));
  if (a_.weight_format == WeightFormat::f32) return dense(f32, shaped({k}), bound);
  if (a_.weight_format == WeightFormat::f16) return ir_.convert(dense(f16, shaped({k}), bound), f32);

  // Beside 4-bit matrices the 8-bit ones have zero points, whatever `symmetric` says.
  DataType type = a_.symmetric && a_.weight_format == WeightFormat::int8 ? i8 : u8;
  if (four_bits && a_.weight_format == WeightFormat::int4) type = a_.symmetric ? i4 : u4;
  if (four_bits && a_.weight_format == WeightFormat::nf4) type = nf4;
  const bool is_mx = a_.weight_format == WeightFormat::mxfp4;
  if (is_mx) type = four_bits ? f4e2m1 : f8e4m3;
  const bool grouped = (bit_width(type) == 4 || is_mx) && a_.group > 0;
  if (grouped && k % a_.group != 0)
    fail("groups of {} do not divide a matrix's {} columns: give --group-size {}, or -1 for one group a row", a_.group,
         k, std::gcd(k, a_.group));
  const Shape table = grouped ? shaped({k / a_.group, 1}) : shaped({1});

  Port w = ir_.convert(codes(type, grouped ? shaped({k / a_.group, a_.group}) : shaped({k})), f16);
  const double middle = type == nf4 ? 1 : type == f4e2m1 ? 5 : is_mx ? 140 : 1 << (bit_width(type) - 1);
  if (type == u4 || type == u8) w = ir_.op("Subtract", {w, ir_.convert(uniform(type, table, middle - 1, middle), f16)});
  const double scale = bound / middle;
  const Port scales = uniform(is_mx ? f8e8m0 : f16, table, 0.7 * scale, 1.3 * scale);
  w = ir_.op("Multiply", {w, is_mx ? ir_.convert(scales, f16) : scales});
  if (grouped) w = ir_.op("Reshape", {w, ir_.integers(shaped({k}))}, {{"special_zero", "false"}});
  return ir_.convert(w, f32);
}

Port RandomWeights::matrix(const Shape& rows, std::int64_t k, double gain) {
  // NNCF ranks the matrices by their rounding error, so its 8-bit ones are scattered too.
  const auto size = static_cast<double>(element_count(rows) * k);
  owed_ += a_.ratio * size;
  const bool four_bits = owed_ > size / 2;
  if (four_bits) owed_ -= size;
  return stored(rows, k, gain, four_bits);
}

Port RandomWeights::vocabulary_matrix(double gain) { return stored({a_.vocabulary}, a_.hidden, gain, a_.all_layers); }

}  // namespace nibble::models
