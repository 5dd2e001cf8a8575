// Reads one stream in order, a chunk at a time, and can go on as the stream grows.
#pragma once

#include <stdexcept>

#include "base/about.h"
#include "base/archive.h"
#include "journal/chunk.h"
#include "journal/segment.h"
#include "journal/totals_format.h"

namespace stepring::journal {

struct NewerFormat : std::runtime_error {
  using runtime_error::runtime_error;
};

std::vector<std::string> list_streams(const std::string& run_path);

class Reader {
 public:
  Reader(const std::string& run_path, const std::string& stream)
      : stream_(stream), path_(stream_path(run_path, stream)) {}

  // Reads one more chunk of events; false if there is none for now. The visitor has:
  //   on_chunk()        state() is now that of the events that follow
  //   on_gap()          events are missing here, up to cursor()
  //   on_event(event)
  // It may have on_plain_event(event), which then gets those that ChunkDecoder calls plain.
  // Throws std::system_error and NewerFormat.
  template <typename Visitor>
  bool read(Visitor& visitor) {
    if (!std::exchange(ready_, false) && !find_events()) return false;
    const bool segment_gone = std::exchange(segment_gone_, false);
    if (chunk_->first() > next_) {
      if (segment_gone) removed_.push_back({next_, chunk_->first()});
      next_ = chunk_->first();
      visitor.on_gap();
    }
    state_ = chunk_->state();
    visitor.on_chunk();
    const auto visit = [&](const Event& event) { visitor.on_event(event); };
    const auto visit_plain = [&](const Event& event) __attribute__((always_inline)) {
      if constexpr (requires { visitor.on_plain_event(event); }) {
        visitor.on_plain_event(event);
      } else {
        visitor.on_event(event);
      }
    };
    const uint64_t decoded = chunk_->decode(names_, visit, visit_plain);
    events_ += decoded;
    next_ = chunk_->first() + chunk_->count();
    if (decoded < chunk_->count()) visitor.on_gap();
    return true;
  }

  // Finds the next chunk, which must be read before rest(), and says if segments before it are
  // gone.
  bool removal_is_next() {
    if (!ready_) ready_ = find_events();
    return ready_ && segment_gone_ && chunk_->first() > next_;
  }
  bool ready() const { return ready_; }

  // Lets go of the file and the buffer until the next read: there may be thousands of readers.
  void rest() {
    resting_ |= segment_.has_file();
    segment_.swap_file({});
  }

  // From now on, reads no later segment than this one.
  void stop_after(uint64_t segment) { last_ = segment; }
  // Its place, which is the end of the segment given to stop_after(), and its counts and names.
  void transfer(Archive& archive);

  const std::string& path() const { return path_; }
  std::optional<uint64_t> segment() const { return number_; }

  // The process's own name, and its run's.
  std::string_view process() const { return lookup(about_, "service.instance.id", stream_); }
  std::string_view run() const { return lookup(about_, "stepring.run"); }
  const About& about() const { return about_; }
  const State& state() const { return state_; }
  const Names& names() const { return names_; }

  uint64_t cursor() const { return next_; }  // the number of the next event
  uint64_t events() const { return events_; }
  uint64_t trimmed_before() const { return trimmed_before_; }
  uint64_t trimmed_events() const;  // removed to bound the size
  uint64_t missing_events() const { return next_ - events_ - trimmed_events(); }
  uint64_t bytes_read() const { return earlier_bytes_ + segment_.offset(); }
  uint64_t skipped_bytes() const { return skipped_ + segment_.skipped_bytes(); }
  uint64_t trailing_bytes() const { return segment_.trailing_bytes(); }

 private:
  bool find_events();
  const Chunk* next_chunk();

  std::string stream_;
  std::string path_;
  std::optional<uint64_t> number_;
  uint64_t last_ = UINT64_MAX;
  Segment segment_;
  std::optional<ChunkDecoder> chunk_;  // the latest that was found
  bool ready_ = false;                 // and it has yet to be read
  About about_;
  State state_;
  Names names_;
  uint64_t next_ = 0;
  uint64_t events_ = 0;
  uint64_t skipped_ = 0;
  uint64_t earlier_bytes_ = 0;  // read of earlier segments
  uint64_t trimmed_before_ = 0;
  bool resting_ = false;
  bool segment_gone_ = false;                           // since the latest chunk of events
  std::vector<std::pair<uint64_t, uint64_t>> removed_;  // the gaps where whole segments are gone
};

}  // namespace stepring::journal
