// Makes the core's system calls, or its allocations, fail. The linker sends them all through here.
#pragma once

#include <functional>

namespace stepring::tests {

enum class Calls { kSystem, kAllocations };

// While it exists, the call that follows `calls_before` others fails, on whichever thread, and if
// it is `lasting` so do all later ones. A failed sync or close takes half of the unsynced data.
class CallFault {
 public:
  CallFault(Calls calls, int calls_before, bool lasting, int error);
  CallFault(const CallFault&) = delete;
  ~CallFault();

  const char* call() const;  // the first that failed, or null
  bool lost_data() const;
};

// Is told of each fdatasync of this thread, and makes it fail by returning false.
extern thread_local std::function<bool(int)> before_sync;

// For the wrapper of pwrite.
bool write_fails(int descriptor, long offset);

}  // namespace stepring::tests
