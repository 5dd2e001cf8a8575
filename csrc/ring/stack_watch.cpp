#include "ring/stack_watch.h"

#include "stacks/workers.h"

namespace stepring::ring {
namespace {

constexpr int64_t kQuickestLookNs = 50 * kMillisecond;
constexpr int64_t kLeastStillNs = 150 * kMillisecond;
constexpr int64_t kUnlearnedStillNs = 10 * kSecond;
constexpr int64_t kLongestBackoffNs = 60 * kSecond;
constexpr int64_t kRefillNsPerByte = 50 * kMillisecond;
// What may be a hang gets a stack even with the budget spent, but only so often.
constexpr int64_t kMayBeHangNs = 2 * kSecond;
constexpr int64_t kOverdraftEveryNs = 15 * kSecond;
constexpr int64_t kWantedForNs = 5 * kSecond;
constexpr int64_t kSettlingNs = 400 * kMillisecond;
constexpr size_t kStackBytes = 7 << 10;

constexpr size_t kSampleBytes = 1 << 10;
constexpr int64_t kSlowestSampleLookNs = 250 * kMillisecond;
constexpr int64_t kShortestGapNs = kMillisecond / 4;
constexpr int64_t kLongestGapNs = 60 * kSecond;  // after which the program is taken to be idle
constexpr double kLooksAveraged = 64, kLeastGapShare = 0.04;
constexpr int64_t kLeastGappedSteps = 3;
// Each sample puts the next one off a little longer.
constexpr int64_t kSampleBackoffNs = 5 * kMillisecond, kRarestSampleNs = 10 * kSecond;

void remember(std::deque<int64_t>& latest, int64_t value) {
  if (latest.size() == 15) latest.pop_front();
  latest.push_back(value);
}

int64_t median_of(const std::deque<int64_t>& values) {
  std::array<int64_t, 15> sorted{};
  const auto end = std::ranges::copy(values, sorted.begin()).out;
  const auto middle = sorted.begin() + (values.size() - 1) / 2;
  std::nth_element(sorted.begin(), middle, end);
  return *middle;
}

// The rarest first, since they are what is kept if there is too much.
std::string describe_workers(const std::vector<stacks::Stack>& found) {
  std::vector<std::pair<ptrdiff_t, std::string>> places;
  for (const stacks::Stack& stack : found) {
    places.emplace_back(std::ranges::count(found, stack), stacks::to_text(stack, kStackBytes / 2));
  }
  std::ranges::sort(places);
  places.erase(std::unique(places.begin(), places.end()), places.end());
  std::string text;
  for (const auto& [count, place] : places) {
    if (text.size() + place.size() + 2 <= kStackBytes) text += (text.empty() ? "" : "\n\n") + place;
  }
  return text;
}

}  // namespace

void StackSchedule::learn_step(int64_t now, uint64_t batches) {
  const auto count = static_cast<int64_t>(batches - batches_);
  if (batches_ > 0) {
    remember(steps_, (now - stepped_at_) / count);
  } else if (count > 1 && looked_at_ != 0) {
    remember(steps_, (now - looked_at_) / (count - 1));
  }
  batches_ = batches;
  stepped_at_ = now;
}

int64_t StackSchedule::threshold_ns() const {
  if (steps_.empty()) return kUnlearnedStillNs;
  // Pauses that keep coming, such as a loader's at each epoch, must not use up the whole budget.
  const bool sparing = budget_ < kBudgetBytes / 2 && !standstills_.empty();
  const int64_t usual_pause = sparing ? std::min(median_of(standstills_), kMayBeHangNs) : 0;
  return std::max(kLeastStillNs, std::max(median_of(steps_), usual_pause) / 4 * 5);
}

bool StackSchedule::is_due(int64_t now, uint64_t events, uint64_t batches) {
  const int64_t earned = (now - refilled_at_) / kRefillNsPerByte;
  refilled_at_ += earned * kRefillNsPerByte;
  budget_ = std::min(budget_ + earned, kBudgetBytes);
  if (batches != batches_) learn_step(now, batches);
  looked_at_ = now;
  if (std::exchange(events_, events) != events) {
    if (std::exchange(taken_, false)) remember(standstills_, still_ns(now));
    moved_at_ = now;
    due_ns_ = threshold_ns();
  }
  return still_ns(now) >= due_ns_ && (budget_ > 0 || (still_ns(now) >= kMayBeHangNs &&
                                                      now - recorded_at_ >= kOverdraftEveryNs));
}

void StackSchedule::spend(int64_t now, size_t bytes) {
  due_ns_ = still_ns(now) + std::min(still_ns(now), kLongestBackoffNs);
  if (bytes == 0) return;
  taken_ = true;
  recorded_at_ = now;
  budget_ = std::max(budget_ - static_cast<int64_t>(bytes), -kBudgetBytes / 16);
}

int64_t StackSchedule::pause_ns(int64_t now) const {
  const int64_t usual = steps_.empty() ? kUnlearnedStillNs : median_of(steps_);
  return std::max({kQuickestLookNs, usual / 4, still_ns(now) / 4});
}

bool SampleSchedule::is_due(int64_t now, bool in_gap, uint64_t batches) {
  const bool wanted =
      gapped_steps_ >= kLeastGappedSteps && gap_share_ >= kLeastGapShare && now >= due_at_;
  gap_share_ += (in_gap - gap_share_) / kLooksAveraged;
  if (in_gap) gapped_steps_ += std::exchange(batches_, batches) != batches;
  if (!wanted) return false;
  samples_ += in_gap;
  due_at_ = now + vary(std::min(samples_ * kSampleBackoffNs, kRarestSampleNs));
  return in_gap;
}

int64_t SampleSchedule::vary(int64_t pause_ns) {
  return pause_ns / 2 + std::uniform_int_distribution<int64_t>(0, pause_ns)(random_);
}

std::optional<int64_t> GapFinder::gap_since(std::string_view records_untrusted) {
  const std::string_view records = records_untrusted;
  bool in_gap = false;
  int own_spans = 0;  // open, and begun since the latest standard event
  int64_t time_ns = 0;
  for (size_t at = 0, size; at + kRecordBytes <= records.size(); at += size) {
    const auto word = load<uint64_t>(&records[at + sizeof time_ns]);
    size = kRecordBytes;
    if ((word & kControlBits) != 0) continue;
    if ((word & kHasAttributes) != 0) {
      if (at + 2 * kRecordBytes > records.size()) break;
      size = record_size(load<uint16_t>(&records[at + kRecordBytes]));
    }
    time_ns = load<int64_t>(&records[at]);
    const NameId name = name_of(word);
    const bool starts = kind_of(word) == Kind::kStart;
    if (!starts && kind_of(word) != Kind::kEnd) continue;
    if (name >= name::kFirstUser) {
      own_spans = std::max(own_spans + (starts ? 1 : -1), 0);
    } else if (name != name::kCheckpointAsync) {
      has_phases_ |= name >= name::kForward && name <= name::kOptimizer;
      own_spans = 0;
      in_gap = starts ? name == name::kEpoch || (name == name::kBatch && has_phases_)
                      : name != name::kTraining;
    }
  }
  return in_gap && own_spans == 0 ? std::optional(time_ns) : std::nullopt;
}

int64_t StackWatch::look() {
  const std::span<const Lane> lanes = writer_.lanes();
  for (size_t i = 0; i < lanes.size(); ++i) {
    const uint64_t batches = lanes[i].batches();
    if (batches == batches_[i]) continue;
    all_batches_ += batches - std::exchange(batches_[i], batches);
    trainer_ = i;
  }
  const uint64_t events = lanes[trainer_].moves();
  const int64_t now = monotonic_ns();
  if ((writer_.header().flags & kChild) != 0) return INT64_MAX;
  if (schedule_.is_due(now, events, all_batches_)) {
    schedule_.spend(now, record(lanes[trainer_], events, schedule_.still_ns(now)));
  }
  settle(lanes[trainer_], events, now);
  if (all_batches_ == 0) return schedule_.pause_ns(now);
  // By its own clock: the keeper's beat is regular.
  if (now >= sample_at_) {
    sample_at_ = now + samples_.vary(std::min(schedule_.pause_ns(now), kSlowestSampleLookNs));
    sample(lanes[trainer_], events, now);
  }
  // Its looks serve the standstills too, so the keeper wakes no more often for it.
  return sample_at_ - now;
}

void StackWatch::sample(const Lane& trainer, uint64_t events, int64_t now) {
  const int64_t gap_ns =
      wrapping_sub(now, gaps_.gap_since(writer_.latest_records(trainer_)).value_or(now));
  if (!samples_.is_due(now, gap_ns >= kShortestGapNs && gap_ns < kLongestGapNs, all_batches_)) {
    return;
  }
  stacks::Memory memory;
  const stacks::Stack stack = take_stack(memory, layout_, trainer.owner().first);
  if (stack.empty()) return;
  AttributeBuilder attributes;
  attributes.add_text(name::kStack, stacks::to_text(stack, kSampleBytes));
  write(trainer, events, attributes.bytes());
}

void StackWatch::settle(const Lane& trainer, uint64_t events, int64_t now) {
  Header& header = writer_.header();
  const int64_t wanted_at = header.stack_wanted_at;
  stacks::Stack stack;
  if (wanted_at != 0 && wrapping_sub(now, wanted_at) < kWantedForNs &&
      schedule_.still_ns(now) >= kSettlingNs) {
    stacks::Memory memory;
    const auto [thread, thread_id] = trainer.owner();
    stack = take_stack(memory, layout_, thread);
  }
  if (stack.empty() || stack != settling_) {
    settling_ = std::move(stack);
    settling_since_ = now;
    header.stack_settled_at = 0;
  } else if (header.stack_settled_at == 0 && now - settling_since_ >= kSettlingNs) {
    latest_.clear();
    if (record(trainer, events, schedule_.still_ns(now)) > 0) header.stack_settled_at = now;
  }
}

size_t StackWatch::record(const Lane& trainer, uint64_t events, int64_t still_ns) {
  const stacks::Thread thread = trainer.owner().first;
  stacks::Memory memory;
  const std::string stack = stacks::to_text(take_stack(memory, layout_, thread), kStackBytes);
  if (stack.empty()) return 0;
  const std::string workers = describe_workers(take_worker_stacks(layout_, thread));
  // A program that has long been idle has nothing to add.
  const bool is_news = std::exchange(latest_, stack + workers) != stack + workers;
  if (!is_news && still_ns > 2 * kLongestBackoffNs && schedule_.taken()) return 0;

  AttributeBuilder attributes;
  attributes.add_integer(name::kStillNs, still_ns);
  attributes.add_text(name::kStack, stack);
  if (!workers.empty()) attributes.add_text(name::kWorkerStacks, workers);
  if (write(trainer, events, attributes.bytes())) return attributes.bytes().size();
  latest_.clear();
  return 0;
}

bool StackWatch::write(const Lane& trainer, uint64_t events, std::string_view attributes) {
  const std::lock_guard lock(writing_);
  if (own_ == nullptr) own_ = writer_.acquire_lane();
  const int64_t taken_at = monotonic_ns();
  if (stopped_ || own_ == nullptr || trainer.moves() != events) return false;
  own_->set_track(trainer.owner().second);
  const uint64_t word = event_word(Kind::kInstant, Status::kOk, name::kPythonStack, kNoStep);
  return writer_.write(*own_, word, attributes, Urgency::kOrdinary, taken_at);
}

void StackWatch::stop() {
  const std::lock_guard lock(writing_);
  stopped_ = true;
}

}  // namespace stepring::ring
