// What Cython cannot say for itself.
#pragma once

#include "flusher/sweep.h"
#include "interpreter.h"
#include "python.h"
#include "ring/producer.h"

namespace stepring::bindings {

inline void raise_python_error() {
  try {
    throw;
  } catch (const std::system_error& error) {
    set_os_error(error);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
}

// Each asyncio task has a context of its own, so the context tells interleaved spans apart.
inline bool is_selected(const ring::Producer& producer) {
  const PyThreadState* const state = PyThreadState_Get();
  return producer.is_selected(state->id, state->context);
}

inline void select_this_thread(ring::Producer& producer) {
  const PyThreadState* const state = PyThreadState_Get();
  producer.select(state->id, state->context, reinterpret_cast<stacks::Address>(state));
}

// Spans that must not nest with the thread's others have any other address for a context.
inline void select_track(ring::Producer& producer, const void* track) {
  const PyThreadState* const state = PyThreadState_Get();
  if (producer.is_selected(state->id, track)) return;
  producer.select(state->id, track, reinterpret_cast<stacks::Address>(state), true);
}

// A thread's context is made on first use, which in mid-span would look like a change of task.
inline void ensure_context() {
  if (PyThreadState_Get()->context != nullptr) return;
  PyObject* const copy = PyContext_CopyCurrent();
  copy == nullptr ? PyErr_Clear() : Py_DecRef(copy);
}

// The value of an int that is certain to be a valid step, without a call; otherwise kNoStep.
inline int64_t small_step(PyObject* object) {
  if (!PyLong_CheckExact(object)) return kNoStep;
  const auto* const number = reinterpret_cast<PyLongObject*>(object);
#if PY_VERSION_HEX >= 0x030c0000
  if (!PyUnstable_Long_IsCompact(number)) return kNoStep;
  return std::max<int64_t>(PyUnstable_Long_CompactValue(number), kNoStep);
#else
  return Py_SIZE(number) == 1 ? int64_t{number->ob_digit[0]} : Py_SIZE(number) == 0 ? 0 : kNoStep;
#endif
}

inline void pause_without_gil(int64_t duration_ns) {
  const WithoutGil released;
  sleep_ns(duration_ns);
}

inline void sweep_without_gil(const std::string& directory, const std::string& except,
                              int64_t timeout_ns) {
  const WithoutGil released;
  flusher::sweep(directory, except, timeout_ns);
}

}  // namespace stepring::bindings
