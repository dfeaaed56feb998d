#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "kernel_selector/plan.hpp"

namespace nibble::selector {

/// Among the kernels that accept a node the lowest number wins, then the first in the list.
enum class Priority : std::uint8_t { specialised = 1, tuned, general, reference };

struct Verdict {
  Priority priority = Priority::reference;
  /// Empty if the kernel accepts.
  std::string refusal = {};

  explicit operator bool() const { return refusal.empty(); }
};

inline Verdict accept(Priority priority) { return {priority}; }

template <class... Args>
Verdict refuse(fmt::format_string<Args...> reason, Args&&... args) {
  return {Priority::reference, fmt::format(reason, std::forward<Args>(args)...)};
}

/// A kernel's tunable parameters. They change its speed, never what it computes.
using Knobs = std::map<std::string, std::int64_t>;

std::string to_string(const Knobs& knobs);

/// One way to compute the primitive that `Params` describes. All three functions are pure.
template <class Params>
struct Kernel {
  std::string_view name;
  /// Also asked before the shapes are known, when some sizes in `Params` are `dynamic`.
  Verdict (*accepts)(const Params&, const DeviceCaps&);
  Plan (*plan)(const Params&, const DeviceCaps&, const Knobs&);
  /// The valid settings of the knobs, the default first. Null if there are none to set.
  std::vector<Knobs> (*variants)(const Params&, const DeviceCaps&) = nullptr;
  /// The error, |out - ref| / |ref| against an f64 reference, above which tests, benchmarks and the tuner call a result
  /// wrong: about three times the largest measured. The default suits f32 arithmetic without long sums.
  double tolerance = 2e-6;
};

template <class Params>
using KernelList = std::span<const Kernel<Params>* const>;

/// `accepts` for a kernel that serves every node.
template <Priority priority, class Params>
Verdict accept_all(const Params& /*params*/, const DeviceCaps& /*device*/) {
  return accept(priority);
}

/// Names, in a primitive's list, a kernel that another file defines.
#define NIBBLE_KERNEL(Params, name)   \
  [] {                                \
    extern const Kernel<Params> name; \
    return &(name);                   \
  }()

}  // namespace nibble::selector
