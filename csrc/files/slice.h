// A whole span or a single event, which is what the trace formats are made of.
#pragma once

#include "files/fields.h"
#include "files/sorter.h"

namespace stepring::files {

// The first four are those of Status.
enum class Outcome : uint8_t {
  kOk,
  kFailed,
  kSkipped,
  kAborted,
  kOpen,    // its end was not recorded
  kSingle,  // it is no span
};

inline std::string_view name_of(Outcome outcome) {
  return outcome < Outcome::kOpen ? kStatusNames[static_cast<size_t>(outcome)] : "open";
}

inline std::optional<Outcome> outcome_named(std::string_view name) {
  for (uint8_t each = 0; Outcome{each} <= Outcome::kOpen; ++each) {
    if (name_of(Outcome{each}) == name) return Outcome{each};
  }
  return std::nullopt;
}

// Its texts belong to someone else.
struct Slice {
  int64_t start_ns = 0;
  int64_t end_ns = 0;
  int64_t step = kNoStep;
  Track track = 0;
  Outcome outcome = Outcome::kSingle;
  std::string_view name = {};
  Fields attributes = {};

  bool is_span() const { return outcome != Outcome::kSingle; }
  bool went_wrong() const { return is_span() && outcome != Outcome::kOk; }

  // For the order that a Nester takes. Of two with the same times, the later added is the outer.
  Sorter::Key key(uint32_t source, const Sorter& sorter) const {
    return {source, start_ns, ~end_ns, ~static_cast<int64_t>(sorter.count())};
  }

  // All but its times. Slices with different tags pack differently.
  std::string_view pack(std::string& buffer, std::string_view tag = {}) const {
    char* const start =
        room_in(buffer, 5 * kMaxVarint + name.size() + attributes.most_bytes() + tag.size());
    char* const out = put_fixed(put_varint(put_varint(start, zigzag(step)), track), outcome);
    return {start, put_bytes(attributes.pack(put_short(out, name)), tag)};
  }

  void unpack(std::string_view packed) {
    ByteReader in(packed);
    step = unzigzag(in.varint());
    track = in.varint();
    outcome = in.fixed<Outcome>();
    name = in.sized();
    attributes.unpack(in);
  }

  void unpack(const Sorter::Cursor& cursor) {
    start_ns = cursor.key().time_ns;
    end_ns = ~cursor.key().second;
    unpack(cursor.record());
  }
};

}  // namespace stepring::files
