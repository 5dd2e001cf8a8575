#include "spans/timeline.h"

#include "spans/pauses.h"

namespace stepring::spans {
namespace {

constexpr int64_t kLongGapNs = kMillisecond;
constexpr int kStepBits = 40;
constexpr int64_t kMaxStride = int64_t{1} << (64 - kStepBits);
static_assert(kMaxStep >> kStepBits == 0);

// As far from `from` to `to` as `part` is of `whole`.
Tally between(const Tally& from, const Tally& to, int64_t part, int64_t whole) {
  const double share =
      whole > 0 ? std::clamp(static_cast<double>(part) / static_cast<double>(whole), 0.0, 1.0) : 0;
  Tally tally = from;
  for (int64_t Tally::* field : {&Tally::time_ns, &Tally::checkpoint, &Tally::validation,
                                 &Tally::input, &Tally::productive}) {
    const double change = share * static_cast<double>(wrapping_sub(to.*field, from.*field) / 2);
    tally.*field =
        wrapping_add(tally.*field, static_cast<int64_t>(std::clamp(change, -4e18, 4e18)) * 2);
  }
  return tally;
}

}  // namespace

void StepSet::add(int64_t step) {
  const auto next = step > highest() ? ranges_.end() : ranges_.upper_bound(step);
  Range* range = next == ranges_.begin() ? nullptr : &std::prev(next)->second;
  if (range != nullptr && step <= range->last) {
    const int64_t past = (step - std::prev(next)->first) % range->stride;
    if (past == 0) return;
    ranges_.emplace(step - past + range->stride, *range);
    ranges_.emplace(step, Range{step});
    range->last = step - past;
    return;
  }
  if (range != nullptr && range->last == std::prev(next)->first) {
    range->stride = std::min(step - range->last, kMaxStride);
  }
  if (range == nullptr || step - range->last != range->stride) {
    range = &ranges_.emplace_hint(next, step, Range{})->second;
  }
  range->last = step;
  if (next != ranges_.end() && next->first - step == range->stride &&
      next->second.stride == range->stride) {
    range->last = next->second.last;
    ranges_.erase(next);
  }
}

uint64_t StepSet::count_from(int64_t step) const {
  uint64_t count = 0;
  for (const auto& [first, range] : ranges_) {
    if (range.last < step) continue;
    count += static_cast<uint64_t>((range.last - std::max(first, step)) / range.stride + 1);
  }
  return count;
}

void StepSet::transfer(Archive& archive) {
  std::vector<uint64_t> numbers;
  for (const auto& [first, range] : ranges_) {
    numbers.push_back(static_cast<uint64_t>(first));
    numbers.push_back(static_cast<uint64_t>(range.last | (range.stride - 1) << kStepBits));
  }
  archive(journal::field::Steps::kRanges, numbers);
  if (!archive.loading()) return;
  ranges_.clear();
  for (size_t i = 1; i < numbers.size(); i += 2) {
    const uint64_t last = numbers[i] & ((uint64_t{1} << kStepBits) - 1);
    archive.require(numbers[i - 1] <= last);
    ranges_[static_cast<int64_t>(numbers[i - 1])] = {
        static_cast<int64_t>(last), static_cast<int64_t>(numbers[i] >> kStepBits) + 1};
  }
}

Timeline::Timeline(const std::string& run_path, const std::string& stream, int64_t until_ns,
                   int64_t done_before)
    : pass_(run_path, stream, *this), until_ns_(until_ns), redo_{done_before} {}

void Timeline::update(uint64_t cursor) {
  while (pass_.reader().cursor() < cursor &&
         advance_over_folds(pass_, [&](const Totals& totals) { take_up(totals); })) {
  }
  pass_.rest();
}

void Timeline::watch_for(const std::vector<int64_t>& done_before) {
  for (const int64_t step : done_before) watched_.push_back({step});
}

void Timeline::read_through(uint64_t segment) {
  pass_.stop_after(segment);
  while (pass_.advance()) {
  }
}

void Timeline::transfer(Archive& archive) {
  using enum journal::field::Timeline;
  archive(kPass, pass_, kWatched, watched_, kThread, thread_, kDepths, depths_);
  archive(kOtherThreads, other_threads_, kFirstBatch, first_batch_, kFirstBatchId, first_batch_id_);
  archive(kBatchStartNs, batch_start_ns_, kInBatch, in_batch_, kInGaps, in_gaps_);
  archive(kFirstStep, first_step_, kLastStep, last_step_, kTally, tally_);
  archive(kAfterBatch, after_batch_, kCompleted, completed_, kSteps, steps_, kBatches, batches_);
  if (on_host_ || archive.loading()) archive(kOnHost, on_host_);
  archive.require(first_step_ >= kNoStep && last_step_ >= kNoStep && last_step_ <= kMaxStep);
}

void Timeline::take_up(const Totals& totals) {
  const bool had_begun = first_batch_.has_value();
  Tally before = tally_;
  const Tally completed = completed_;
  int64_t step_before = last_step_;
  load_state(totals.timeline, *this);
  const std::vector<Redo> watched = std::exchange(watched_, {});
  if (!first_batch_) return;
  if (!had_begun) {
    redo_.tally = before = {first_batch_->start_ns};
    redo_.going_on = first_step_ <= redo_.done_before;
    step_before = first_step_ - 1;
  }

  if (redo_.going_on) {
    const auto known = std::ranges::find(watched, redo_.done_before, &Redo::done_before);
    if (known != watched.end()) {
      redo_ = *known;
    } else if (redo_.done_before > steps_.highest()) {
      redo_.tally = after_batch_;
    } else {
      redo_.tally =
          between(before, after_batch_, redo_.done_before - step_before, last_step_ - step_before);
      redo_.going_on = exact_ = false;
    }
  }
  if (tally_.time_ns > until_ns_) {
    const bool cut_before = had_begun && before.time_ns >= until_ns_;
    tally_ = between(before, tally_, wrapping_sub(until_ns_, before.time_ns),
                     wrapping_sub(tally_.time_ns, before.time_ns));
    completed_ = cut_before ? completed : tally_;
    if (redo_.tally.time_ns > completed_.time_ns) redo_.tally = completed_;
    exact_ &= cut_before;
  }
}

void Timeline::on_chunk() {
  const Losses& losses = pass_.reader().state().losses;
  incomplete_ = pass_.had_gap() || losses[kDropped] > 0 || losses[kDamaged] > 0;
}

[[gnu::always_inline]] inline Timeline::Cover Timeline::cover_of(const Span& span) const {
  switch (span.name) {
    case name::kTraining:
    case name::kEpoch:
    case name::kCheckpointAsync:
      return kNone;
    case name::kCheckpoint:
      return kCheckpoint;
    case name::kValidation:
      return kValidation;
    case name::kData:
      return kInput;
    case name::kBatch:
      return span.step == kNoStep || span.in_validation ? kAnother : kBatch;
    default:  // a wait for other ranks counts as whatever it is in
      return is_wait_for_ranks(span) ? kNone : kAnother;
  }
}

inline bool Timeline::is_wait_for_ranks(const Span& span) const {
  return !span.attributes.empty() && pass_.names()[span.name] == "COMM";
}

[[gnu::always_inline]] inline Timeline::Depths& Timeline::depths_of(const Span& span) {
  const auto thread = static_cast<uint32_t>(span.track);
  return thread == thread_ ? depths_ : other_threads_[thread];
}

// An event that is out of order takes no time, so no bucket is ever negative.
[[gnu::always_inline]] inline void Timeline::advance(int64_t time_ns, const Span* ended) {
  time_ns = std::min(time_ns, until_ns_);
  if (!first_batch_ || time_ns <= tally_.time_ns) return;
  const int64_t elapsed = wrapping_sub(time_ns, std::exchange(tally_.time_ns, time_ns));
  int64_t* const bucket = depths_[kCheckpoint] > 0   ? &tally_.checkpoint
                          : depths_[kValidation] > 0 ? &tally_.validation
                          : depths_[kInput] > 0      ? &tally_.input
                          : depths_[kBatch] > 0      ? &in_batch_
                          : depths_[kAnother] == 0   ? &in_gaps_
                                                     : nullptr;
  if (on_host_ && elapsed > kLongGapNs && depths_[kAnother] == 0 &&
      (bucket == &in_batch_ || bucket == &in_gaps_) && !(ended && is_wait_for_ranks(*ended))) {
    return;
  }
  if (bucket != nullptr) *bucket = wrapping_add(*bucket, elapsed);
}

[[gnu::always_inline]] inline void Timeline::on_event(const Event& event, const Span* span) {
  const bool ends = event.kind == Kind::kEnd && span != nullptr;
  if (is_pause(event.name, ends ? span->attributes : event.attributes, pass_.names())) return;
  if (is_stack(event)) return;
  advance(event.time_ns, ends ? span : nullptr);
  if (event.kind == Kind::kInstant && event.name >= name::kFirstUser) [[unlikely]] {
    on_host_ = on_host_ || pass_.names()[event.name] == "HOST_LOOP";
  }
  if (event.kind != Kind::kStart) return;
  const Cover cover = cover_of(*span);
  if (cover == kBatch) begin_batch(*span);
  if (cover != kNone) ++depths_of(*span)[cover];
}

inline void Timeline::begin_batch(const Span& span) {
  if (const auto thread = static_cast<uint32_t>(span.track); thread != thread_) {
    if (depths_ != Depths{}) other_threads_[thread_] = depths_;
    depths_ = other_threads_[thread];
    other_threads_.erase(thread_ = thread);
  }
  if (!first_batch_) {
    first_batch_ = FirstBatch{span.start_ns};
    first_batch_id_ = span.id;
    tally_.time_ns = span.start_ns;
    first_step_ = span.step;
    after_batch_ = completed_ = tally_;
    for_each_redo([&](Redo& redo) { redo.tally = tally_; });
  }
  // Training goes on, so a wait or a save that is still open has lost its END.
  depths_[kInput] = depths_[kCheckpoint] = 0;
  batch_start_ns_ = span.start_ns;
  for_each_redo([&](Redo& redo) { redo.going_on &= span.step <= redo.done_before; });
}

[[gnu::always_inline]] inline void Timeline::on_span(const Span& span, const Ending& ending) {
  const Cover cover = cover_of(span);
  if (cover == kNone || is_pause(span.name, span.attributes, pass_.names())) return;
  advance(ending.time_ns);
  Depths& depths = depths_of(span);
  const bool blocks_training = &depths == &depths_;
  const bool written_off = blocks_training && (cover == kInput || cover == kCheckpoint) &&
                           span.start_ns < batch_start_ns_;
  if (depths[cover] > 0 && !written_off) --depths[cover];
  if (!blocks_training && depths == Depths{}) {
    other_threads_.erase(static_cast<uint32_t>(span.track));
  }

  if (cover == kBatch) end_batch(span, ending);
  const bool progress = cover == kBatch || cover == kCheckpoint || cover == kValidation;
  if (progress && ending.status == Status::kOk && ending.time_ns <= until_ns_) completed_ = tally_;
}

inline void Timeline::end_batch(const Span& span, const Ending& ending) {
  const int64_t own = std::exchange(in_batch_, 0);
  if (ending.status != Status::kOk) return;
  const int64_t duration = wrapping_sub(ending.time_ns, span.start_ns);
  const int64_t shares = batches_in(span), last = span.step + shares - 1;
  for (int64_t step = span.step; step <= last; ++step) steps_.add(step);
  batches_.add_shares(static_cast<uint64_t>(duration), static_cast<uint64_t>(shares));

  // Where whole batches are absent from the record, nobody knows what filled the gap.
  const bool skipped = incomplete_ && span.step > last_step_ + 1;
  const int64_t gaps = last_step_ == kNoStep || skipped ? 0 : in_gaps_;
  in_gaps_ = 0;
  last_step_ = last;
  if (ending.time_ns > until_ns_) return;

  tally_.productive = wrapping_add(tally_.productive, wrapping_add(own, gaps));
  if (span.id == first_batch_id_)
    *first_batch_ = {first_batch_->start_ns, duration, own, shares - 1};
  after_batch_ = tally_;
  for_each_redo([&](Redo& redo) {
    if (redo.going_on && span.step <= redo.done_before) redo.tally = tally_;
    redo.going_on &= last < redo.done_before;
  });
}

}  // namespace stepring::spans
