#include "src/plugin/worker.hpp"

#include <condition_variable>
#include <mutex>
#include <utility>

#include "base/fail.hpp"
#include "graph/ocl/fork.hpp"

namespace nibble {
namespace {

constexpr std::string_view busy_message = "the request is busy with an asynchronous inference: wait for it first";

template <class Action>
std::exception_ptr failure_of(const Action& action) {
  try {
    action();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

/// It outlives the Worker if a callback drops the last handle on the request.
struct Worker::Shared {
  /// In a forked child the thread is gone, perhaps with the mutex held.
  std::unique_lock<std::mutex> lock() {
    ocl::require_own_driver();
    return std::unique_lock(mutex);
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::function<void()> job;
  Callback callback;
  std::exception_ptr failure;
  bool busy = false, calling = false, closing = false;
};

Worker::Worker() : shared_(std::make_shared<Shared>()) {}

Worker::~Worker() {
  if (!thread_.joinable()) return;
  if (ocl::driver_is_inherited()) {
    // The thread does not exist here, so it can be neither joined nor detached. Its share keeps `shared_` alive.
    std::construct_at(&thread_);
    return;
  }
  {
    const std::scoped_lock lock(shared_->mutex);
    shared_->closing = true;
  }
  shared_->changed.notify_all();
  thread_.get_id() == std::this_thread::get_id() ? thread_.detach() : thread_.join();
}

void Worker::serve(const std::shared_ptr<Shared>& shared) {
  std::unique_lock lock(shared->mutex);
  while (true) {
    shared->changed.wait(lock, [&] { return shared->job || shared->closing; });
    if (!shared->job) return;
    const std::function<void()> job = std::exchange(shared->job, {});
    lock.unlock();
    const std::exception_ptr failure = failure_of(job);
    lock.lock();
    shared->failure = failure;
    shared->busy = false;
    shared->calling = true;
    Callback callback = shared->callback;
    lock.unlock();
    const std::exception_ptr of_callback = callback ? failure_of([&] { callback(failure); }) : nullptr;
    callback = nullptr;
    lock.lock();
    if (!shared->failure) shared->failure = of_callback;
    shared->calling = false;
    shared->changed.notify_all();
  }
}

void Worker::require_idle() const {
  const auto lock = shared_->lock();
  if (shared_->busy) fail("{}", busy_message);
}

void Worker::set_callback(Callback callback) {
  if (ocl::driver_is_inherited()) return;  // Nothing will call it, and a clean-up must not fail.
  const auto lock = shared_->lock();
  std::swap(shared_->callback, callback);
}

void Worker::start(std::function<void()> job) {
  const auto lock = shared_->lock();
  if (shared_->busy) fail("{}", busy_message);
  if (!thread_.joinable()) thread_ = std::thread(serve, shared_);
  shared_->job = std::move(job);
  shared_->failure = nullptr;
  shared_->busy = true;
  shared_->changed.notify_all();
}

bool Worker::wait(std::optional<std::chrono::milliseconds> timeout) {
  auto lock = shared_->lock();
  if (thread_.get_id() == std::this_thread::get_id()) fail("a callback cannot wait for its own request");
  const auto has_ended = [&] { return !shared_->busy && !shared_->calling; };
  if (timeout && !shared_->changed.wait_for(lock, *timeout, has_ended)) return false;
  shared_->changed.wait(lock, has_ended);
  if (shared_->failure) std::rethrow_exception(std::exchange(shared_->failure, nullptr));
  return true;
}

}  // namespace nibble
