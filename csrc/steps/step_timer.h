// Folds one rank's training thread into a row for each step, and says where that thread now is.
#pragma once

#include "spans/device_time.h"
#include "spans/metrics.h"
#include "spans/pass.h"
#include "steps/operations.h"

namespace stepring::spans {

struct StepMark {
  int64_t key;  // the step, made to rise even where the program's numbers repeat
  int64_t step;
  int64_t end_ns;
  int64_t epoch;     // how many had begun
  int64_t training;  // how many others came before it in the process
};

struct StepRow {
  StepMark mark;
  bool whole;  // false if events may be missing from it
  std::array<float, kPhaseLimit> seconds;
  bool rejoins = false;  // after steps that it sat out, whose collectives it may have shadowed
  float size = 0;        // its tokens, or else flops or samples; 0 if unknown
};

// A step before whose batch the input ran out, an epoch began, or the ranks met more than usual.
struct EpochEdge {
  int64_t key;
  uint64_t completed;  // steps before it
  double from_s;       // the end of the step before
  double end_s;
  double idle_s;   // before the batch, but for the wait for input
  double usual_s;  // of the steps before
};

// Where the thread is or, once the process has ended, where it was when things began to fail.
struct Position {
  int64_t key = -1;  // of its last completed step
  int64_t step = kNoStep;
  Phase phase = kBetween;
  Phase reached = kBetween;  // the phase of the latest span that it began in this step
  int64_t entered_ns = 0;
  int64_t moved_ns = 0;  // its latest event
  int64_t until_ns = 0;  // when it failed or ended
  int64_t step_ns = 0;   // a moving average of its steps
  int loops_open = 0;    // TRAINING and EPOCH spans
  bool training_over = false;
  bool at_edge = false;   // the step that it is in will be an EpochEdge
  int64_t edge_key = -1;  // of the last that was
};

class StepTimer {
 public:
  StepTimer(const std::string& run_path, const std::string& stream, Phases& phases,
            Vocabulary& vocabulary);

  // Reads on until it has a row with `key` or more, or `count` rows, or there is no more.
  void read(size_t count, int64_t key);
  bool wants(size_t count, int64_t key) const { return rows_.size() < count && released_ < key; }
  // Forgets the rows up to `key`, and those that have yet to come.
  void pass_over(int64_t key);
  // Reads on until a step has ended after that time, or has `key` or more.
  void read_past(double time_s, int64_t key);
  // Before the step at `edge`, other ranks did `steps` more, in `seconds`. Later keys rise by that.
  void sit_out(EpochEdge edge, int64_t steps, double seconds);

  const std::vector<EpochEdge>& edges() const { return edges_; }
  int64_t sat_out() const { return sat_out_; }
  const std::vector<StepRow>& rows() const { return rows_; }
  const OperationLog& operations() const { return operations_; }
  const Position& position() const { return failed_at_ && pass_.ended() ? *failed_at_ : now_; }
  // The same or, if it failed on waking from a long silence in that step, where it was during it.
  const Position& position_in_pause() const;
  uint64_t completed() const { return completed_; }
  // Whether no event is missing from its last completed step, or since.
  bool lately_whole() const { return !spoilt_ || *spoilt_ + 1 < completed_; }
  // The longest that it has gone without an event in a phase, in the worst step and the next worst.
  const std::array<int64_t, 2>& silences(Phase phase) const { return silences_[phase]; }

  void on_chunk();
  void on_event(const Event& event, const Span* span);
  void on_span(const Span& span, const Ending& ending);

 private:
  struct Open {
    uint64_t id;
    Phase phase;
  };

  struct Sample {
    int64_t time_ns;
    std::string attributes;
  };

  void advance(int64_t time_ns);
  void hold_sample(Event event);
  void place_samples(int64_t until_ns);
  void note_failure(int64_t time_ns);
  void enter(Phase phase);
  void learn_silences();
  void release_shares(StepRow row, int64_t shares);
  void take_device_time(int64_t step, const DeviceTime& time);
  void take_size(Event event);
  void note_edge();
  void release(const StepRow& row);
  void begin(const Span& span);
  void begin_batch(const Span& span);
  void end_batch(const Span& span, Status status);
  Phase phase_of(const Span& span);

  Pass<StepTimer> pass_;
  Phases& phases_;
  OperationLog operations_;
  std::vector<StepRow> rows_;
  std::deque<StepRow> awaiting_;  // their device times
  int64_t released_ = -1;         // the key of the latest row
  int64_t passed_ = -1;
  bool device_timed_ = false;
  size_t device_lag_ = 0;  // the most steps by which a device time has come late

  std::optional<uint32_t> thread_;  // that runs the batches
  std::vector<Open> open_;          // its spans that have a phase, but for the batch
  std::vector<Sample> samples_;     // of its stack, until its record has passed them
  std::optional<uint64_t> batch_;
  Phase gap_ = kBetween;  // the phase while none of `open_` is
  Position now_;
  std::optional<Position> failed_at_;
  std::optional<Position> paused_at_;
  std::array<int64_t, kPhaseLimit> spent_{};
  std::array<int64_t, kPhaseLimit> quiet_{}, quiet_before_{};  // in this step, and the last
  std::array<std::array<int64_t, 2>, kPhaseLimit> silences_{};
  float share_s_ = 0;        // of each batch, in the latest call that ran several
  int64_t loaded_step_ = 0;  // keys count from it, as other ranks may not have learnt it
  int64_t last_step_ = kNoStep;
  int64_t epochs_ = 0;
  std::vector<EpochEdge> edges_;
  int64_t sat_out_ = 0;
  int64_t ended_ns_ = 0, last_step_ns_ = 0;      // of its last completed step
  uint64_t meetings_ = 0, meetings_before_ = 0;  // collectives outside the batch: now, and then
  int64_t trainings_ = 0;
  float size_ = 0;      // of the open batch
  int size_merit_ = 1;  // of the best measure of it that has been logged
  uint64_t completed_ = 0;
  uint64_t absent_ = 0;             // events, from the journal
  std::optional<uint64_t> spoilt_;  // how many steps were complete when events last went missing
  bool whole_ = true;
  bool drops_ = false;  // so a jump in the steps is no choice of the program's
};

}  // namespace stepring::spans
