#include "receive/values.h"

#include <charconv>
#include <cmath>
#include <map>

#include "base/wire.h"

namespace stepring::receive {
namespace {

using namespace protobuf;

constexpr size_t kFewPairs = 16;
constexpr size_t kMaxDigits = 20;
constexpr double kWholeFloatLimit = 1e16;

std::optional<uint64_t> parse_digits(std::string_view text) {
  if (text.ends_with(".0")) text.remove_suffix(2);
  if (text.empty() || text.size() > kMaxDigits) return std::nullopt;
  uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

[[gnu::always_inline]] inline void set_value(const Field& field, Value& value) {
  switch (field.tag) {
    case tag(1, kSized):
      value = field.bytes;
      break;
    case tag(2, kVarint):
      value = field.number != 0;
      break;
    case tag(3, kVarint):
      value = static_cast<int64_t>(field.number);
      break;
    case tag(4, kFixed64):
      value = std::bit_cast<double>(field.number);
      break;
    case tag(5, kSized):
    case tag(6, kSized):
    case tag(7, kSized):
    case tag(8, kVarint):
      value = std::monostate();
  }
}

}  // namespace

void merge_value(std::string_view message, Value& value) {
  for_each_field(message, [&](const Field& field) { set_value(field, value); });
}

bool is_set(const Value& value) {
  return std::visit([]<typename T>(const T& held) { return held != T(); }, value);
}

std::optional<uint64_t> whole_from_text_or_float(const Value& value, uint64_t most) {
  std::optional<uint64_t> number;
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    number = parse_digits(*text);
  } else if (const auto* real = std::get_if<double>(&value)) {
    if (!std::signbit(*real) && *real < kWholeFloatLimit && *real == std::floor(*real)) {
      number = static_cast<uint64_t>(*real);
    }
  }
  return number && *number <= most ? number : std::nullopt;
}

void Pairs::add(std::string_view key_value_message) {
  Pair& pair = pairs_.emplace_back();
  if (PlainPair plain; read_plain_pair(key_value_message, plain)) [[likely]] {
    pair.key = plain.key;
    set_value(plain.value, pair.value);
  } else {
    for_each_field(key_value_message, [&](const Field& field) {
      if (field.tag == tag(1, kSized)) pair.key = field.bytes;
      if (field.tag == tag(2, kSized)) merge_value(field.bytes, pair.value);
    });
  }
  may_repeat_ |= (sizes_ & size_bit(pair.key)) != 0;
  sizes_ |= size_bit(pair.key);
}

void Pairs::merge_repeats() {
  if (!may_repeat_) return;
  // Searching is the quicker for a few, but a request has room for half a million keys.
  const bool few = pairs_.size() <= kFewPairs;
  std::map<std::string_view, size_t> places;
  size_t kept = 0;
  for (const Pair& pair : pairs_) {
    const size_t place =
        few ? std::min(place_of(pair.key), kept) : places.try_emplace(pair.key, kept).first->second;
    pairs_[place] = pair;
    kept += place == kept;
  }
  pairs_.resize(kept);
}

}  // namespace stepring::receive
