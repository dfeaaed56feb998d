#include "graph/ocl/fork.hpp"

#include <pthread.h>

#include <atomic>

#include "base/fail.hpp"

namespace nibble::ocl {
namespace {

std::atomic<bool> inherited = false;

}  // namespace

void note_driver_started() {
  if (pthread_atfork(nullptr, nullptr, [] { inherited = true; }) != 0) throw OutOfMemory("out of host memory");
}

bool driver_is_inherited() { return inherited.load(std::memory_order_relaxed); }

void require_own_driver() {
  if (!driver_is_inherited()) return;
  fail(
      "this process was made by fork after its parent had used OpenCL, and OpenCL drivers do not survive a fork. Start "
      "it with `spawn` (in Python, multiprocessing.get_context(\"spawn\")), or fork before Nibble is first used");
}

}  // namespace nibble::ocl
