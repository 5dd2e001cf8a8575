// Takes a Python thread's stack without the GIL, and without stopping the thread.
#pragma once

#include "stacks/memory.h"

namespace stepring::stacks {

struct Frame {
  std::string file;
  std::string function;
  int line = 0;  // 0 for an instruction that has none

  bool operator==(const Frame&) const = default;
};

using Stack = std::vector<Frame>;  // the innermost last

// Of a thread that is running, the outer frames that stay put. Empty if it cannot be had.
Stack take_stack(Memory& memory, const Layout& layout, Thread thread);

// A line for each frame, "file:line function". An installed file's path begins at site-packages or
// python3.N. If it would exceed `most_bytes`, a line "..." stands for the middle.
std::string to_text(const Stack& stack, size_t most_bytes);

}  // namespace stepring::stacks
