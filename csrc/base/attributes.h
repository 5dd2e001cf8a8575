// An event's attributes, encoded alike in the ring and the journal. Each one is
//
//   key: varint name id | type: 1 byte | value
//
// where false and true have no value, an integer is a zigzag varint, a float is 8 bytes of IEEE
// 754, and text is a varint size and that much UTF-8. No key comes twice.
#pragma once

#include <algorithm>
#include <optional>

#include "base/bytes.h"
#include "base/names.h"

namespace stepring {

inline constexpr size_t kMaxAttributes = 64;
inline constexpr size_t kMaxTextBytes = 8 << 10;
inline constexpr size_t kMaxAttributeBytes = 15 << 10;

enum class Type : uint8_t { kFalse, kTrue, kInteger, kFloat, kText };

struct Attribute {
  NameId key = 0;
  Type type = Type::kFalse;
  int64_t integer = 0;
  double real = 0;
  std::string_view text;
};

// Calls `visit` with each attribute. False if the bytes are malformed.
template <typename Visit>
bool for_each_attribute(std::string_view bytes, Visit&& visit) {
  for (ByteReader in(bytes); !in.done();) {
    Attribute attribute;
    attribute.key = static_cast<NameId>(std::min<uint64_t>(in.varint(), kNameIdLimit));
    attribute.type = in.fixed<Type>();
    if (attribute.type == Type::kInteger) attribute.integer = unzigzag(in.varint());
    if (attribute.type == Type::kFloat) attribute.real = in.fixed<double>();
    if (attribute.type == Type::kText) attribute.text = in.sized();
    if (!in.ok() || attribute.type > Type::kText) return false;
    visit(attribute);
  }
  return true;
}

inline std::optional<Attribute> find_attribute(std::string_view bytes, NameId key) {
  std::optional<Attribute> found;
  for_each_attribute(bytes, [&](const Attribute& attribute) {
    if (attribute.key == key) found = attribute;
  });
  return found;
}

inline bool valid_attributes(std::string_view bytes_untrusted, const Names& names) {
  if (bytes_untrusted.size() > kMaxAttributeBytes) return false;
  size_t count = 0;
  bool valid = true;
  const bool whole = for_each_attribute(bytes_untrusted, [&](const Attribute& attribute) {
    valid =
        valid && ++count <= kMaxAttributes && names.knows(attribute.key) && is_utf8(attribute.text);
  });
  return whole && valid;
}

// Encodes one event's attributes without allocating. Each add_ says whether all of the value
// fitted.
class AttributeBuilder {
 public:
  AttributeBuilder() {}  // leaves the buffer unwritten, which `= default` does not promise
  AttributeBuilder(const AttributeBuilder&) = delete;

  std::string_view bytes() const { return {buffer_, end_}; }

  bool add_bool(NameId key, bool value) { return begin(key, value ? Type::kTrue : Type::kFalse); }

  bool add_integer(NameId key, int64_t value) {
    if (!begin(key, Type::kInteger)) return false;
    end_ = put_varint(end_, zigzag(value));
    return true;
  }

  bool add_float(NameId key, double value) {
    if (!begin(key, Type::kFloat)) return false;
    end_ = put_fixed(end_, value);
    return true;
  }

  // `text` is valid UTF-8.
  bool add_text(NameId key, std::string_view text) {
    if (!begin(key, Type::kText)) return false;
    const std::string_view kept = cut_utf8(text, std::min(kMaxTextBytes, room() - 2));
    end_ = put_sized(end_, kept);
    return kept.size() == text.size();
  }

 private:
  size_t room() const { return static_cast<size_t>(buffer_ + sizeof buffer_ - end_); }

  bool begin(NameId key, Type type) {
    if (count_ == kMaxAttributes || room() < 3 + kMaxVarint) return false;
    for (size_t i = 0; i < count_; ++i) {
      if (keys_[i] == key) return false;
    }
    keys_[count_++] = key;
    end_ = put_fixed(put_varint(end_, key), type);
    return true;
  }

  char* end_ = buffer_;
  size_t count_ = 0;
  NameId keys_[kMaxAttributes];
  char buffer_[kMaxAttributeBytes];
};

}  // namespace stepring
