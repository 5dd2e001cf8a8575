// The one thread that a writing process gains. It sleeps nearly always and never needs the GIL.
//
// It holds the ring's robust futex, so that the kernel marks the very moment the process dies;
// starts a helper whenever the place has no flusher; reports the flusher's troubles, since a
// helper has no standard error of its own; and takes stacks.
#pragma once

#include "ring/helper.h"
#include "ring/hub.h"
#include "ring/stack_watch.h"

namespace stepring::ring {

// How often a keeper sets Header::alive_at.
inline constexpr int64_t kBeatNs = 250 * kMillisecond;

class Keeper {
 public:
  Keeper(Place place, Header& header, const File& ring, HelperCommand helper, StackWatch* stacks);
  ~Keeper();

  // How many helpers in a row failed to take the ring on.
  int failures() const { return failures_; }
  // Whether a flusher is at work, or was so lately that its replacement can be expected.
  bool expects_flusher() const;
  // Prints the journal's first error, if there has been one, once.
  void report_journal_error();

 private:
  void run();
  void supervise();
  void rest(int64_t duration_ns);

  const Place place_;
  Header& header_;
  const File& ring_;
  const HelperCommand helper_;
  StackWatch* const stacks_;  // or null
  Latch started_;
  Latch stopping_;
  std::atomic<int> failures_{0};
  std::atomic<int64_t> attended_at_;
  std::atomic<int> reported_{0};
  bool ever_attended_ = false;
  bool awaiting_helper_ = false;
  uint64_t commits_ = 0;
  int64_t retry_at_ = 0;
  int64_t paced_at_ = INT64_MIN;
  std::thread thread_;
};

}  // namespace stepring::ring
