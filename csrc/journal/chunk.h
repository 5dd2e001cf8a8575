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
  uint64_t decode(Names& names, Visit&& visit) {
    if (count_ < kFewEvents) return decode_few(names, visit);
    Place at = beginning();
    do {
      at = decode_plain(at, names, visit);
    } while (decode_any(at, names, visit));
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

  static constexpr uint64_t kFewEvents = 32;

  Place beginning() const { return {in_.rest().data(), state_.written_ns, 0, 0, first_}; }

  // A slow job's chunks hold a few events each, which passing a Place about would outweigh.
  template <typename Visit>
  [[gnu::noinline]] uint64_t decode_few(Names& names, const Visit visit) const {
    Place at = beginning();
    while (decode_record(at, names, visit)) {
    }
    return at.sequence - first_;
  }

  const char* end() const { return in_.rest().data() + in_.rest().size(); }

  // Goes on while the events are as nearly all are: with no attributes or id, a name of one byte,
  // and the same step or the next. The visitor is compiled a second time, knowing that.
  template <typename Visit>
  [[gnu::noinline]] Place decode_plain(Place at, const Names& names, const Visit visit) const {
    constexpr uint64_t kLongest = 2 + kMaxVarint;
    // So many can neither run off the payload nor pass the last step.
    const auto safe = [&] {
      return std::min({static_cast<uint64_t>(end() - at.record) / kLongest,
                       static_cast<uint64_t>(kMaxStep - at.step), first_ + count_ - at.sequence});
    };
    while (const uint64_t count = safe()) {
      for (const uint64_t stop = at.sequence + count; at.sequence < stop; ++at.sequence) {
        const auto head = static_cast<uint8_t>(at.record[0]);
        const auto name = static_cast<uint8_t>(at.record[1]);
        const auto kind = static_cast<Kind>(head & 3);
        const auto code = static_cast<StepCode>(head >> 4);  // with the two flags above it
        if (code >= StepCode::kOther || kind == Kind::kSample) return at;
        if (name >= name::kBuiltInCount && (name >= 0x80 || !names.knows(name))) return at;
        ByteReader in({at.record + 2, kMaxVarint});
        const uint64_t elapsed = in.varint();
        if (!in.ok()) return at;
        at.record = in.rest().data();
        at.time_ns = wrapping_add(at.time_ns, unzigzag(elapsed));
        at.step += code == StepCode::kNext;
        visit(event_at(at, head, name, 0, {}));
      }
    }
    return at;
  }

  template <typename Visit>
  [[gnu::noinline]] bool decode_any(Place& at, Names& names, Visit& visit) const {
    return decode_record(at, names, visit);
  }

  // False if there is none, or it is malformed. Inlining is forced link by link, down to the
  // visitor: gnu::flatten takes in the standard library too, and GCC 14 then needs many minutes.
  template <typename Visit>
  [[gnu::always_inline]] bool decode_record(Place& at, Names& names, Visit& visit) const {
    ByteReader in({at.record, end()});
    if (in.done() || at.sequence == first_ + count_) return false;
    const auto head = in.fixed<uint8_t>();
    const uint64_t number = in.varint();  // of a track, or else of a name
    if (head == kSetTrack) {
      at.track = number;
    } else if (head == kDefineName) {
      if (!names.define(number, in.sized())) return false;
    } else {
      at.time_ns = wrapping_add(at.time_ns, unzigzag(in.varint()));
      const auto code = static_cast<StepCode>(head >> 4 & 3);
      at.step += code == StepCode::kNext;
      if (code == StepCode::kOther) at.step = wrapping_add(at.step, unzigzag(in.varint()));
      const uint64_t span_id = head & kHasSpanId ? in.fixed<uint64_t>() : 0;
      const std::string_view attributes = head & kHasAttributes ? in.sized() : std::string_view();
      if (!in.ok() || !names.knows(number) || at.step < 0 || at.step > kMaxStep) return false;
      if (!attributes.empty() && !valid_attributes(attributes, names)) return false;
      visit(event_at(at, head, static_cast<NameId>(number), span_id, attributes));
      ++at.sequence;
    }
    at.record = in.rest().data();
    return true;
  }

  [[gnu::always_inline]] static Event event_at(const Place& at, uint8_t head, NameId name,
                                               uint64_t span_id, std::string_view attributes) {
    const bool has_step = static_cast<StepCode>(head >> 4 & 3) != StepCode::kNone;
    return {.time_ns = at.time_ns,
            .step = has_step ? at.step : kNoStep,
            .track = at.track,
            .sequence = at.sequence,
            .span_id = span_id,
            .name = name,
            .kind = static_cast<Kind>(head & 3),
            .status = static_cast<Status>(head >> 2 & 3),
            .attributes = attributes};
  }

  ByteReader in_;
  uint64_t first_;
  uint64_t count_;
  State state_;
};

}  // namespace stepring::journal
