#include "tools/models/random.hpp"

#include <cstring>

#include "base/parallel.hpp"

namespace nibble::models {

void Random::fill(std::span<std::byte> bytes) {
  const std::size_t whole = bytes.size() / 8 * 8;
  Random local = *this;
  for (std::size_t at = 0; at < whole; at += 8) {
    const std::uint64_t word = local.bits();
    std::memcpy(bytes.data() + at, &word, 8);
  }
  *this = local;
  for (std::byte& rest : bytes.subspan(whole)) rest = static_cast<std::byte>(bits());
}

void Random::fill(Tensor& tensor, std::size_t first, std::size_t end, double low, double high) {
  const bool floating = is_floating(tensor.get_element_type());
  for (std::size_t i = first; i < end; ++i) {
    if (floating) tensor.set_float(i, uniform(low, high));
    if (!floating) tensor.set_integer(i, integer(static_cast<std::int64_t>(low), static_cast<std::int64_t>(high)));
  }
}

Tensor Random::codes(DataType type, const Shape& shape) {
  Tensor result(type, shape);
  fill({result.data(), result.get_byte_size()});
  return result;
}

Tensor Random::tensor(DataType type, const Shape& shape, double low, double high) {
  Tensor result(type, shape);
  const std::uint64_t seed = bits();
  const std::size_t jobs = (result.get_size() + stretch - 1) / stretch;
  parallel_for(jobs, worker_count(jobs, 16), [&](std::size_t job, std::size_t /*worker*/) {
    for_stretch(seed, job).fill(result, job * stretch, std::min(result.get_size(), (job + 1) * stretch), low, high);
  });
  return result;
}

}  // namespace nibble::models
