#include "ring/stack_watch.h"
#include "tests/support/check.h"

namespace stepring::tests {
namespace {

// A training thread and a keeper, on a clock of their own.
struct WatchedJob {
  static constexpr int64_t kStackBytes = 4000;

  void train(int steps, int64_t step_ns) {
    while (steps-- > 0) {
      ++batches;
      stand(step_ns);
    }
  }

  // How far into it each stack was taken.
  std::vector<int64_t> stand(int64_t duration_ns) {
    ++events;
    std::vector<int64_t> taken;
    for (; look_at < now + duration_ns;
         look_at += std::min(schedule.pause_ns(look_at), 250 * kMillisecond)) {
      if (!schedule.is_due(look_at, events, batches)) continue;
      schedule.spend(look_at, kStackBytes);
      taken.push_back(look_at - now);
      bytes += kStackBytes;
    }
    now += duration_ns;
    return taken;
  }

  ring::StackSchedule schedule;
  int64_t now = 1000 * kSecond, look_at = now, bytes = 0;
  uint64_t events = 0, batches = 0;
};

TEST(steady_steps_of_any_length_get_no_stack) {
  for (const int64_t step_ms : {1, 30, 140, 260, 700, 5000}) {
    note(std::to_string(step_ms));
    WatchedJob job;
    job.train(500, step_ms * kMillisecond);
    CHECK_EQ(job.bytes, 0);
  }
}

TEST(a_standstill_gets_a_stack_soon_and_then_ever_fewer) {
  WatchedJob job;
  job.train(20, 30 * kMillisecond);
  const std::vector<int64_t> taken = job.stand(100 * kSecond);
  CHECK(taken.front() >= 150 * kMillisecond && taken.front() <= 250 * kMillisecond);
  CHECK(taken.size() <= 11 && taken.back() > 40 * kSecond);
}

TEST(endless_stalls_stay_within_the_budget_and_a_hang_still_gets_its_stack) {
  WatchedJob job;
  const int64_t began = job.now;
  for (int64_t stall = 0; stall < 5000; ++stall) {
    job.train(10, 30 * kMillisecond);
    job.stand((300 + stall * 37 % 1500) * kMillisecond);
  }
  const int64_t earned = (job.now - began) / (60 * kSecond) * 1200;
  CHECK(job.bytes <= ring::StackSchedule::kBudgetBytes + earned + 2 * WatchedJob::kStackBytes);
  CHECK(!job.stand(16 * kSecond).empty());
}

// The times of the samples, of a loop whose steps begin with a gap.
std::vector<int64_t> samples_of(int64_t step_ns, int64_t gap_ns, int64_t duration_ns) {
  ring::SampleSchedule schedule;
  std::vector<int64_t> taken;
  for (int64_t now = 0; now < duration_ns; now += schedule.vary(50 * kMillisecond)) {
    const auto batches = static_cast<uint64_t>(now / step_ns);
    if (schedule.is_due(now, now % step_ns < gap_ns, batches)) taken.push_back(now);
  }
  return taken;
}

TEST(samples_are_bounded_and_fall_evenly_in_a_gap_whatever_the_step) {
  for (const int64_t step_ns : {50 * kMillisecond, 250 * kMillisecond, 2 * kSecond}) {
    const std::vector<int64_t> taken = samples_of(step_ns, step_ns / 2, 86400 * kSecond);
    CHECK(taken.size() > 2000 && taken.size() < 9000);
    const auto early = static_cast<size_t>(
        std::ranges::count_if(taken, [&](int64_t at) { return at % step_ns < step_ns / 4; }));
    CHECK(early > taken.size() * 44 / 100 && early < taken.size() * 56 / 100);
  }
}

TEST(rare_gaps_and_one_long_gap_get_next_to_no_samples) {
  CHECK(samples_of(100 * kMillisecond, kMillisecond / 2, 3600 * kSecond).size() < 20);
  CHECK(samples_of(3600 * kSecond, 60 * kSecond, 3600 * kSecond).empty());
}

}  // namespace
}  // namespace stepring::tests
