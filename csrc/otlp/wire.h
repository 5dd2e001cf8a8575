// The protobuf wire format, as far as OTLP's logs and traces need it. Each function writes at
// `out`, where the caller has made room, and returns the new end.
#pragma once

#include "base/attributes.h"
#include "spans/ids.h"

namespace stepring::otlp {

// A field's first byte. All the fields used here have numbers below 16.
constexpr char varint_field(int number) { return static_cast<char>(number << 3); }
constexpr char fixed64_field(int number) { return static_cast<char>(number << 3 | 1); }
constexpr char sized_field(int number) { return static_cast<char>(number << 3 | 2); }
constexpr char fixed32_field(int number) { return static_cast<char>(number << 3 | 5); }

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
  for (const size_t at : {size_t{0}, middle, size - 4 - middle, size - 4}) {
    std::memcpy(out + at, name.data() + at, 4);
  }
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

// A few encoded fields that are written many times. A copy of a fixed size takes no call or branch.
template <size_t kCapacity>
struct Stencil {
  void end_at(const char* end) { size = static_cast<size_t>(end - bytes); }

  char* put(char* out) const {
    const size_t used = size;
    std::memcpy(out, bytes, kCapacity);
    return out + used;
  }

  char bytes[kCapacity]{};
  size_t size = 0;
};

// Ids are big-endian, so that their hex form is that of the number.
inline char* put_span_id(char* out, int field, uint64_t id) {
  *out++ = sized_field(field);
  *out++ = 8;
  return put_fixed(out, __builtin_bswap64(id));
}

inline char* put_trace_id(char* out, int field, spans::TraceId id) {
  *out++ = sized_field(field);
  *out++ = 16;
  return put_fixed(put_fixed(out, __builtin_bswap64(id.high)), __builtin_bswap64(id.low));
}

// A KeyValue whose AnyValue `fill` writes.
template <typename Fill>
[[gnu::always_inline]] inline char* put_pair(char* out, int field, std::string_view key,
                                             Fill&& fill) {
  return put_message(out, field,
                     [&](char* at) { return put_message(put_text(at, 1, key), 2, fill); });
}

inline char* put_text_pair(char* out, int field, std::string_view key, std::string_view text) {
  return put_pair(out, field, key, [&](char* at) { return put_text(at, 1, text); });
}

// For our own short keys, where no size needs a second byte.
[[gnu::always_inline]] inline char* put_integer_pair(char* out, int field, std::string_view key,
                                                     int64_t value) {
  char* const digits = out + 7 + key.size();
  char* const end = put_varint(digits, static_cast<uint64_t>(value));
  out[0] = sized_field(field);
  out[1] = static_cast<char>(end - out - 2);
  out = put_text(out + 2, 1, key);
  out[0] = sized_field(2);
  out[1] = static_cast<char>(end - digits + 1);
  out[2] = varint_field(3);
  return end;
}

inline char* put_attribute(char* out, int field, std::string_view key, const Attribute& attribute) {
  return put_pair(out, field, key, [&](char* at) {
    switch (attribute.type) {
      case Type::kText:
        return put_text(at, 1, attribute.text);
      case Type::kInteger:
        return put_varint(put_fixed(at, varint_field(3)), static_cast<uint64_t>(attribute.integer));
      case Type::kFloat:
        return put_fixed(put_fixed(at, fixed64_field(4)), attribute.real);
      default:
        return put_varint(put_fixed(at, varint_field(2)), attribute.type == Type::kTrue);
    }
  });
}

}  // namespace stepring::otlp
