#include "kernel_selector/search_sorted/search_sorted.hpp"

namespace nibble::selector {
namespace {

Plan plan(const SearchSorted& search, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch launch("search_sorted", device, Tier::portable, plain_group_size(device));
  launch.defines.type("BOUND_TYPE", search.bound_type)
      .type("VALUE_TYPE", search.value_type)
      .type("INDEX_TYPE", search.index_type)
      .boolean("FLOATS", is_floating(search.bound_type) || is_floating(search.value_type))
      .text("BELOW", search.counts_equal ? "<=" : "<");
  launch.args = {Arg::input(0), Arg::input(1), Arg::output(), bind_walk(launch, search.walk.merged(), 1),
                 Arg::int64(search.size)};
  return {{launch}};
}

const Kernel<SearchSorted> search_sorted_ref{"search_sorted_ref", accept_all<Priority::reference>, plan};

}  // namespace

KernelList<SearchSorted> kernels(const SearchSorted& /*params*/) {
  static const std::array list{&search_sorted_ref};
  return list;
}

}  // namespace nibble::selector
