#include "ring/producer.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace stepring::ring {
namespace {

constexpr size_t kMaxUnfinished = 1024;
// Below kMaxUnfinished, or a name that is only ever started would be evicted before it was old.
constexpr size_t kMaxAge = 1000;

// Those with a session. Never destroyed, since a Producer may be.
std::vector<Producer*>& open_producers() {
  static auto* const producers = new std::vector<Producer*>;
  return *producers;
}

// Gives a thread's lane back when the thread ends.
struct ThreadLane {
  std::weak_ptr<Writer> writer;
  Lane* lane = nullptr;
  uint32_t thread_id = 0;
  std::optional<const void*> first_context;  // of the program's, which is no task

  ~ThreadLane() { release(); }

  void release() {
    if (const auto alive = writer.lock(); alive && lane) Writer::release_lane(*lane);
    lane = nullptr;
  }
};

Urgency urgency_of(uint64_t word) {
  if (name_of(word) == name::kProcessEnd) return Urgency::kProcessEnd;
  if (name_of(word) == name::kExceptionDetected) return Urgency::kException;
  return kind_of(word) == Kind::kEnd ? Urgency::kSpanEnd : Urgency::kOrdinary;
}

}  // namespace

void Producer::open(const SessionOptions& options, bool wait_when_full) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, abandon_in_child);
  close();
  session_ = std::make_unique<Session>(options);
  open_producers().push_back(this);
  session_->writer()->publish_names(index_.names());
  if (steps_given_) session_->header().flags |= kStepsGiven;
  wait_when_full_ = wait_when_full;
}

void Producer::close() {
  deselect();
  std::erase(open_producers(), this);
  session_.reset();
}

// The ring is not mapped in a child and the keeper is not running, so nothing is to be undone.
void Producer::abandon_in_child() {
  for (Producer* producer : open_producers()) {
    producer->deselect();
    [[maybe_unused]] Session* const left_behind = producer->session_.release();
  }
  open_producers().clear();
}

void Producer::deselect() {
  thread_ = 0;
  lane_ = &no_lane_;
  unfinished_.clear();
  unfinished_names_.reset();
}

std::optional<NameId> Producer::intern(std::string_view text, bool is_key) {
  const std::optional<NameId> id = index_.intern(text, is_key);
  if (id && session_) session_->writer()->publish_names(index_.names());
  return id;
}

void Producer::count(Loss loss) {
  if (session_) session_->writer()->count(loss);
}

void Producer::set_next_step(int64_t step) {
  steps_.set_next(step);
  steps_given_ = true;
  if (session_) session_->header().flags |= kStepsGiven;
}

void Producer::select(uint64_t thread, const void* context, stacks::Address thread_state,
                      bool apart) {
  thread_local ThreadLane mine;
  const std::shared_ptr<Writer>& writer = session_->writer();
  if (mine.writer.lock() != writer) {
    mine.release();
    mine.writer = writer;
    mine.thread_id = static_cast<uint32_t>(syscall(SYS_gettid));
    mine.first_context.reset();
  }
  if (!mine.first_context && !apart) mine.first_context = context;
  if (mine.lane == nullptr) mine.lane = writer->acquire_lane();
  // Threads past the last lane share one, which is safe since calls exclude each other.
  lane_ = mine.lane != nullptr ? mine.lane : &writer->shared_lane();
  const uint64_t task =
      context == mine.first_context ? 0 : reinterpret_cast<uintptr_t>(context) >> 4;
  lane_->set_track(task << 32 | mine.thread_id);
  lane_->set_owner({thread_state, thread}, mine.thread_id);
  thread_ = thread;
  context_ = context;
}

Producer::Result Producer::write(uint64_t word, std::string_view attributes, int64_t since_ns,
                                 bool may_wait) {
  // An END whose START was dropped goes too, or it would end some other span of that name.
  const Kind kind = kind_of(word);
  const NameId name = name_of(word) == name::kCheckpointSync ? name::kCheckpoint : name_of(word);
  const auto inside = std::find_if(unfinished_.rbegin(), unfinished_.rend(), [&](const auto& span) {
    return span.track == lane_->track() && span.name == name;
  });
  const bool is_inside = inside != unfinished_.rend();
  const bool wanted = !(kind == Kind::kEnd && is_inside && !inside->kept);

  const bool kept =
      wanted && session_->writer()->write(*lane_, word, attributes, urgency_of(word), since_ns);
  if (wanted && !kept && may_wait && wait_when_full_ && session_->header().journal_error == 0 &&
      session_->keeper().expects_flusher()) {
    return Result::kMustWait;
  }
  if (kind == Kind::kEnd && is_inside) unfinished_.erase(std::next(inside).base());
  if (kind == Kind::kStart && (is_inside || !kept)) {
    if (unfinished_.size() == kMaxUnfinished) unfinished_.erase(unfinished_.begin());
    unfinished_.push_back({lane_->track(), name, kept});
    watch(name, true);
  }
  if (kept && unfinished_names_[name]) age_unfinished(name);
  if (!kept) count(kDropped);
  return kept ? Result::kDone : Result::kLost;
}

// An END may never come, or come from another thread, so the wait for it cannot be for ever.
void Producer::age_unfinished(NameId name) {
  std::optional<Track> stale;
  for (Unfinished& span : unfinished_) {
    if (span.name == name && ++span.age >= kMaxAge) stale = span.track;
  }
  std::erase_if(unfinished_,
                [&](const Unfinished& span) { return span.name == name && span.track == stale; });
  watch(name, std::any_of(unfinished_.begin(), unfinished_.end(),
                          [&](const Unfinished& span) { return span.name == name; }));
}

void Producer::watch(NameId name, bool watched) {
  unfinished_names_[name] = watched;
  if (name == name::kCheckpoint) unfinished_names_[name::kCheckpointSync] = watched;
}

}  // namespace stepring::ring
