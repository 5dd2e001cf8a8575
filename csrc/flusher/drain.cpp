#include "flusher/drain.h"

#include <linux/futex.h>
#include <unistd.h>

#include <filesystem>

#include "flusher/unsaved.h"
#include "ring/keeper.h"
#include "spans/folder.h"

namespace stepring::flusher {
namespace {

constexpr int kChunksInPass = 32;  // then the other rings get their turn
constexpr int64_t kHeartbeatNs = 5 * kSecond;
// A killed process's threads stop within moments of each other, but its locks last until all its
// memory has been freed, which can take seconds.
constexpr int64_t kLastBreathNs = 500 * kMillisecond;
constexpr int64_t kMissedBeatNs = ring::kBeatNs + 50 * kMillisecond;
constexpr int64_t kWatchNs = 5 * kSecond;  // a death wakes the watcher, so this is only a backstop

}  // namespace

std::unique_ptr<Drain> Drain::attach(const std::string& path, const std::string& stream,
                                     bool shares_clock) {
  File file = File::open_private(path);
  const uint64_t size = file ? file.size() : 0;
  if (size < ring::kMinRingBytes || size > ring::kMaxRingBytes) return nullptr;
  uint64_t magic = 0;
  if (pread(file.descriptor(), &magic, sizeof magic, 0) < 0 || magic != ring::kMagic)
    return nullptr;
  Mapping mapping(path, size, /*populate=*/file.locked_by_another(ring::kWriterLock));
  if (!ring::Reader::holds_ring(mapping.bytes())) return nullptr;
  // Before the lock, which lets the writer's start() return.
  const bool alive =
      (reinterpret_cast<ring::Header*>(mapping.bytes().data())->life & FUTEX_OWNER_DIED) == 0;
  if (!file.try_lock(ring::kDrainLock) || file.deleted()) return nullptr;
  std::unique_ptr<Drain> drain(
      new Drain(path, stream, shares_clock, std::move(file), std::move(mapping)));
  drain->found_alive_ = alive;
  return drain;
}

Drain::Drain(std::string path, const std::string& stream, bool shares_clock, File file,
             Mapping mapping)
    : path_(std::move(path)),
      stream_(stream),
      shares_clock_(shares_clock),
      file_(std::move(file)),
      mapping_(std::move(mapping)),
      reader_(mapping_.bytes()),
      run_path_(reader_.run_path()),
      wall_offset_(header().wall_offset_ns),
      journal_(journal::stream_path(run_path_, stream), reader_.about(), header().max_journal_bytes,
               0, spans::folder(run_path_, stream)) {
  journal_.work_in_background();
}

Drain::~Drain() { end_watch(); }

void Drain::end_watch() {
  if (!watcher_.joinable()) return;
  detaching_ = true;
  do {  // it may be just about to wait
    futex_wake(header().life);
  } while (!watch_over_.wait(kMillisecond));
  watcher_.join();
}

void Drain::watch_for_death(std::function<void()> wake) {
  if (!found_alive_) {  // its death has no known moment
    noticed_at_ = monotonic_ns();
    return;
  }
  seen_alive_at_ = monotonic_ns();
  watcher_ = start_thread("stepring-watch", [this, wake = std::move(wake)] {
    if (await_death()) wake();
    watch_over_.open();
  });
}

bool Drain::await_death() {
  for (uint32_t life; ((life = look_at_life()) & FUTEX_OWNER_DIED) == 0;) {
    if (detaching_ && (header().life & FUTEX_OWNER_DIED) == 0) return false;
    futex_wait(header().life, life, life == 0 ? 10 * kMillisecond : kWatchNs);
  }
  // If this process was held up, `now` would put the death after all that it caused.
  const int64_t seen_at = seen_alive_at_, now = monotonic_ns();
  const int64_t alive_at = std::clamp<int64_t>(header().alive_at, seen_at, now);
  header().died_at = std::min(now, alive_at + kMissedBeatNs);
  noticed_at_ = now;
  return true;
}

uint32_t Drain::look_at_life() {
  const int64_t now = monotonic_ns();
  const uint32_t life = header().life;
  if ((life & FUTEX_OWNER_DIED) == 0) seen_alive_at_ = now;
  return life;
}

Drain::Outcome Drain::pass(journal::ChunkEncoder& encoder, bool last) {
  look_at_life();
  try {
    const Outcome outcome = drain(encoder, last);
    header().journal_error = 0;
    return outcome;
  } catch (const std::exception& error) {
    settled_ ? reader_.roll_back() : reader_.rewind();
    note_error(errno_of(error));
    header().journal_error = errno_of(error);
  }
  try {
    return hold(last);
  } catch (const std::exception&) {  // the ring stays as it is until the next pass
    reader_.rewind();
    return Outcome::kBlocked;
  }
}

Drain::Outcome Drain::drain(journal::ChunkEncoder& encoder, bool last) {
  if (!settled_) settle();
  // Both before reading, so that they speak of events that the reading will find.
  const bool stopped = writer_stopped();
  const uint32_t flush_requests = header().flush_requests;
  const bool aborting = aborting_ && !abort_recorded_;

  ring::Progress& progress = reader_.progress();
  bool more = true;
  for (int chunks = 0; more && chunks < kChunksInPass; ++chunks) {
    const int64_t now = monotonic_ns();
    const int64_t alive_at =
        stopped ? std::max<int64_t>(header().alive_at, progress.last_time) : now;
    encoder.begin(wrapping_add(alive_at, wall_offset_));
    int64_t last_time = progress.last_time;
    more = reader_.read([&](Event& event) {
      last_time = event.time_ns;
      if (event.name == name::kProcessEnd) progress.ended = true;
      event.time_ns = wrapping_add(event.time_ns, wall_offset_);
      encoder.add(event, reader_.names());
      return !encoder.full();
    });
    progress.last_time = last_time;
    const bool begun = progress.events + encoder.count() > 0;
    if ((stopped || aborting) && !more && begun && !progress.ended) add_loss_of_process(encoder);

    const journal::State now_state = state();
    const bool quiet = now - written_at_ > kHeartbeatNs && !progress.ended;
    if (encoder.count() > 0 || (begun && (quiet || !now_state.same_facts(written_)))) {
      write(encoder, now_state);
      written_at_ = now;
    }
  }
  if (std::exchange(flush_requests_, flush_requests) != flush_requests) flushed_ = true;
  if (more) return Outcome::kBehind;
  caught_up_at_ = monotonic_ns();

  if (aborting) {
    journal_.sync();
    abort_recorded_ = true;
  }

  if (stopped || last) {
    // The last pass of a flusher inside a trainer is waited for by close(), and so does not sync.
    journal_.close(journal_end(), /*sync=*/stopped);
    if (!std::exchange(closed_, true)) flushed_ = true;
  } else if (written_at_ - sent_at_ > kHeartbeatNs) {
    journal_.begin_sync();  // or other nodes would see nothing new for half a minute
    sent_at_ = written_at_;
  }
  const bool idle = journal_.idle(/*wait=*/last);
  check_journal();
  // A gap shows only by the events after it, so a failure at the very end needs the note.
  if (header().unsure == 0) {
    set_note(0);
  } else if (stopped || last) {
    note_unsaved();
  }
  if (!stopped) return Outcome::kCaughtUp;
  if (!idle) return Outcome::kSyncing;
  remove_ring();
  return Outcome::kFinished;
}

// Sees that events which cannot be written just now are counted, and take little memory.
Drain::Outcome Drain::hold(bool last) {
  const bool stopped = writer_stopped();
  if (stopped || last) journal_.close(journal_end(), /*sync=*/false);
  journal_.idle(/*wait=*/last);
  check_journal();
  if (stopped) return park() ? Outcome::kBlocked : Outcome::kFinished;
  if (last || noted_at_ == 0 || monotonic_ns() - noted_at_ > kSecond) note_unsaved();
  return Outcome::kBlocked;
}

bool Drain::park() {
  note_unsaved();
  if (parked()) return true;
  const uint64_t bytes = shrink_ring(file_, mapping_.bytes(), reader_.parts_in_use());
  if (may_keep_ring(path_, bytes, (header().flags & kChild) != 0)) {
    header().kept_bytes = bytes;
    return true;
  }
  remove_ring();
  return false;
}

void Drain::discard() {
  set_note(0);
  remove_ring();
}

void Drain::remove_ring() {
  if (!file_.deleted()) unlink(path_.c_str());
}

void Drain::check_journal() {
  if (journal_.late_error() != 0) header().unsure = 1;
  const int deleted = journal_.was_deleted() ? EIDRM : 0;
  for (const int error : {journal_.late_error(), journal_.trim_error(), deleted}) {
    if (error != 0) note_error(error);
  }
}

void Drain::note_unsaved() {
  if (parked() && header().noted != 0) return;  // it has not changed since
  noted_at_ = monotonic_ns();
  uint64_t waiting = 0;
  reader_.read([&](const Event&) { return ++waiting > 0; });
  reader_.rewind();
  if (waiting == 0 && header().unsure == 0) return;
  set_note(reader_.progress().events + waiting + header().losses[kDropped]);
}

void Drain::set_note(uint64_t count) {
  const uint64_t before = header().noted;
  if (count == before) return;
  const Note note{run_path_, stream_, std::filesystem::path(path_).parent_path()};
  if (count != 0) note.write(count);
  if (before != 0) note.remove(before);
  header().noted = count;
}

journal::Position Drain::journal_end() const {
  return {reader_.progress().segment, reader_.progress().segment_bytes};
}

bool Drain::writer_stopped() const {
  const int64_t noticed_at = noticed_at_;
  return (noticed_at != 0 && monotonic_ns() - noticed_at > kLastBreathNs) || writer_gone();
}

void Drain::settle() {
  const journal::Position before = journal_end();
  if (reader_.resume_staged()) {
    journal_.settle(before, journal_end()) ? reader_.commit() : reader_.roll_back();
  }
  settled_ = true;
}

void Drain::add_loss_of_process(journal::ChunkEncoder& encoder) {
  // The watcher may be a moment behind the lock.
  if ((header().life & FUTEX_OWNER_DIED) != 0) end_watch();
  const int64_t died_at = header().died_at;
  AttributeBuilder attributes;
  attributes.add_bool(name::kSeen, died_at != 0 || aborting_);
  if (aborting_) attributes.add_text(name::kOutcome, "aborted");
  const int64_t time = std::max({died_at, header().alive_at.load(), reader_.progress().last_time});
  Event event;
  event.time_ns = wrapping_add(time, wall_offset_);
  event.name = name::kProcessLost;
  event.attributes = attributes.bytes();
  encoder.add(event, reader_.names());
  reader_.progress().ended = true;
}

journal::State Drain::state() const {
  journal::State state;
  if (shares_clock_) state.skew_ms = wrapping_sub(wall_offset_ns(), wall_offset_) / kMillisecond;
  state.rank = header().rank;
  state.flags = header().flags;
  for (size_t i = 0; i < kLossCount; ++i) state.losses[i] = header().losses[i];
  state.losses[kDamaged] = reader_.progress().damaged;
  return state;
}

void Drain::write(journal::ChunkEncoder& encoder, const journal::State& state) {
  ring::Progress& progress = reader_.progress();
  const std::string_view chunk = encoder.finish(progress.events, state);
  const journal::Position end = journal_.prepare(journal_end(), chunk.size());
  progress.events += encoder.count();
  progress.segment = end.segment;
  progress.segment_bytes = end.bytes;
  reader_.stage();
  journal_.append(chunk);
  reader_.commit();
  written_ = state;
}

void Drain::note_error(int error) const {
  // A deletion is got over, so it must not hide a later failure to write.
  const int32_t first = header().first_journal_error;
  if (first == 0 || first == EIDRM) header().first_journal_error = error;
}

}  // namespace stepring::flusher
