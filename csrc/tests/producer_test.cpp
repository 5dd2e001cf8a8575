#include "ring/producer.h"

#include <mutex>

#include "flusher/drain.h"
#include "flusher/flusher.h"
#include "flusher/sweep.h"
#include "tests/support/check.h"
#include "tests/support/kept.h"
#include "tests/support/scratch.h"

namespace stepring::tests {
namespace {

using Result = ring::Producer::Result;

struct Recorder {
  explicit Recorder(bool wait_when_full = false) {
    ring::SessionOptions options;
    options.place = place;
    options.stream = kStream;
    options.description.run_path = run.path();
    options.description.max_journal_bytes = 1 << 30;
    producer.open(options, wait_when_full);
  }

  // As the bindings do it.
  Result record(Kind kind, NameId name, int64_t step = kNoStep, uint64_t thread = 1) {
    if (!producer.is_selected(thread, nullptr)) producer.select(thread, nullptr);
    const uint64_t word = producer.stamp(kind, Status::kOk, name, step);
    return producer.try_write(word) ? Result::kDone : producer.write(word, {}, 0, true);
  }

  Result fill() {
    Result result;
    while ((result = record(Kind::kInstant, name::kForward)) == Result::kDone) {
    }
    return result;
  }

  void drain() {
    journal::ChunkEncoder encoder;
    flusher::Drain::attach(place.ring_path(kStream), kStream, true)->pass(encoder);
  }

  uint64_t dropped() const { return producer.session()->header().losses[kDropped]; }

  Scratch run;
  Scratch shared;
  ring::Place place{shared.path(), "ab"};
  ring::Producer producer;
};

TEST(a_full_ring_drops_and_counts_but_still_takes_ends_and_faults) {
  Recorder recorder;
  recorder.record(Kind::kStart, name::kBatch);
  CHECK(recorder.fill() == Result::kLost);
  CHECK(recorder.record(Kind::kInstant, name::kExceptionDetected) == Result::kDone);
  CHECK(recorder.record(Kind::kEnd, name::kBatch) == Result::kDone);
  CHECK(recorder.record(Kind::kInstant, name::kProcessEnd) == Result::kDone);
  recorder.drain();
  Follower read(recorder.run.path());
  CHECK(read.catch_up().events.back().name == name::kProcessEnd);
  CHECK_EQ(read.reader.state().losses[kDropped], 1);
}

TEST(the_end_of_a_span_whose_start_was_dropped_goes_too) {
  Recorder recorder;
  recorder.record(Kind::kStart, name::kData);
  recorder.fill();
  CHECK(recorder.record(Kind::kStart, name::kData) == Result::kLost);
  recorder.drain();
  CHECK(recorder.record(Kind::kStart, name::kData) == Result::kDone);
  CHECK(recorder.record(Kind::kEnd, name::kData) == Result::kDone);
  CHECK(recorder.record(Kind::kEnd, name::kData) == Result::kLost);
  CHECK(recorder.record(Kind::kEnd, name::kData) == Result::kDone);
  CHECK_EQ(recorder.dropped(), 3);
}

TEST(a_writer_waits_only_while_the_journal_works) {
  Recorder recorder(/*wait_when_full=*/true);
  CHECK(recorder.fill() == Result::kMustWait);
  CHECK_EQ(recorder.dropped(), 0);
  recorder.producer.session()->header().journal_error = ENOSPC;
  CHECK(recorder.fill() == Result::kLost);
}

TEST(a_live_flusher_journals_all_that_more_threads_than_lanes_record) {
  constexpr uint64_t kThreads = 24;
  constexpr int64_t kEach = 5000;
  Recorder recorder(/*wait_when_full=*/true);
  flusher::Flusher flusher(recorder.place, ring::Hub::claim(recorder.place));
  std::mutex gil;
  std::vector<std::jthread> threads;
  for (uint64_t thread = 1; thread <= kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      for (int64_t step = 0; step < kEach; std::this_thread::yield()) {
        const std::lock_guard guard(gil);
        step += recorder.record(Kind::kInstant, name::kForward, step, thread) == Result::kDone;
      }
    });
  }
  threads.clear();
  CHECK(recorder.record(Kind::kInstant, name::kProcessEnd, kNoStep, 99) == Result::kDone);
  recorder.producer.close();
  while (!flusher.retire()) flusher.wait(10 * kMillisecond);
  CHECK(flusher.stop(60 * kSecond));

  Follower read(recorder.run.path());
  std::map<Track, std::vector<Kept>> by_track;
  for (const Kept& event : read.catch_up().events) {
    if (event.name == name::kForward) by_track[event.track].push_back(event);
  }
  CHECK_EQ(by_track.size(), kThreads);
  for (const auto& [track, events] : by_track) CHECK(events.size() == kEach && counts_up(events));
  CHECK_EQ(read.events.size(), kThreads * kEach + 1);
  CHECK(list_directory(recorder.shared.path()).empty());
}

TEST(a_sweep_saves_a_ring_that_was_left_behind_and_spares_one_in_use) {
  Recorder recorder;
  recorder.record(Kind::kStart, name::kBatch);
  flusher::sweep(recorder.shared.path(), "", 60 * kSecond);
  CHECK_EQ(list_directory(recorder.shared.path()).size(), 2);
  CHECK(journal::list_streams(recorder.run.path()).empty());

  recorder.producer.close();
  flusher::sweep(recorder.shared.path(), "", 60 * kSecond);
  CHECK(list_directory(recorder.shared.path()).empty());
  Follower read(recorder.run.path());
  CHECK_EQ(read.catch_up().events.size(), 2);
  CHECK(read.events[1].name == name::kProcessLost);
}

}  // namespace
}  // namespace stepring::tests
