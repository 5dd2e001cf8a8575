// CLOCK_MONOTONIC for the price of reading the cycle counter.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "base/posix.h"

namespace stepring::ring {

// Whether the kernel itself keeps time by the counter, and so vouches that it is steady.
bool cycle_counter_is_trusted();

struct SystemTime {
  bool trusted() const { return cycle_counter_is_trusted(); }
  int64_t nanoseconds() const { return monotonic_ns(); }
  uint64_t ticks() const {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t value;
    // Without the barrier, the counter can be read ahead of the code before it.
    asm volatile("isb; mrs %0, cntvct_el0" : "=r"(value) : : "memory");
    return value;
#else
    return 0;
#endif
  }
};

// Reads the true clock at least every kWindowNs, and in between scales the counter by a rate that
// it learns as it goes. A counter that jumps either way leaves the window and is noticed, so the
// error stays below kWindowNs whatever happens. Never goes back. For one thread.
template <typename Source = SystemTime>
class Clock {
 public:
  static constexpr int64_t kWindowNs = 4 * kMillisecond;

  explicit Clock(Source source = {}) : source_(source) {}

  int64_t now() {
    const uint64_t elapsed = source_.ticks() - anchor_.ticks;
    const int64_t ns = elapsed < window_ticks_ ? anchor_.ns + scale(elapsed) : anchor();
    return last_ = std::max(last_, ns);
  }

  // `ns`, brought between the latest time handed out and now. A negative one is for an overlay: an
  // event that does not keep a later call from going back past it. -1 asks for now, and any other
  // for exactly `-ns`.
  int64_t backdate(int64_t ns) {
    if (ns < -1) return -ns;
    const int64_t earliest = last_ == overlay_ ? before_overlays_ : last_;
    if (ns < 0) {
      before_overlays_ = earliest;
      return overlay_ = now();
    }
    return last_ = std::clamp(ns, earliest, now());
  }

 private:
  struct Reading {
    uint64_t ticks = 0;
    int64_t ns = 0;
  };

  int64_t scale(uint64_t ticks) const { return static_cast<int64_t>(ticks * rate_ >> 32); }

  [[gnu::noinline]] int64_t anchor() {
    if (!source_.trusted()) return source_.nanoseconds();
    const uint64_t before = source_.ticks();
    const int64_t ns = source_.nanoseconds();
    const uint64_t spread = source_.ticks() - before;
    window_ticks_ = 0;
    if (spread > kMaxSpreadTicks) return ns;  // interrupted: the two do not belong together
    anchor_ = {before + spread / 2, ns};

    const int64_t baseline_ns = anchor_.ns - base_.ns;
    const auto baseline_ticks = static_cast<int64_t>(anchor_.ticks - base_.ticks);
    if (base_.ns == 0 || baseline_ticks <= 0) return restart();
    if (baseline_ns >= kWindowNs) {
      const double rate =
          0x1p32 * static_cast<double>(baseline_ns) / static_cast<double>(baseline_ticks);
      const auto known = static_cast<double>(rate_);
      // Time daemons slew by 0.05% at the most, so more than this is a jump.
      if (rate < 1 || rate > 0x1p44 || (rate_ != 0 && std::abs(rate - known) > known / 500)) {
        return restart();
      }
      // A rate counts once two baselines in a row agree on it.
      confirmed_ = rate_ != 0;
      rate_ = static_cast<uint64_t>(rate);
      if (!confirmed_ || baseline_ns > kSecond) base_ = anchor_;
    }
    if (confirmed_) window_ticks_ = (static_cast<uint64_t>(kWindowNs) << 32) / rate_;
    return ns;
  }

  int64_t restart() {
    base_ = anchor_;
    rate_ = 0;
    confirmed_ = false;
    return anchor_.ns;
  }

  static constexpr uint64_t kMaxSpreadTicks = 2000;

  Reading anchor_;
  uint64_t window_ticks_ = 0;
  uint64_t rate_ = 0;  // nanoseconds a tick, times 2^32
  int64_t last_ = 0;
  int64_t overlay_ = 0;
  int64_t before_overlays_ = 0;
  Reading base_;  // where the measurement of the rate began
  bool confirmed_ = false;
  [[no_unique_address]] Source source_;
};

}  // namespace stepring::ring
