#include "graph/ocl/courier.hpp"

#include <thread>
#include <utility>

namespace nibble::ocl {

void Courier::post(const std::function<Job()>& enqueue) {
  const std::scoped_lock lock(mutex_);
  // It is never joined, since a job may hold the last reference to the queue.
  if (!started_) std::thread([self = shared_from_this()] { self->serve(); }).detach();
  started_ = true;
  jobs_.push_back(enqueue());
  posted_.notify_one();
}

void Courier::check() {
  const std::scoped_lock lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
}

void Courier::dismiss() {
  const std::scoped_lock lock(mutex_);
  dismissed_ = true;
  posted_.notify_one();
}

void Courier::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return dismissed_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    Job job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    for (auto* step : {&job.work, &job.release}) {
      try {
        // What the work holds is let go before anyone who waits for the queue goes on.
        std::exchange(*step, {})();
      } catch (...) {
        const std::scoped_lock failed(mutex_);
        if (!failure_) failure_ = std::current_exception();
      }
    }
  }
}

}  // namespace nibble::ocl
