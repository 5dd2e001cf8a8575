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
  return schedule_.pause_ns(now);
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
  const auto [thread, thread_id] = trainer.owner();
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
  const std::lock_guard lock(writing_);
  if (own_ == nullptr) own_ = writer_.acquire_lane();
  const int64_t taken_at = monotonic_ns();
  if (stopped_ || own_ == nullptr || trainer.moves() != events) return 0;  // it has moved on
  own_->set_track(thread_id);
  const uint64_t word = event_word(Kind::kInstant, Status::kOk, name::kPythonStack, kNoStep);
  const bool kept = writer_.write(*own_, word, attributes.bytes(), Urgency::kOrdinary, taken_at);
  if (!kept) latest_.clear();
  return kept ? attributes.bytes().size() : 0;
}

void StackWatch::stop() {
  const std::lock_guard lock(writing_);
  stopped_ = true;
}

}  // namespace stepring::ring
