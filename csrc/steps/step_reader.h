// The ranks of one attempt, read side by side so that only a window of steps is ever held.
#pragma once

#include <limits>
#include <memory>

#include "steps/step_timer.h"
#include "steps/uneven_inputs.h"

namespace stepring::spans {

class StepReader {
 public:
  StepReader(std::string run_path, std::map<std::string, int> kept, size_t threads)
      : run_path_(std::move(run_path)), threads_(threads), vocabulary_(std::move(kept), turns_) {}

  // Its place in what follows is the number of those added before it.
  void add(const std::string& stream) {
    timers_.push_back(std::make_unique<StepTimer>(run_path_, stream, phases_, vocabulary_));
    timers_.back()->pass_over(passed_);
  }

  const Phases& phases() const { return phases_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }
  const std::vector<std::unique_ptr<StepTimer>>& timers() const { return timers_; }

  // Has each hold `count` rows, as far as it has them.
  void read(size_t count) { read_each(count, INT64_MAX); }

  // See UnevenInputs. There is a shift for each timer.
  bool align(int64_t until, std::span<const int64_t> shifts_ns) {
    if (timers_.size() < 2) return false;
    read_each(SIZE_MAX, until);
    const bool moved = UnevenInputs(timers_, shifts_ns).align(until);
    uneven_ |= moved;
    return moved;
  }

  // The place of the first that has `count` rows, or else the most. Later ones are not read.
  // With uneven inputs, it is the one that sat out the fewest of those steps.
  size_t find_leader(size_t count) {
    if (uneven_ && count > 0) {
      read(count);
      const auto lack = [&](const auto& timer) {
        const size_t held = std::min(timer->rows().size(), count);
        return std::pair(count - held, held > 0 ? timer->rows()[held - 1].mark.key : 0);
      };
      return static_cast<size_t>(std::ranges::min_element(timers_, {}, lack) - timers_.begin());
    }
    size_t leader = 0;
    for (size_t place = 0; place < timers_.size(); ++place) {
      timers_[place]->read(count, INT64_MAX);
      const size_t held = timers_[place]->rows().size();
      if (held >= count) return place;
      if (held > timers_[leader]->rows().size()) leader = place;
    }
    return leader;
  }

  void pass_over(int64_t key) {
    passed_ = std::max(passed_, key);
    for (const auto& timer : timers_) timer->pass_over(key);
  }

  // Fills seconds[phase][place][index of key], with NaN for a step that a rank lacks. `keys` rise.
  // With `consume` the rows are forgotten; without, nothing more is read.
  Operations gather(std::span<const int64_t> keys, bool consume, size_t phases, float* seconds) {
    const size_t stride = timers_.size() * keys.size();
    std::vector<decltype(StepRow::seconds)> steps(keys.size());
    Operations operations;
    operations.sizes.resize(keys.size());
    int32_t place = 0;
    for (const auto& timer : timers_) {
      auto row = timer->rows().begin();
      for (size_t i = 0; i < keys.size(); ++i) {
        while (row != timer->rows().end() && row->mark.key < keys[i]) ++row;
        if (consume && row == timer->rows().end()) {
          timer->pass_over(keys[i] - 1);
          timer->read(SIZE_MAX, keys[i]);
          row = timer->rows().begin();
        }
        if (row != timer->rows().end() && row->mark.key == keys[i] && row->whole) {
          steps[i] = row->seconds;
          operations.sizes[i] = std::max(operations.sizes[i], row->size);
          if (row->rejoins) continue;
          timer->operations().copy_step(keys[i], place, static_cast<int32_t>(i), operations);
        } else {
          steps[i].fill(std::numeric_limits<float>::quiet_NaN());
        }
      }
      // A phase at a time: `stride` is often a power of two, at which writes evict each other.
      for (size_t phase = 0; phase < phases; ++phase) {
        for (size_t i = 0; i < keys.size(); ++i) seconds[phase * stride + i] = steps[i][phase];
      }
      seconds += keys.size();
      ++place;
    }
    if (consume && !keys.empty()) pass_over(keys.back());
    return operations;
  }

  // Each rank's latest operations, as far as it has been read. See OperationLog::copy_latest.
  Operations latest() const {
    Operations operations;
    int32_t place = 0;
    for (const auto& timer : timers_) timer->operations().copy_latest(place++, operations);
    return operations;
  }

 private:
  void read_each(size_t count, int64_t key) {
    vocabulary_.settle();
    const auto wants = [&](const auto& timer) { return timer->wants(count, key); };
    const size_t threads = std::ranges::any_of(timers_, wants) ? threads_ : 1;
    turns_.run(timers_.size(), threads, [&](size_t place) { timers_[place]->read(count, key); });
  }

  const std::string run_path_;
  const size_t threads_;
  Turns turns_;
  Phases phases_{turns_};
  Vocabulary vocabulary_;
  std::vector<std::unique_ptr<StepTimer>> timers_;
  int64_t passed_ = -1;
  bool uneven_ = false;
};

}  // namespace stepring::spans
