// Encodes and decodes the chunks of journal/format.h, in memory.
#pragma once

#include <bitset>
#include <optional>
#include <vector>

#include "base/attributes.h"
#include "journal/format.h"

namespace stepring::journal {

std::string frame_chunk(ChunkType type, std::string_view payload);

// The header at the start of `bytes`, if it is one.
std::optional<ChunkHeader> parse_chunk_header(std::string_view bytes);

class ChunkEncoder {
 public:
  ChunkEncoder() : buffer_(kPreambleBytes + kMaxPayloadBytes) { begin(0); }
  ChunkEncoder(const ChunkEncoder&) = delete;

  void begin(int64_t written_ns);
  uint64_t count() const { return count_; }
  bool full() const { return out_ >= records() + kTargetPayloadBytes; }

  // The chunk is not full(), and the event's name and attributes are valid for `names`.
  [[gnu::always_inline]] void add(const Event& event, const Names& names) {
    if (!defined_[event.name] || event.track != track_ || !event.attributes.empty()) {
      add_context(event, names);
    }
    const StepCode code = event.step == kNoStep     ? StepCode::kNone
                          : event.step == step_     ? StepCode::kSame
                          : event.step == step_ + 1 ? StepCode::kNext
                                                    : StepCode::kOther;
    const Status status = event.kind == Kind::kSample ? Status::kOk : event.status;
    char* out = out_;
    *out++ = static_cast<char>(
        static_cast<int>(event.kind) | static_cast<int>(status) << 2 | static_cast<int>(code) << 4 |
        (event.attributes.empty() ? 0 : kHasAttributes) | (event.span_id == 0 ? 0 : kHasSpanId));
    out = put_varint(out, event.name);
    out = put_varint(out, zigzag(wrapping_sub(event.time_ns, time_)));
    if (code == StepCode::kOther) out = put_varint(out, zigzag(event.step - step_));
    if (event.span_id != 0) out = put_fixed(out, event.span_id);
    if (!event.attributes.empty()) out = put_sized(out, event.attributes);
    out_ = out;
    time_ = event.time_ns;
    if (code != StepCode::kNone) step_ = event.step;
    ++count_;
  }

  // The whole chunk, good until the next begin(). Its written_ns is the one given there.
  std::string_view finish(uint64_t first, const State& state);

 private:
  static constexpr size_t kPreambleBytes = 256;

  const char* records() const { return buffer_.data() + kPreambleBytes; }
  void add_context(const Event& event, const Names& names);
  void define(NameId id, const Names& names);

  std::vector<char> buffer_;
  char* out_;
  std::bitset<kNameIdLimit> defined_;
  uint64_t count_;
  int64_t written_ns_;
  int64_t time_;
  int64_t step_;
  Track track_;
};

class ChunkDecoder {
 public:
  // `payload` is that of an Events chunk, and outlives the decoder.
  explicit ChunkDecoder(std::string_view payload_untrusted);

  bool ok() const { return in_.ok(); }
  uint64_t first() const { return first_; }
  uint64_t count() const { return count_; }
  const State& state() const { return state_; }

  // Calls `visit` with each event up to the first malformed one, and returns how many there were.
  template <typename Visit>
  uint64_t decode(Names& names, Visit&& visit) {
    ByteReader in = in_;
    Event event;
    event.time_ns = state_.written_ns;
    int64_t step = 0;
    uint64_t decoded = 0;
    while (!in.done() && decoded < count_) {
      const auto head = in.fixed<uint8_t>();
      if (head == kSetTrack) {
        event.track = in.varint();
        continue;
      }
      const uint64_t name = in.varint();
      if (head == kDefineName) {
        if (!names.define(name, in.sized())) break;
        continue;
      }
      event.time_ns = wrapping_add(event.time_ns, unzigzag(in.varint()));
      const auto code = static_cast<StepCode>(head >> 4 & 3);
      step += code == StepCode::kNext;
      if (code == StepCode::kOther) step = wrapping_add(step, unzigzag(in.varint()));
      event.span_id = head & kHasSpanId ? in.fixed<uint64_t>() : 0;
      event.attributes = head & kHasAttributes ? in.sized() : std::string_view();
      if (!in.ok() || !names.knows(name) || step < 0 || step > kMaxStep) break;
      if (!event.attributes.empty() && !valid_attributes(event.attributes, names)) break;
      event.step = code == StepCode::kNone ? kNoStep : step;
      event.name = static_cast<NameId>(name);
      event.kind = static_cast<Kind>(head & 3);
      event.status = static_cast<Status>(head >> 2 & 3);
      event.sequence = first_ + decoded++;
      visit(event);
    }
    return decoded;
  }

 private:
  ByteReader in_;
  uint64_t first_;
  uint64_t count_;
  State state_;
};

}  // namespace stepring::journal
