#include "base/posix.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <memory>
#include <mutex>
#include <optional>
#include <system_error>
#include <unordered_set>

namespace stepring {
namespace {

struct OpenFiles {
  std::mutex mutex;
  std::unordered_set<int> descriptors;
  std::atomic<uint64_t> generation{0};  // how many forks lie between the first process and this
};

// Never destroyed: detached threads may outlive static destructors.
OpenFiles& open_files() {
  static OpenFiles* const files = [] {
    pthread_atfork([] { open_files().mutex.lock(); }, [] { open_files().mutex.unlock(); },
                   [] {
                     OpenFiles& inherited = open_files();
                     for (const int descriptor : inherited.descriptors) ::close(descriptor);
                     inherited.descriptors.clear();
                     ++inherited.generation;
                     inherited.mutex.unlock();
                   });
    return new OpenFiles;
  }();
  return *files;
}

int64_t read_clock(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * kSecond + now.tv_nsec;
}

timespec to_timespec(int64_t ns) { return {ns / kSecond, ns % kSecond}; }

struct flock byte_lock(int type, int byte) {
  struct flock lock = {};
  lock.l_type = static_cast<short>(type);
  lock.l_whence = SEEK_SET;
  lock.l_start = byte;
  lock.l_len = 1;
  return lock;
}

struct stat status_of(int descriptor) {
  struct stat status;
  if (fstat(descriptor, &status) != 0) throw_errno("fstat");
  return status;
}

// Nothing where statx is forbidden, as it is in old containers.
std::optional<struct statx> part_of_status(int descriptor, unsigned part) {
  struct statx status;
  if (statx(descriptor, "", AT_EMPTY_PATH, part, &status) != 0) return std::nullopt;
  return (status.stx_mask & part) != 0 ? std::optional(status) : std::nullopt;
}

}  // namespace

void throw_errno(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

int errno_of(const std::exception& error) {
  if (const auto* known = dynamic_cast<const std::system_error*>(&error)) {
    return known->code().value();
  }
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? ENOMEM : EIO;
}

int64_t monotonic_ns() { return read_clock(CLOCK_MONOTONIC); }

int64_t wall_offset_ns() {
  // Being descheduled between the two reads only ever lowers the result.
  int64_t offset = INT64_MIN;
  for (int i = 0; i < 2; ++i) {
    const int64_t wall = read_clock(CLOCK_REALTIME);
    offset = std::max(offset, wall - monotonic_ns());
  }
  return offset;
}

void sleep_ns(int64_t duration) {
  const timespec span = to_timespec(duration);
  nanosleep(&span, nullptr);
}

void futex_wait(std::atomic<uint32_t>& word, uint32_t expected, int64_t timeout_ns) {
  const timespec timeout = to_timespec(timeout_ns);
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &timeout, nullptr, 0);
}

void futex_wake(std::atomic<uint32_t>& word) {
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Latch::open() {
  open_ = 1;
  futex_wake(open_);
}

bool Latch::wait(int64_t timeout_ns) {
  const int64_t start = monotonic_ns();
  for (int64_t left = timeout_ns; !is_open() && left > 0;
       left = timeout_ns - (monotonic_ns() - start)) {
    futex_wait(open_, 0, left);
  }
  return is_open();
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct AllBlocked {
    sigset_t before;
    AllBlocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~AllBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } blocked;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

std::vector<std::string> list_directory(const std::string& path) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> directory(opendir(path.c_str()), closedir);
  if (!directory) {
    if (errno == ENOENT || errno == ENOTDIR) return names;
    throw_errno(path);
  }
  for (errno = 0; const dirent* entry = readdir(directory.get()); errno = 0) {
    if (entry->d_name[0] != '.') names.emplace_back(entry->d_name);
  }
  if (errno != 0 && errno != ENOENT) throw_errno(path);
  std::sort(names.begin(), names.end());
  return names;
}

uint64_t mount_namespace() {
  struct stat status;
  return stat("/proc/self/ns/mnt", &status) == 0 ? status.st_ino : 0;
}

File& File::operator=(File&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(lockable_, other.lockable_);
  std::swap(generation_, other.generation_);
  return *this;
}

File::~File() {
  OpenFiles& files = open_files();
  if (descriptor_ < 0 || generation_ != files.generation) return;
  const int error = errno;
  if (lockable_) {
    const std::lock_guard guard(files.mutex);
    files.descriptors.erase(descriptor_);
    ::close(descriptor_);
  } else {
    ::close(descriptor_);
  }
  errno = error;
}

File::File(int descriptor, bool lockable)
    : descriptor_(descriptor), lockable_(lockable), generation_(open_files().generation) {
  if (descriptor >= 0 && descriptor <= STDERR_FILENO) {
    descriptor_ = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    ::close(descriptor);
  }
  try {
    if (lockable && descriptor_ >= 0) open_files().descriptors.insert(descriptor_);
  } catch (const std::bad_alloc&) {
    ::close(descriptor_);
    throw;
  }
}

File File::open(const std::string& path, int flags, unsigned mode) {
  return {::open(path.c_str(), flags | O_CLOEXEC | O_NONBLOCK, mode), false};
}

File File::open_private(const std::string& path, int flags) {
  File file = [&] {
    const std::lock_guard guard(open_files().mutex);
    flags |= O_RDWR | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK;
    return File(::open(path.c_str(), flags, 0600), true);
  }();
  if (!file) return file;
  const struct stat status = status_of(file.descriptor_);
  if (S_ISREG(status.st_mode) && status.st_uid == geteuid() && (status.st_mode & 077) == 0 &&
      status.st_nlink <= 1) {
    return file;
  }
  errno = EACCES;
  return {};
}

File File::adopt(int descriptor) {
  const std::lock_guard guard(open_files().mutex);
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  return {descriptor, true};
}

uint64_t File::size() const {
  if (const auto status = part_of_status(descriptor_, STATX_SIZE)) return status->stx_size;
  return static_cast<uint64_t>(status_of(descriptor_).st_size);
}

bool File::deleted() const {
  if (const auto status = part_of_status(descriptor_, STATX_NLINK)) return status->stx_nlink == 0;
  struct stat status;
  if (fstat(descriptor_, &status) == 0) return status.st_nlink == 0;
  return errno == ESTALE || errno == ENOENT || errno == EBADF;
}

int File::close() { return *this && ::close(std::exchange(descriptor_, -1)) != 0 ? errno : 0; }

void File::reserve(uint64_t size) const {
  do {
    errno = posix_fallocate(descriptor_, 0, static_cast<off_t>(size));
  } while (errno == EINTR);
  if (errno != 0) throw_errno("reserving shared memory");
}

bool File::try_lock(int byte, bool shared) const {
  struct flock lock = byte_lock(shared ? F_RDLCK : F_WRLCK, byte);
  if (fcntl(descriptor_, F_OFD_SETLK, &lock) == 0) return true;
  if (errno != EAGAIN && errno != EACCES) throw_errno("locking shared memory");
  return false;
}

void File::unlock(int byte) const {
  struct flock lock = byte_lock(F_UNLCK, byte);
  fcntl(descriptor_, F_OFD_SETLK, &lock);
}

bool File::locked_by_another(int byte) const {
  struct flock lock = byte_lock(F_WRLCK, byte);
  return fcntl(descriptor_, F_OFD_GETLK, &lock) == 0 ? lock.l_type != F_UNLCK : errno != EBADF;
}

Mapping::Mapping(const std::string& path, size_t size, bool populate)
    : generation_(open_files().generation) {
  const File file = File::open_private(path);
  if (!file) throw_errno(path);
  if (file.size() < size) throw std::system_error(EINVAL, std::generic_category(), path);
  const int flags = MAP_SHARED | (populate ? MAP_POPULATE : 0);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, file.descriptor(), 0);
  if (start == MAP_FAILED) throw_errno(path);
  madvise(start, size, MADV_DONTFORK);
  bytes_ = {static_cast<char*>(start), size};
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  std::swap(generation_, other.generation_);
  return *this;
}

Mapping::~Mapping() {
  if (!bytes_.empty() && generation_ == open_files().generation) {
    munmap(bytes_.data(), bytes_.size());
  }
}

}  // namespace stepring
