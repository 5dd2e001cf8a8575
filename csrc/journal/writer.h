// Appends chunks to the segments of one stream, and keeps their total size in bounds.
#pragma once

#include <future>

#include "base/about.h"
#include "base/posix.h"
#include "journal/format.h"

namespace stepring::journal {

struct Position {
  uint64_t segment = 0;
  uint64_t bytes = 0;  // 0 if the segment has not been begun
};

// The numbers of a stream's segments, in order.
std::vector<uint64_t> list_segments(const std::string& stream_path);

// Every failure is a std::system_error, after which the call may be repeated.
class Writer {
 public:
  // Is told the number of the last of the segments that are about to be removed.
  using BeforeTrim = std::function<void(uint64_t)>;

  Writer(std::string stream_path, const About& about, uint64_t max_bytes,
         uint64_t first_segment = 0, BeforeTrim before_trim = {});

  // Gets ready to add `size` bytes to a stream that ends at `end`, and says where it will then end.
  Position prepare(Position end, size_t size);
  void append(std::string_view chunk);

  // Has what was appended survive the loss of the host.
  void sync();
  // Sets that going, so that the sync() of several writers takes little longer than that of one.
  void begin_sync();

  // After a death between those two calls: whether the append happened. If it did not, what there
  // is of it is taken back.
  bool settle(Position before, Position after);

  // From now on, old segments are folded and removed on a thread, a segment's worth earlier.
  void trim_in_background() { in_background_ = true; }
  void await_trim();

  // Whether the stream was found deleted, and was begun anew.
  bool was_deleted() const { return was_deleted_; }

 private:
  void begin_segment();
  uint64_t trim();
  void write_at(uint64_t offset, std::string_view bytes);

  std::string path_;
  std::string about_;
  uint64_t max_bytes_;
  BeforeTrim before_trim_;
  bool in_background_ = false;
  std::future<void> trimming_;
  File file_;
  Position end_;
  bool was_deleted_ = false;
};

}  // namespace stepring::journal
