// Turns whole spans into starts and ends that nest.
#pragma once

#include <algorithm>
#include <map>

#include "files/slice.h"

namespace stepring::files {

// Takes the spans of a process in order of start, the longest first. One that partly overlaps
// another of its track goes on a further lane of that track.
class Nester {
 public:
  struct Open {
    int64_t start_ns;
    int64_t end_ns;
    Track track;
    uint64_t lane;
    Outcome outcome;
    std::string name;

    bool holds(const Slice& inner) const {
      return start_ns <= inner.start_ns && inner.end_ns <= end_ns;
    }
  };

  Nester() = default;
  Nester(const Nester&) = delete;

  // Visits and forgets what is over by then. Do so up to a span's start before opening it.
  template <typename Visit>
  void close(int64_t until_ns, Visit&& visit) {
    while (!ends_.empty() && ends_.front().time_ns <= until_ns) {
      const Stacks::iterator stack = ends_.front().stack;
      visit(stack->second.back());
      std::pop_heap(ends_.begin(), ends_.end());
      ends_.pop_back();
      stack->second.pop_back();
      if (stack->second.empty() && stacks_.size() > kKeptStacks) stacks_.erase(stack);
    }
  }

  // Returns its lane.
  uint64_t open(const Slice& span) {
    ++count_;
    uint64_t lane = 0;
    auto stack = stacks_.try_emplace({span.track, lane}).first;
    while (!has_room(stack->second, span)) {
      if (++lane == kReusedLanes) lane += count_;  // searching on would take quadratic time
      stack = stacks_.try_emplace({span.track, lane}).first;
    }
    stack->second.push_back(
        {span.start_ns, span.end_ns, span.track, lane, span.outcome, std::string(span.name)});
    ends_.push_back({span.end_ns, count_, stack});
    std::push_heap(ends_.begin(), ends_.end());
    return lane;
  }

  bool is_inside(const Slice& span, std::string_view name) const {
    const auto stack = stacks_.find({span.track, 0});
    if (stack == stacks_.end()) return false;
    return std::any_of(stack->second.begin(), stack->second.end(),
                       [&](const Open& outer) { return outer.name == name && outer.holds(span); });
  }

 private:
  static constexpr size_t kMaxDepth = 200;  // the pairer's limit is 256
  static constexpr uint64_t kReusedLanes = 32;
  static constexpr size_t kKeptStacks = 64;  // though empty, so that their memory is used again

  using Stacks = std::map<std::pair<Track, uint64_t>, std::vector<Open>>;

  struct End {
    int64_t time_ns;
    uint64_t number;
    Stacks::iterator stack;

    // The top of the heap is the earliest, and then the innermost.
    bool operator<(const End& other) const {
      return time_ns != other.time_ns ? time_ns > other.time_ns : number < other.number;
    }
  };

  static bool has_room(const std::vector<Open>& stack, const Slice& span) {
    return stack.empty() || (stack.size() < kMaxDepth && stack.back().holds(span));
  }

  Stacks stacks_;
  std::vector<End> ends_;
  uint64_t count_ = 0;
};

}  // namespace stepring::files
