// Lets threads read ranks side by side, and still number new names as one thread would have.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "base/posix.h"

namespace stepring {

class Turns {
 public:
  // Calls `work` with each place below `places`. If any throws, so does this, as the lowest did.
  void run(size_t places, size_t threads, const std::function<void(size_t)>& work) {
    const size_t groups = (places + kGroup - 1) / kGroup;
    if (threads < 2 || groups < kFewGroups) {
      for (size_t place = 0; place < places; ++place) work(place);
      return;
    }
    std::vector<bool> done(groups);
    size_t next = turn_ = 0, failed = groups;
    std::exception_ptr failure;
    const auto take_groups = [&] {
      for (std::unique_lock lock(mutex_); next < failed;) {
        const size_t group = next++;
        lock.unlock();
        awaited_ = group;
        std::exception_ptr error;
        try {
          for (size_t i = group * kGroup; i < std::min((group + 1) * kGroup, places); ++i) work(i);
        } catch (...) {
          error = std::current_exception();
        }
        awaited_.reset();
        lock.lock();
        if (error && group < failed) failure = error, failed = group;
        for (done[group] = true; turn_ < groups && done[turn_];) ++turn_;
        moved_.notify_all();
      }
    };
    std::vector<std::thread> helpers;
    helpers.reserve(threads);
    try {
      while (helpers.size() + 1 < threads) {
        helpers.push_back(start_thread("stepring-steps", take_groups));
      }
    } catch (const std::exception&) {  // those that there are will do it all
    }
    take_groups();
    for (std::thread& each : helpers) each.join();
    if (failure) std::rethrow_exception(failure);
  }

  // Within `work`, returns once all lower places are done. No higher one gets past it meanwhile.
  void await() {
    if (!awaited_) return;
    std::unique_lock lock(mutex_);
    moved_.wait(lock, [&] { return turn_ == *awaited_; });
    awaited_.reset();
  }

 private:
  static constexpr size_t kGroup = 8;  // places that a thread takes at once
  static constexpr size_t kFewGroups = 8;

  static inline thread_local std::optional<size_t> awaited_;  // its group, until that has its turn

  std::mutex mutex_;
  std::condition_variable moved_;
  size_t turn_ = 0;  // the lowest group that is not done
};

}  // namespace stepring
