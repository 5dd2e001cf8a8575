// Starts a helper process that the program cannot come upon among its children.
//
// wait() passes over a child that has no exit signal, and no SIGCHLD is sent for it. But the kernel
// gives SIGCHLD back to a process that execs or is orphaned. So the helper's parent is a go-between
// with no exit signal, which never execs. As a rule that ends at once, and init adopts the helper.
// Where the program would adopt it instead, the go-between stays for as long as the helper does.
#pragma once

#include <string_view>

#include "base/posix.h"

namespace stepring::ring {

struct HelperCommand {
  std::vector<std::string> arguments;  // none if no helper is wanted
  std::vector<std::string> environment;
};

// Where a helper finds the claim (see Hub::claim). It inherits no other file.
inline constexpr int kClaimDescriptor = 3;
// In a command's environment, this says that orphans go to an ancestor that is part of the program.
inline constexpr std::string_view kLauncherAdopts = "_STEPRING_LAUNCHER_ADOPTS=1";

// If no helper starts, the claim is free again once the caller has closed it.
void start_helper(const HelperCommand& command, const File& claim);

}  // namespace stepring::ring
