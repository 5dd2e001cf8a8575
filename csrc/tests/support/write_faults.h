// Makes one of the core's calls of pwrite go wrong. The linker sends them all through here.
#pragma once

namespace stepring::tests {

// Stands for SIGKILL. The core catches no such type, so it gets no chance to tidy up.
struct Killed {};

enum class Fault { kKilledBefore, kKilledHalfway, kKilledAfter, kDiskFullHalfway };

// While it exists, the write that follows `writes_before` others meets the fault.
class WriteFault {
 public:
  WriteFault(Fault fault, int writes_before);
  WriteFault(const WriteFault&) = delete;
  ~WriteFault();

  bool happened() const;
};

}  // namespace stepring::tests
