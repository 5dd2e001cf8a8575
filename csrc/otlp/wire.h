// OTLP's ids and attributes in the protobuf wire format. Each function writes at `out`, where the
// caller has made room, and returns the new end.
#pragma once

#include "base/attributes.h"
#include "base/wire.h"
#include "spans/ids.h"

namespace stepring::otlp {

using namespace protobuf;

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
