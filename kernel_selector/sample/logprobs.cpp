#include "kernel_selector/sample/logprobs.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"

namespace nibble::selector {
namespace {

constexpr std::int64_t part_bytes = 8 + 8 * most_top_logprobs;

std::int64_t part_count(const Logprobs& logprobs) {
  return std::min<std::int64_t>(ceil_div(logprobs.vocabulary, 2048), 64);
}

Launch pass(std::string_view source, const Logprobs& logprobs, const DeviceCaps& device) {
  Launch launch(source, device, device.cooperative_tier(), device.gpu ? plain_group_size(device) : 1);
  launch.groups[1] = std::ssize(logprobs.scores);
  launch.args = {Arg::input(0), Arg::input(1), Arg::input(2), Arg::int32(logprobs.scores_at),
                 Arg::int32(logprobs.vocabulary)};
  return launch;
}

}  // namespace

std::int64_t Logprobs::working_bytes() const { return std::ssize(scores) * part_count(*this) * part_bytes; }

Plan plan(const Logprobs& logprobs, const DeviceCaps& device) {
  Launch parts = pass("logprobs_parts", logprobs, device);
  parts.groups[0] = part_count(logprobs);
  Launch merge = pass("logprobs_merge", logprobs, device);
  merge.args.insert(merge.args.end(), {Arg::int32(part_count(logprobs)), Arg::input(3), Arg::output()});
  return {{parts, merge}};
}

}  // namespace nibble::selector
