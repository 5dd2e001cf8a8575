// Appends chunks to the segments of one stream, and keeps their total size in bounds.
#pragma once

#include <deque>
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

// After a std::system_error or std::bad_alloc, the call may be repeated.
class Writer {
 public:
  // Is told the number of the last of the segments that are about to be removed. If it throws,
  // they stay until the next try, unless the stream has grown to twice its bound.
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

  // From now on, finished segments are synced on threads. Old ones are folded and removed on one
  // too, a segment's worth earlier.
  void work_in_background() { in_background_ = true; }
  // Closes the last segment of a stream that ends at `end`. A later prepare() opens it again.
  void close(Position end, bool sync);
  // Whether the work in the background is over. It must be asked for errors to show.
  bool idle(bool wait);

  // The errno of a failed sync or close, if there was one: what seemed written may be gone.
  int late_error() const { return late_error_; }
  // The errno of BeforeTrim, if segments had to be removed in spite of it.
  int trim_error() const { return trim_error_; }
  // Whether the stream was found deleted, and was begun anew.
  bool was_deleted() const { return was_deleted_; }

 private:
  void begin_segment();
  void close_segment(bool sync);
  uint64_t trim(uint64_t next);
  void await_trim();
  void write_at(uint64_t offset, std::string_view bytes);

  std::string path_;
  std::string about_;
  uint64_t max_bytes_;
  BeforeTrim before_trim_;
  bool in_background_ = false;
  std::future<int> trimming_;  // these give an errno or 0
  std::deque<std::future<int>> closing_;
  uint64_t trimmed_for_ = 0;  // the segment for which room was last made
  int late_error_ = 0;
  int trim_error_ = 0;
  File file_;
  bool unsynced_ = true;  // at first, what an earlier writer left
  Position end_;
  bool was_deleted_ = false;
};

}  // namespace stepring::journal
