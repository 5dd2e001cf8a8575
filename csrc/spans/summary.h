// Folds a stream into what a report needs of it.
#pragma once

#include "spans/device_time.h"
#include "spans/durations.h"
#include "spans/metrics.h"
#include "spans/pass.h"
#include "spans/totals.h"

namespace stepring::spans {

// An event, and what the process was in the middle of.
struct Moment {
  int64_t time_ns = 0;
  int64_t step =
      kNoStep;  // of the open batch, else of the newest open span, else of the last batch
  NameId name = 0;
  std::string attributes;
  std::vector<NameId> open_spans;  // oldest first

  void transfer(Archive& archive) {
    using enum journal::field::Moment;
    archive(kTimeNs, time_ns, kStep, step, kName, name, kAttributes, attributes, kOpenSpans,
            open_spans);
  }
};

struct NameTotals {
  Durations ok;
  std::array<uint64_t, 4> by_status{};
  uint64_t single_events = 0;
  int64_t not_ok_ns = 0;

  void transfer(Archive& archive) {
    using enum journal::field::NameTotals;
    archive(kOk, ok, kByStatus, by_status, kSingleEvents, single_events);
    if (not_ok_ns != 0 || archive.loading()) archive(kNotOkNs, not_ok_ns);
  }
};

class Summary {
 public:
  static constexpr size_t kMaxExceptions = 16;  // the latest are kept
  static constexpr size_t kMaxStacks = 32;

  Summary(const std::string& run_path, const std::string& stream);

  // Takes in what has been written since the last call, stopping once it has read `enough_bytes`.
  // False if nothing has changed.
  bool update(uint64_t enough_bytes = UINT64_MAX);

  // For spans/folder.h.
  void read_through(uint64_t segment);
  void transfer(Archive& archive);

  const Pass<Summary>& pass() const { return pass_; }
  std::optional<int64_t> first_ns() const { return first_ns_; }
  int64_t first_step() const { return first_step_; }  // of its first training batch
  int64_t last_ns() const { return last_ns_; }
  int64_t latest_step() const { return latest_step_; }
  std::optional<int64_t> latest_batch_ns() const { return latest_batch_ns_; }  // when it began
  const std::vector<NameTotals>& totals() const { return totals_; }            // by NameId
  // In the framework's own count of optimizer steps: where it began, and how far it has got.
  std::optional<int64_t> first_global_step() const { return first_global_step_; }
  int64_t next_global_step() const { return next_global_step_; }
  const std::deque<Moment>& exceptions() const { return exceptions_; }
  // The latest, and those of the longest standstills, in order.
  const std::deque<Moment>& stacks() const { return stacks_; }
  uint64_t device_steps() const { return device_steps_; }
  const DeviceTime& device_time() const { return device_time_; }  // of all those steps
  const Metrics& metrics() const { return metrics_; }
  const std::optional<Extent>& folded() const { return folded_; }
  // Those of the segments, and of totals that cannot be read.
  uint64_t skipped_bytes() const { return pass_.reader().skipped_bytes() + unreadable_bytes_; }
  // The end of the process or, until there is one, the latest event's time.
  Moment last() const;

  void on_chunk() {}
  void on_event(const Event& event, const Span* span);
  void on_span(const Span& span, const Ending& ending);

 private:
  // With a `track`, of the spans whose own agrees with it in the bits of `mask`.
  Moment moment(const Event& event, std::optional<Track> track, Track mask = UINT64_MAX) const;
  void keep_stack(const Event& event);
  void note_global_step(std::string_view attributes);
  NameTotals& totals_of(NameId name);

  Pass<Summary> pass_;
  std::optional<int64_t> first_ns_;
  int64_t last_ns_ = INT64_MIN;
  int64_t first_step_ = kNoStep;
  int64_t latest_step_ = kNoStep;
  std::optional<int64_t> latest_batch_ns_;
  std::optional<int64_t> first_global_step_;
  int64_t next_global_step_ = 0;
  uint64_t latest_checkpoint_ns_ = 0;
  std::vector<NameTotals> totals_;
  std::deque<Moment> exceptions_;
  std::deque<Moment> stacks_;
  std::optional<Moment> end_;
  std::optional<Extent> folded_;
  uint64_t unreadable_bytes_ = 0;
  uint64_t device_steps_ = 0;
  DeviceTime device_time_{};
  Metrics metrics_;
};

}  // namespace stepring::spans
