#include "kernel_selector/sample/sample.hpp"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.hpp"

namespace nibble::selector {
namespace {

/// Their partial results must fit in the state.
constexpr std::int64_t most_groups = 256;

static_assert(sizeof(Draw) == 19 * sizeof(std::int32_t));

Launch pass(std::string_view source, const Sample& sample, const DeviceCaps& device) {
  Launch launch(source, device, device.cooperative_tier(), device.gpu ? plain_group_size(device) : 1);
  // It does not depend on the number of draws, and so neither does the order of any sum.
  launch.groups[0] = std::min({ceil_div(sample.draws[0].vocabulary, 1024), device.compute_units, most_groups});
  launch.groups[1] = std::ssize(sample.draws);
  launch.args = {Arg::input(0),
                 Arg::input(1),
                 Arg::input(2),
                 Arg::counters(),
                 Arg::input(3),
                 Arg::input(4),
                 Arg::int32(sample.draws_at)};
  return launch;
}

void add_threshold_search(Plan& plan, const Sample& sample, const DeviceCaps& device, bool by_mass) {
  for (const auto& [shift, bits] : {std::pair{21, 11}, {10, 11}, {0, 10}}) {
    Launch launch = pass("sample_threshold", sample, device);
    launch.defines.integer("SHIFT", shift).integer("DIGIT_BITS", bits).integer("BY_MASS", by_mass ? 1 : 0);
    plan.add_with_handover(launch, 0, device);
  }
}

Launch last_pass(std::string_view source, const Sample& sample, const DeviceCaps& device) {
  Launch launch = pass(source, sample, device);
  launch.args.push_back(Arg::output());
  return launch;
}

std::int64_t largest_top_k(const Sample& sample) { return std::ranges::max(sample.draws, {}, &Draw::top_k).top_k; }

Plan plan_radix(const Sample& sample, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Plan plan;
  if (largest_top_k(sample) > 0) add_threshold_search(plan, sample, device, false);
  if (std::ranges::min(sample.draws, {}, &Draw::top_p).top_p < 1) {
    plan.add_with_handover(pass("sample_total", sample, device), 0, device);
    add_threshold_search(plan, sample, device, true);
  }
  if (std::isfinite(std::ranges::max(sample.draws, {}, &Draw::min_p_gap).min_p_gap))
    plan.add(pass("sample_min_p", sample, device));
  plan.add_with_handover(last_pass("sample_pick", sample, device), 0, device);
  return plan;
}

/// With twice as many work-groups as k, few more than k tokens get on the list.
std::int64_t shortlist_groups(const Sample& sample) {
  return largest_top_k(sample) <= 64 ? most_groups / 2 : most_groups;
}

Verdict accepts_shortlist(const Sample& sample, const DeviceCaps& device) {
  if (!device.gpu) return refuse("it is for GPUs");
  if (std::ranges::count(sample.draws, 0, &Draw::top_k) > 0 || 2 * largest_top_k(sample) > most_groups)
    return refuse("it draws under a top-k of 2 to {}", most_groups / 2);
  if (sample.draws[0].vocabulary < 8 * shortlist_groups(sample)) return refuse("the vocabulary is too small");
  return accept(Priority::tuned);
}

Plan plan_shortlist(const Sample& sample, const DeviceCaps& device, const Knobs& /*knobs*/) {
  Launch tops = pass("sample_tops", sample, device);
  Launch shortlist = last_pass("sample_shortlist", sample, device);
  tops.groups[0] = shortlist.groups[0] = shortlist_groups(sample);
  shortlist.defines.integer("GROUPS", shortlist_groups(sample));
  Plan plan{{tops}};
  plan.add_with_handover(shortlist, 0, device);
  return plan;
}

const Kernel<Sample> sample_shortlist{"sample_shortlist", accepts_shortlist, plan_shortlist};
const Kernel<Sample> sample_radix{"sample_radix", accept_all<Priority::general>, plan_radix};

}  // namespace

Draw make_draw(std::int64_t vocabulary, float temperature, std::int64_t top_k, float top_p, float repetition_penalty,
               std::uint64_t seed, float min_p) {
  // Below this the scores would overflow, and only the best token has any weight.
  constexpr float lowest_temperature = 1e-6F;
  Draw draw{static_cast<std::uint32_t>(seed), static_cast<std::uint32_t>(seed >> 32),
            static_cast<std::int32_t>(vocabulary)};
  draw.penalty = repetition_penalty;
  if (temperature < lowest_temperature || top_k == 1) return draw;
  draw.random = 1;
  draw.top_k = static_cast<std::int32_t>(std::min(top_k, vocabulary));
  draw.inverse_temperature = 1 / temperature;
  draw.top_p = top_p;
  if (min_p > 0) draw.min_p_gap = temperature * std::log(min_p);
  return draw;
}

KernelList<Sample> kernels(const Sample& /*params*/) {
  static const std::array list{&sample_shortlist, &sample_radix};
  return list;
}

}  // namespace nibble::selector
