// Writes a stream from events that come from elsewhere: a file that is imported, or the network.
#pragma once

#include <memory>

#include "base/steps.h"
#include "journal/chunk.h"
#include "journal/writer.h"

namespace stepring::journal {

// The caller sees to it that a stream has one at a time. After a std::system_error it refuses
// to go on: a new one takes up the stream after what was stored.
class Appender {
 public:
  // `about` is used if the stream is new.
  Appender(const std::string& run_path, const std::string& stream, const About& about,
           uint64_t max_bytes, Writer::BeforeTrim before_trim = {});

  // The number of the next event, and the latest time of any so far.
  uint64_t cursor() const { return first_ + (encoder_ ? encoder_->count() : 0); }
  int64_t latest_ns() const { return latest_ns_; }
  bool ended() const { return ended_; }

  // What the next chunk will say of the process.
  State& state() { return state_; }
  void set_flag(ProcessFlag flag, bool on) {
    state_.flags = on ? state_.flags | flag : state_.flags & ~flag;
  }
  // Counts of losses only ever go up. A `kind` that is not in kLossNames is passed over.
  void raise_loss(std::string_view kind, uint64_t count);

  // Nothing if `text` is not a valid key, or there are too many.
  std::optional<NameId> key(std::string_view text);

  // `name` is valid UTF-8, with its suffix. An event with no step gets one as a recorder's would.
  // `event.attributes` is ignored in favour of `attributes`, and `event.kind` unless it is kSample.
  void add(std::string_view name, Event event, AttributeBuilder& attributes);

  // Leaves a gap, which readers count as missing events.
  void skip_to(uint64_t sequence);

  // Writes what has been added, and says that the process was alive at `alive_ns`.
  void commit(int64_t alive_ns);

  // As the Writer's. They cover only the segment that the latest commit ended in.
  void begin_sync() { writer_->begin_sync(); }
  void sync() { writer_->sync(); }
  uint64_t segment() const { return end_.segment; }
  // After sync(), lets go of the file until the next commit.
  void rest() {
    if (end_.bytes != 0) writer_->close(end_, /*sync=*/false);
  }

 private:
  std::optional<NameId> intern(std::string_view text, bool is_key);
  ChunkEncoder& encoder();

  NameIndex index_;
  std::array<uint16_t, 64> recent_{};  // ids, by a hash far cheaper than the index's
  StepCounter steps_;
  State state_;
  uint64_t first_ = 0;
  int64_t latest_ns_ = 0;
  bool ended_ = false;
  bool failed_ = false;
  std::optional<Writer> writer_;
  Position end_;
  // Only between add() and commit(): there may be thousands of appenders.
  std::unique_ptr<ChunkEncoder> encoder_;
};

}  // namespace stepring::journal
