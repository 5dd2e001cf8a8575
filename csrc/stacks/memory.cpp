#include "stacks/memory.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace stepring::stacks {

std::string read_proc(const std::string& path) {
  std::string text;
  const File file = File::open(path, O_RDONLY);
  char buffer[4096];
  for (ssize_t size; file && (size = read(file.descriptor(), buffer, sizeof buffer)) > 0;) {
    text.append(buffer, static_cast<size_t>(size));
  }
  return text;
}

// A seccomp filter may kill the process for process_vm_readv, so under one it is not even tried.
// A filter can come at any time, and so each Memory looks again.
Memory::Memory(std::optional<pid_t> other) : pages_(new char[kPages * kPageBytes]) {
  if (!other && read_proc("/proc/thread-self/status").find("\nSeccomp:\t0") != std::string::npos) {
    self_ = getpid();
    char byte;
    if (get(reinterpret_cast<Address>(this), byte)) return;
    self_ = 0;
  }
  file_ = File::open("/proc/" + (other ? std::to_string(*other) : "self") + "/mem", O_RDONLY);
}

bool Memory::fetch(Address page, char* to) {
  const iovec local{to, kPageBytes}, remote{reinterpret_cast<void*>(page), kPageBytes};
  const ssize_t size = self_ != 0
                           ? process_vm_readv(self_, &local, 1, &remote, 1, 0)
                           : pread(file_.descriptor(), to, kPageBytes, static_cast<off_t>(page));
  return size == static_cast<ssize_t>(kPageBytes);
}

bool Memory::copy(Address from, void* to, size_t size) {
  for (char* out = static_cast<char*>(to); size > 0;) {
    const size_t offset = from % kPageBytes, part = std::min(size, kPageBytes - offset);
    const Address page = from - offset;
    if (page == 0) return false;
    auto slot = static_cast<size_t>(std::ranges::find(addresses_, page) - addresses_.begin());
    if (slot == kPages) {
      slot = next_++ % kPages;
      addresses_[slot] = fetch(page, &pages_[slot * kPageBytes]) ? page : 0;
      if (addresses_[slot] == 0) return false;
    }
    std::memcpy(out, &pages_[slot * kPageBytes + offset], part);
    from += part, out += part, size -= part;
  }
  return true;
}

}  // namespace stepring::stacks
