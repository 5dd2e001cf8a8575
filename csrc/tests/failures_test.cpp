// Fails each call of a flusher's in turn, and does the accounts.
#include <fcntl.h>

#include <set>

#include "flusher/drain.h"
#include "flusher/sweep.h"
#include "ring/writer.h"
#include "spans/summary.h"
#include "tests/call_faults.h"
#include "tests/check.h"
#include "tests/kept.h"
#include "tests/scratch.h"

namespace stepring::tests {
namespace {

using flusher::Drain;
using Outcome = Drain::Outcome;

// A process that fills five segments, of which the size bound has two folded, and ends.
struct Job {
  Job() {
    std::filesystem::create_directory(run_path() + "/journal");
    file.reserve(ring::kMinRingBytes);
    CHECK(file.try_lock(ring::kWriterLock));
    mapping = Mapping(ring_path, ring::kMinRingBytes, /*populate=*/false);
    const ring::Description description{
        .run_path = run_path(), .about = {}, .max_journal_bytes = 480 << 10};
    writer.emplace(mapping.bytes(), description, [] {});
    NameIndex index;
    own_name = *index.intern("a name too long for a string to hold in place", false);
    writer->publish_names(index.names());
    padding.add_text(name::kTrueName, std::string(7500, 'x'));
  }

  const std::string& run_path() const { return scratch.path(); }

  // An event's step is its number.
  void record(int events, NameId name) {
    for (int i = 0; i < events; ++i) {
      CHECK(writer->write(writer->shared_lane(),
                          ring::event_word(Kind::kInstant, Status::kOk, name, attempted++),
                          padding.bytes(), ring::Urgency::kOrdinary));
    }
  }

  // As the flusher's loop, which outlives any std::exception.
  void look(bool last = false) {
    try {
      if (!drain && !finished) drain = Drain::attach(ring_path, kStream, true);
      if (drain && drain->pass(encoder, last) == Outcome::kFinished) finished = true;
    } catch (const std::exception&) {
    }
    if (finished || last) drain.reset();
  }

  void play() {
    record(30, own_name);
    look(/*last=*/true);  // and another flusher takes over
    record(35, own_name);
    look();
    record(1, name::kProcessEnd);
    file = {};
    look(/*last=*/true);
  }

  void sweep() const { flusher::sweep(scratch.path(), "", 60 * kSecond); }

  // The highest count in a note.
  uint64_t noted() const {
    uint64_t count = 0;
    for (const std::string& name : list_directory(run_path() + "/journal")) {
      if (name.find(".unsaved") == name.npos) continue;
      count = std::max<uint64_t>(count, std::stoull(name.substr(kStream.size() + 1)));
    }
    return count;
  }

  // Says how many events were kept.
  uint64_t check_accounts() const {
    spans::Summary summary(run_path(), kStream);
    summary.update();
    const journal::Reader& reader = summary.pass().reader();
    uint64_t kept = 0;
    for (const spans::NameTotals& each : summary.totals()) kept += each.single_events;
    const uint64_t unsaved = std::max(noted(), reader.cursor()) - reader.cursor();
    CHECK_EQ(kept + reader.missing_events() + reader.trimmed_events() + unsaved, attempted);
    CHECK_EQ(reader.state().losses[kDamaged], 0);
    Follower read(run_path());
    for (const Kept& event : read.catch_up().events) {
      CHECK_EQ(event.step, read.sequences.at(static_cast<size_t>(&event - read.events.data())));
    }
    return kept;
  }

  Scratch scratch;
  std::string ring_path = ring::Place{scratch.path(), "ab"}.ring_path(kStream);
  File file = File::open_private(ring_path, O_CREAT);
  Mapping mapping;
  std::optional<ring::Writer> writer;
  NameId own_name;
  AttributeBuilder padding;
  journal::ChunkEncoder encoder;
  std::unique_ptr<Drain> drain;
  bool finished = false;
  int64_t attempted = 0;
};

// Says which calls were failed. The core treats these errors alike, so they take turns.
std::set<std::string> fail_each(Calls calls, bool lasting, int stride = 1) {
  constexpr int kErrors[] = {ENOSPC, EIO, EDQUOT, ENOMEM};
  std::set<std::string> failed;
  for (int before = 0;; before += stride) {
    Job job;
    const char* call;
    bool lost_data;
    {
      const CallFault fault(calls, before, lasting, kErrors[before % 4]);
      job.play();
      call = fault.call();
      lost_data = fault.lost_data();
    }
    note("call " + std::to_string(before) + ", " + (call ? call : "none"));
    job.sweep();
    CHECK(!std::filesystem::exists(job.ring_path));
    const uint64_t kept = job.check_accounts();
    if (lost_data) {
      CHECK(job.writer->header().first_journal_error != 0);  // which is what warns
    } else {
      CHECK_EQ(kept, job.attempted);
    }
    if (call == nullptr) {
      CHECK(spans::read_totals(journal::stream_path(job.run_path(), kStream)).has_value());
      return failed;
    }
    failed.insert(lost_data ? std::string("late ") + call : call);
  }
}

TEST(every_event_is_kept_once_or_counted_whichever_system_call_fails) {
  const std::set<std::string> failed = fail_each(Calls::kSystem, /*lasting=*/false);
  for (const char* call :
       {"clone", "fcntl", "late close", "late fdatasync", "mkdir", "mmap", "open", "pread",
        "pwrite", "readdir", "rename", "statx", "unlink", "write"}) {
    note(call);
    CHECK(failed.contains(call));
  }
}

TEST(every_event_is_kept_once_or_counted_if_all_system_calls_fail_from_some_point_on) {
  CHECK(!fail_each(Calls::kSystem, /*lasting=*/true, /*stride=*/5).empty());
}

TEST(every_event_is_kept_once_whichever_allocation_fails) {
  CHECK(!fail_each(Calls::kAllocations, /*lasting=*/false).empty());
}

TEST(a_chunk_is_written_without_asking_for_the_times_that_make_nfs_flush) {
  Job job;
  job.record(1, job.own_name);
  job.look();
  for (int before = 0; before < 6; ++before) {
    job.record(1, job.own_name);
    const CallFault fault(Calls::kSystem, before, false, EIO);
    job.look();
    CHECK(fault.call() == nullptr || !std::string_view(fault.call()).ends_with("stat"));
  }
}

TEST(a_ring_that_must_wait_is_counted_and_stays_whole_whichever_call_fails) {
  for (int before = 0;; ++before) {
    Job job;
    const std::string obstacle = journal::stream_path(job.run_path(), kStream);
    CHECK(File::open(obstacle, O_WRONLY | O_CREAT, 0600));
    job.record(5, job.own_name);
    job.record(1, name::kProcessEnd);
    job.file = {};
    const char* call;
    {
      const CallFault fault(Calls::kSystem, before, false, EIO);
      job.look(/*last=*/true);
      call = fault.call();
    }
    note("call " + std::to_string(before) + ", " + (call ? call : "none"));
    job.sweep();
    job.sweep();  // which delivers a note that the first had to leave beside the ring
    CHECK_EQ(job.check_accounts(), 0);
    CHECK(job.writer->header().kept_bytes > 0);
    std::filesystem::remove(obstacle);
    job.sweep();
    CHECK_EQ(job.check_accounts(), job.attempted);
    CHECK_EQ(job.noted(), 0);
    if (call == nullptr) return;
  }
}

}  // namespace
}  // namespace stepring::tests
