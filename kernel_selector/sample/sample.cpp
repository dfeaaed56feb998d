#include "kernel_selector/sample/sample.hpp"

#include <algorithm>

#include "base/arithmetic.hpp"

namespace nibble::selector {
namespace {

/// The kernels' Settings, field for field.
struct Settings {
  std::uint64_t seed;
  std::int32_t vocabulary, top_k;
  float inverse_temperature, top_p, penalty;
  std::int32_t unused;
};

/// Their partial results must fit in the state.
constexpr std::int64_t most_groups = 256;

Launch pass(std::string_view source, const Sample& sample, const DeviceCaps& device) {
  Launch launch(source, device, device.cooperative_tier(), device.gpu ? plain_group_size(device) : 1);
  launch.groups[0] = std::min({ceil_div(sample.vocabulary, 1024), device.compute_units, most_groups});
  const Settings settings{sample.seed,
                          static_cast<std::int32_t>(sample.vocabulary),
                          static_cast<std::int32_t>(std::min(sample.top_k, sample.vocabulary)),
                          sample.temperature > 0 ? 1 / sample.temperature : 0,
                          sample.top_p,
                          sample.repetition_penalty,
                          0};
  launch.args = {Arg::input(0), Arg::input(1), Arg::input(2), Arg::counters(), Arg::value(settings)};
  return launch;
}

void add_threshold_search(Plan& plan, const Sample& sample, const DeviceCaps& device, bool by_mass) {
  for (const auto& [shift, bits] : {std::pair{21, 11}, {10, 11}, {0, 10}}) {
    Launch& launch = plan.launches.emplace_back(pass("sample_threshold", sample, device));
    launch.defines.integer("SHIFT", shift).integer("DIGIT_BITS", bits).integer("BY_MASS", by_mass ? 1 : 0);
  }
}

bool is_random(const Sample& sample) {
  // Below this the scores would overflow, and only the best token has any weight.
  constexpr float lowest_temperature = 1e-6F;
  return sample.temperature >= lowest_temperature && sample.top_k != 1;
}

Launch draw(std::string_view source, const Sample& sample, const DeviceCaps& device) {
  Launch launch = pass(source, sample, device);
  launch.defines.boolean("RANDOM", is_random(sample));
  launch.defines.type("TOKEN_TYPE", sample.token_type).type("POSITION_TYPE", sample.position_type);
  launch.args.insert(launch.args.end(), {Arg::output(0), Arg::output(1), {Arg::Kind::past_length}});
  return launch;
}

Plan plan_radix(const Sample& sample, const DeviceCaps& device, const Knobs& /*knobs*/) {
  const bool random = is_random(sample);
  Plan plan;
  if (random && sample.top_k > 0 && sample.top_k < sample.vocabulary) add_threshold_search(plan, sample, device, false);
  if (random && sample.top_p < 1) {
    plan.launches.push_back(pass("sample_total", sample, device));
    add_threshold_search(plan, sample, device, true);
  }
  plan.launches.push_back(draw("sample_pick", sample, device));
  return plan;
}

/// With twice as many work-groups as k, few more than k tokens get on the list.
std::int64_t shortlist_groups(const Sample& sample) { return sample.top_k <= 64 ? most_groups / 2 : most_groups; }

Verdict accepts_shortlist(const Sample& sample, const DeviceCaps& device) {
  if (!device.gpu) return refuse("it is for GPUs");
  if (!is_random(sample) || sample.top_k == 0 || 2 * sample.top_k > most_groups)
    return refuse("it draws under a top-k of 2 to {}", most_groups / 2);
  if (sample.vocabulary < 8 * shortlist_groups(sample)) return refuse("the vocabulary is too small");
  return accept(Priority::tuned);
}

Plan plan_shortlist(const Sample& sample, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Plan plan{{pass("sample_tops", sample, device), draw("sample_shortlist", sample, device)}};
  for (Launch& launch : plan.launches) launch.groups[0] = shortlist_groups(sample);
  plan.launches.back().defines.integer("GROUPS", shortlist_groups(sample));
  return plan;
}

const Kernel<Sample> sample_shortlist{"sample_shortlist", accepts_shortlist, plan_shortlist};
const Kernel<Sample> sample_radix{"sample_radix", accept_all<Priority::general>, plan_radix};

}  // namespace

KernelList<Sample> kernels(const Sample& /*params*/) {
  static const std::array list{&sample_shortlist, &sample_radix};
  return list;
}

}  // namespace nibble::selector
