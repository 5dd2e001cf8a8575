// Attributes as a file has them: keys are text, and nothing is cut to a journal's limits yet.
#pragma once

#include <optional>
#include <vector>

#include "base/bytes.h"
#include "base/event.h"

namespace stepring::journal {
class Appender;
}

namespace stepring::files {

// Its text, which is valid UTF-8, belongs to someone else.
struct Value {
  enum Type : uint8_t {
    kNull,
    kFalse,
    kTrue,
    kInteger,
    kFloat,
    kText,
    kDigits,  // an integer too large for `integer`, in `text`
    kNested,  // a list or an object, which `text` tells from any other
  };

  Type type = kNull;
  int64_t integer = 0;
  double real = 0;
  std::string_view text = {};

  static Value of_text(std::string_view text) { return {.type = kText, .text = text}; }
  static Value of_integer(int64_t integer) { return {.type = kInteger, .integer = integer}; }
  static Value of_float(double real) { return {.type = kFloat, .real = real}; }

  bool is_number() const { return type != kNull && type != kText && type != kNested; }
  // As Python's str() would write it. The result may be in `spare`.
  using Spare = std::array<char, 32>;
  std::string_view as_text(Spare& spare) const;
};

struct Field {
  std::string_view key;
  Value value;
};

// In the order in which their keys were first set.
class Fields {
 public:
  auto begin() const { return fields_.begin(); }
  auto end() const { return fields_.end(); }
  bool empty() const { return fields_.empty(); }
  void clear() { fields_.clear(); }

  const Value* find(std::string_view key) const {
    for (const Field& field : fields_) {
      if (field.key == key) return &field.value;
    }
    return nullptr;
  }

  // `key` is not there yet.
  [[gnu::always_inline]] void add(std::string_view key, const Value& value) {
    // A member at a time: a copy of the whole would wait for the stores that made `value`.
    auto& [its_key, its] = fields_.emplace_back();
    its_key = key;
    its.type = value.type;
    its.integer = value.integer;
    its.real = value.real;
    its.text = value.text;
  }
  void set(std::string_view key, const Value& value);
  std::optional<Value> take(std::string_view key);

  template <typename Unwanted>
  void remove_if(Unwanted&& unwanted) {
    std::erase_if(fields_, unwanted);
  }

  // Equal fields pack to equal bytes, and no others do. What is unpacked points into those.
  size_t most_bytes() const;
  char* pack(char* out) const;
  void unpack(ByteReader& in);

 private:
  std::vector<Field> fields_;
};

// As put_sized(), for text that is mostly too short to be worth a call of memcpy.
[[gnu::always_inline]] inline char* put_short(char* out, std::string_view text) {
  const size_t size = text.size();
  if (size == 0 || size > 16) return put_sized(out, text);
  *out++ = static_cast<char>(size);
  if (size < 4) {
    for (const size_t at : {size_t{0}, size / 2, size - 1}) out[at] = text[at];
  } else if (size < 8) {
    for (const size_t at : {size_t{0}, size - 4}) std::memcpy(out + at, text.data() + at, 4);
  } else {
    for (const size_t at : {size_t{0}, size - 8}) std::memcpy(out + at, text.data() + at, 8);
  }
  return out + size;
}

// Where to pack up to `size` bytes. The buffer only grows.
inline char* room_in(std::string& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

// What is past a recorder's limits, and any null or nested value, is counted as a loss.
void append_event(journal::Appender& appender, std::string_view name, const Event& event,
                  const Fields& attributes);

}  // namespace stepring::files
