// Finds the intact chunks of one segment file, which may be damaged or still growing.
#pragma once

#include "base/posix.h"
#include "journal/format.h"

namespace stepring::journal {

struct Chunk {
  ChunkType type;
  uint8_t version;
  std::string_view payload;
};

class Segment {
 public:
  // With no file, it has no chunks.
  explicit Segment(File file = {}) : file_(std::move(file)) {}

  // Good until the next call, and null if no intact chunk follows, for now. Throws
  // std::system_error if the file is unreadable.
  const Chunk* next();

  bool has_file() const { return static_cast<bool>(file_); }

  // Goes on from the same place in `file`, which is the same one opened again, or none.
  void swap_file(File file) {
    file_ = std::move(file);
    std::string().swap(window_);
  }

  // Where the last intact chunk ends.
  uint64_t offset() const { return offset_; }
  // Bytes that lay between intact chunks.
  uint64_t skipped_bytes() const { return skipped_; }
  // Bytes after the last intact chunk, once next() has given nothing: damage, or a write under way.
  uint64_t trailing_bytes() const { return trailing_; }

 private:
  bool find_chunk_at(uint64_t offset);
  std::string_view read(uint64_t offset, size_t at_least);
  void fill_window(uint64_t offset, size_t bytes);

  File file_;
  Chunk chunk_{};
  uint64_t offset_ = 0;
  uint64_t skipped_ = 0;
  uint64_t trailing_ = 0;
  std::string window_;
  uint64_t window_offset_ = 0;
};

}  // namespace stepring::journal
