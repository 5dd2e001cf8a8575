// Copies from a process's memory through the kernel, so that a stale pointer cannot fault.
#pragma once

#include <sys/types.h>

#include <array>
#include <memory>

#include "base/posix.h"
#include "stacks/layout.h"

namespace stepring::stacks {

// The whole of a file in /proc; empty if it cannot be read.
std::string read_proc(const std::string& path);

class Memory {
 public:
  // Of this process, or of another that it may read.
  explicit Memory(std::optional<pid_t> other = std::nullopt);

  // False if any of it is not mapped. Pages are kept until forget().
  bool copy(Address from, void* to, size_t size);
  void forget() { addresses_ = {}; }

  template <typename Value>
  bool get(Address from, Value& value) {
    return copy(from, &value, sizeof value);
  }

 private:
  static constexpr size_t kPageBytes = 4096;  // no machine's are smaller
  static constexpr size_t kPages = 16;

  bool fetch(Address page, char* to);

  pid_t self_ = 0;  // if process_vm_readv is to be used
  File file_;
  std::array<Address, kPages> addresses_{};
  std::unique_ptr<char[]> pages_;
  size_t next_ = 0;
};

}  // namespace stepring::stacks
