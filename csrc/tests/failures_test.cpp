// Fails each call of a flusher's in turn, and does the accounts.
#include <fcntl.h>

#include <set>

#include "flusher/drain.h"
#include "flusher/sweep.h"
#include "ring/writer.h"
#include "spans/summary.h"
#include "tests/support/call_faults.h"
#include "tests/support/check.h"
#include "tests/support/kept.h"
#include "tests/support/scratch.h"

namespace stepring::tests {
namespace {

using flusher::Drain;
using Outcome = Drain::Outcome;

#ifdef __SANITIZE_THREAD__
constexpr int kStride = 16;  // it would take minutes over them all, and looks only for races
#else
constexpr int kStride = 1;
#endif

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

  Scratch scratch{"/dev/shm"};  // a thousand of these would be slow on a disk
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

// Has `trial` fail each call in turn, and says which were failed. It returns whether one did.
// Calls are counted by name, since threads make their order vary.
template <typename Trial>
std::set<std::string_view> for_each_call(int stride, Trial&& trial) {
  std::set<std::string_view> failed;
  for (const std::string_view call : kCalls) {
    for (int before = 0;; before += stride * kStride) {
      note(std::string(call) + " " + std::to_string(before));
      if (!trial(call, before)) break;
      failed.insert(call);
    }
  }
  return failed;
}

std::set<std::string_view> fail_each(bool lasting, int stride) {
  constexpr int kErrors[] = {ENOSPC, EIO, EDQUOT, ENOMEM};  // the core treats them alike
  std::set<std::string_view> lossy;
  std::set<std::string_view> failed = for_each_call(stride, [&](std::string_view call, int before) {
    Job job;
    std::optional<CallFault> fault(std::in_place, call, before, lasting, kErrors[before % 4]);
    job.play();
    const bool happened = fault->happened(), lost_data = fault->lost_data();
    fault.reset();
    job.sweep();
    CHECK(!std::filesystem::exists(job.ring_path));
    const uint64_t kept = job.check_accounts();
    if (lost_data) {
      lossy.insert(call);
      CHECK(job.writer->header().first_journal_error != 0);  // which is what warns
    } else {
      CHECK_EQ(kept, job.attempted);
    }
    return happened;
  });
  CHECK(stride * kStride > 1 || (lossy.contains("close") && lossy.contains("fdatasync")));
  return failed;
}

TEST(every_event_is_kept_once_or_counted_whichever_call_or_allocation_fails) {
  const std::set<std::string_view> failed = fail_each(/*lasting=*/false, /*stride=*/1);
  for (const char* call : {"clone", "fcntl", "mkdir", "mmap", "new", "open", "pread", "pwrite",
                           "readdir", "rename", "statx", "unlink", "write"}) {
    note(call);
    CHECK(failed.contains(call));
  }
}

TEST(every_event_is_kept_once_or_counted_if_all_system_calls_fail_from_some_point_on) {
  CHECK(!fail_each(/*lasting=*/true, /*stride=*/9).empty());
}

TEST(a_chunk_is_written_without_asking_for_the_times_that_make_nfs_flush) {
  Job job;
  job.record(1, job.own_name);
  job.look();
  job.record(1, job.own_name);
  const CallFault fault("fstat", 0, false, EIO);
  job.look();
  CHECK(job.writer->header().journalled == 2 && !fault.happened());
}

TEST(a_ring_that_must_wait_is_counted_and_stays_whole_whichever_call_fails) {
  const auto failed = for_each_call(1, [](std::string_view call, int before) {
    Job job;
    const std::string obstacle = journal::stream_path(job.run_path(), kStream);
    CHECK(File::open(obstacle, O_WRONLY | O_CREAT, 0600));
    job.record(1, job.own_name);
    job.record(1, name::kProcessEnd);
    job.file = {};
    std::optional<CallFault> fault(std::in_place, call, before, false, EIO);
    job.look(/*last=*/true);
    const bool happened = fault->happened();
    fault.reset();
    job.sweep();
    job.sweep();  // which delivers a note that the first had to leave beside the ring
    CHECK_EQ(job.check_accounts(), 0);
    CHECK(job.writer->header().kept_bytes > 0);
    std::filesystem::remove(obstacle);
    job.sweep();
    CHECK_EQ(job.check_accounts(), job.attempted);
    CHECK_EQ(job.noted(), 0);
    return happened;
  });
  CHECK(failed.contains("fallocate") && failed.contains("statvfs"));
}

}  // namespace
}  // namespace stepring::tests
