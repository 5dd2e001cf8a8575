#include "stacks/workers.h"

#include <sys/stat.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>

namespace stepring::stacks {
namespace {

constexpr size_t kMostProcesses = 128;

bool runs_our_program(const std::string& process) {
  struct stat ours, theirs;
  return stat("/proc/self/exe", &ours) == 0 && stat((process + "/exe").c_str(), &theirs) == 0 &&
         ours.st_dev == theirs.st_dev && ours.st_ino == theirs.st_ino;
}

void add_children(const std::string& process, std::vector<pid_t>& found) {
  for (const std::string& thread : list_directory(process + "/task")) {
    const std::string text = read_proc(process + "/task/" + thread + "/children");
    char* end = nullptr;
    for (const char* at = text.c_str(); found.size() < kMostProcesses; at = end) {
      const auto child = static_cast<pid_t>(std::strtol(at, &end, 10));
      if (end == at) break;
      if (runs_our_program("/proc/" + std::to_string(child))) found.push_back(child);
    }
  }
}

struct MappedFile {
  Address start, end;
  std::string identity;  // the device and the inode
};

// The lowest that `wanted` accepts.
template <typename Wanted>
std::optional<MappedFile> find_mapping(const std::string& maps, Wanted&& wanted) {
  for (size_t at = 0, end; (end = maps.find('\n', at)) != maps.npos; at = end + 1) {
    MappedFile file;
    char device[16], inode[24];
    if (std::sscanf(maps.substr(at, end - at).c_str(),
                    "%" SCNxPTR "-%" SCNxPTR " %*s %*s %15s %23s", &file.start, &file.end, device,
                    inode) != 4) {
      continue;
    }
    file.identity = std::string(device) + ' ' + inode;
    if (wanted(file)) return file;
  }
  return std::nullopt;
}

// A process that was not forked from this one has the interpreter's file at another address.
class Relocator {
 public:
  explicit Relocator(const Layout& layout) : layout_(layout) {}

  std::optional<Layout> layout_in(const std::string& process) {
    if (!ours_) {
      const std::string maps = read_proc("/proc/self/maps");
      ours_ = find_mapping(maps, [&](const MappedFile& file) {
        return file.start <= layout_.code_type && layout_.code_type < file.end;
      });
      if (ours_) ours_ = first_of_ours(maps);
    }
    const auto theirs = ours_ ? first_of_ours(read_proc(process + "/maps")) : std::nullopt;
    if (!theirs) return std::nullopt;
    Layout moved = layout_;
    for (Address* each :
         {&moved.code_type, &moved.text_type, &moved.bytes_type, &moved.main_thread}) {
      *each += theirs->start - ours_->start;
    }
    return moved;
  }

 private:
  std::optional<MappedFile> first_of_ours(const std::string& maps) const {
    return find_mapping(maps, [&](const auto& file) { return file.identity == ours_->identity; });
  }

  const Layout& layout_;
  std::optional<MappedFile> ours_;
};

// What lies outside the loop is how it was started, or the stack of its parent at the fork.
Stack from_worker_loop(Stack stack) {
  const auto loop = std::ranges::find_if(stack, [](const Frame& frame) {
    return frame.function == "_worker_loop" && frame.file.ends_with("worker.py");
  });
  stack.erase(stack.begin(), loop);
  return stack;
}

}  // namespace

std::vector<Stack> take_worker_stacks(const Layout& layout, Thread forker) {
  std::vector<pid_t> processes;
  add_children("/proc/self", processes);
  const size_t children = processes.size();
  Relocator relocator(layout);
  std::vector<Stack> stacks;
  for (size_t i = 0; i < processes.size(); ++i) {
    const std::string process = "/proc/" + std::to_string(processes[i]);
    Memory memory(processes[i]);
    Stack stack = from_worker_loop(take_stack(memory, layout, forker));
    if (const auto moved = stack.empty() ? relocator.layout_in(process) : std::nullopt) {
      stack = from_worker_loop(take_stack(memory, *moved, {moved->main_thread}));
    }
    if (!stack.empty()) {
      stacks.push_back(std::move(stack));
    } else if (i < children) {
      try {
        add_children(process, processes);  // it may be a fork server
      } catch (const std::exception&) {    // or have just ended
      }
    }
  }
  return stacks;
}

}  // namespace stepring::stacks
