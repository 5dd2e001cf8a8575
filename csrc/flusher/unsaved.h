// Events that the journal cannot take: how they are counted, and how much memory they may hold.
#pragma once

#include "base/posix.h"

namespace stepring::flusher {

// For so long, what cannot be saved from here waits for someone who can.
inline constexpr int64_t kKeepNs = 24 * 3600 * kSecond;

// The note of journal/format.h. Where the run directory cannot take even that, it waits beside the
// ring, as a symbolic link stepring-<the note's name> to the run directory.
struct Note {
  void write(uint64_t count) const;  // throws std::system_error if neither place will have it
  void remove(uint64_t count) const;

  std::string run_path;
  std::string stream;
  std::string ring_directory;
};

// If `name` is a note that waits in `directory`, tries to move it to its run.
void deliver_note(const std::string& directory, const std::string& name);

// Frees all of a mapped file but the parts `kept`, which are in order. Says how much it now takes.
uint64_t shrink_ring(const File& file, std::span<const char> whole,
                     std::span<const std::span<const char>> kept);

// Whether one more ring may wait. One user's waiting rings in a directory take at most a quarter of
// its file system, and at most 1 GiB. So that a rank's finds room, a child's is kept only while
// they take half of that, and number under 256.
bool may_keep_ring(const std::string& path, uint64_t bytes, bool child);

}  // namespace stepring::flusher
