// What a stream's chunks say of its process, for formats that have only events to carry it on.
#pragma once

#include <utility>

#include "journal/format.h"

namespace stepring::spans {

// It goes with the first event after each change, which is the same event at every reading.
class StateChanges {
 public:
  void on_chunk(const journal::State& state) {
    pending_ |= state.flags != state_.flags || state.losses != state_.losses;
    state_ = state;
  }

  // The state, if it is to go with this event.
  const journal::State* take() { return std::exchange(pending_, false) ? &state_ : nullptr; }

 private:
  journal::State state_;
  bool pending_ = true;
};

}  // namespace stepring::spans
