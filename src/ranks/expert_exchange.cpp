#include "base/fail.hpp"
#include "src/plugin/kernels_access.hpp"
#include "src/ranks/agreement.hpp"
#include "src/ranks/dispatched.hpp"
#include "src/ranks/row_exchange.hpp"
#include "src/ranks/team.hpp"

namespace nibble {
namespace {

constexpr std::int64_t most_experts = 1 << 16;
constexpr std::int64_t most_slots_a_token = 256;
constexpr std::int64_t widest_row = 1 << 24;

std::string describe(const DeviceTensor& tensor) {
  return fmt::format("{} {}", to_string(tensor.get_element_type()), to_string(tensor.get_shape()));
}

/// Gives the bytes of a row.
std::int64_t check_rows(const DeviceTensor& rows, std::string_view what) {
  const Shape& shape = rows.get_shape();
  if (!is_floating(rows.get_element_type()) || shape.size() != 2 || shape[1] < 1 || shape[1] > widest_row)
    fail("the {} must be floating-point [rows, width] with a width of 1 to 2^24, not {}", what, describe(rows));
  return static_cast<std::int64_t>(byte_size(rows.get_element_type(), {shape[1]}));
}

std::string premise_of(const DeviceTensor& rows) {
  return fmt::format("rows of {} {}", rows.get_shape()[1], to_string(rows.get_element_type()));
}

}  // namespace

class ExpertExchange::Impl {
 public:
  Impl(const Kernels& given, std::int64_t experts)
      : kernels(given), stream(stream_of(kernels)), experts(experts), out(stream), back(stream) {}

  Kernels kernels;
  ocl::Stream& stream;
  std::int64_t experts;
  ranks::Leg out, back;
  /// The last combine's results by token and slot, since allocating is slow on a GPU.
  std::optional<DeviceTensor> by_slot;
};

ExpertExchange::ExpertExchange(const Kernels& kernels, std::int64_t experts)
    : impl_(std::make_shared<Impl>(kernels, experts)) {
  ranks::require_no_team();
  ranks::agree([&] {
    if (experts < 1 || experts > most_experts) fail("there can be 1 to {} experts, not {}", most_experts, experts);
    return ranks::Premises{"a new ExpertExchange", fmt::format("{} experts", experts)};
  });
}

std::int64_t ExpertExchange::first_expert(int rank) const {
  const int size = ranks::place().size;
  if (rank < 0 || rank > size) fail("there is no rank {} among {}", rank, size);
  return ranks::first_expert(impl_->experts, rank, size);
}

Dispatched ExpertExchange::dispatch(const DeviceTensor& rows, const DeviceTensor& experts) {
  static std::int64_t dispatches = 0;
  ranks::require_no_team();
  Kernels& kernels = impl_->kernels;
  const ranks::Place& place = ranks::place();
  std::optional<ranks::Departures> departures;
  std::optional<DeviceTensor> kept;
  std::int64_t row_bytes = 0;
  ranks::agree([&] {
    row_bytes = check_rows(rows, "rows");
    const Shape& slots = experts.get_shape();
    if (experts.get_element_type() != DataType::i32 || slots.size() != 2 || slots[0] != rows.get_shape()[0] ||
        slots[1] < 1 || slots[1] > most_slots_a_token) {
      fail("the experts must be i32 [{}, k] with k from 1 to {}, not {}", rows.get_shape()[0], most_slots_a_token,
           describe(experts));
    }
    const Tensor chosen = kernels.download(experts);
    departures.emplace(std::span(chosen.data<std::int32_t>(), chosen.get_size()), slots[1], impl_->experts, place.rank,
                       place.size);
    kept = kernels.allocate(DataType::i32, slots);
    impl_->stream.upload(chosen, buffer_of(kernels, *kept));
    impl_->out.pack(buffer_of(kernels, rows), departures->tokens, departures->rows, row_bytes);
    return ranks::Premises{"a dispatch", fmt::format("{} experts", impl_->experts), premise_of(rows)};
  });
  const std::int64_t number = ++dispatches;
  ranks::Arrivals arrivals = ranks::send_rows(impl_->out, *departures, ranks::announce(number, *departures),
                                              first_expert(place.rank + 1) - first_expert(place.rank), row_bytes);
  std::optional<DeviceTensor> arrived;
  ranks::agree([&] {
    arrived = kernels.allocate(rows.get_element_type(), {arrivals.slots.total, rows.get_shape()[1]});
    impl_->out.unpack(departures->rows, arrivals.rows, row_bytes, arrivals.sources, buffer_of(kernels, *arrived));
    return ranks::Premises{};
  });
  const auto routes =
      std::make_shared<const Dispatched::Routes>(number, *kept, std::move(*departures), std::move(arrivals));
  return {*arrived, routes->arrivals.counts, routes};
}

DeviceTensor ExpertExchange::combine(const Dispatched& arrived, const DeviceTensor& results,
                                     const DeviceTensor& weights) {
  ranks::require_no_team();
  Kernels& kernels = impl_->kernels;
  std::optional<DeviceTensor>& by_slot = impl_->by_slot;
  std::int64_t row_bytes = 0;
  ranks::agree([&] {
    if (!arrived.routes) fail("combine needs what a dispatch has returned");
    const auto& [number, experts, departures, arrivals] = *arrived.routes;
    row_bytes = check_rows(results, "results");
    if (results.get_shape()[0] != arrivals.slots.total)
      fail("the dispatch brought {} rows, and the results are {}", arrivals.slots.total, describe(results));
    if (weights.get_element_type() != DataType::f32 || weights.get_shape() != experts.get_shape())
      fail("the weights must be f32 {}, not {}", to_string(experts.get_shape()), describe(weights));
    for (const DeviceTensor* tensor : {&weights, &experts}) buffer_of(kernels, *tensor);
    const Shape shape{experts.get_shape()[0], experts.get_shape()[1], results.get_shape()[1]};
    if (by_slot && (by_slot->get_shape() != shape || by_slot->get_element_type() != results.get_element_type()))
      by_slot.reset();
    if (!by_slot) by_slot = kernels.allocate(results.get_element_type(), shape);
    impl_->back.pack(buffer_of(kernels, results), arrivals.places, arrivals.slots, row_bytes);
    return ranks::Premises{fmt::format("the combine of dispatch {}", number), premise_of(results)};
  });
  const auto& [number, experts, departures, arrivals] = *arrived.routes;
  ranks::return_results(impl_->back, departures, arrivals, row_bytes);
  impl_->back.unpack(arrivals.slots, departures.slots, row_bytes, departures.places, buffer_of(kernels, *by_slot));
  return kernels.combine(*by_slot, weights, experts);
}

}  // namespace nibble
