#pragma once

#include <nanobind/nanobind.h>

#include <functional>

/// Crossing between Python and C++ in a way that survives the interpreter's exit.
///
/// An exiting Python ends a daemon thread that asks for the GIL by unwinding its stack, which C++ answers with an
/// abort. And the OpenCL driver's statics are destroyed under whatever still runs. So just before that, all work is
/// cancelled and awaited, and from then on other threads sleep instead of crossing.
namespace nibble::python {

/// Makes the interpreter's exit do that. Call it once, with the GIL.
void stop_threads_at_exit();

/// Releases the GIL for a scope.
class WithoutGil {
 public:
  WithoutGil();
  ~WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;

 private:
  PyThreadState* state_;
};

/// A scope in which C++ frames lie under Python code, which may drop the GIL. The exit waits a second for it.
class PythonCall {
 public:
  PythonCall();
  ~PythonCall();
  PythonCall(const PythonCall&) = delete;
  PythonCall& operator=(const PythonCall&) = delete;
};

/// A PythonCall from a thread that lacks the GIL; make it before taking that. It throws Cancelled during the exit.
class Callback {
 public:
  Callback();
  ~Callback();
  Callback(const Callback&) = delete;
  Callback& operator=(const Callback&) = delete;

 private:
  PythonCall call_;
};

/// While it lives, the exit calls `stop` until that reports that the work has ended.
class StoppedAtExit {
 public:
  explicit StoppedAtExit(std::function<bool()> stop);
  ~StoppedAtExit();
  StoppedAtExit(const StoppedAtExit&) = delete;
  StoppedAtExit& operator=(const StoppedAtExit&) = delete;

 private:
  std::function<bool()> stop_;
};

/// The exit gave up on a callback. Destroying its request would wait for it for ever.
bool has_abandoned_callback();

}  // namespace nibble::python
