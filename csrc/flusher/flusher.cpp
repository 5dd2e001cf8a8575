#include "flusher/flusher.h"

#include <map>
#include <mutex>
#include <system_error>

#include "flusher/drain.h"

namespace stepring::flusher {
namespace {

constexpr int64_t kLookNs = 50 * kMillisecond;
constexpr int64_t kParkedNs = kSecond;  // there may be hundreds of parked rings
constexpr int64_t kRescanNs = 5 * kSecond;

}  // namespace

struct Flusher::Shared {
  Shared(const ring::Place& where, File claim)
      : place(where), hub(ring::Hub::serve(where, std::move(claim))) {}

  void run();
  bool look(bool last);
  void scan();
  void announce(bool urgent);

  const ring::Place place;
  ring::Hub hub;
  std::atomic<bool> stopping{false};
  Latch stopped;
  std::atomic<uint32_t> news_count{0};

  std::mutex mutex;  // for what follows. Only the thread changes `drains`, so it reads without
  std::map<std::string, std::unique_ptr<Drain>> drains;
  Changes changes;
  std::optional<uint32_t> idle_at_joins;

  uint32_t joins_seen = 0;  // the thread's own
  int64_t scanned_at = 0;
  int64_t parked_tried_at = 0;
  journal::ChunkEncoder encoder;
  bool had_members = true;
};

void Flusher::Shared::run() {
  for (bool last = false; !last;) {
    last = stopping;
    const uint32_t bell = hub.header().bell;
    bool behind = false;
    try {
      behind = look(last);
    } catch (const std::exception&) {  // out of memory, descriptors or threads, for now
    }
    if (!behind && !last && !stopping) futex_wait(hub.header().bell, bell, kLookNs);
  }
  {
    const std::lock_guard guard(mutex);
    drains.clear();
    hub.leave();
  }
  ring::Hub::remove_if_unused(place);
}

bool Flusher::Shared::look(bool last) {
  const uint32_t joins = hub.header().joins;
  const bool members = hub.has_members();
  const int64_t now = monotonic_ns();
  // The last writer may have died between making its ring and announcing it.
  if (joins != joins_seen || now - scanned_at > kRescanNs || scanned_at == 0 ||
      (had_members && !members)) {
    scan();
    joins_seen = joins;
    scanned_at = now;
  }
  had_members = members;

  bool behind = false;
  bool busy = members;
  const bool try_parked = last || now - parked_tried_at > kParkedNs;
  if (try_parked) parked_tried_at = now;
  for (auto entry = drains.begin(); entry != drains.end();) {
    Drain& drain = *entry->second;
    const bool rests = drain.parked() && drain.header().journal_error != 0 && !try_parked;
    const Drain::Outcome outcome = rests ? Drain::Outcome::kBlocked : drain.pass(encoder, last);
    behind |= outcome == Drain::Outcome::kBehind;
    busy |= outcome != Drain::Outcome::kBlocked && outcome != Drain::Outcome::kFinished;
    if (drain.take_flush() || outcome == Drain::Outcome::kFinished) announce(/*urgent=*/true);
    const std::lock_guard guard(mutex);
    entry = outcome == Drain::Outcome::kFinished ? drains.erase(entry) : std::next(entry);
  }
  const std::lock_guard guard(mutex);
  const bool was_idle = idle_at_joins.has_value();
  idle_at_joins = busy ? std::nullopt : std::optional(joins);
  if (!busy && !was_idle) {
    changes.urgent = true;  // a wake alone is missed by a host that is between idle() and wait()
    ++news_count;
    futex_wake(news_count);
  }
  return behind;
}

void Flusher::Shared::scan() {
  for (const std::string& name : list_directory(place.directory)) {
    const std::optional<ring::FileName> file = ring::parse_file_name(name);
    if (!file || file->key != place.key || file->stream.empty()) continue;
    if (drains.contains(file->stream)) continue;
    try {
      auto drain = Drain::attach(place.ring_path(file->stream), file->stream, true);
      if (!drain) continue;
      drain->watch_for_death([this] { hub.ring_bell(); });
      const std::lock_guard guard(mutex);
      changes.streams.push_back(file->stream);  // first, so that none is drained but never exported
      drains[file->stream] = std::move(drain);
    } catch (const std::system_error&) {  // it went meanwhile, or is left for the next scan
      continue;
    }
    announce(/*urgent=*/false);
  }
}

void Flusher::Shared::announce(bool urgent) {
  const std::lock_guard guard(mutex);
  changes.urgent |= urgent;
  ++news_count;
  futex_wake(news_count);
}

Flusher::Flusher(const ring::Place& place, File claim)
    : shared_(std::make_shared<Shared>(place, std::move(claim))) {
  start_thread("stepring-flush", [shared = shared_] {
    try {
      shared->run();
    } catch (const std::exception&) {  // must never take a trainer with it
    }
    shared->stopped.open();
  }).detach();
}

Flusher::~Flusher() { shared_->stopping = true; }

Flusher::Changes Flusher::wait(int64_t timeout_ns) {
  std::unique_lock lock(shared_->mutex);
  if (shared_->changes.streams.empty() && !shared_->changes.urgent) {
    const uint32_t count = shared_->news_count;
    lock.unlock();
    futex_wait(shared_->news_count, count, timeout_ns);
    lock.lock();
  }
  return std::exchange(shared_->changes, {});
}

void Flusher::report_export(const std::string& stream, uint64_t cursor, uint64_t rejected,
                            std::string_view error) {
  const std::lock_guard guard(shared_->mutex);
  const auto entry = shared_->drains.find(stream);
  if (entry == shared_->drains.end()) return;
  ring::Header& header = entry->second->header();
  error = cut_utf8(error, std::size(header.export_error) - 1);
  header.export_error[error.size()] = '\0';
  std::copy(error.begin(), error.end(), header.export_error);
  header.rejected = rejected;
  header.exported = cursor;
}

std::optional<Flusher::Pulse> Flusher::pulse(const std::string& stream) {
  const std::lock_guard guard(shared_->mutex);
  const auto entry = shared_->drains.find(stream);
  if (entry == shared_->drains.end()) return std::nullopt;
  const Drain& drain = *entry->second;
  const int64_t now = monotonic_ns();
  drain.header().stack_wanted_at = now;
  return Pulse{wrapping_sub(now, drain.header().alive_at), now - drain.caught_up_at(),
               drain.header().stack_settled_at, drain.abort_recorded()};
}

void Flusher::record_abort(const std::string& stream) {
  const std::lock_guard guard(shared_->mutex);
  const auto entry = shared_->drains.find(stream);
  if (entry != shared_->drains.end()) entry->second->record_abort();
}

bool Flusher::idle() const {
  const std::lock_guard guard(shared_->mutex);
  return shared_->idle_at_joins.has_value();
}

bool Flusher::retire() {
  {
    const std::lock_guard guard(shared_->mutex);
    if (!shared_->idle_at_joins || !shared_->hub.retire(*shared_->idle_at_joins)) return false;
  }
  stop(kSecond);
  return true;
}

bool Flusher::stop(int64_t timeout_ns) {
  shared_->stopping = true;
  shared_->hub.ring_bell();
  return shared_->stopped.wait(timeout_ns);
}

}  // namespace stepring::flusher
