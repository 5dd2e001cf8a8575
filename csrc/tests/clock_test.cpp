#include "ring/clock.h"

#include "tests/support/check.h"

namespace stepring::tests {
namespace {

// A machine whose time passes only when the test says so.
struct Machine {
  struct Source {
    bool trusted() const { return machine->trusted; }
    uint64_t ticks() const { return machine->ticks; }
    int64_t nanoseconds() const {
      ++machine->clock_reads;
      const int64_t read = machine->ns;
      machine->pass(machine->interruption_ns);
      return read;
    }
    Machine* machine;
  };

  void pass(int64_t duration) {
    ns += duration;
    ticks += static_cast<uint64_t>(duration * ticks_a_microsecond / 1000);
  }

  // Reads the clock every 10 us, and returns its worst error.
  int64_t run(int64_t duration) {
    int64_t worst = 0;
    for (const int64_t end = ns + duration; ns < end;) {
      pass(10 * kMicrosecond);
      const int64_t truth = ns;
      const int64_t now = clock.now();
      CHECK(now >= std::exchange(latest, now));
      worst = std::max(worst, std::abs(now - truth));
    }
    return worst;
  }

  int64_t ns = 1000 * kSecond;
  uint64_t ticks = 77'000'000'000;
  int64_t ticks_a_microsecond = 2500;
  int64_t interruption_ns = 0;
  bool trusted = true;
  int clock_reads = 0;
  int64_t latest = 0;
  ring::Clock<Source> clock{Source{this}};
};

constexpr int64_t kWindowNs = ring::Clock<>::kWindowNs;

void check_settles(Machine& machine) {
  machine.run(50 * kMillisecond);
  machine.clock_reads = 0;
  CHECK(machine.run(100 * kWindowNs) <= 2);
  CHECK(machine.clock_reads <= 101);
}

TEST(learns_the_rate_and_then_reads_the_true_clock_once_a_window) {
  for (const int64_t megahertz : {25, 1000, 2500, 5200}) {
    note(std::to_string(megahertz) + " MHz");
    Machine machine;
    machine.ticks_a_microsecond = megahertz;
    CHECK(machine.run(3 * kSecond) <= 2);
    check_settles(machine);
  }
}

TEST(a_counter_that_jumps_either_way_costs_less_than_a_window) {
  for (const int64_t size : {kMillisecond, 3 * kMillisecond, kSecond, 86'400 * kSecond}) {
    for (const int64_t jump_ns : {size, -size}) {
      for (int64_t phase = 0; phase < kWindowNs; phase += kWindowNs / 4) {
        note("a jump of " + std::to_string(jump_ns) + " at " + std::to_string(phase));
        Machine machine;
        machine.run(50 * kMillisecond + phase);
        machine.ticks += static_cast<uint64_t>(jump_ns * 5 / 2);
        CHECK(machine.run(50 * kMillisecond) < kWindowNs);
        check_settles(machine);
      }
    }
  }
}

TEST(a_counter_that_changes_its_rate_is_learned_again) {
  for (const int64_t megahertz : {1500, 4000}) {
    Machine machine;
    machine.run(100 * kMillisecond);
    machine.ticks_a_microsecond = megahertz;
    CHECK(machine.run(50 * kMillisecond) < kWindowNs);
    check_settles(machine);
  }
}

TEST(the_counter_may_overflow) {
  Machine machine;
  machine.ticks = UINT64_MAX - 100'000'000;
  CHECK(machine.run(100 * kMillisecond) <= 2);
  CHECK(machine.ticks < 1'000'000'000);
}

TEST(an_untrusted_counter_is_never_used) {
  Machine machine;
  machine.trusted = false;
  CHECK_EQ(machine.run(100 * kMillisecond), 0);
  CHECK_EQ(machine.clock_reads, 10'000);
}

TEST(an_interrupted_reading_is_not_used_as_an_anchor) {
  Machine machine;
  machine.run(50 * kMillisecond);
  machine.interruption_ns = 20 * kMicrosecond;
  CHECK(machine.run(50 * kMillisecond) <= 2);
  machine.interruption_ns = 0;
  check_settles(machine);
}

TEST(backdating_stays_between_the_latest_time_and_now) {
  Machine machine;
  const int64_t first = machine.clock.now();
  machine.pass(1000);
  CHECK_EQ(machine.clock.backdate(first - 5), first);
  CHECK_EQ(machine.clock.backdate(first + 400), first + 400);
  CHECK_EQ(machine.clock.backdate(first + 5000), first + 1000);
}

}  // namespace
}  // namespace stepring::tests
