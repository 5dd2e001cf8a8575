// Reads the fields of a protobuf message.
#pragma once

#include "base/bytes.h"

namespace stepring::receive {

enum Wire : uint32_t { kVarint, kFixed64, kSized, kBeginGroup, kEndGroup, kFixed32 };

constexpr uint32_t tag(uint32_t number, Wire wire) { return number << 3 | wire; }

// How deep messages may nest, as in protobuf's own parsers.
inline constexpr int kMaxDepth = 100;

struct Field {
  uint32_t tag = 0;
  uint64_t number = 0;     // the value, unless it is sized
  std::string_view bytes;  // the value, if it is sized
};

// A tag or a size.
inline uint32_t read_short_varint(ByteReader& in) {
  const size_t before = in.rest().size();
  const uint64_t value = in.varint();
  if (value > UINT32_MAX || before - in.rest().size() > 5) in.fail();
  return static_cast<uint32_t>(value);
}

inline void skip_group(ByteReader& in, uint32_t number, int depth);

[[gnu::always_inline]] inline Field read_field(ByteReader& in, int depth) {
  Field field;
  field.tag = read_short_varint(in);
  const uint32_t wire = field.tag & 7;
  if (wire == kSized) {
    field.bytes = in.bytes(read_short_varint(in));
  } else if (wire == kVarint) {
    field.number = in.varint();
  } else if (wire == kFixed64) {
    field.number = in.fixed<uint64_t>();
  } else if (wire == kFixed32) {
    field.number = in.fixed<uint32_t>();
  } else if (wire == kBeginGroup) {
    skip_group(in, field.tag >> 3, depth - 1);
  } else if (wire != kEndGroup) {
    in.fail();
  }
  if (field.tag >> 3 == 0) in.fail();
  return field;
}

// OTLP has no groups, but they are valid as unknown fields.
inline void skip_group(ByteReader& in, uint32_t number, int depth) {
  while (depth >= 0 && in.ok()) {
    const Field field = read_field(in, depth);
    if (field.tag == tag(number, kEndGroup)) return;
    if ((field.tag & 7) == kEndGroup) break;
  }
  in.fail();
}

// Calls `visit` with each field up to the first malformed one. False if there was such a one.
template <typename Visit>
bool for_each_field(std::string_view message_untrusted, Visit&& visit, int depth = kMaxDepth) {
  for (ByteReader in(message_untrusted); !in.done();) {
    const Field field = read_field(in, depth);
    if (!in.ok() || (field.tag & 7) == kEndGroup) return false;
    visit(field);
  }
  return true;
}

// The same, for the values of one sized field.
template <typename Visit>
void for_each_of(std::string_view message, uint32_t number, Visit&& visit) {
  for_each_field(message, [&](const Field& field) {
    if (field.tag == tag(number, kSized)) visit(field.bytes);
  });
}

}  // namespace stepring::receive
