// OTLP's attributes, as views into a request.
#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "base/bytes.h"

namespace stepring::receive {

// The first stands for a list, a map, bytes, or no value.
using Value = std::variant<std::monostate, bool, int64_t, double, std::string_view>;

// Lays an AnyValue message over `value`.
void merge_value(std::string_view message, Value& value);

// Whether it is neither absent, false, zero nor empty.
bool is_set(const Value& value);

// A number from 0 to `most`, which may come as a float or as digits too.
std::optional<uint64_t> whole(const Value& value, uint64_t most);

struct Pair {
  std::string_view key;
  Value value;
};

// The attributes of one resource or record.
class Pairs {
 public:
  void clear() { pairs_.clear(); }
  void add(std::string_view key_value_message);
  // After the last add(). A key that came twice keeps its first place and its last value.
  void merge_repeats();

  std::span<const Pair> all() const { return pairs_; }
  bool has(std::string_view key) const { return place_of(key) < pairs_.size(); }

  Value get(std::string_view key) const {
    const size_t place = place_of(key);
    return place < pairs_.size() ? pairs_[place].value : Value();
  }

  Value take(std::string_view key) {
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
  size_t place_of(std::string_view key) const {
    size_t place = 0;
    while (place < pairs_.size() && pairs_[place].key != key) ++place;
    return place;
  }

  std::vector<Pair> pairs_;
};

}  // namespace stepring::receive
