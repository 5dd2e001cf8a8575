// Stores an object's fields, or loads them, by one description: `void transfer(Archive&)`.
//
// Numbers are zigzag varints. Text and containers begin with their size, and an optional with 0 or
// 1. Nothing is tagged, so the order of the fields is the format.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <type_traits>

#include "base/bytes.h"

namespace stepring {

class Archive {
 public:
  Archive() : in_({}) {}
  explicit Archive(std::string_view bytes_untrusted) : in_(bytes_untrusted), loading_(true) {}

  bool loading() const { return loading_; }
  bool ok() const { return in_.ok(); }
  bool done() const { return in_.ok() && in_.done(); }
  const std::string& bytes() const { return out_; }

  // What the loaded fields must satisfy.
  void require(bool condition) {
    if (loading_ && !condition) in_.fail();
  }

  template <typename... Fields>
  void operator()(Fields&... fields) {
    (one(fields), ...);
  }

 private:
  template <typename T>
  void one(T& value) {
    if constexpr (requires { value.transfer(*this); }) {
      value.transfer(*this);
    } else if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      if (loading_) value = static_cast<T>(unzigzag(in_.varint()));
      if (!loading_) append_varint(out_, zigzag(static_cast<int64_t>(value)));
    } else if constexpr (std::is_same_v<T, std::string>) {
      if (loading_) value = std::string(in_.sized());
      if (!loading_) append_sized(out_, value);
    } else if constexpr (requires { typename T::mapped_type; }) {
      map(value);
    } else if constexpr (requires { value.has_value(); }) {
      bool present = value.has_value();
      one(present);
      if (loading_) value = present ? T(typename T::value_type{}) : T();
      if (present) one(*value);
    } else if constexpr (requires { value.clear(); }) {
      size_t size = count(value.size());
      if (loading_) value.clear();
      for (size_t i = 0; i < size && ok(); ++i) one(loading_ ? value.emplace_back() : value[i]);
    } else {
      for (auto& each : value) one(each);
    }
  }

  template <typename Map>
  void map(Map& value) {
    const size_t size = count(value.size());
    if (!loading_) {
      for (auto& [key, each] : value) {
        typename Map::key_type copy = key;
        (*this)(copy, each);
      }
      return;
    }
    value.clear();
    for (size_t i = 0; i < size && ok(); ++i) {
      typename Map::key_type key{};
      one(key);
      one(value[key]);
    }
  }

  size_t count(size_t size) {
    one(size);
    require(size <= in_.rest().size());
    return size;
  }

  ByteReader in_;
  std::string out_;
  bool loading_ = false;
};

}  // namespace stepring
