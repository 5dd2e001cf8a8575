// The ranks of one attempt, read side by side so that only a window of steps is ever held.
#pragma once

#include <limits>
#include <memory>

#include "spans/pace.h"

namespace stepring::spans {

class Cohort {
 public:
  explicit Cohort(std::string run_path) : run_path_(std::move(run_path)) {}

  // Its place in what follows is the number of those added before it.
  void add(const std::string& stream) {
    paces_.push_back(std::make_unique<Pace>(run_path_, stream, phases_));
    paces_.back()->pass_over(passed_);
  }

  const Phases& phases() const { return phases_; }
  const std::vector<std::unique_ptr<Pace>>& paces() const { return paces_; }

  // Has each hold `count` rows, as far as it has them.
  void read(size_t count) {
    for (const auto& pace : paces_) pace->read(count, INT64_MAX);
  }

  // The place of the first that has `count` rows, or else the most. Later ones are not read.
  size_t find_leader(size_t count) {
    size_t leader = 0;
    for (size_t place = 0; place < paces_.size(); ++place) {
      paces_[place]->read(count, INT64_MAX);
      const size_t held = paces_[place]->rows().size();
      if (held >= count) return place;
      if (held > paces_[leader]->rows().size()) leader = place;
    }
    return leader;
  }

  void pass_over(int64_t key) {
    passed_ = std::max(passed_, key);
    for (const auto& pace : paces_) pace->pass_over(key);
  }

  // Fills seconds[phase][place][index of key], with NaN for a step that a rank lacks. `keys` rise.
  // With `consume` the rows are forgotten; without, nothing more is read.
  void gather(std::span<const int64_t> keys, bool consume, size_t phases, float* seconds) {
    const size_t stride = paces_.size() * keys.size();
    std::vector<decltype(StepRow::seconds)> steps(keys.size());
    for (const auto& pace : paces_) {
      auto row = pace->rows().begin();
      for (size_t i = 0; i < keys.size(); ++i) {
        while (row != pace->rows().end() && row->mark.key < keys[i]) ++row;
        if (consume && row == pace->rows().end()) {
          pace->pass_over(keys[i] - 1);
          pace->read(SIZE_MAX, keys[i]);
          row = pace->rows().begin();
        }
        if (row != pace->rows().end() && row->mark.key == keys[i] && row->whole) {
          steps[i] = row->seconds;
        } else {
          steps[i].fill(std::numeric_limits<float>::quiet_NaN());
        }
      }
      // A phase at a time: `stride` is often a power of two, at which writes evict each other.
      for (size_t phase = 0; phase < phases; ++phase) {
        for (size_t i = 0; i < keys.size(); ++i) seconds[phase * stride + i] = steps[i][phase];
      }
      seconds += keys.size();
    }
    if (consume && !keys.empty()) pass_over(keys.back());
  }

 private:
  const std::string run_path_;
  Phases phases_;
  std::vector<std::unique_ptr<Pace>> paces_;
  int64_t passed_ = -1;
};

}  // namespace stepring::spans
