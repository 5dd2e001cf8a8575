#include "tests/support/call_faults.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <system_error>

namespace stepring::tests {
namespace {

std::atomic<bool> armed, lasts, lost;
std::string_view planned;  // set before `armed`
std::atomic<int> calls_left, planned_error;
std::atomic<long> written_from[1024];  // by descriptor: 1 more than the offset, or 0

bool fails(std::string_view call) {
  if (!armed) return false;
  const bool goes_on = lasts && calls_left < 0 && call != "new";
  if (!goes_on && (call != planned || calls_left-- != 0)) return false;
  errno = planned_error;
  return true;
}

extern "C" int __real_ftruncate(int, off_t);

bool flush_fails(const char* call, int descriptor) {
  const long from = written_from[descriptor & 1023] - 1;
  if (!fails(call)) return false;
  if (from >= 0) {
    lost = __real_ftruncate(descriptor, (from + lseek(descriptor, 0, SEEK_END)) / 2) == 0 || lost;
  }
  errno = planned_error;
  return true;
}

}  // namespace

thread_local std::function<bool(int)> before_sync;

CallFault::CallFault(std::string_view call, int calls_before, bool lasting, int error) {
  planned = call;
  calls_left = calls_before;
  lasts = lasting;
  planned_error = error;
  lost = false;
  armed = true;
}

CallFault::~CallFault() { armed = false; }
bool CallFault::happened() const { return calls_left < 0; }
bool CallFault::lost_data() const { return lost; }

bool write_fails(int descriptor, long offset) {
  if (fails("pwrite")) return true;
  long none = 0;
  written_from[descriptor & 1023].compare_exchange_strong(none, offset + 1);
  return false;
}

#define WRAP(Result, name, failure, parameters, ...)            \
  extern "C" Result __real_##name parameters;                   \
  extern "C" Result __wrap_##name parameters {                  \
    return fails(#name) ? failure : __real_##name(__VA_ARGS__); \
  }

using Path = const char*;
using Status = struct stat;

WRAP(int, fallocate, -1, (int a, int b, off_t c, off_t d), a, b, c, d)
WRAP(int, fstat, -1, (int a, Status* b), a, b)
WRAP(int, ftruncate, -1, (int a, off_t b), a, b)
WRAP(int, lstat, -1, (Path a, Status* b), a, b)
WRAP(void*, mmap, MAP_FAILED, (void* a, size_t b, int c, int d, int e, off_t f), a, b, c, d, e, f)
WRAP(DIR*, opendir, nullptr, (Path a), a)
WRAP(ssize_t, pread, -1, (int a, void* b, size_t c, off_t d), a, b, c, d)
WRAP(dirent*, readdir, nullptr, (DIR * a), a)
WRAP(ssize_t, readlink, -1, (Path a, char* b, size_t c), a, b, c)
WRAP(int, rename, -1, (Path a, Path b), a, b)
WRAP(int, stat, -1, (Path a, Status* b), a, b)
WRAP(int, statvfs, -1, (Path a, void* b), a, b)
WRAP(int, statx, -1, (int a, Path b, int c, unsigned d, void* e), a, b, c, d, e)
WRAP(int, symlink, -1, (Path a, Path b), a, b)
WRAP(int, truncate, -1, (Path a, off_t b), a, b)
WRAP(int, unlink, -1, (Path a), a)
WRAP(ssize_t, write, -1, (int a, const void* b, size_t c), a, b, c)

// The core always gives these two a third argument.
#define WRAP_VARIADIC(name, First, Third)                           \
  extern "C" int __real_##name(First, int, ...);                    \
  extern "C" int __wrap_##name(First first, int second, ...) {      \
    va_list rest;                                                   \
    va_start(rest, second);                                         \
    const auto third = va_arg(rest, Third);                         \
    va_end(rest);                                                   \
    return fails(#name) ? -1 : __real_##name(first, second, third); \
  }

WRAP_VARIADIC(open, Path, unsigned)
WRAP_VARIADIC(fcntl, int, void*)

extern "C" int __real_close(int descriptor);
extern "C" int __wrap_close(int descriptor) {
  const bool failed = flush_fails("close", descriptor);
  written_from[descriptor & 1023] = 0;
  return __real_close(descriptor) != 0 || failed ? -1 : 0;
}

extern "C" int __real_fdatasync(int descriptor);
extern "C" int __wrap_fdatasync(int descriptor) {
  if (flush_fails("fdatasync", descriptor)) return -1;
  if (armed) return 0;  // thousands of real ones would take minutes
  if (!before_sync || before_sync(descriptor)) return __real_fdatasync(descriptor);
  errno = EIO;
  return -1;
}

// The standard library makes this call, out of the linker's reach.
extern "C" [[gnu::visibility("default")]] int mkdir(Path path, mode_t mode) noexcept {
  return fails("mkdir") ? -1 : mkdirat(AT_FDCWD, path, mode);
}

// operator new
extern "C" void* __real__Znwm(size_t size);
extern "C" void* __wrap__Znwm(size_t size) {
  if (fails("new")) throw std::bad_alloc();
  return __real__Znwm(size);
}

// std::thread::_M_start_thread
#define START_THREAD(prefix) \
  prefix##_ZNSt6thread15_M_start_threadESt10unique_ptrINS_6_StateESt14default_deleteIS1_EEPFvvE
extern "C" void START_THREAD(__real_)(void*, void*, void*);
extern "C" void START_THREAD(__wrap_)(void* thread, void* state, void* depend) {
  if (fails("clone")) throw std::system_error(EAGAIN, std::generic_category());
  START_THREAD(__real_)(thread, state, depend);
}

}  // namespace stepring::tests
