// A rank that runs out of input first sits out the others' last steps of an epoch, and its step
// numbers then trail theirs. This finds such gaps, so that like steps are compared.
#pragma once

#include <memory>

#include "steps/step_timer.h"

namespace stepring::spans {

class UnevenInputs {
 public:
  // `shifts_ns` brings each timer's times to the run's timeline.
  UnevenInputs(std::span<const std::unique_ptr<StepTimer>> timers,
               std::span<const int64_t> shifts_ns)
      : timers_(timers), shifts_ns_(shifts_ns) {}

  // Closes the gaps that begin up to the step `until`, which all have been read to. False if
  // there was none.
  bool align(int64_t until) {
    bool moved = false;
    for (auto first = edge_after(-1); first && first->key <= until;
         first = edge_after(first->key)) {
      const auto resumed = where_others_resumed(*first);
      for (size_t place = 0; resumed && place < timers_.size(); ++place) {
        for (const EpochEdge& each : timers_[place]->edges()) {
          if (const EpochEdge own = placed(each, place); sat_out(own, *resumed)) {
            timers_[place]->sit_out(each, resumed->key - own.key, resumed->from_s - own.from_s);
            moved = true;
            break;
          }
        }
      }
    }
    return moved;
  }

 private:
  // Whether the two steps were done together, after `own` had idled through those in between.
  static bool sat_out(const EpochEdge& own, const EpochEdge& other) {
    const auto steps = static_cast<double>(other.key - own.key);
    return steps > 0 && own.idle_s > steps * other.usual_s / 2 &&
           own.end_s > other.from_s + other.usual_s / 2 &&
           own.end_s < other.end_s + 2 * other.usual_s;
  }

  EpochEdge placed(EpochEdge edge, size_t place) const {
    edge.from_s += shift_s(place);
    edge.end_s += shift_s(place);
    return edge;
  }

  double shift_s(size_t place) const { return static_cast<double>(shifts_ns_[place]) * 1e-9; }

  // Of the edges at the next key that has any, the one with the longest wait.
  std::optional<EpochEdge> edge_after(int64_t key) const {
    std::optional<EpochEdge> first;
    for (size_t place = 0; place < timers_.size(); ++place) {
      const auto& edges = timers_[place]->edges();
      const auto next = std::ranges::upper_bound(edges, key, {}, &EpochEdge::key);
      if (next != edges.end() &&
          (!first || std::pair(next->key, -next->idle_s) < std::pair(first->key, -first->idle_s))) {
        first = placed(*next, place);
      }
    }
    return first;
  }

  std::optional<EpochEdge> where_others_resumed(const EpochEdge& own) {
    std::optional<EpochEdge> found;
    const double steps = std::min(4 * own.idle_s / std::max(own.usual_s, 1e-6), kMostSteps);
    if (steps < 1) return found;
    const int64_t most = own.key + static_cast<int64_t>(steps);
    for (size_t place = 0; place < timers_.size(); ++place) {
      timers_[place]->read_past(own.end_s - shift_s(place) - own.usual_s / 2, most);
      const auto& edges = timers_[place]->edges();
      auto each =
          std::ranges::upper_bound(edges, found ? found->key : own.key, {}, &EpochEdge::key);
      for (; each != edges.end() && each->from_s + shift_s(place) < own.end_s; ++each) {
        if (const EpochEdge other = placed(*each, place); sat_out(own, other)) found = other;
      }
    }
    return found;
  }

  static constexpr double kMostSteps = 1 << 16;  // that a rank is read ahead by

  const std::span<const std::unique_ptr<StepTimer>> timers_;
  const std::span<const int64_t> shifts_ns_;
};

}  // namespace stepring::spans
