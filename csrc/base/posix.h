// Owners of operating-system resources. After fork() the child's copies own nothing.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace stepring {

inline constexpr int64_t kMicrosecond = 1'000;
inline constexpr int64_t kMillisecond = 1'000'000;
inline constexpr int64_t kSecond = 1'000'000'000;

[[noreturn]] void throw_errno(const std::string& what);
// The errno that says best what went wrong.
int errno_of(const std::exception& error);

int64_t monotonic_ns();
// Wall time minus monotonic time, now.
int64_t wall_offset_ns();
void sleep_ns(int64_t duration);

// Both work across processes. The wait may end early.
void futex_wait(std::atomic<uint32_t>& word, uint32_t expected, int64_t timeout_ns);
void futex_wake(std::atomic<uint32_t>& word);

// Opens once. Unlike a condition variable, it is harmless in a forked child.
class Latch {
 public:
  void open();
  bool is_open() const { return open_ != 0; }
  // False if it is still shut after `timeout_ns`.
  bool wait(int64_t timeout_ns);

 private:
  std::atomic<uint32_t> open_{0};
};

// Starts a thread with every signal blocked, so that the program's signals go where they did.
std::thread start_thread(const char* name, std::function<void()> body);

// The names in a directory, sorted; none if it does not exist.
std::vector<std::string> list_directory(const std::string& path);

// Tells this process's view of the file system from a container's. 0 if unknown.
uint64_t mount_namespace();

// A descriptor that is closed on exec. Never one of the standard three, even if the program has
// closed those.
class File {
 public:
  File() = default;
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  // On failure the result is false and errno says why.
  static File open(const std::string& path, int flags, unsigned mode = 0);
  // Opens a file in a directory that others can write to: it must be a plain file, this user's,
  // and closed to everyone else. This one is closed on fork too, so that a child cannot keep a
  // dead parent's locks alive.
  static File open_private(const std::string& path, int flags = 0);
  // Takes over an inherited descriptor of such a file.
  static File adopt(int descriptor);

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  // Neither asks for the file's times, for which NFS would first write out all that is pending.
  uint64_t size() const;
  bool deleted() const;
  // For a file from open(). The errno, or 0: NFS may tell of a failed write only now.
  int close();
  // Allocates `size` bytes, so that touching a mapping of them can never raise SIGBUS.
  void reserve(uint64_t size) const;

  // Locks on single bytes, owned by this open file and not by a process or its id.
  bool try_lock(int byte, bool shared = false) const;
  void unlock(int byte) const;
  bool locked_by_another(int byte) const;  // true also if the kernel cannot tell just now

 private:
  File(int descriptor, bool lockable);

  int descriptor_ = -1;
  bool lockable_ = false;
  uint64_t generation_ = 0;
};

// A shared mapping that children do not inherit.
class Mapping {
 public:
  Mapping() = default;
  // Opens `path` anew: a mapping keeps its open file alive, and with it any lock taken through it.
  // `populate` spares the page faults, and makes any holes in the file take memory again.
  Mapping(const std::string& path, size_t size, bool populate = true);
  Mapping(Mapping&& other) noexcept { *this = std::move(other); }
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  std::span<char> bytes() const { return bytes_; }

 private:
  std::span<char> bytes_;
  uint64_t generation_ = 0;
};

}  // namespace stepring
