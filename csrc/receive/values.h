// OTLP's attributes, as views into a request.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "base/wire.h"

namespace stepring::receive {

// The first stands for a list, a map, bytes, or no value.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string_view>;

// Lays an AnyValue message over `value`.
void merge_value(std::string_view message, Value& value);

// Whether it is neither absent, false, zero nor empty.
bool is_set(const Value& value);

// A number from 0 to `most`, which may come as a float or as digits too.
std::optional<uint64_t> whole_from_text_or_float(const Value& value, uint64_t most);
inline std::optional<uint64_t> whole(const Value& value, uint64_t most) {
  if (const auto* integer = std::get_if<int64_t>(&value)) {
    const auto number = static_cast<uint64_t>(*integer);
    return *integer >= 0 && number <= most ? std::optional(number) : std::nullopt;
  }
  return value.index() == 0 ? std::nullopt : whole_from_text_or_float(value, most);
}

struct Pair {
  std::string_view key;
  Value value;
};

// Whether it is ASCII, which is far quicker to tell than whether it is UTF-8.
inline bool is_ascii(std::string_view text) {
  uint64_t bits = 0;
  if (text.size() < 8) {
    for (const char each : text) bits |= static_cast<uint8_t>(each);
  } else {
    for (size_t at = 0; at + 8 < text.size(); at += 8) bits |= load<uint64_t>(text.data() + at);
    bits |= load<uint64_t>(text.data() + text.size() - 8);
  }
  return (bits & 0x8080808080808080) == 0;
}

// A KeyValue message as nearly all are: a short key, and then a short text or one number.
struct PlainPair {
  std::string_view key;
  protobuf::Field value;  // the AnyValue's only field
};

[[gnu::always_inline]] inline bool read_plain_pair(std::string_view message, PlainPair& pair) {
  using namespace protobuf;
  if (message.size() < 6 || message.size() >= 0x80 || message[0] != sized_field(1)) return false;
  const size_t value_at = size_t{static_cast<uint8_t>(message[1])} + 4;
  if (value_at + 2 > message.size() || message[value_at - 2] != sized_field(2) ||
      static_cast<uint8_t>(message[value_at - 1]) != message.size() - value_at) {
    return false;
  }
  pair.key = {message.data() + 2, value_at - 4};
  pair.value.tag = static_cast<uint8_t>(message[value_at]);
  ByteReader in({message.data() + value_at + 1, message.size() - value_at - 1});
  if (pair.value.tag == tag(3, kVarint) || pair.value.tag == tag(2, kVarint)) {
    pair.value.number = in.varint();
  } else if (pair.value.tag == tag(1, kSized)) {
    pair.value.bytes = in.bytes(read_short_varint(in));
  } else if (pair.value.tag == tag(4, kFixed64)) {
    pair.value.number = in.fixed<uint64_t>();
  } else {
    return false;
  }
  return in.ok() && in.done();
}

// The attributes of one resource or record.
class Pairs {
 public:
  void clear() {
    pairs_.clear();
    sizes_ = 0;
    may_repeat_ = false;
  }
  void add(std::string_view key_value_message);
  // After the last add(). A key that came twice keeps its first place and its last value.
  void merge_repeats();

  std::span<const Pair> all() const { return pairs_; }
  bool has(std::string_view key) const { return place_of(key) < pairs_.size(); }

  [[gnu::always_inline]] Value get(std::string_view key) const {
    const size_t place = place_of(key);
    return place < pairs_.size() ? pairs_[place].value : Value();
  }

  [[gnu::always_inline]] Value take(std::string_view key) {
    const size_t place = place_of(key);
    if (place == pairs_.size()) return {};
    const Value value = pairs_[place].value;
    pairs_.erase(pairs_.begin() + static_cast<ptrdiff_t>(place));
    return value;
  }

  template <typename Wanted>
  void take_if(Wanted&& wanted) {
    std::erase_if(pairs_, wanted);
  }

 private:
  static uint64_t size_bit(std::string_view key) { return uint64_t{1} << key.size() % 64; }

  [[gnu::always_inline]] size_t place_of(std::string_view key) const {
    if ((sizes_ & size_bit(key)) == 0) return pairs_.size();
    size_t place = 0;
    while (place < pairs_.size() && pairs_[place].key != key) ++place;
    return place;
  }

  std::vector<Pair> pairs_;
  uint64_t sizes_ = 0;  // of the keys: most that are asked for are absent
  bool may_repeat_ = false;
};

}  // namespace stepring::receive
