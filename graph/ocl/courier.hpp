#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

namespace nibble::ocl {

/// Does a queue's jobs for the host in turn, on a thread that starts with the first and ends when it is dismissed.
class Courier : public std::enable_shared_from_this<Courier> {
 public:
  struct Job {
    std::function<void()> work;
    /// Lets the queue go on, whether or not the work failed.
    std::function<void()> release;
  };

  /// `enqueue` gives the job its place in the queue. No other job comes between that and its place here.
  void post(const std::function<Job()>& enqueue);
  /// Throws the failure of any job so far, since the commands behind it ran on wrong data.
  void check();
  /// The jobs that are posted still run.
  void dismiss();

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Job> jobs_;
  std::exception_ptr failure_;
  bool started_ = false, dismissed_ = false;
};

}  // namespace nibble::ocl
