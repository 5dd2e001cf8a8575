#include "ring/keeper.h"

#include <linux/futex.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <system_error>

namespace stepring::ring {
namespace {

constexpr int64_t kStartingPeriodNs = 5 * kMillisecond;
constexpr int64_t kPatienceNs = 10 * kSecond;
constexpr int kFailuresBeforeWarning = 4;
// Helpers that keep dying are replaced at once at first, and then at a pace that costs little.
constexpr int kSpawnsInBurst = 10;
constexpr int64_t kSpawnIntervalNs = kSecond;

// While it exists, the kernel sets FUTEX_OWNER_DIED in `word` and wakes a waiter if this thread
// ends. A robust pthread mutex would do the same, but would have the flusher follow pointers that
// the writer can overwrite, and would tie the ring's format to one C library.
class DeathMark {
 public:
  explicit DeathMark(std::atomic<uint32_t>& word) : word_(word) {
    syscall(SYS_get_robust_list, 0, &before_, &before_size_);
    head_.list.next = &entry_;
    entry_.next = &head_.list;
    head_.futex_offset = static_cast<long>(reinterpret_cast<uintptr_t>(&word) -
                                           reinterpret_cast<uintptr_t>(&entry_));
    word_ = static_cast<uint32_t>(syscall(SYS_gettid)) | FUTEX_WAITERS;
    syscall(SYS_set_robust_list, &head_, sizeof head_);
  }

  ~DeathMark() {
    word_ = 0;
    futex_wake(word_);
    syscall(SYS_set_robust_list, before_, sizeof head_);
  }

 private:
  std::atomic<uint32_t>& word_;
  robust_list_head head_{};
  robust_list entry_{};
  robust_list_head* before_ = nullptr;
  size_t before_size_ = 0;
};

void warn(const std::string& message) {
  std::string line = "stepring: " + message;
  std::replace_if(line.begin(), line.end(), [](unsigned char c) { return c < ' '; }, '?');
  line += '\n';
  pollfd error_stream{STDERR_FILENO, POLLOUT, 0};
  if (poll(&error_stream, 1, 100) == 1 && error_stream.revents == POLLOUT) {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
  }
}

}  // namespace

Keeper::Keeper(Place place, Header& header, const File& ring, HelperCommand helper,
               StackWatch* stacks)
    : place_(std::move(place)),
      header_(header),
      ring_(ring),
      helper_(std::move(helper)),
      stacks_(stacks),
      attended_at_(monotonic_ns()),
      thread_(start_thread("stepring-keeper", [this] { run(); })) {
  started_.wait(kPatienceNs);
}

Keeper::~Keeper() {
  stopping_.open();
  thread_.join();
}

bool Keeper::expects_flusher() const { return monotonic_ns() - attended_at_ < kPatienceNs; }

void Keeper::run() {
  const DeathMark mark(header_.life);
  started_.open();
  while (!stopping_.is_open()) {
    header_.alive_at = monotonic_ns();
    try {
      supervise();
      report_journal_error();
    } catch (const std::exception&) {  // out of descriptors or memory, for now
      ++failures_;
    }
    rest(ever_attended_ || failures_ > 0 ? kBeatNs : kStartingPeriodNs);
  }
}

void Keeper::rest(int64_t duration_ns) {
  const int64_t until = monotonic_ns() + duration_ns;
  for (int64_t left = duration_ns; left > 0; left = until - monotonic_ns()) {
    try {
      if (stacks_ != nullptr) left = std::min(left, stacks_->look());
    } catch (const std::exception&) {  // out of descriptors or memory, for now
    }
    if (stopping_.wait(left)) return;
  }
}

void Keeper::supervise() {
  const int64_t now = monotonic_ns();
  const bool attended = ring_.locked_by_another(kDrainLock);
  // A helper may have come, written to the journal and been killed between two looks.
  const uint64_t commits = header_.phase / 2;
  if (std::exchange(commits_, commits) != commits || attended) {
    attended_at_ = now;
    ever_attended_ = true;
    awaiting_helper_ = false;
    failures_ = 0;
    retry_at_ = 0;
  }
  if (attended || helper_.arguments.empty()) return;
  // A loader worker leaves it to the ranks if they are there, for a rank might adopt its helper.
  if ((header_.flags & kChild) != 0 && ever_attended_ && now - attended_at_ < 3 * kBeatNs) return;
  if (now < std::max(retry_at_, paced_at_)) return;
  const File claim = Hub::claim(place_);
  if (!claim) return;  // another process is the flusher, or is starting one

  if (awaiting_helper_ && ++failures_ == kFailuresBeforeWarning && ever_attended_) {
    warn(
        "the flusher died and will not start again; once the ring is full, events are dropped "
        "and counted. Try flusher=\"inline\".");
  }
  awaiting_helper_ = true;
  retry_at_ = now + std::min(failures_.load(), 30) * kSecond;
  paced_at_ = std::max(paced_at_, now - kSpawnsInBurst * kSpawnIntervalNs) + kSpawnIntervalNs;
  start_helper(helper_, claim);
}

void Keeper::report_journal_error() {
  const int error = header_.first_journal_error;
  if (error == 0 || (header_.flags & kChild) != 0 || reported_.exchange(error) == error) return;
  const std::string path(header_.run_path, strnlen(header_.run_path, sizeof header_.run_path));
  if (error == EIDRM) {
    warn(path + " was deleted. Recording carries on there, and the report counts what is missing.");
  } else {
    warn("cannot write to " + path + ": " + std::generic_category().message(error) +
         ". Training carries on. Events wait in shared memory, and are dropped and counted once "
         "that is full; `stepring report` on this node saves them when the directory works again. "
         "The report counts whatever is lost.");
  }
}

}  // namespace stepring::ring
