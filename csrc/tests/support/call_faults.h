// Makes the core's system calls, or its allocations, fail. The linker sends them all through here.
#pragma once

#include <functional>
#include <string_view>

namespace stepring::tests {

// "new" is operator new, and "clone" the start of a thread.
inline constexpr std::string_view kCalls[] = {
    "clone",   "close",    "fallocate", "fcntl",  "fdatasync", "fstat",   "ftruncate",
    "lstat",   "mkdir",    "mmap",      "new",    "open",      "opendir", "pread",
    "pwrite",  "readdir",  "readlink",  "rename", "stat",      "statvfs", "statx",
    "symlink", "truncate", "unlink",    "write"};

// While it exists, the `call` that follows `calls_before` others of that name fails, on whichever
// thread. If it is `lasting`, so does every system call from then on. A failed sync or close takes
// half of what was written through that descriptor.
class CallFault {
 public:
  CallFault(std::string_view call, int calls_before, bool lasting, int error);
  CallFault(const CallFault&) = delete;
  ~CallFault();

  bool happened() const;
  bool lost_data() const;
};

// Is told of each fdatasync of this thread, and makes it fail by returning false.
extern thread_local std::function<bool(int)> before_sync;

// For the wrapper of pwrite.
bool write_fails(int descriptor, long offset);

}  // namespace stepring::tests
