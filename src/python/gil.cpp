#include "src/python/gil.hpp"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <set>
#include <thread>

#include "nibble/error.hpp"

namespace nibble::python {
namespace {

namespace nb = nanobind;
using namespace std::chrono_literals;

enum class Phase : std::uint8_t { running, stopping, closed };

struct Threads {
  std::atomic<Phase> phase = Phase::running;
  std::atomic<int> without_gil = 0, python_calls = 0;
  std::atomic<bool> abandoned = false;
  std::mutex mutex;
  std::set<const std::function<bool()>*> stops;
};

// Never destroyed, since other threads outlive the statics.
Threads* threads = new Threads;
thread_local bool is_exiting_thread = false;
thread_local int own_without_gil = 0, own_python_calls = 0;

/// A callback that has begun may finish, and use its request, until the exit stops waiting.
bool must_sleep() {
  return !is_exiting_thread && threads->phase >= (own_python_calls > 0 ? Phase::closed : Phase::stopping);
}

[[noreturn]] void sleep_for_ever() {
  while (true) std::this_thread::sleep_for(1h);
}

/// True once everything has stopped.
bool stop_work() {
  const std::scoped_lock lock(threads->mutex);
  bool stopped = true;
  for (const auto* stop : threads->stops) stopped &= (*stop)();
  return stopped;
}

void stop_threads() {
  is_exiting_thread = true;
  threads->phase = Phase::stopping;
  auto deadline = std::chrono::steady_clock::now() + 1s;
  // The counts are read with the GIL, which this thread then keeps until Python has shut the others out.
  while (!(stop_work() && threads->without_gil == 0 && threads->python_calls == 0)) {
    if (threads->python_calls == 0) deadline = std::chrono::steady_clock::now() + 1s;
    threads->abandoned = std::chrono::steady_clock::now() > deadline;
    if (threads->abandoned) break;
    const nb::gil_scoped_release released;
    std::this_thread::sleep_for(2ms);
  }
  threads->phase = Phase::closed;
}

/// A child has only the thread that forked.
void forget_other_threads() {
  threads = new Threads;
  threads->without_gil = own_without_gil;
  threads->python_calls = own_python_calls;
}

}  // namespace

void stop_threads_at_exit() {
  pthread_atfork(nullptr, nullptr, forget_other_threads);
  // Another atexit function may join a thread that still infers. atexit drops the arguments only after calling them
  // all.
  static bool is_exiting = false;
  const nb::capsule last(&is_exiting, [](void*) noexcept {
    if (is_exiting) stop_threads();
  });
  nb::module_::import_("atexit").attr("register")(nb::cpp_function([](nb::handle) { is_exiting = true; }), last);
}

WithoutGil::WithoutGil() {
  const bool sleeps = must_sleep();
  if (!sleeps) ++own_without_gil, ++threads->without_gil;
  state_ = PyEval_SaveThread();
  if (sleeps) sleep_for_ever();
}

WithoutGil::~WithoutGil() {
  const bool sleeps = must_sleep();
  if (!sleeps) PyEval_RestoreThread(state_);
  --own_without_gil, --threads->without_gil;
  if (sleeps) sleep_for_ever();
}

PythonCall::PythonCall() { ++own_python_calls, ++threads->python_calls; }

PythonCall::~PythonCall() { --own_python_calls, --threads->python_calls; }

Callback::Callback() {
  // `call_` is counted by now, so that either the exit sees this call or this call sees the exit.
  if (!nb::is_alive() || (!is_exiting_thread && threads->phase != Phase::running))
    throw Cancelled("the interpreter is exiting");
}

Callback::~Callback() {
  if (must_sleep()) sleep_for_ever();
}

StoppedAtExit::StoppedAtExit(std::function<bool()> stop) : stop_(std::move(stop)) {
  const std::scoped_lock lock(threads->mutex);
  threads->stops.insert(&stop_);
}

StoppedAtExit::~StoppedAtExit() {
  const std::scoped_lock lock(threads->mutex);
  threads->stops.erase(&stop_);
}

bool has_abandoned_callback() { return threads->abandoned; }

}  // namespace nibble::python
