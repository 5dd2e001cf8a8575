// Records where the training thread is once it has stood still for longer than its usual step.
//
// The event is PYTHON_STACK, on that thread's track. It is no sign of progress.
//   stepring.stack      the text of stacks::to_text
//   stepring.workers    the same of each place where a loader worker is, with blank lines between
//   stepring.still_ns   for how long, at least, the thread had recorded nothing but pauses
//
// It also samples a thread that is often in a gap: in no span but its loops and its batch. A sample
// has only stepring.stack, and is shorter. The reader decides whether it really fell in a gap.
#pragma once

#include <deque>
#include <mutex>
#include <random>

#include "ring/writer.h"
#include "stacks/walk.h"

namespace stepring::ring {

// When a stack is due. It sees only counts and times.
class StackSchedule {
 public:
  static constexpr int64_t kBudgetBytes = 512 << 10;

  // Takes in the training thread's counts, and says whether to take a stack now.
  bool is_due(int64_t now, uint64_t events, uint64_t batches);
  // Follows each stack that was due, with 0 if none was recorded.
  void spend(int64_t now, size_t bytes);

  int64_t still_ns(int64_t now) const { return now - moved_at_; }
  bool taken() const { return taken_; }
  // How soon to look again.
  int64_t pause_ns(int64_t now) const;

 private:
  void learn_step(int64_t now, uint64_t batches);
  int64_t threshold_ns() const;

  uint64_t events_ = 0, batches_ = 0;
  int64_t looked_at_ = 0, moved_at_ = 0, stepped_at_ = 0, recorded_at_ = 0;
  int64_t due_ns_ = INT64_MAX;               // of standing still
  bool taken_ = false;                       // in this standstill
  std::deque<int64_t> steps_, standstills_;  // the latest lengths
  int64_t budget_ = kBudgetBytes, refilled_at_ = 0;
};

// When a sample is due. The looks come at random, and whether one is a sample is settled before it
// sees the thread, so each place's share of the samples is its share of the gaps' time.
class SampleSchedule {
 public:
  // Takes in a look at the training thread, and says whether to sample it now.
  bool is_due(int64_t now, bool in_gap, uint64_t batches);
  // From a half to one and a half times `pause_ns`, so that no loop can keep in step with it.
  int64_t vary(int64_t pause_ns);

 private:
  double gap_share_ = 0;  // of the latest looks
  uint64_t batches_ = 0;  // at the latest look that found a gap
  int64_t gapped_steps_ = 0, samples_ = 0, due_at_ = 0;
  std::minstd_rand random_{static_cast<uint32_t>(monotonic_ns())};
};

// Tells from a lane's own records whether its thread is in a gap, at no cost to that thread.
class GapFinder {
 public:
  // When the thread last recorded anything, if it is in one. `records` begin a block.
  std::optional<int64_t> gap_since(std::string_view records_untrusted);

 private:
  bool has_phases_ = false;  // without them, all of a batch is accounted for
};

class StackWatch {
 public:
  StackWatch(Writer& writer, const stacks::Layout& layout) : writer_(writer), layout_(layout) {}

  // For the keeper. Returns how soon to call it again.
  int64_t look();
  // For any thread. No stack is recorded after it returns.
  void stop();

 private:
  size_t record(const Lane& trainer, uint64_t events, int64_t still_ns);
  void sample(const Lane& trainer, uint64_t events, int64_t now);
  // False if the thread has moved on since `events`, or there is no room.
  bool write(const Lane& trainer, uint64_t events, std::string_view attributes);
  // While the flusher keeps asking, takes the stack at each beat. The header's `stack_settled_at`
  // is since when it has been the one last recorded, or 0 if it moves or cannot be had.
  void settle(const Lane& trainer, uint64_t events, int64_t now);

  Writer& writer_;
  const stacks::Layout layout_;
  StackSchedule schedule_;
  SampleSchedule samples_;
  GapFinder gaps_;
  int64_t sample_at_ = 0;
  std::array<uint64_t, kMaxLanes> batches_{};  // by lane
  uint64_t all_batches_ = 0;
  size_t trainer_ = 1;  // until a batch says otherwise, the lane of the thread that began first
  Lane* own_ = nullptr;
  std::string latest_;
  stacks::Stack settling_;
  int64_t settling_since_ = 0;
  std::mutex writing_;
  bool stopped_ = false;
};

}  // namespace stepring::ring
