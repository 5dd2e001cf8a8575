// Little-endian integers, varints and UTF-8: what every format here is made of.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace stepring {

static_assert(std::endian::native == std::endian::little);

inline constexpr size_t kMaxVarint = 10;

constexpr uint64_t zigzag(int64_t value) {
  return (static_cast<uint64_t>(value) << 1) ^ static_cast<uint64_t>(value >> 63);
}

constexpr int64_t unzigzag(uint64_t value) {
  return static_cast<int64_t>((value >> 1) ^ (0 - (value & 1)));
}

// Sums and differences of untrusted numbers wrap around, where signed overflow is undefined.
constexpr int64_t wrapping_add(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

constexpr int64_t wrapping_sub(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) - static_cast<uint64_t>(b));
}

constexpr size_t varint_size(uint64_t value) {
  return (static_cast<size_t>(std::bit_width(value | 1)) + 6) / 7;
}

// Each put_ function writes at `out`, where the caller has made room, and returns the new end.

inline char* put_varint(char* out, uint64_t value) {
  for (; value >= 0x80; value >>= 7) *out++ = static_cast<char>(value | 0x80);
  *out++ = static_cast<char>(value);
  return out;
}

template <typename T>
inline char* put_fixed(char* out, T value) {
  std::memcpy(out, &value, sizeof value);
  return out + sizeof value;
}

inline char* put_bytes(char* out, std::string_view bytes) {
  if (!bytes.empty()) std::memcpy(out, bytes.data(), bytes.size());
  return out + bytes.size();
}

inline char* put_sized(char* out, std::string_view bytes) {
  return put_bytes(put_varint(out, bytes.size()), bytes);
}

inline void append_varint(std::string& out, uint64_t value) {
  char buffer[kMaxVarint];
  out.append(buffer, static_cast<size_t>(put_varint(buffer, value) - buffer));
}

inline void append_sized(std::string& out, std::string_view bytes) {
  append_varint(out, bytes.size());
  out += bytes;
}

template <typename T>
inline T load(const char* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

// Reads untrusted bytes. Past the end it gives zeros and stays failed, so one check of ok() after
// a group of reads is enough.
class ByteReader {
 public:
  explicit ByteReader(std::string_view bytes) : at_(bytes.data()), end_(at_ + bytes.size()) {}

  bool ok() const { return ok_; }
  bool done() const { return at_ == end_; }
  std::string_view rest() const { return {at_, end_}; }

  void fail() {
    ok_ = false;
    at_ = end_;
  }

  template <typename T>
  T fixed() {
    const std::string_view raw = bytes(sizeof(T));
    return raw.empty() ? T{} : load<T>(raw.data());
  }

  [[gnu::always_inline]] uint64_t varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && at_ != end_; shift += 7) {
      const auto byte = static_cast<uint8_t>(*at_++);
      value |= static_cast<uint64_t>(byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    fail();
    return 0;
  }

  std::string_view bytes(uint64_t size) {
    if (size > static_cast<size_t>(end_ - at_)) {
      fail();
      return {};
    }
    at_ += size;
    return {at_ - size, size};
  }

  std::string_view sized() { return bytes(varint()); }

 private:
  const char* at_;
  const char* end_;
  bool ok_ = true;
};

// Takes one character off the front of `text`, which is not empty. -1 if it is not valid UTF-8.
inline int32_t take_code_point(std::string_view& text) {
  const auto lead = static_cast<uint8_t>(text.front());
  const auto size = static_cast<size_t>(lead < 0x80 ? 1 : std::countl_one(lead));
  if (lead >= 0x80 && (size < 2 || size > 4 || size > text.size())) return -1;
  int32_t point = size == 1 ? lead : lead & (0x7f >> size);
  for (size_t i = 1; i < size; ++i) {
    if ((text[i] & 0xc0) != 0x80) return -1;
    point = point << 6 | (text[i] & 0x3f);
  }
  constexpr int32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  if (point < kSmallest[size] || point > 0x10ffff || (point & ~0x7ff) == 0xd800) return -1;
  text.remove_prefix(size);
  return point;
}

inline bool is_utf8(std::string_view text) {
  while (!text.empty()) {
    if (take_code_point(text) < 0) return false;
  }
  return true;
}

// The longest start of valid UTF-8 `text` that has at most `limit` bytes and whole characters.
inline std::string_view cut_utf8(std::string_view text, size_t limit) {
  if (text.size() <= limit) return text;
  while (limit > 0 && (text[limit] & 0xc0) == 0x80) --limit;
  return text.substr(0, limit);
}

}  // namespace stepring
