// What both extension modules need of the interpreter.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <system_error>

namespace stepring::bindings {

// Releases the GIL for its lifetime. Python ends a daemon thread that asks for the GIL during
// shutdown by unwinding it, which through a destructor aborts the process; this parks it instead.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      for (;;) pause();
    }
  }

 private:
  PyThreadState* state_;
};

inline void set_os_error(const std::system_error& error) {
  PyObject* const arguments =
      Py_BuildValue("(iN)", error.code().value(), PyUnicode_DecodeFSDefault(error.what()));
  if (arguments != nullptr) PyErr_SetObject(PyExc_OSError, arguments);
  Py_XDECREF(arguments);
}

}  // namespace stepring::bindings
