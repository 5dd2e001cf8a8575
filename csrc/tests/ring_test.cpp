#include <map>
#include <mutex>
#include <random>
#include <set>

#include "ring/reader.h"
#include "ring/writer.h"
#include "tests/support/check.h"
#include "tests/support/kept.h"

namespace stepring::tests {
namespace {

using ring::Lane;
using ring::Urgency;

constexpr int64_t kRecordsInRing = ring::kMinRingBytes / ring::kRecordBytes;

uint64_t instant(int64_t step) {
  return ring::event_word(Kind::kInstant, Status::kOk, name::kForward, step);
}

// A text that follows from the step, so that a reader can tell a torn record. Most have none.
std::string attributes_for(int64_t step) {
  if (step % 7 != 0) return {};
  AttributeBuilder builder;
  builder.add_text(name::kTrueName, std::string(static_cast<size_t>(step % 300),
                                                static_cast<char>('a' + step % 26)));
  return std::string(builder.bytes());
}

// Both halves use one address, or ThreadSanitizer could not tell that they share the bytes.
struct Ring {
  explicit Ring(size_t size = ring::kMinRingBytes, uint64_t first_position = 0)
      : lines(size / sizeof(Line)),
        memory(reinterpret_cast<char*>(lines.data()), size),
        writer(memory, {.run_path = "run", .about = {}, .first_position = first_position},
               [this] { ++wakes; }),
        reader(memory) {}

  // Takes the two paths as the recorder does.
  bool write(Lane& lane, int64_t step, std::string_view attributes = {}) {
    return (attributes.empty() && lane.try_write(instant(step))) ||
           writer.write(lane, instant(step), attributes, Urgency::kOrdinary);
  }

  int64_t fill(Lane& lane) {
    int64_t count = 0;
    while (write(lane, count)) CHECK(++count * ring::kRecordBytes < memory.size());
    return count;
  }

  template <typename Visit>
  void drain(Visit&& visit) {
    reader.read([&](const Event& event) {
      visit(event);
      return true;
    });
    reader.stage();
    reader.commit();
  }

  std::vector<Kept> drain() {
    std::vector<Kept> events;
    drain([&](const Event& event) { events.emplace_back(event); });
    return events;
  }

  // Runs `work(number)` in each of `count` threads, and drains until all is read.
  template <typename Work, typename Visit>
  void race(size_t count, Work&& work, Visit&& visit) {
    std::atomic<size_t> running = count;
    std::vector<std::jthread> threads;
    for (size_t number = 0; number < count; ++number) {
      threads.emplace_back([&, number] {
        work(number);
        --running;
      });
    }
    for (bool last = false; !last; std::this_thread::yield()) {
      last = running == 0;
      drain(visit);
    }
    CHECK_EQ(reader.progress().damaged, 0);
  }

  struct alignas(64) Line {
    char bytes[64];
  };

  std::vector<Line> lines;
  std::span<char> memory;
  std::atomic<int> wakes = 0;
  ring::Writer writer;
  ring::Reader reader;
};

TEST(an_event_comes_back_as_it_was_written) {
  Ring ring;
  NameIndex index;
  const NameId id = *index.intern("LR_CHANGED", false);
  AttributeBuilder attributes;
  attributes.add_float(*index.intern("lr", true), 1e-4);
  ring.writer.publish_names(index.names());
  Lane& lane = *ring.writer.acquire_lane();
  lane.set_track(UINT64_MAX);
  CHECK(ring.writer.write(lane, ring::event_word(Kind::kEnd, Status::kAborted, id, kMaxStep),
                          attributes.bytes(), Urgency::kSpanEnd, 1234));
  CHECK(ring.write(lane, kNoStep));

  const std::vector<Kept> events = ring.drain();
  CHECK_EQ(events.size(), 2);
  CHECK(events[0] == Kept({.time_ns = 1234,
                           .step = kMaxStep,
                           .track = UINT64_MAX,
                           .name = id,
                           .kind = Kind::kEnd,
                           .status = Status::kAborted,
                           .attributes = attributes.bytes()}));
  CHECK_EQ(events[1].step, kNoStep);
  CHECK_EQ(events[1].track, UINT64_MAX);
  CHECK_EQ(ring.reader.names()[id], "LR_CHANGED");
  CHECK(ring.drain().empty());
}

TEST(the_largest_event_fits_wherever_the_lane_has_got_to) {
  Ring ring;
  AttributeBuilder largest;
  largest.add_text(name::kExceptionMessage, std::string(kMaxTextBytes, 'm'));
  CHECK(!largest.add_text(name::kExceptionStacktrace, std::string(kMaxTextBytes, 's')));
  Lane& lane = *ring.writer.acquire_lane();
  for (int64_t before = 0; before < 80; ++before) {
    for (int64_t i = 0; i < before; ++i) CHECK(ring.write(lane, i));
    lane.set_track(static_cast<Track>(before));
    CHECK(ring.write(lane, before, largest.bytes()));
    const std::vector<Kept> events = ring.drain();
    CHECK(counts_up(events) && events.back().attributes == largest.bytes());
  }
}

void check_laps(Ring& ring) {
  Lane& lane = *ring.writer.acquire_lane();
  int64_t written = 0;
  int64_t read = 0;
  for (int lap = 0; lap < 5; ++lap) {
    const int64_t before = written;
    while (ring.write(lane, written, attributes_for(written))) ++written;
    CHECK(written - before > kRecordsInRing / 4);
    ring.drain([&](const Event& event) {
      CHECK(event.step == read++ && event.attributes == attributes_for(event.step));
    });
    CHECK_EQ(read, written);
  }
  CHECK_EQ(ring.reader.progress().damaged, 0);
}

TEST(the_ring_wraps_around_without_loss) {
  Ring ring;
  check_laps(ring);
}

TEST(cursors_may_overflow_as_unsigned_and_as_signed_numbers) {
  for (const uint64_t edge : {uint64_t{0}, uint64_t{1} << 63}) {
    for (const uint64_t blocks_before : {1u, 30u, 100u}) {
      Ring ring(ring::kMinRingBytes, edge - blocks_before * ring::kBlockBytes);
      check_laps(ring);
      CHECK(ring.writer.header().heads[1].position - edge < 5 * ring::kMinRingBytes);
    }
  }
}

TEST(space_is_free_only_once_its_events_are_committed) {
  Ring ring;
  Lane& lane = *ring.writer.acquire_lane();
  const int64_t count = ring.fill(lane);
  CHECK(!ring.reader.read([](const Event&) { return true; }));
  ring.reader.stage();
  CHECK(!ring.write(lane, count));
  ring.reader.roll_back();
  CHECK(!ring.write(lane, count));
  CHECK_EQ(ring.drain().size(), count);
  CHECK(ring.write(lane, count));
}

TEST(one_busy_thread_can_use_most_of_the_space) {
  constexpr size_t kDefaultBytes = 4 << 20;
  Ring ring(kDefaultBytes);
  for (int idle = 0; idle < 8; ++idle) CHECK(ring.write(*ring.writer.acquire_lane(), 0));
  const auto count = static_cast<size_t>(ring.fill(*ring.writer.acquire_lane()));
  CHECK(count * ring::kRecordBytes > kDefaultBytes * 8 / 10);
}

TEST(idle_lanes_cannot_starve_a_busy_one) {
  Ring ring;
  Lane& busy = *ring.writer.acquire_lane();
  while (Lane* idle = ring.writer.acquire_lane()) CHECK(ring.write(*idle, 0));
  CHECK(ring.fill(busy) > kRecordsInRing / 3);
}

TEST(the_flusher_is_woken_at_an_eighth_full_and_once_when_full) {
  Ring ring;
  Lane& lane = *ring.writer.acquire_lane();
  int64_t count = 0;
  while (ring.wakes == 0) CHECK(ring.write(lane, count++));
  CHECK(count > kRecordsInRing / 16 && count <= kRecordsInRing / 8);
  ring.fill(lane);
  const int wakes = ring.wakes;
  for (int i = 0; i < 100; ++i) CHECK(!ring.write(lane, i));
  CHECK_EQ(ring.wakes.load(), wakes);
}

TEST(a_full_ring_keeps_room_for_span_ends_then_faults_then_the_end_of_the_process) {
  Ring ring;
  Lane& lane = *ring.writer.acquire_lane();
  int64_t count = ring.fill(lane);
  for (const Urgency urgency : {Urgency::kSpanEnd, Urgency::kException, Urgency::kProcessEnd}) {
    const int64_t before = count;
    CHECK(ring.writer.write(lane, instant(count++), {}, urgency));
    CHECK(!ring.write(lane, count));
    while (ring.writer.write(lane, instant(count), {}, urgency)) ++count;
    CHECK(count - before >= 1000);
  }
  const std::vector<Kept> events = ring.drain();
  CHECK_EQ(events.size(), count);
  CHECK(counts_up(events));
  CHECK(ring.write(lane, count));
}

TEST(every_lane_of_a_full_ring_can_end_its_open_spans) {
  Ring ring;
  std::vector<Lane*> lanes;
  while (Lane* lane = ring.writer.acquire_lane()) lanes.push_back(lane);
  for (Lane* lane : lanes) CHECK(ring.write(*lane, 0));
  for (Lane* lane : lanes) ring.fill(*lane);
  for (Lane* lane : lanes) {
    for (int i = 0; i < 32; ++i) CHECK(ring.writer.write(*lane, instant(i), {}, Urgency::kSpanEnd));
  }
}

TEST(a_lane_has_one_holder_and_is_handed_out_again_once_released) {
  Ring ring;
  std::set<Lane*> lanes{&ring.writer.shared_lane()};
  while (Lane* lane = ring.writer.acquire_lane()) CHECK(lanes.insert(lane).second);
  CHECK_EQ(lanes.size(), ring::Layout(ring.memory.data(), ring.memory.size()).lane_count);
  ring::Writer::release_lane(**lanes.rbegin());
  CHECK(ring.writer.acquire_lane() == *lanes.rbegin());
  CHECK(ring.writer.acquire_lane() == nullptr);
}

TEST(more_threads_than_lanes_take_turns_and_keep_their_own_tracks) {
  constexpr size_t kThreads = 40;
  constexpr int64_t kEach = 1000;
  Ring ring;
  std::map<Track, std::set<int64_t>> steps;
  ring.race(
      kThreads,
      [&](size_t number) {
        for (int64_t step = 0; step < kEach; std::this_thread::yield()) {
          Lane* const lane = ring.writer.acquire_lane();
          if (lane == nullptr) continue;
          lane->set_track(number);
          while (ring.write(*lane, step) && ++step % 50 != 0) {
          }
          ring::Writer::release_lane(*lane);
        }
      },
      [&](const Event& event) { CHECK(steps[event.track].insert(event.step).second); });
  CHECK_EQ(steps.size(), kThreads);
  for (const auto& [track, seen] : steps) CHECK_EQ(seen.size(), kEach);
}

TEST(with_many_threads_attempted_is_read_plus_dropped) {
  constexpr size_t kThreads = 8;
  constexpr int64_t kEach = 30'000;
  Ring ring(ring::kMinRingBytes, 0 - 3 * ring::kBlockBytes);
  const std::atomic<uint64_t>& dropped = ring.writer.header().losses[kDropped];
  std::vector<std::vector<int64_t>> accepted(kThreads);
  std::vector<std::vector<int64_t>> read(kThreads);
  ring.race(
      kThreads,
      [&](size_t number) {
        Lane& lane = *ring.writer.acquire_lane();
        lane.set_track(number);
        for (int64_t step = 0; step < kEach; ++step) {
          if (ring.write(lane, step, attributes_for(step))) {
            accepted[number].push_back(step);
          } else {
            ring.writer.count(kDropped);
            std::this_thread::yield();
          }
        }
      },
      [&](const Event& event) {
        while (dropped == 0) std::this_thread::yield();  // so that the ring is sure to fill
        CHECK(event.attributes == attributes_for(event.step));
        read.at(event.track).push_back(event.step);
      });
  CHECK(read == accepted);
  CHECK_EQ(ring.writer.recorded() + dropped, kThreads * kEach);
}

TEST(with_many_threads_that_wait_for_room_nothing_is_lost) {
  constexpr size_t kThreads = 12;
  constexpr int64_t kEach = 20'000;
  Ring ring;
  std::vector<int64_t> next(kThreads);
  ring.race(
      kThreads,
      [&](size_t number) {
        Lane& lane = *ring.writer.acquire_lane();
        lane.set_track(number);
        for (int64_t step = 0; step < kEach; ++step) {
          while (!ring.write(lane, step, attributes_for(step))) std::this_thread::yield();
        }
      },
      [&](const Event& event) {
        CHECK_EQ(event.step, next.at(event.track)++);
        CHECK(event.attributes == attributes_for(event.step));
      });
  CHECK(next == std::vector(kThreads, kEach));
}

TEST(events_of_threads_that_exclude_each_other_are_read_in_order_across_lanes) {
  constexpr int64_t kCount = 100'000;
  Ring ring;
  std::mutex gil;
  int64_t written = 0;
  int64_t read = 0;
  ring.race(
      3,
      [&](size_t number) {
        std::minstd_rand random(static_cast<unsigned>(number) + 1);
        Lane* const lanes[] = {ring.writer.acquire_lane(), ring.writer.acquire_lane(),
                               ring.writer.acquire_lane()};
        for (;;) {
          const std::lock_guard guard(gil);
          if (written == kCount) return;
          // Dated by the count, since two lanes' clocks may differ by nanoseconds.
          written += ring.writer.write(*lanes[random() % 3], instant(written), {},
                                       Urgency::kOrdinary, written + 1);
        }
      },
      [&](const Event& event) { CHECK_EQ(event.step, read++); });
  CHECK_EQ(read, kCount);
}

TEST(a_name_is_known_before_the_first_event_that_uses_it) {
  Ring ring;
  size_t read = 0;
  ring.race(
      1,
      [&](size_t) {
        NameIndex index;
        Lane& lane = *ring.writer.acquire_lane();
        for (int64_t step = 0; const auto id = index.intern(std::to_string(step), false); ++step) {
          ring.writer.publish_names(index.names());
          CHECK(ring.writer.write(lane, ring::event_word(Kind::kInstant, Status::kOk, *id, step),
                                  {}, Urgency::kOrdinary));
        }
      },
      [&](const Event& event) {
        CHECK_EQ(ring.reader.names()[event.name], std::to_string(event.step));
        ++read;
      });
  CHECK_EQ(read, NameIndex::kMaxNames);
}

TEST(a_damaged_record_costs_the_rest_of_its_block_and_is_counted) {
  Ring ring;
  const int64_t count = ring.fill(*ring.writer.acquire_lane());
  const ring::Layout layout(ring.memory.data(), ring.memory.size());
  std::memset(layout.blocks + ring::kBlockBytes + 10 * ring::kRecordBytes, 0xff, 16);
  const std::vector<Kept> events = ring.drain();
  CHECK_EQ(ring.reader.progress().damaged, 1);
  CHECK(count - std::ssize(events) < int64_t{ring::kBlockBytes / ring::kRecordBytes});
  CHECK_EQ(events.back().step, count - 1);
}

TEST(whatever_the_memory_holds_the_reader_ends_and_gives_only_valid_events) {
  for (unsigned seed = 0; seed < 100; ++seed) {
    note("seed " + std::to_string(seed));
    std::mt19937 random(seed);
    Ring ring;
    Lane* const lanes[] = {ring.writer.acquire_lane(), ring.writer.acquire_lane()};
    for (int64_t i = 0; i < 3000; ++i) CHECK(ring.write(*lanes[i % 2], i, attributes_for(i)));
    const auto scribble = [&](size_t start, size_t size, int times) {
      while (times-- > 0) ring.memory[start + random() % size] = static_cast<char>(random());
    };
    scribble(0, sizeof(ring::Header), 400);
    scribble(ring::Layout::kTagsAt, 512, 4);
    scribble(ring::Layout::kTagsAt, 8 * ring::kBlockBytes, 100);

    ring::Reader reader(ring.memory);
    reader.read([&](const Event& event) {
      CHECK(reader.names().knows(event.name) && valid_attributes(event.attributes, reader.names()));
      return true;
    });
    CHECK(reader.progress().damaged > 0);
  }
}

}  // namespace
}  // namespace stepring::tests
