// The stacks of this process's DataLoader workers, read from outside them: they do nothing for it.
#pragma once

#include "stacks/walk.h"

namespace stepring::stacks {

// Each from the workers' loop inwards. `forker` is the thread that may have forked them. There are
// none where the kernel does not let a process read its descendants.
std::vector<Stack> take_worker_stacks(const Layout& layout, Thread forker);

}  // namespace stepring::stacks
