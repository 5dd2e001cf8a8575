// The parts of the _core module.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "python.h"

namespace stepring::bindings {

namespace py = pybind11;

// A path as the file system has it, from a str that may hold undecodable bytes.
inline std::string path_of(const py::str& path) {
  PyObject* const bytes = PyUnicode_EncodeFSDefault(path.ptr());
  if (bytes == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::bytes>(bytes);
}

template <typename Call>
auto without_gil(Call&& call) {
  const WithoutGil released;
  return call();
}

void bind_appender(py::module_& module);
void bind_event_lines(py::module_& module);
void bind_traces(py::module_& module);
void bind_exports(py::module_& module);
void bind_steps(py::module_& module);
void bind_flusher(py::module_& module);
void bind_readers(py::module_& module);
void bind_receiver(py::module_& module);
void bind_samples(py::module_& module);

}  // namespace stepring::bindings
