// The parts of the _core module.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "python.h"

namespace stepring::bindings {

namespace nb = nanobind;

inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

inline nb::str to_str(std::string_view text) { return nb::str(text.data(), text.size()); }

// Of a text, or of a vector of plain structs.
template <typename Rows>
nb::bytes to_bytes(const Rows& rows) {
  return nb::bytes(rows.data(), rows.size() * sizeof *rows.data());
}

// Of a `bytes`.
inline std::string_view view_of(nb::handle bytes) {
  return {PyBytes_AS_STRING(bytes.ptr()), static_cast<size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

// A path as the file system has it, from a str that may hold undecodable bytes.
inline std::string path_of(const nb::str& path) {
  return std::string(view_of(checked(PyUnicode_EncodeFSDefault(path.ptr()))));
}

template <typename Call>
auto without_gil(Call&& call) {
  const WithoutGil released;
  return call();
}

// While many objects are made. Python 3.11 collects at any allocation, and so runs finalizers, in
// which it may end a daemon thread: see WithoutGil.
class WithoutCollections {
 public:
  WithoutCollections() : was_on_(PyGC_Disable() != 0) {}
  WithoutCollections(const WithoutCollections&) = delete;
  ~WithoutCollections() {
    if (was_on_) PyGC_Enable();
  }

 private:
  bool was_on_;
};

void bind_appender(nb::module_& module);
void bind_event_lines(nb::module_& module);
void bind_traces(nb::module_& module);
void bind_exports(nb::module_& module);
void bind_steps(nb::module_& module);
void bind_flusher(nb::module_& module);
void bind_readers(nb::module_& module);
void bind_receiver(nb::module_& module);
void bind_samples(nb::module_& module);

}  // namespace stepring::bindings
