#include "ring/helper.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <memory>

namespace stepring::ring {
namespace {

constexpr int kParentGone = SIGHUP;
// Long enough for a helper to journal the end of the process that started it.
constexpr int64_t kDyingNs = kSecond;

std::vector<char*> pointers_to(const std::vector<std::string>& texts) {
  std::vector<char*> pointers;
  for (const std::string& text : texts) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

bool adopts_orphans() {
  int subreaper = 0;
  prctl(PR_GET_CHILD_SUBREAPER, &subreaper);
  return subreaper != 0 || getpid() == 1;
}

struct Launch {
  const HelperCommand command;
  const int claim;
  const pid_t program = getpid();
  const bool stays = adopts_orphans() || std::ranges::count(command.environment, kLauncherAdopts);
  const std::vector<char*> arguments = pointers_to(command.arguments);
  const std::vector<char*> environment = pointers_to(command.environment);
  Latch cloned{};
};

void close_from(int first) {
#ifdef SYS_close_range
  if (syscall(SYS_close_range, first, ~0u, 0) == 0) return;  // since Linux 5.9
#endif
  const long end = std::min(sysconf(_SC_OPEN_MAX), 1l << 20);
  for (int descriptor = first; descriptor < end; ++descriptor) close(descriptor);
}

void keep_only(int claim) {
  dup2(claim, kClaimDescriptor);
  fcntl(kClaimDescriptor, F_SETFD, 0);
  close_from(kClaimDescriptor + 1);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    close(stream);
    open("/dev/null", O_RDWR);
  }
}

// The kernel narrows this to the cgroup's CPUs.
void unpin() {
  std::array<unsigned char, 1024> every_cpu;
  every_cpu.fill(0xff);
  syscall(SYS_sched_setaffinity, 0, every_cpu.size(), every_cpu.data());
}

// The go-between keeps the program's memory alive, so it must not outstay the program either.
void stay_with(pid_t helper, pid_t program) {
  sigset_t awaited;
  sigemptyset(&awaited);
  sigaddset(&awaited, SIGCHLD);
  sigaddset(&awaited, kParentGone);
  int64_t gone_at = 0;
  while (waitpid(helper, nullptr, WNOHANG) == 0 && getppid() == program) {
    if (gone_at == 0) {
      siginfo_t sent;
      if (sigwaitinfo(&awaited, &sent) == kParentGone && sent.si_pid == program) {
        gone_at = monotonic_ns();
      }
      continue;
    }
    // A program that outlasts its threads has exec'd, and would adopt the helper. Any writer that
    // is left starts another.
    if (monotonic_ns() - gone_at > kDyingNs) kill(helper, SIGKILL);
    sleep_ns(2 * kMillisecond);
  }
}

// It shares the program's memory, since a fork would make the program fault on every page, and it
// borrows the thread-local storage of a thread that only waits for it. So it takes no lock and
// allocates nothing. All signals are blocked, as they then are in the helper: none that is meant
// for the job can end either.
int go_between(void* argument) {
  const Launch& launch = *static_cast<const Launch*>(argument);
  prctl(PR_SET_PDEATHSIG, kParentGone);
  setsid();
  keep_only(launch.claim);
  unpin();
  signal(SIGCHLD, SIG_DFL);
  pid_t helper = 0;
  const int error = posix_spawn(&helper, launch.arguments[0], nullptr, nullptr,
                                launch.arguments.data(), launch.environment.data());
  close(kClaimDescriptor);
  if (error == 0 && launch.stays) stay_with(helper, launch.program);
  return 0;
}

}  // namespace

void start_helper(const HelperCommand& command, const File& claim) {
  const std::shared_ptr<Launch> launch(new Launch{command, claim.descriptor()});
  start_thread("stepring-parent", [launch] {
    alignas(16) char stack[64 << 10];
    const pid_t child = clone(go_between, std::end(stack), CLONE_VM, launch.get());
    launch->cloned.open();
    // Not waitpid(), which would touch this thread's state of cancellation.
    while (child > 0 && syscall(SYS_wait4, child, nullptr, __WCLONE, nullptr) < 0 &&
           errno == EINTR) {
    }
  }).detach();
  while (!launch->cloned.wait(kSecond)) {
  }
}

}  // namespace stepring::ring
