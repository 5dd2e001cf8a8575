// Writes the strings and numbers of JSON, in ASCII.
#pragma once

#include <charconv>
#include <cmath>

#include "base/bytes.h"

namespace stepring::lines {

inline constexpr char kHex[] = "0123456789abcdef";

template <typename Number>
void add_number(std::string& out, Number value) {
  char text[32];
  out.append(text, static_cast<size_t>(std::to_chars(text, text + sizeof text, value).ptr - text));
}

// JSON has no such numbers, so they are written as these texts.
inline std::string_view name_of_nonfinite(double value) {
  return std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity";
}

// The characters that are escaped with one letter.
enum class ShortEscapes : size_t { kFew = 3, kAll = 7 };

inline void add_escape(std::string& out, int32_t unit) {
  out += "\\u";
  for (int shift = 12; shift >= 0; shift -= 4) out += kHex[unit >> shift & 15];
}

// With no quotes around it. All but printable ASCII is escaped, so that no name can drive a
// terminal.
[[gnu::noinline]] inline void add_escaped(std::string& out, std::string_view text,
                                          ShortEscapes escapes) {
  const std::string_view shortened("\"\\\n\r\t\b\f", static_cast<size_t>(escapes));
  const auto is_plain = [](char c) { return c >= ' ' && c < 0x7f && c != '"' && c != '\\'; };
  for (;;) {
    size_t plain = 0;
    while (plain < text.size() && is_plain(text[plain])) ++plain;
    out.append(text.data(), plain);
    text.remove_prefix(plain);
    if (text.empty()) return;
    const size_t letter = shortened.find(text.front());
    const int32_t point = take_code_point(text);
    if (point < 0) return;
    if (letter != shortened.npos) {
      out += '\\';
      out += "\"\\nrtbf"[letter];
    } else if (point < 0x10000) {
      add_escape(out, point);
    } else {
      add_escape(out, 0xd800 | (point - 0x10000) >> 10);
      add_escape(out, 0xdc00 | (point & 0x3ff));
    }
  }
}

}  // namespace stepring::lines
