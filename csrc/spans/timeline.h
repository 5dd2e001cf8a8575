// Sorts each instant of one rank's training into a bucket, in memory that does not grow with it.
#pragma once

#include <map>

#include "spans/durations.h"
#include "spans/pass.h"
#include "spans/totals.h"

namespace stepring::spans {

// The time in each bucket from the start of the first batch up to `time_ns`.
struct Tally {
  int64_t time_ns = 0;
  int64_t checkpoint = 0;
  int64_t validation = 0;
  int64_t input = 0;
  int64_t productive = 0;

  void transfer(Archive& archive) {
    using enum journal::field::Tally;
    archive(kTimeNs, time_ns, kCheckpoint, checkpoint, kValidation, validation, kInput, input,
            kProductive, productive);
  }
};

// A set of steps, as ranges with a stride. It grows only where the steps change their stride.
class StepSet {
 public:
  void add(int64_t step);
  uint64_t count_from(int64_t step) const;
  int64_t highest() const { return ranges_.empty() ? kNoStep : ranges_.rbegin()->second.last; }
  void transfer(Archive& archive);

 private:
  struct Range {
    int64_t last = 0;
    int64_t stride = 1;
  };

  std::map<int64_t, Range> ranges_;  // by their first steps
};

// Only the spans of the thread that runs the batches count: those of others do not block training.
class Timeline {
 public:
  // Time after `until_ns` is in no tally. Earlier attempts completed steps up to `done_before`.
  Timeline(const std::string& run_path, const std::string& stream, int64_t until_ns,
           int64_t done_before);

  // Reads on until it has the events before `cursor`.
  void update(uint64_t cursor);
  uint64_t cursor() const { return pass_.reader().cursor(); }

  // For spans/folder.h, which cannot know `done_before`, and so keeps a tally for several.
  void watch_for(const std::vector<int64_t>& done_before);
  void read_through(uint64_t segment);
  void transfer(Archive& archive);

  // False if the redoing ended, or `until_ns` fell, at an unforeseen place among folded events.
  bool exact() const { return exact_; }

  struct FirstBatch {
    int64_t start_ns = 0;
    int64_t duration = 0;  // 0 unless it was completed
    int64_t productive = 0;
    int64_t extra_batches = 0;  // that the same call ran
    void transfer(Archive& archive) {
      using enum journal::field::FirstBatch;
      archive(kStartNs, start_ns, kDuration, duration, kProductive, productive);
      archive(kExtraBatches, extra_batches);
    }
  };
  const std::optional<FirstBatch>& first_batch() const { return first_batch_; }
  const Tally& redone() const { return redo_.tally; }    // at the end of the last step done before
  const Tally& completed() const { return completed_; }  // at the last batch, validation or save
  const Tally& latest() const { return tally_; }

  // These two are of all completed training batches, whenever they ended.
  const StepSet& steps() const { return steps_; }
  const Durations& batches() const { return batches_; }

  void on_chunk();
  void on_event(const Event& event, const Span* span);
  void on_span(const Span& span, const Ending& ending);

 private:
  enum Cover { kCheckpoint, kValidation, kInput, kBatch, kAnother, kNone };
  using Depths = std::array<uint32_t, kNone>;

  struct Redo {
    int64_t done_before = kNoStep;
    bool going_on = true;
    Tally tally{};
    void transfer(Archive& archive) {
      using enum journal::field::Redo;
      archive(kDoneBefore, done_before, kGoingOn, going_on, kTally, tally);
    }
  };

  template <typename Visit>
  void for_each_redo(Visit&& visit) {
    visit(redo_);
    std::ranges::for_each(watched_, visit);
  }
  void take_up(const Totals& totals);
  Cover cover_of(const Span& span) const;
  Depths& depths_of(const Span& span);
  void advance(int64_t time_ns, const Span* ended = nullptr);
  bool is_wait_for_ranks(const Span& span) const;
  void begin_batch(const Span& span);
  void end_batch(const Span& span, const Ending& ending);

  Pass<Timeline> pass_;
  const int64_t until_ns_;
  Redo redo_;
  std::vector<Redo> watched_;
  bool exact_ = true;

  uint32_t thread_ = 0;  // that runs the batches
  Depths depths_{};      // of its open spans
  std::unordered_map<uint32_t, Depths> other_threads_;
  std::optional<FirstBatch> first_batch_;
  uint64_t first_batch_id_ = 0;
  int64_t batch_start_ns_ = INT64_MIN;
  int64_t in_batch_ = 0;  // productive if the batch is completed
  int64_t in_gaps_ = 0;   // productive if one more is
  int64_t last_step_ = kNoStep;
  bool incomplete_ = false;
  bool on_host_ = false;  // so a long time in no phase is no wait for a device
  int64_t first_step_ = kNoStep;
  Tally tally_, after_batch_, completed_;
  StepSet steps_;
  Durations batches_;
};

}  // namespace stepring::spans
