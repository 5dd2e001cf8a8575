// Makes dicts with fixed keys, as in record({"rank"_key = 3}). A large run needs millions of
// entries, and py::dict would make and hash each key anew.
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
  py::handle key;
  py::object value;
};

struct Key {
  template <typename T>
  Entry operator=(T&& value) const {
    if constexpr (std::is_base_of_v<py::handle, std::remove_cvref_t<T>>) {
      return {text, std::forward<T>(value)};
    } else {
      return {text, py::cast(std::forward<T>(value))};
    }
  }

  py::handle text;
};

// The one object for a text that many dicts have.
inline py::str shared_text(std::string_view text) {
  PyObject* made = py::str(text).release().ptr();
  PyUnicode_InternInPlace(&made);
  return py::reinterpret_steal<py::str>(made);
}

template <KeyText kText>
Key operator""_key() {
  static const py::handle text = shared_text(kText.text).release();
  return {text};
}

inline py::dict record(std::initializer_list<Entry> entries) {
  py::dict result;
  for (const auto& [key, value] : entries) {
    if (PyDict_SetItem(result.ptr(), key.ptr(), value.ptr()) != 0) throw py::error_already_set();
  }
  return result;
}

}  // namespace stepring::bindings
