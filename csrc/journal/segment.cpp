#include "journal/segment.h"

#include <unistd.h>

#include "base/crc32c.h"
#include "journal/chunk.h"

namespace stepring::journal {
namespace {

// Small, since a reader that takes turns with others throws away what it has not used.
constexpr size_t kWindowBytes = 16 << 10;

}  // namespace

const Chunk* Segment::next() {
  if (!file_) return nullptr;
  for (uint64_t at = offset_;;) {
    bool found = find_chunk_at(at);
    if (found && at != offset_) {
      // What looked like damage may have been a write under way, which has finished since.
      window_.clear();
      if (find_chunk_at(offset_)) at = offset_;
      found = find_chunk_at(at);
    }
    if (found) {
      skipped_ += at - offset_;
      offset_ = at + sizeof(ChunkHeader) + chunk_.payload.size();
      trailing_ = 0;
      return &chunk_;
    }
    const std::string_view rest = read(at, sizeof(ChunkHeader));
    if (rest.size() < sizeof(ChunkHeader)) {
      trailing_ = at + rest.size() - offset_;
      window_ = std::string();  // it must be read afresh, and an idle follower should be small
      window_.shrink_to_fit();
      return nullptr;
    }
    at += std::min(rest.find(static_cast<char>(kChunkMagic & 0xff), 1), rest.size());
  }
}

inline bool Segment::find_chunk_at(uint64_t offset) {
  const auto header = parse_chunk_header(read(offset, sizeof(ChunkHeader)));
  if (!header) return false;
  const size_t size = sizeof(ChunkHeader) + header->payload_size;
  const std::string_view bytes = read(offset, size);
  if (bytes.size() < size) return false;
  chunk_ = {header->type, header->version, bytes.substr(sizeof(ChunkHeader), header->payload_size)};
  return crc32c(chunk_.payload) == header->payload_crc;
}

// The file from `offset` on: `at_least` bytes or more, if it has them.
inline std::string_view Segment::read(uint64_t offset, size_t at_least) {
  if (offset < window_offset_ || offset + at_least > window_offset_ + window_.size()) {
    fill_window(offset, std::max(at_least + sizeof(ChunkHeader), kWindowBytes));
  }
  return std::string_view(window_).substr(offset - window_offset_);
}

void Segment::fill_window(uint64_t offset, size_t bytes) {
  const uint64_t file_size = file_.size();
  window_offset_ = offset;
  window_.resize(std::min<uint64_t>(file_size - std::min(file_size, offset), bytes));
  size_t filled = 0;
  while (filled < window_.size()) {
    const ssize_t got = pread(file_.descriptor(), window_.data() + filled, window_.size() - filled,
                              static_cast<off_t>(offset + filled));
    if (got == 0) break;
    if (got > 0) {
      filled += static_cast<size_t>(got);
    } else if (errno != EINTR) {
      window_.clear();
      throw_errno("the journal");
    }
  }
  window_.resize(filled);
}

}  // namespace stepring::journal
