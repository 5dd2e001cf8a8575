// Reads and writes the protobuf wire format.
#pragma once

#include "base/bytes.h"

namespace stepring::protobuf {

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
  if (before > 0 && static_cast<uint8_t>(in.rest()[0]) < 0x80) [[likely]] {
    return static_cast<uint8_t>(in.bytes(1)[0]);
  }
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

inline void append_number(std::string& out, uint32_t field, uint64_t value) {
  append_varint(out, tag(field, kVarint));
  append_varint(out, value);
}

inline void append_bytes(std::string& out, uint32_t field, std::string_view bytes) {
  append_varint(out, tag(field, kSized));
  append_sized(out, bytes);
}

// The rest is for hot paths, and for fields below 16, whose tag is one byte. Each put_ function
// writes at `out`, where the caller has made room, and returns the new end.
constexpr char short_tag(int field, Wire type) {
  return static_cast<char>(tag(static_cast<uint32_t>(field), type));
}
constexpr char varint_field(int field) { return short_tag(field, kVarint); }
constexpr char fixed64_field(int field) { return short_tag(field, kFixed64); }
constexpr char sized_field(int field) { return short_tag(field, kSized); }
constexpr char fixed32_field(int field) { return short_tag(field, kFixed32); }

[[gnu::always_inline]] inline char* put_text(char* out, int field, std::string_view text,
                                             std::string_view suffix = {}) {
  *out++ = sized_field(field);
  return put_bytes(put_bytes(put_varint(out, text.size() + suffix.size()), text), suffix);
}

// The same for a name, which is mostly too short to be worth a call of memcpy.
[[gnu::always_inline]] inline char* put_name(char* out, int field, std::string_view name) {
  const size_t size = name.size();
  if (size < 4 || size > 16) [[unlikely]] {
    return put_text(out, field, name);
  }
  *out++ = sized_field(field);
  *out++ = static_cast<char>(size);
  const size_t middle = size / 8 * 4 - size / 16 * 4;
  const auto copy = [&](size_t at) { std::memcpy(out + at, name.data() + at, 4); };
  copy(0), copy(middle), copy(size - 4 - middle), copy(size - 4);
  return out + size;
}

// Writes a nested message, whose fields `fill` writes. Most are under 128 bytes, so it leaves one
// byte for the size and moves the fields if that was too little.
template <typename Fill>
[[gnu::always_inline]] inline char* put_message(char* out, int field, Fill&& fill) {
  *out++ = sized_field(field);
  const auto size = static_cast<size_t>(fill(out + 1) - (out + 1));
  if (size >= 0x80) std::memmove(out + varint_size(size), out + 1, size);
  return put_varint(out, size) + size;
}

// The same for an item, which is often over 128 bytes. Its size always has two bytes or more:
// a varint may have leading zeros.
template <typename Fill>
[[gnu::always_inline]] inline char* put_long_message(char* out, int field, Fill&& fill) {
  *out++ = sized_field(field);
  char* const end = fill(out + 2);
  const auto size = static_cast<size_t>(end - (out + 2));
  if (size >= 0x4000) [[unlikely]] {
    std::memmove(out + varint_size(size), out + 2, size);
    return put_varint(out, size) + size;
  }
  put_fixed(out, static_cast<uint16_t>(size >> 7 << 8 | 0x80 | (size & 0x7f)));
  return end;
}

}  // namespace stepring::protobuf
