#pragma once

#include <chrono>
#include <deque>

#include "graph/exec/command.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

double median(std::vector<double> values);

/// A problem's data on the device, on which plans are checked and timed.
class Rig {
 public:
  Rig(ocl::Stream& stream, Problem problem);

  const Problem& problem() const { return problem_; }

  /// Runs the plan on outputs and scratch full of NaN. It fails if the guard bytes behind one of them change.
  std::vector<Tensor> run(const selector::Plan& plan);
  double error(const selector::Plan& plan) { return problem_.error(run(plan)); }

  /// The median time of one run in a chain of them, by the wall clock, the gaps between launches included. The large
  /// buffers rotate through copies that together exceed the device's caches.
  double microseconds(const selector::Plan& plan);

 private:
  void make_copies();

  ocl::Stream& stream_;
  graph::Launcher launcher_;
  Problem problem_;
  std::deque<ocl::Buffer> buffers_;
  std::vector<ocl::Bindings> copies_;
  bool cold_ = false;
};

/// The bytes a second that one kernel reads from a buffer far larger than the caches.
double read_ceiling(ocl::Stream& stream);

}  // namespace nibble::bench
