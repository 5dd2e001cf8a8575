// Encodes and decodes the chunks of journal/format.h, in memory.
#pragma once

#include <algorithm>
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
  uint64_t decode(Names& names, Visit&& visit) const {
    return decode(names, visit, visit);
  }

  // The same, but `visit_plain` gets the events that are as nearly all are: a START or an END with
  // no attributes or id. Inlining is forced link by link, down to the sink, which is so compiled
  // knowing that: gnu::flatten takes in the standard library too, and GCC 14 then needs minutes.
  template <typename Visit, typename VisitPlain>
  [[gnu::noinline]] uint64_t decode(Names& names, const Visit visit,
                                    const VisitPlain visit_plain) const {
    const char* const end = in_.rest().data() + in_.rest().size();
    const uint64_t stop = first_ + count_;
    Place at{in_.rest().data(), state_.written_ns, 0, 0, first_};
    while (at.sequence < stop && end - at.record >= 2) {
      const auto head = static_cast<uint8_t>(at.record[0]);
      const auto name = static_cast<uint8_t>(at.record[1]);
      const auto kind = static_cast<Kind>(head & 3);
      const bool known = name < name::kBuiltInCount || (name < 0x80 && names.knows(name));
      if (head < kHasAttributes && (kind == Kind::kStart || kind == Kind::kEnd) && known &&
          !ends_process(name)) [[likely]] {
        ByteReader in({at.record + 2, end});
        if (!move_on(at, head, in)) break;
        at.record = in.rest().data();
        if (kind == Kind::kStart) {
          visit_plain(event_at(at, head, Kind::kStart, name));
        } else {
          visit_plain(event_at(at, head, Kind::kEnd, name));
        }
        ++at.sequence;
      } else {
        Place next{at.record, at.time_ns, at.step, at.track, at.sequence};  // as in copy_of()
        Event event;
        if (!decode_record(next, names, event)) break;
        if (next.sequence != at.sequence) visit(event);
        at = {next.record, next.time_ns, next.step, next.track, next.sequence};
      }
    }
    return at.sequence - first_;
  }

 private:
  // The next record, and what it is relative to.
  struct Place {
    const char* record;
    int64_t time_ns;
    int64_t step;
    Track track;
    uint64_t sequence;
  };

  // Any record. If it is an event, this fills that in and counts it. False if it is malformed.
  bool decode_record(Place& at, Names& names, Event& event) const;

  // Reads an event's time and step. False if they are malformed.
  [[gnu::always_inline]] static bool move_on(Place& at, uint8_t head, ByteReader& in) {
    at.time_ns = wrapping_add(at.time_ns, unzigzag(in.varint()));
    if (const auto code = static_cast<StepCode>(head >> 4 & 3); code >= StepCode::kNext) {
      at.step = wrapping_add(at.step, code == StepCode::kNext ? 1 : unzigzag(in.varint()));
      if (at.step < 0 || at.step > kMaxStep) return false;
    }
    return in.ok();
  }

  [[gnu::always_inline]] static Event event_at(const Place& at, uint8_t head, Kind kind,
                                               NameId name) {
    const bool has_step = static_cast<StepCode>(head >> 4 & 3) != StepCode::kNone;
    return {.time_ns = at.time_ns,
            .step = has_step ? at.step : kNoStep,
            .track = at.track,
            .sequence = at.sequence,
            .span_id = 0,
            .name = name,
            .kind = kind,
            .status = static_cast<Status>(head >> 2 & 3),
            .attributes = {}};
  }

  ByteReader in_;
  uint64_t first_;
  uint64_t count_;
  State state_;
};

}  // namespace stepring::journal
