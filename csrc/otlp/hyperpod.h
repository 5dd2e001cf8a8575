// Log records as the agent of SageMaker HyperPod takes them; docs/hyperpod.md has the format.
#pragma once

#include <deque>

#include "otlp/items.h"

namespace stepring::otlp {

class HyperPodWire {
 public:
  // Nothing unless the process's About asks for this format.
  static std::optional<HyperPodWire> of(const journal::Reader& reader);

  bool exports(const journal::State& state) const {
    return all_ranks_ || (state.rank == 0 && (state.flags & kChild) == 0);
  }

  // What a record says beyond its event.
  struct Place {
    int64_t time_ns;
    uint64_t span_id;
    int64_t global_step;
    bool ends_whole_save;  // so that a CHECKPOINT_ASYNC_END has to be made up
  };

  // For every event, sent or not, so that a feed gives the same records from any cursor.
  // The arguments are those of put_log_record.
  Place place(const Names& names, const Event& event, const spans::Span* span, int64_t global_step);

  // Writes 1 + `place.ends_whole_save` records, in at most kMaxItemBytes.
  char* put(char* out, const Names& names, const Event& event, const spans::Span* span,
            const Place& place) const;

 private:
  HyperPodWire() = default;
  char* put_record(char* out, const Names& names, const Event& event, int64_t step,
                   const Place& place, bool made_up) const;

  std::string job_name_;
  uint64_t process_hash_ = 0;
  bool all_ranks_ = false;
  int64_t latest_global_step_ = kNoStep;
  std::deque<Place> sync_ends_;  // of the checkpoints whose background part may yet end
};

}  // namespace stepring::otlp
