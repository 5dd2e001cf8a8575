// Writes a process as the lines of a DFTracer trace.
#pragma once

#include "files/slice_reader.h"

namespace stepring::files {

struct TracedProcess {
  uint64_t pid;
  uint32_t rank;
  int64_t first_ns;
  std::string host;
  std::string description;  // for trace::kProcess
  // Of the name of a host or a file.
  std::function<std::string(std::string_view)> hash;
};

void write_trace(const TracedProcess& process, const SliceSource& source, const Write& write,
                 const Advance& advance);

}  // namespace stepring::files
