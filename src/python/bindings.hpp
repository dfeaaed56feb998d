#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <tuple>

#include "graph/ocl/fork.hpp"
#include "nibble/nibble.hpp"
#include "src/python/gil.hpp"

/// The extension nibble._core. nibble/_core.pyi describes it, and nibble/runtime.py gives it OpenVINO's conveniences.
namespace nibble::python {

namespace nb = nanobind;
using namespace nb::literals;
using Released = nb::call_guard<WithoutGil>;

/// A copy of anything that NumPy can make an array of. With a `type`, it is converted to that.
Tensor to_tensor(nb::handle array, const std::optional<std::string>& type = {});
/// Shares the tensor's memory, but for bf16, which becomes f32.
nb::object to_array(const Tensor& tensor);

/// A name from a model, which need not be valid UTF-8.
nb::str to_text(std::string_view text);

/// Holds a Python function so that any thread may copy and drop it. Calling it needs a Callback and the GIL.
std::shared_ptr<nb::callable> shared(nb::callable function);

/// Asks an object's work to end, from any thread, and returns whether what runs in the background has.
bool stop(InferRequest& request, std::recursive_mutex& mutex);
bool stop(Generator& generator, std::recursive_mutex& mutex);
bool stop(Kernels& kernels, std::recursive_mutex& mutex);

/// An object that one thread at a time may use, and that is used and destroyed without the GIL.
template <class T>
class Locked {
 public:
  explicit Locked(T object, std::shared_ptr<std::recursive_mutex> mutex = std::make_shared<std::recursive_mutex>())
      : object_(std::make_unique<T>(std::move(object))), mutex_(std::move(mutex)) {
    if constexpr (requires { stop(*object_, *mutex_); }) {
      at_exit_ = std::make_unique<StoppedAtExit>([held = object_.get(), lock = mutex_] { return stop(*held, *lock); });
    }
  }
  Locked(Locked&&) noexcept = default;
  ~Locked() {
    if (!object_) return;
    const WithoutGil released;
    at_exit_.reset();
    if (has_abandoned_callback()) std::ignore = object_.release();
    object_.reset();
  }

  template <class Action>
  auto use(const Action& action) {
    // In a forked child, the mutex may belong to a thread that is gone.
    ocl::require_own_driver();
    const WithoutGil released;
    const std::scoped_lock lock(*mutex_);
    return action(*object_);
  }

  /// For the calls that any thread may make at any time.
  T& unlocked() { return *object_; }
  const std::shared_ptr<std::recursive_mutex>& mutex() const { return mutex_; }

 private:
  std::unique_ptr<T> object_;
  std::shared_ptr<std::recursive_mutex> mutex_;
  std::unique_ptr<StoppedAtExit> at_exit_;
};

/// An argument on its way from Python. A function among them calls back into it.
template <class T>
const T& passed(const T& argument) {
  return argument;  // NOLINT(bugprone-return-const-ref-from-parameter): it is used within the caller's expression.
}

template <class Result, class... Args>
std::function<Result(Args...)> passed(const std::function<Result(Args...)>& function) {
  if (!function) return {};
  return [function](Args... args) {
    const Callback callback;
    return function(args...);
  };
}

/// A method of T as a function of Locked<T>.
template <class T, class Result, class... Args>
auto locked(Result (T::*method)(Args...)) {
  return [method](Locked<T>& self, Args... args) {
    return self.use([&](T& object) { return (object.*method)(passed(args)...); });
  };
}

template <class T, class Result, class... Args>
auto locked(Result (T::*method)(Args...) const) {
  return [method](Locked<T>& self, Args... args) {
    return self.use([&](T& object) { return (object.*method)(passed(args)...); });
  };
}

/// Fails on a key that is no field of Options.
Options to_options(const nb::dict& given);

void bind_reports(nb::module_& module);
void bind_models(nb::module_& module);
void bind_generation(nb::module_& module);
void bind_kernels(nb::module_& module);
void bind_ranks(nb::module_& module);

}  // namespace nibble::python
