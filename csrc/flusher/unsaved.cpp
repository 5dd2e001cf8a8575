#include "flusher/unsaved.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <ctime>

#include "ring/hub.h"

namespace stepring::flusher {
namespace {

constexpr uint64_t kMostKeptBytes = 1 << 30;
constexpr size_t kMostRingsBeforeChild = 256;
constexpr size_t kLongestDirectory = 160;  // that fits in a file's name
constexpr std::string_view kLinkPrefix = "stepring-";

std::string name_of(const Note& note, uint64_t count) {
  std::string directory = note.ring_directory.size() > kLongestDirectory ? "" : note.ring_directory;
  std::ranges::replace(directory, '/', '%');
  return note.stream + "." + std::to_string(count) + ".unsaved" + directory;
}

std::string link_path(const Note& note, const std::string& name) {
  return note.ring_directory + "/" + std::string(kLinkPrefix) + name;
}

bool create(const std::string& run_path, const std::string& name) {
  return File::open(run_path + "/journal/" + name, O_WRONLY | O_CREAT | O_EXCL, 0666) ||
         errno == EEXIST;
}

}  // namespace

void Note::write(uint64_t count) const {
  const std::string name = name_of(*this, count);
  if (create(run_path, name)) return;
  const std::string link = link_path(*this, name);
  if (symlink(run_path.c_str(), link.c_str()) != 0 && errno != EEXIST) throw_errno(link);
}

void Note::remove(uint64_t count) const {
  const std::string name = name_of(*this, count);
  unlink(link_path(*this, name).c_str());
  unlink((run_path + "/journal/" + name).c_str());
}

void deliver_note(const std::string& directory, const std::string& name) {
  if (!name.starts_with(kLinkPrefix) || name.find(".unsaved") == name.npos) return;
  const std::string link = directory + "/" + name;
  struct stat status;
  if (lstat(link.c_str(), &status) != 0 || status.st_uid != geteuid()) return;
  char run_path[PATH_MAX];
  const ssize_t size = readlink(link.c_str(), run_path, sizeof run_path);
  if (size <= 0) return;
  if (create({run_path, run_path + size}, name.substr(kLinkPrefix.size())) ||
      std::time(nullptr) - status.st_mtime > kKeepNs / kSecond) {
    unlink(link.c_str());
  }
}

uint64_t shrink_ring(const File& file, std::span<const char> whole,
                     std::span<const std::span<const char>> kept) {
  off_t from = 0;
  const auto free_up_to = [&](off_t end) {
    // If it fails, the ring only counts for more.
    fallocate(file.descriptor(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, from, end - from);
  };
  for (const std::span<const char> part : kept) {
    const off_t start = part.data() - whole.data();
    if (start > from) free_up_to(start);
    from = start + std::ssize(part);
  }
  free_up_to(std::ssize(whole));
  struct stat status;
  if (fstat(file.descriptor(), &status) != 0) throw_errno("measuring a ring");
  return std::max<uint64_t>(static_cast<uint64_t>(status.st_blocks) * 512, 1);
}

bool may_keep_ring(const std::string& path, uint64_t bytes, bool child) {
  const std::string directory = path.substr(0, path.rfind('/') + 1);
  struct statvfs space;
  if (statvfs(directory.c_str(), &space) != 0) throw_errno(directory);
  const uint64_t quarter = space.f_blocks * space.f_frsize / 4;  // 0 for a tmpfs with no limit
  const uint64_t bound = quarter == 0 ? kMostKeptBytes : std::min(quarter, kMostKeptBytes);

  size_t rings = 0;
  for (const std::string& name : list_directory(directory)) {
    const File file = ring::parse_file_name(name) ? File::open_private(directory + name) : File();
    uint64_t kept = 0;
    if (file && pread(file.descriptor(), &kept, 8, offsetof(ring::Header, kept_bytes)) == 8) {
      bytes += std::min<uint64_t>(kept, ring::kMaxRingBytes);
      rings += kept != 0;
    }
  }
  return child ? bytes <= bound / 2 && rings < kMostRingsBeforeChild : bytes <= bound;
}

}  // namespace stepring::flusher
