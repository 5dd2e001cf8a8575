// Reads a process's journal as slices, for the trace formats.
#pragma once

#include "files/slice.h"

namespace stepring::files {

struct SliceSource {
  std::string run_path;
  std::string stream;
  int64_t shift_ns;  // to the run's timeline
  int64_t last_ns;   // on that. A span with no end lasts at least so long.
};

using Advance = std::function<void(uint64_t events)>;
using Write = std::function<void(std::string_view bytes)>;

// On the run's timeline, and mostly in order of end. `visit` may change each.
void read_slices(const SliceSource& source, const std::function<void(Slice&)>& visit,
                 const Advance& advance);

}  // namespace stepring::files
