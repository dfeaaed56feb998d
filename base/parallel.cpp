#include "base/parallel.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <system_error>
#include <thread>
#include <vector>

namespace nibble {

std::size_t worker_count(std::size_t jobs, std::size_t limit) {
  cpu_set_t allowed;
  const std::size_t cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                                ? static_cast<std::size_t>(CPU_COUNT(&allowed))
                                : std::thread::hardware_concurrency();
  return std::max<std::size_t>(1, std::min({jobs, limit, cores}));
}

void parallel_for(std::size_t jobs, std::size_t workers, const std::function<void(std::size_t, std::size_t)>& run) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&](std::size_t worker) {
    try {
      for (std::size_t job = next++; job < jobs && !failed; job = next++) run(job, worker);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> threads;
    try {
      for (std::size_t worker = 1; worker < workers; ++worker) threads.emplace_back(work, worker);
    } catch (const std::system_error&) {
      // There is no memory for another stack, so the threads that did start share the jobs.
    }
    work(0);
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace nibble
