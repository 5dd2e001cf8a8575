#include "flusher/drain.h"

#include <fcntl.h>

#include "ring/writer.h"
#include "tests/support/check.h"
#include "tests/support/kept.h"
#include "tests/support/scratch.h"
#include "tests/support/write_faults.h"

namespace stepring::tests {
namespace {

using flusher::Drain;
using Outcome = Drain::Outcome;

// A writing process's ring and run directory. Its journal has small segments and is never trimmed.
struct Rank {
  Rank() {
    file.reserve(ring::kMinRingBytes);
    CHECK(file.try_lock(ring::kWriterLock));
    mapping = Mapping(ring_path, ring::kMinRingBytes);
    const ring::Description description{.run_path = run.path(),
                                        .about = {{"stepring.run", "resnet"}},
                                        .max_journal_bytes = 2 << 20};
    writer.emplace(mapping.bytes(), description, [] {});
  }

  // Events whose step is their number, of about 1 KB.
  void record(int events) {
    AttributeBuilder attributes;
    attributes.add_text(name::kTrueName, std::string(1000, 'x'));
    for (int i = 0; i < events; ++i) {
      CHECK(write(name::kForward, recorded++, attributes.bytes()));
    }
  }

  bool write(NameId name, int64_t step, std::string_view attributes = {}) {
    return writer->write(writer->shared_lane(),
                         ring::event_word(Kind::kInstant, Status::kOk, name, step), attributes,
                         ring::Urgency::kOrdinary);
  }

  void die() { file = {}; }
  std::unique_ptr<Drain> attach() const { return Drain::attach(ring_path, kStream, true); }
  Outcome drain() { return attach()->pass(encoder, /*last=*/true); }

  void check_exactly_once(Follower& read) const {
    CHECK_EQ(read.catch_up().events.size(), recorded);
    CHECK(counts_up(read.events));
    CHECK_EQ(read.reader.skipped_bytes() + read.reader.trailing_bytes(), 0);
    CHECK_EQ(writer->header().journalled.load(), recorded);
  }

  void check_exactly_once() const {
    Follower read(run.path());
    check_exactly_once(read);
  }

  Scratch run;
  std::string ring_path = run.path() + "/ring";
  File file = File::open_private(ring_path, O_CREAT);
  Mapping mapping;
  std::optional<ring::Writer> writer;
  journal::ChunkEncoder encoder;
  int64_t recorded = 0;
};

constexpr Fault kDeaths[] = {Fault::kKilledBefore, Fault::kKilledHalfway, Fault::kKilledAfter};

// Three segments' worth takes this many writes or more, counting those that begin a segment.
constexpr int kEvents = 230;
constexpr int kWrites = 8;

TEST(events_reach_the_journal_with_wall_times_and_the_state_of_the_process) {
  Rank rank;
  rank.writer->header().rank = 3;
  rank.writer->count(kBadSteps);
  CHECK(rank.writer->write(rank.writer->shared_lane(),
                           ring::event_word(Kind::kStart, Status::kOk, name::kBatch, 0), {},
                           ring::Urgency::kOrdinary, 1234));
  CHECK(rank.drain() == Outcome::kCaughtUp);
  Follower read(rank.run.path());
  CHECK_EQ(read.catch_up().events.at(0).time_ns, 1234 + rank.writer->header().wall_offset_ns);
  CHECK_EQ(read.reader.run(), "resnet");
  CHECK_EQ(read.reader.state().rank, 3);
  CHECK_EQ(read.reader.state().losses[kBadSteps], 1);
}

TEST(a_ring_has_one_drain_at_a_time) {
  Rank rank;
  std::unique_ptr<Drain> first = rank.attach();
  CHECK(first && !rank.attach());
  first.reset();
  CHECK(rank.attach());
}

TEST(each_event_is_journalled_once_at_whichever_write_the_flusher_dies) {
  for (const Fault death : kDeaths) {
    for (int writes = 0; writes < kWrites; ++writes) {
      note("death " + std::to_string(int(death)) + " at write " + std::to_string(writes));
      Rank rank;
      rank.record(kEvents);
      const WriteFault fault(death, writes);
      CHECK(throws<Killed>([&] { rank.drain(); }));
      Follower follower(rank.run.path());
      follower.catch_up();
      rank.record(10);
      CHECK(rank.drain() == Outcome::kCaughtUp);
      rank.check_exactly_once();
      rank.check_exactly_once(follower);
    }
  }
}

TEST(each_event_is_journalled_once_when_flushers_keep_dying) {
  Rank rank;
  Follower follower(rank.run.path());
  for (int round = 0; round < 18; ++round) {
    rank.record(50);  // more than one chunk, so that there is a second write
    const WriteFault fault(kDeaths[round % 3], round % 2);
    CHECK(throws<Killed>([&] { rank.drain(); }));
    follower.catch_up();
  }
  CHECK(rank.drain() == Outcome::kCaughtUp);
  rank.check_exactly_once();
  rank.check_exactly_once(follower);
}

TEST(space_is_freed_when_the_flusher_dies_between_its_commit_and_moving_the_tails) {
  Rank rank;
  while (rank.write(name::kForward, rank.recorded)) ++rank.recorded;
  CHECK(rank.drain() == Outcome::kCaughtUp);
  rank.writer->header().tails[0].position = 0;
  rank.writer->header().journalled = 0;
  CHECK(rank.drain() == Outcome::kCaughtUp);
  rank.record(100);
  CHECK(rank.drain() == Outcome::kCaughtUp);
  rank.check_exactly_once();
}

TEST(a_full_disk_at_any_write_is_reported_and_only_delays_events) {
  for (int writes = 0; writes < kWrites; ++writes) {
    note("at write " + std::to_string(writes));
    Rank rank;
    rank.record(kEvents);
    const std::unique_ptr<Drain> drain = rank.attach();
    const WriteFault fault(Fault::kDiskFullHalfway, writes);
    CHECK(drain->pass(rank.encoder) == Outcome::kBlocked && fault.happened());
    CHECK_EQ(drain->header().journal_error.load(), ENOSPC);
    Follower follower(rank.run.path());
    follower.catch_up();
    CHECK(drain->pass(rank.encoder) == Outcome::kCaughtUp);
    CHECK_EQ(drain->header().journal_error.load(), 0);
    CHECK_EQ(drain->header().first_journal_error.load(), ENOSPC);
    rank.check_exactly_once();
    rank.check_exactly_once(follower);
  }
}

TEST(a_dead_writer_gets_one_process_lost_even_if_the_flusher_dies_writing_it) {
  for (const Fault death : kDeaths) {
    Rank rank;
    rank.record(5);
    rank.drain();
    rank.die();
    const WriteFault fault(death, 0);
    CHECK(throws<Killed>([&] { rank.drain(); }));
    CHECK(rank.drain() == Outcome::kFinished);
    CHECK(!std::filesystem::exists(rank.ring_path));
    Follower read(rank.run.path());
    CHECK_EQ(read.catch_up().events.size(), 6);
    CHECK(read.events[5].name == name::kProcessLost);
    CHECK(read.events[5].time_ns >= read.events[4].time_ns);
  }
}

TEST(a_writer_that_ended_is_not_lost) {
  Rank rank;
  CHECK(rank.write(name::kProcessEnd, rank.recorded++));
  rank.drain();
  rank.die();
  CHECK(rank.drain() == Outcome::kFinished);
  rank.check_exactly_once();
}

TEST(a_deleted_journal_is_begun_again_and_counts_what_is_missing) {
  Rank rank;
  const std::unique_ptr<Drain> drain = rank.attach();
  rank.record(5);
  drain->pass(rank.encoder);
  std::filesystem::remove_all(rank.run.path() + "/journal");
  rank.record(3);
  CHECK(drain->pass(rank.encoder) == Outcome::kCaughtUp);
  CHECK_EQ(drain->header().first_journal_error.load(), EIDRM);
  Follower read(rank.run.path());
  CHECK_EQ(read.catch_up().events.size(), 3);
  CHECK_EQ(read.reader.missing_events(), 5);
}

}  // namespace
}  // namespace stepring::tests
