// Events that outlive the call that showed them, and a journal's reader that keeps them.
#pragma once

#include <vector>

#include "journal/reader.h"

namespace stepring::tests {

inline const std::string kStream = "0123456789abcdef0123";

struct Kept {
  explicit Kept(const Event& event)
      : time_ns(event.time_ns),
        step(event.step),
        track(event.track),
        span_id(event.span_id),
        name(event.name),
        kind(event.kind),
        status(event.status),
        attributes(event.attributes) {}

  bool operator==(const Kept&) const = default;

  int64_t time_ns;
  int64_t step;
  Track track;
  uint64_t span_id;
  NameId name;
  Kind kind;
  Status status;
  std::string attributes;
};

// Whether the steps are 0, 1, 2... with none missing or repeated.
inline bool counts_up(const std::vector<Kept>& events) {
  int64_t next = 0;
  return std::ranges::all_of(events, [&](const Kept& event) { return event.step == next++; });
}

struct Follower {
  explicit Follower(const std::string& run_path) : reader(run_path, kStream) {}

  Follower& catch_up() {
    while (reader.read(*this)) {
    }
    return *this;
  }

  void on_chunk() {}
  void on_gap() { ++gaps; }
  void on_event(const Event& event) {
    events.emplace_back(event);
    sequences.push_back(event.sequence);
  }

  journal::Reader reader;
  std::vector<Kept> events;
  std::vector<uint64_t> sequences;
  int gaps = 0;
};

}  // namespace stepring::tests
