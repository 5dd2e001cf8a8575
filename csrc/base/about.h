// What is known of a process before its first event: OTLP resource attributes, and, under keys
// that begin with a dot, facts that are never exported. Encoded as pairs of sized UTF-8 texts.
#pragma once

#include <map>
#include <optional>

#include "base/bytes.h"

namespace stepring {

using About = std::map<std::string, std::string>;

inline constexpr size_t kMaxAboutBytes = 24 << 10;

inline std::string encode_about(const About& about) {
  std::string out;
  for (const auto& [key, value] : about) {
    append_sized(out, key);
    append_sized(out, value);
  }
  return out;
}

inline std::optional<About> decode_about(std::string_view bytes_untrusted) {
  if (bytes_untrusted.size() > kMaxAboutBytes) return std::nullopt;
  About about;
  for (ByteReader in(bytes_untrusted); !in.done();) {
    const std::string_view key = in.sized();
    const std::string_view value = in.sized();
    if (!in.ok() || !is_utf8(key) || !is_utf8(value)) return std::nullopt;
    about.emplace(key, value);
  }
  return about;
}

inline std::string_view lookup(const About& about, const std::string& key,
                               std::string_view otherwise = {}) {
  const auto found = about.find(key);
  return found == about.end() ? otherwise : found->second;
}

}  // namespace stepring
