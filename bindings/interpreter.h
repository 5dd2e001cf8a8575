// Tells csrc/stacks/ how this interpreter is laid out.
#pragma once

#include <map>
#include <string>

#include "stacks/layout.h"

namespace stepring::bindings {

// Nothing for a version or build whose frames are not known. All here need the GIL.
std::optional<stacks::Layout> interpreter_layout();
stacks::Thread this_thread();

// Why no stack can be taken here, or nothing: it takes the caller's, and compares it with Python's.
std::string stack_trouble();

// Takes a thread's stack `count` times without the GIL. How often each came; "" for none.
std::map<std::string, size_t> count_stacks(stacks::Thread thread, size_t count);

}  // namespace stepring::bindings
