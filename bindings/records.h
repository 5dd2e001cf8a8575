// Makes dicts with fixed keys, as in record({"rank"_key = 3}). A large run needs millions of
// entries, and nb::dict would make and hash each key anew.
#pragma once

#include <algorithm>

#include "core.h"

namespace stepring::bindings {

template <size_t kSize>
struct KeyText {
  constexpr KeyText(const char (&given)[kSize]) { std::copy_n(given, kSize, text); }
  char text[kSize];
};

struct Entry {
  nb::handle key;
  nb::object value;
};

struct Key {
  template <typename T>
  Entry operator=(T&& value) const {
    if constexpr (std::is_base_of_v<nb::handle, std::remove_cvref_t<T>>) {
      return {text, nb::borrow(value)};
    } else {
      return {text, nb::cast(std::forward<T>(value))};
    }
  }

  nb::handle text;
};

// The one object for a text that many dicts have.
inline nb::str shared_text(std::string_view text) {
  PyObject* made = to_str(text).release().ptr();
  PyUnicode_InternInPlace(&made);
  return nb::steal<nb::str>(made);
}

template <KeyText kText>
Key operator""_key() {
  static const nb::handle text = shared_text(kText.text).release();
  return {text};
}

inline nb::dict record(std::initializer_list<Entry> entries) {
  nb::dict result;
  for (const auto& [key, value] : entries) {
    if (PyDict_SetItem(result.ptr(), key.ptr(), value.ptr()) != 0) throw nb::python_error();
  }
  return result;
}

}  // namespace stepring::bindings
