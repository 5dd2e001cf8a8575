// Gives each event of a process its step, where the program did not.
#pragma once

#include "base/event.h"

namespace stepring {

class StepCounter {
 public:
  int64_t next() const { return next_; }
  int64_t latest() const { return latest_; }
  void set_next(int64_t step) { next_ = step; }
  bool is_validating(uint32_t thread) const {
    return validations_ > 0 && thread == validating_thread_;
  }

  // `step` is what the program gave, or kNoStep. An END takes none: it has its START's.
  [[gnu::always_inline]] int64_t assign(Kind kind, NameId name, int64_t step, uint32_t thread) {
    if (name < name::kFirstUser) {
      if (name >= name::kProcessStart && name <= name::kProcessLost) return kNoStep;
      if (kind == Kind::kStart) return start(name, step, thread);
      if (kind == Kind::kEnd) end(name);
    }
    return step != kNoStep || kind == Kind::kEnd ? step : latest_;
  }

 private:
  int64_t start(NameId name, int64_t step, uint32_t thread) {
    const bool validating = is_validating(thread);
    switch (name) {
      case name::kBatch:
        if (validating) return kNoStep;
        latest_ = step != kNoStep ? step : next_;
        next_ = latest_ + (latest_ < kMaxStep);
        in_batch_ = true;
        batch_thread_ = thread;
        return latest_;
      case name::kData:
        if (validating) return kNoStep;
        if (step != kNoStep) return step;
        return in_batch_ && thread == batch_thread_ ? latest_ : next_;
      case name::kTraining:
      case name::kEpoch:
        ++outer_depth_;
        return step;
      case name::kValidation:
        if (validations_++ == 0) {
          validating_thread_ = thread;
          validating_depth_ = outer_depth_;
        }
        break;
    }
    return step != kNoStep ? step : latest_;
  }

  void end(NameId name) {
    if (name == name::kBatch) in_batch_ = false;
    if (name == name::kValidation && validations_ > 0) --validations_;
    if ((name == name::kTraining || name == name::kEpoch) && outer_depth_ > 0) {
      // What was left open inside it is over too.
      if (--outer_depth_ < validating_depth_) validations_ = 0;
      in_batch_ = false;
    }
  }

  int64_t next_ = 0;
  int64_t latest_ = kNoStep;
  bool in_batch_ = false;
  uint32_t batch_thread_ = 0;
  uint32_t validating_thread_ = 0;
  uint64_t validations_ = 0;
  uint64_t outer_depth_ = 0;  // open TRAINING and EPOCH spans
  uint64_t validating_depth_ = 0;
};

}  // namespace stepring
