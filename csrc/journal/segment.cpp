#include "journal/segment.h"

#include <unistd.h>

#include "base/crc32c.h"
#include "journal/chunk.h"

namespace stepring::journal {
namespace {

// The window grows as it is used up: a reader that takes turns with others wants little at a time.
constexpr size_t kLeastWindowBytes = 8 << 10;
constexpr size_t kMostWindowBytes = 128 << 10;

}  // namespace

std::optional<Chunk> Segment::next() {
  if (!file_) return std::nullopt;
  for (uint64_t at = offset_;;) {
    std::optional<Chunk> chunk = chunk_at(at);
    if (chunk && at != offset_) {
      // What looked like damage may have been a write under way, which has finished since.
      window_.clear();
      if (chunk_at(offset_)) at = offset_;
      chunk = chunk_at(at);
    }
    if (chunk) {
      skipped_ += at - offset_;
      offset_ = at + sizeof(ChunkHeader) + chunk->payload.size();
      trailing_ = 0;
      return chunk;
    }
    const std::string_view rest = read(at, sizeof(ChunkHeader));
    if (rest.size() < sizeof(ChunkHeader)) {
      trailing_ = at + rest.size() - offset_;
      window_ = std::string();  // it must be read afresh, and an idle follower should be small
      window_.shrink_to_fit();
      return std::nullopt;
    }
    at += std::min(rest.find(static_cast<char>(kChunkMagic & 0xff), 1), rest.size());
  }
}

std::optional<Chunk> Segment::chunk_at(uint64_t offset) {
  const auto header = parse_chunk_header(read(offset, sizeof(ChunkHeader)));
  if (!header) return std::nullopt;
  const size_t size = sizeof(ChunkHeader) + header->payload_size;
  const std::string_view bytes = read(offset, size);
  if (bytes.size() < size) return std::nullopt;
  const std::string_view payload = bytes.substr(sizeof(ChunkHeader), header->payload_size);
  if (crc32c(payload) != header->payload_crc) return std::nullopt;
  return Chunk{header->type, header->version, payload};
}

// The file from `offset` on: `at_least` bytes or more, if it has them.
std::string_view Segment::read(uint64_t offset, size_t at_least) {
  if (offset < window_offset_ || offset + at_least > window_offset_ + window_.size()) {
    const uint64_t file_size = file_.size();
    const size_t wanted =
        std::max(at_least, std::clamp(2 * window_.size(), kLeastWindowBytes, kMostWindowBytes));
    window_offset_ = offset;
    window_.resize(std::min<uint64_t>(file_size - std::min(file_size, offset), wanted));
    size_t filled = 0;
    while (filled < window_.size()) {
      const ssize_t got = pread(file_.descriptor(), window_.data() + filled,
                                window_.size() - filled, static_cast<off_t>(offset + filled));
      if (got == 0) break;
      if (got > 0) {
        filled += static_cast<size_t>(got);
      } else if (errno != EINTR) {
        window_.clear();
        throw_errno("reading the journal");
      }
    }
    window_.resize(filled);
  }
  return std::string_view(window_).substr(offset - window_offset_);
}

}  // namespace stepring::journal
