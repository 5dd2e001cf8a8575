#include "tests/support/write_faults.h"

#include <sys/types.h>

#include <cerrno>

#include "tests/support/call_faults.h"

namespace stepring::tests {
namespace {

thread_local Fault planned;
thread_local int writes_left = -1;

}  // namespace

WriteFault::WriteFault(Fault fault, int writes_before) {
  planned = fault;
  writes_left = writes_before;
}

WriteFault::~WriteFault() { writes_left = -1; }

bool WriteFault::happened() const { return writes_left < 0; }

extern "C" ssize_t __real_pwrite(int descriptor, const void* bytes, size_t size, off_t offset);

extern "C" ssize_t __wrap_pwrite(int descriptor, const void* bytes, size_t size, off_t offset) {
  if (write_fails(descriptor, offset)) return -1;
  if (writes_left < 0 || writes_left-- > 0) return __real_pwrite(descriptor, bytes, size, offset);
  if (planned != Fault::kKilledBefore) {
    __real_pwrite(descriptor, bytes, planned == Fault::kKilledAfter ? size : size / 2, offset);
  }
  if (planned != Fault::kDiskFullHalfway) throw Killed();
  errno = ENOSPC;
  return -1;
}

}  // namespace stepring::tests
