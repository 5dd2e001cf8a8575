// Stores an object as a protobuf message, or loads it, by one description:
//
//   void transfer(Archive& archive) { archive(kStart, start_ns, kName, name); }
//
// Integers, enums and bools are sint64, and a container of them is packed. A string is bytes, and
// an object with a transfer() is a message. Other containers repeat their field, a map as entries
// {1: key, 2: value}. An absent field is 0 or empty, and an unknown one is skipped.
#pragma once

#include <string>
#include <type_traits>
#include <vector>

#include "base/wire.h"

namespace stepring {

class Archive {
 public:
  Archive() = default;
  explicit Archive(std::string_view message_untrusted) : loading_(true) {
    ok_ = protobuf::for_each_field(message_untrusted,
                                   [&](const protobuf::Field& field) { fields_.push_back(field); });
  }

  bool loading() const { return loading_; }
  bool ok() const { return ok_; }
  const std::string& bytes() const { return out_; }

  // What the loaded fields must satisfy.
  void require(bool condition) { ok_ &= condition || !loading_; }

  // Takes pairs of a field's number and its value.
  template <typename Number, typename T, typename... Rest>
  void operator()(Number number, T& value, Rest&&... rest) {
    loading_ ? load(static_cast<uint32_t>(number), value)
             : store(static_cast<uint32_t>(number), value);
    if constexpr (sizeof...(rest) > 0) (*this)(rest...);
  }

 private:
  template <typename T>
  static constexpr bool kIsNumber = std::is_integral_v<T> || std::is_enum_v<T>;
  template <typename T>
  static constexpr bool kIsPacked =
      requires { requires std::is_integral_v<typename T::value_type>; };
  template <typename T>
  static constexpr bool kIsMessage =
      requires(T& value, Archive& archive) { value.transfer(archive); };

  template <typename T>
  [[gnu::cold]] void store(uint32_t number, T& value) {
    if constexpr (kIsNumber<T>) {
      protobuf::append_number(out_, number, zigzag(static_cast<int64_t>(value)));
    } else if constexpr (std::is_same_v<T, std::string>) {
      protobuf::append_bytes(out_, number, value);
    } else if constexpr (kIsMessage<T>) {
      Archive inner;
      value.transfer(inner);
      store(number, inner.out_);
    } else if constexpr (requires { value.has_value(); }) {
      if (value) store(number, *value);
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (auto& [key, each] : value) {
        Archive entry;
        entry.store(1, key);
        entry.store(2, each);
        store(number, entry.out_);
      }
    } else if constexpr (kIsPacked<T>) {
      std::string packed;
      for (const auto each : value) append_varint(packed, zigzag(static_cast<int64_t>(each)));
      store(number, packed);
    } else {
      for (auto& each : value) store(number, each);
    }
  }

  template <typename T>
  [[gnu::cold]] void load(uint32_t number, T& value) {
    if constexpr (kIsNumber<T> || std::is_same_v<T, std::string> || kIsMessage<T>) {
      const protobuf::Field* const field = find(number);
      decode(field ? *field : protobuf::Field{}, value);
    } else if constexpr (requires { value.has_value(); }) {
      value.reset();
      if (find(number)) load(number, *(value = typename T::value_type{}));
    } else if constexpr (kIsPacked<T>) {
      std::string packed;
      load(number, packed);
      value = {};
      ByteReader in(packed);
      for (size_t i = 0; !in.done(); ++i) {
        const auto each = static_cast<typename T::value_type>(unzigzag(in.varint()));
        if constexpr (requires { value.push_back(each); }) {
          value.push_back(each);
        } else if (i < value.size()) {  // a later release may have lengthened the array
          value[i] = each;
        }
      }
      require(in.ok());
    } else {
      value.clear();
      for (const protobuf::Field& field : fields_) {
        if (field.tag >> 3 != number) continue;
        if constexpr (requires { typename T::mapped_type; }) {
          Archive entry(field.bytes);
          typename T::key_type key{};
          entry.load(1, key);
          entry.load(2, value[key]);
          require(entry.ok_ && (field.tag & 7) == protobuf::kSized);
        } else {
          decode(field, value.emplace_back());
        }
      }
    }
  }

  template <typename T>
  [[gnu::cold]] void decode(const protobuf::Field& field, T& value) {
    require(field.tag == 0 ||
            (field.tag & 7) == (kIsNumber<T> ? protobuf::kVarint : protobuf::kSized));
    if constexpr (kIsNumber<T>) {
      value = static_cast<T>(unzigzag(field.number));
    } else if constexpr (kIsMessage<T>) {
      Archive inner(field.bytes);
      value.transfer(inner);
      require(inner.ok_);
    } else {
      value = field.bytes;
    }
  }

  const protobuf::Field* find(uint32_t number) const {
    for (size_t i = fields_.size(); i-- > 0;) {
      if (fields_[i].tag >> 3 == number) return &fields_[i];
    }
    return nullptr;
  }

  std::vector<protobuf::Field> fields_;
  std::string out_;
  bool loading_ = false;
  bool ok_ = true;
};

}  // namespace stepring
