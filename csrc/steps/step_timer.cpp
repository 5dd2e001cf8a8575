#include "steps/step_timer.h"

#include <numeric>

#include "spans/pauses.h"

namespace stepring::spans {
namespace {

constexpr uint64_t kWarmUpSteps = 3;
constexpr size_t kPatience = 20;  // steps
constexpr size_t kMostRows = 1 << 20;
constexpr int64_t kPauseNs = kSecond;
constexpr ptrdiff_t kLatestRows = 64;
constexpr size_t kMostSamplesHeld = 1024;

bool is_training_batch(const Span& span) {
  return span.name == name::kBatch && span.step != kNoStep && !span.in_validation;
}

// As plain stores: for `= {}`, GCC has a string instruction that is slow to start.
void clear(std::array<int64_t, kPhaseLimit>& times) {
  constexpr size_t kHalf = kPhaseLimit / 2;
  std::memset(&times[0], 0, kHalf * sizeof times[0]);
  std::memset(&times[kHalf], 0, (kPhaseLimit - kHalf) * sizeof times[0]);
}

double in_seconds(int64_t ns) { return static_cast<double>(ns) * 1e-9; }

// Those in which a rank may be while others train, the likeliest first.
template <typename Visit>
void for_each_idle_phase(const Phases& phases, Visit&& visit) {
  visit(kBetween);
  for (size_t phase = kFirstOwnPhase; phase < phases.columns().size(); ++phase) {
    if (phases.columns()[phase].after < kInBatch) visit(phase);
  }
  for (const Phase phase : {kAfterData, kInValidation, kInCheckpoint}) visit(phase);
}

}  // namespace

StepTimer::StepTimer(const std::string& run_path, const std::string& stream, Phases& phases,
                     Vocabulary& vocabulary)
    : pass_(run_path, stream, *this), phases_(phases), operations_(vocabulary, pass_.names()) {}

void StepTimer::read(size_t count, int64_t key) {
  while (wants(count, key) && pass_.advance()) {
  }
  pass_.rest();
  if (rows_.empty()) rows_.shrink_to_fit();  // there may be hundreds of attempts that are over
}

void StepTimer::pass_over(int64_t key) {
  passed_ = std::max(passed_, key);
  std::erase_if(rows_, [&](const StepRow& row) { return row.mark.key <= passed_; });
  operations_.pass_over(passed_);
  // The latest stay: a window may have closed while a rank sat out.
  const auto kept = std::ranges::upper_bound(edges_, passed_, {}, &EpochEdge::key);
  if (kept - edges_.begin() > 2) edges_.erase(edges_.begin(), kept - 2);
}

void StepTimer::read_past(double time_s, int64_t key) {
  while (in_seconds(ended_ns_) <= time_s && now_.key < key && pass_.advance()) {
  }
  pass_.rest();
}

void StepTimer::sit_out(EpochEdge edge, int64_t steps, double seconds) {
  const auto move = [&](int64_t& key) { key += key >= edge.key ? steps : 0; };
  const auto move_row = [&](StepRow& row) {
    if (row.mark.key == edge.key) {
      row.rejoins = true;
      auto left = static_cast<float>(std::max(seconds, 0.0));
      for_each_idle_phase(phases_, [&](size_t phase) {
        const float taken = std::min(left, row.seconds[phase]);
        row.seconds[phase] -= taken;
        left -= taken;
      });
    }
    move(row.mark.key);
  };
  std::ranges::for_each(rows_, move_row);
  std::ranges::for_each(awaiting_, move_row);
  for (EpochEdge& each : edges_) {
    if (each.key == edge.key) each.from_s += seconds, each.idle_s = 0;  // so it moves only once
    move(each.key);
  }
  for (Position* at :
       {&now_, failed_at_ ? &*failed_at_ : nullptr, paused_at_ ? &*paused_at_ : nullptr}) {
    if (at != nullptr) move(at->key), move(at->edge_key);
  }
  move(released_);
  operations_.renumber(move);
  sat_out_ += steps;
  spoilt_ = std::max(spoilt_.value_or(0), edge.completed);
}

void StepTimer::note_edge() {
  int64_t idle_ns = 0;
  for_each_idle_phase(phases_, [&](size_t phase) { idle_ns += spent_[phase]; });
  edges_.push_back({now_.key, completed_, in_seconds(ended_ns_), in_seconds(now_.moved_ns),
                    in_seconds(idle_ns), in_seconds(std::min(now_.step_ns, last_step_ns_))});
  now_.edge_key = now_.key;
}

const Position& StepTimer::position_in_pause() const {
  const Position& last = position();
  const bool woke = pass_.ended() && paused_at_ && paused_at_->key == last.key &&
                    last.until_ns - last.moved_ns <= kPauseNs;
  return woke ? *paused_at_ : last;
}

void StepTimer::on_chunk() {
  const journal::Reader& reader = pass_.reader();
  const Losses& losses = reader.state().losses;
  const uint64_t absent = reader.cursor() - reader.events();
  if (std::exchange(absent_, absent) != absent) {
    whole_ = false;
    spoilt_ = completed_;
  }
  drops_ = losses[kDropped] + losses[kDamaged] > 0;
}

// A span may be recorded in hindsight, so a sample's phase is known only once a later event is.
[[gnu::noinline]] void StepTimer::hold_sample(Event event) {
  if (operations_.role(event.name) == Vocabulary::kIgnored || samples_.size() == kMostSamplesHeld ||
      static_cast<uint32_t>(event.track) != thread_ ||
      find_attribute(event.attributes, name::kStillNs)) {
    return;
  }
  samples_.push_back({event.time_ns, std::string(event.attributes)});
}

void StepTimer::place_samples(int64_t until_ns) {
  std::erase_if(samples_, [&](const Sample& sample) {
    if (sample.time_ns > until_ns) return false;
    const Event event{
        .time_ns = sample.time_ns, .name = name::kPythonStack, .attributes = sample.attributes};
    if (sample.time_ns >= now_.moved_ns) {
      operations_.begin(event, nullptr, static_cast<int8_t>(now_.phase));
    }
    return true;
  });
}

[[gnu::always_inline]] inline void StepTimer::advance(int64_t time_ns) {
  if (time_ns <= now_.moved_ns) return;
  if (!samples_.empty()) [[unlikely]] {
    place_samples(time_ns);
  }
  const int64_t elapsed = now_.moved_ns == 0 ? 0 : time_ns - now_.moved_ns;
  if (elapsed > kPauseNs && !failed_at_) paused_at_.emplace(now_).until_ns = time_ns;
  now_.moved_ns = time_ns;
  spent_[now_.phase] += elapsed;
  quiet_[now_.phase] = std::max(quiet_[now_.phase], elapsed);
}

// Only from a step that training went on from, or a hang would teach its own limit.
inline void StepTimer::learn_silences() {
  for (size_t phase = 0, count = phases_.columns().size(); phase < count; ++phase) {
    auto& [longest, second] = silences_[phase];
    const int64_t quiet = quiet_before_[phase];
    if (quiet <= second) continue;
    // Compilation is not met again, but the loader's start-up is, at each epoch.
    const bool recurs = phase >= kInCheckpoint && phase <= kInData;
    if (completed_ <= kWarmUpSteps && !recurs) continue;
    second = completed_ == 1 ? quiet : std::min(longest, quiet);
    longest = std::max(longest, quiet);
  }
  if (whole_) [[likely]] {
    quiet_before_ = quiet_;
  } else {
    quiet_before_ = {};
  }
}

inline void StepTimer::release(const StepRow& row) {
  released_ = row.mark.key;
  if (released_ <= passed_) return operations_.pass_over(released_);
  // Not by doubling: a window often has a power of two, and its last chunk a few more.
  if (rows_.size() == rows_.capacity()) rows_.reserve(rows_.size() + rows_.size() / 8 + 16);
  rows_.push_back(row);
}

// A row for each batch of one call. What came before its wait for input belongs to the first, and
// so does a sudden excess: it is one stall, and not one in each batch.
void StepTimer::release_shares(StepRow row, int64_t shares) {
  const auto count = static_cast<float>(shares);
  const auto own = std::span(row.seconds).subspan(kInData, kFirstOwnPhase - kInData);
  const float share_s = std::reduce(own.begin(), own.end()) / count;
  const float usual_s = std::exchange(share_s_, share_s);
  const float scale = usual_s > 0 && share_s > 2 * usual_s ? usual_s / share_s : 1;
  decltype(row.seconds) later{};
  for (size_t phase = kInData; phase < kFirstOwnPhase; ++phase) {
    later[phase] = row.seconds[phase] / count * scale;
    row.seconds[phase] = std::max(row.seconds[phase] - later[phase] * (count - 1), 0.0f);
  }
  const auto later_ns = static_cast<int64_t>(std::clamp(double{share_s * scale} * 1e9, 0.0, 1e13));
  row.mark.end_ns = wrapping_sub(row.mark.end_ns, later_ns * shares);
  for (; shares > 0; --shares, ++row.mark.key, ++row.mark.step, row.seconds = later) {
    row.mark.end_ns = wrapping_add(row.mark.end_ns, later_ns);
    device_timed_ ? awaiting_.push_back(row) : release(row);
  }
}

// Steps that the device's times pass over are left out, since the two kinds do not compare.
void StepTimer::take_device_time(int64_t step, const DeviceTime& time) {
  if (!std::exchange(device_timed_, true)) {
    for (; !rows_.empty() && rows_.back().mark.step >= step; rows_.pop_back()) {
      awaiting_.push_front(rows_.back());
      released_ = rows_.back().mark.key - 1;
    }
  }
  const auto row = std::find_if(awaiting_.begin(), awaiting_.end(),
                                [&](const StepRow& each) { return each.mark.step == step; });
  if (row == awaiting_.end()) return;
  device_lag_ = std::max(device_lag_, static_cast<size_t>(awaiting_.end() - row));
  row->seconds = {};
  for (size_t i = 0; i < time.size(); ++i) {
    row->seconds[kDevicePhases[i].phase] = static_cast<float>(time[i]) * 1e-9f;
  }
  release(*row);
  awaiting_.erase(awaiting_.begin(), row + 1);
}

// It may be logged in its batch, after it, or steps later, when a device has counted it.
void StepTimer::take_size(Event event) {
  for_each_metric(event, pass_.names(), [&](NameId key, double value, bool inferred) {
    const std::string_view text = pass_.names()[key];
    const int merit = (text == "tokens"  ? 6
                       : text == "flops" ? 4
                                         : 2 * (text == "samples")) -
                      inferred;
    if (merit < size_merit_ || !(value > 0 && value < 1e30)) return;
    const auto find = [&](auto& rows) -> float* {
      for (auto row = rows.rbegin(); row != rows.rend() && row - rows.rbegin() < kLatestRows;
           ++row) {
        if (row->mark.step == event.step) return &row->size;
      }
      return nullptr;
    };
    float* size = batch_ && event.step == now_.step ? &size_ : find(awaiting_);
    if (size == nullptr) size = find(rows_);
    const bool better = std::exchange(size_merit_, merit) < merit;
    if (size != nullptr) *size = (better ? 0 : *size) + static_cast<float>(value);
  });
}

void StepTimer::note_failure(int64_t time_ns) {
  if (!failed_at_) failed_at_.emplace(now_).until_ns = time_ns;
}

[[gnu::always_inline]] inline void StepTimer::enter(Phase phase) {
  if (phase == now_.phase) return;
  now_.entered_ns = now_.moved_ns;
  now_.phase = phase;
  operations_.change(now_.moved_ns, static_cast<int8_t>(phase));
}

[[gnu::always_inline]] inline void StepTimer::on_event(const Event& event, const Span* span) {
  if (is_stack(event)) return hold_sample(event);
  const auto thread = static_cast<uint32_t>(event.track);
  if (!thread_) thread_ = thread;
  if (event.kind == Kind::kEnd) return;
  const bool pause = is_pause(event.name, event.attributes, pass_.names());
  if (const auto role = operations_.role(event.name); role != Vocabulary::kIgnored) [[unlikely]] {
    operations_.begin(copy_of(event), event.kind == Kind::kStart ? span : nullptr,
                      static_cast<int8_t>(now_.phase));
    if (!pause && Vocabulary::overlays(role, event.attributes)) {
      if (role == Vocabulary::kOverlayIfDescribed && !batch_) {
        now_.at_edge |= ++meetings_ > meetings_before_;
      }
      if (thread == thread_) advance(event.time_ns);
      return;
    }
  }
  if (pause) return;
  if (event.kind == Kind::kStart) {
    epochs_ += event.name == name::kEpoch;
    now_.at_edge |= event.name == name::kEpoch;
    if (thread != thread_ && is_training_batch(*span)) {
      thread_ = thread;
      open_.clear();
    }
    if (thread != thread_) return;
    advance(event.time_ns);
    begin(*span);
  } else if (event.kind == Kind::kInstant) {
    if (ends_process(event) || (event.name == name::kExceptionDetected && thread == thread_)) {
      note_failure(event.time_ns);
    } else if (thread == thread_) {
      advance(event.time_ns);
    }
    trainings_ += event.name >= name::kFirstUser && pass_.names()[event.name] == "NEW_TRAINING";
    if (event.name == name::kStepInferred) loaded_step_ = std::max<int64_t>(event.step, 0);
    if (event.name >= name::kFirstUser && !is_in_validation(span)) take_size(event);
    if (const auto time = device_time_of(event, pass_.names())) take_device_time(event.step, *time);
  }
}

[[gnu::always_inline]] inline void StepTimer::begin(const Span& span) {
  if (is_training_batch(span)) return begin_batch(span);
  if (span.name == name::kTraining || span.name == name::kEpoch) {
    ++now_.loops_open;
    now_.training_over = false;
    return;
  }
  if (span.name == name::kCheckpointAsync) return;
  const Phase phase = phase_of(span);
  if (phase == now_.phase) return;
  if (phase == kInData && !batch_ && span.step != kNoStep) now_.step = span.step;
  const Open opened{span.id, phase};
  open_.push_back(opened);  // for an lvalue, GCC inlines the usual case
  enter(now_.reached = phase);
}

[[gnu::always_inline]] inline Phase StepTimer::phase_of(const Span& span) {
  const Phase outer = now_.phase;
  if (span.name == name::kCheckpoint) return kInCheckpoint;
  if (outer == kInCheckpoint) return outer;
  if (span.name == name::kValidation) return kInValidation;
  if (outer == kInValidation || outer == kInData) return outer;
  switch (span.name) {
    case name::kData:
      return kInData;
    case name::kForward:
      return kInForward;
    case name::kBackward:
      return kInBackward;
    case name::kOptimizer:
      return kInOptimizer;
  }
  if (span.name < name::kFirstUser || outer >= kFirstOwnPhase) return outer;
  return phases_.of(pass_.names()[span.name], outer);
}

[[gnu::always_inline]] inline void StepTimer::begin_batch(const Span& span) {
  // What is still open is around the whole loop, or has lost its END.
  open_.clear();
  batch_ = span.id;
  failed_at_.reset();
  now_.step = span.step;
  now_.training_over = false;
  enter(now_.reached = gap_ = kInBatch);
}

[[gnu::always_inline]] inline void StepTimer::on_span(const Span& span, const Ending& ending) {
  const auto role = operations_.role(span.name);
  if (role != Vocabulary::kIgnored) [[unlikely]] {
    operations_.end(span, ending);
  }
  if (static_cast<uint32_t>(span.track) != thread_ || span.name == name::kCheckpointAsync) return;
  if (is_pause(span.name, span.attributes, pass_.names())) return;
  if (ending.status == Status::kFailed) note_failure(ending.time_ns);
  advance(ending.time_ns);
  if (Vocabulary::overlays(role, span.attributes)) return;
  if (span.id == batch_) return end_batch(span, ending.status);
  if (span.name == name::kTraining || span.name == name::kEpoch) {
    now_.loops_open -= now_.loops_open > 0;
    now_.training_over = span.name == name::kTraining;
    now_.at_edge = true;
    return;
  }
  now_.at_edge |= span.name == name::kData && ending.status == Status::kSkipped;
  auto after = open_.end();
  while (after != open_.begin() && after[-1].id != span.id) --after;
  if (after == open_.begin()) return;
  const Phase phase = after[-1].phase;
  after == open_.end() ? open_.pop_back() : void(open_.erase(after - 1));
  if (batch_ ? phase >= kInForward && phase <= kInOptimizer : phase == kInData) {
    gap_ = static_cast<Phase>(phase + 1);
  }
  enter(open_.empty() ? gap_ : open_.back().phase);
}

// Inlined so deep, it would be taken for cold, and compiled for size.
[[gnu::noinline]] void StepTimer::end_batch(const Span& span, Status status) {
  if (status == Status::kOk) [[likely]] {
    const int64_t shares = batches_in(span);
    const int64_t previous = std::exchange(last_step_, span.step + shares - 1);
    whole_ &= !drops_ || previous == kNoStep || span.step <= previous + 1;
    now_.key = previous == kNoStep ? std::max<int64_t>(span.step - loaded_step_, 0)
                                   : now_.key + std::max<int64_t>(span.step - previous, 1);
    operations_.change(now_.moved_ns, Operation::kStepEnds);
    whole_ &= operations_.end_step(now_.key, true);
    if (std::exchange(now_.at_edge, false) && completed_ > 0) note_edge();
    meetings_before_ = std::exchange(meetings_, 0);
    ended_ns_ = now_.moved_ns;
    if (const int64_t spent = std::reduce(spent_.begin(), spent_.end()); whole_) {
      last_step_ns_ = spent;
      now_.step_ns = completed_ <= kWarmUpSteps ? spent : now_.step_ns + (spent - now_.step_ns) / 8;
    }
    learn_silences();
    ++completed_;
    StepRow row{{now_.key, span.step, now_.moved_ns, epochs_, trainings_}, whole_, {}};
    row.size = size_ / static_cast<float>(shares);
    for (size_t i = 0, count = phases_.columns().size(); i < count; ++i)
      row.seconds[i] = static_cast<float>(spent_[i]) * 1e-9f;
    if (shares > 1 && completed_ > kWarmUpSteps && rows_.size() < kMostRows) [[unlikely]] {
      release_shares(row, shares);
    } else {
      device_timed_ ? awaiting_.push_back(row) : release(row);
    }
    now_.key += shares - 1;
    if (awaiting_.size() > device_lag_ + kPatience) {  // device timing has stopped
      for (const StepRow& each : std::exchange(awaiting_, {})) release(each);
      device_timed_ = false;
    }
  } else {
    operations_.end_step(now_.key, false);
  }
  clear(spent_);
  clear(quiet_);
  size_ = 0;
  whole_ = true;
  batch_.reset();
  open_.clear();
  enter(now_.reached = gap_ = kBetween);
}

}  // namespace stepring::spans
