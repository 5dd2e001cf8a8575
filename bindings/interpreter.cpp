#include <Python.h>

#if PY_VERSION_HEX < 0x030f0000 && !defined(Py_GIL_DISABLED) && !defined(PYPY_VERSION)
#define STEPRING_KNOWN_FRAMES
#define Py_BUILD_CORE
#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe_structs.h>
#else
#include <internal/pycore_frame.h>
#endif
#undef Py_BUILD_CORE
#endif

#include <algorithm>
#include <cstring>

#include "interpreter.h"
#include "python.h"
#include "stacks/walk.h"

namespace stepring::bindings {
namespace {

stacks::Address address_of(const void* pointer) {
  return reinterpret_cast<stacks::Address>(pointer);
}

// C leaves the places of bit fields to the compiler.
template <typename Set>
[[maybe_unused]] uint32_t mask_of(Set&& set) {
  PyASCIIObject text{};
  set(text.state);
  uint32_t mask;
  std::memcpy(&mask, &text.state, sizeof mask);
  return mask;
}

// Only the lines and the depth: a name may have been cut, or had a character replaced.
bool is_own_stack(const stacks::Stack& stack) {
  PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get());
  auto taken = stack.rbegin();
  for (; frame != nullptr && taken != stack.rend(); ++taken) {
    if (std::max(PyFrame_GetLineNumber(frame), 0) != taken->line) break;
    Py_SETREF(frame, PyFrame_GetBack(frame));
  }
  const bool same = frame == nullptr && taken == stack.rend();
  Py_XDECREF(frame);
  PyErr_Clear();
  return same;
}

}  // namespace

std::optional<stacks::Layout> interpreter_layout() {
#ifdef STEPRING_KNOWN_FRAMES
  stacks::Layout layout{};
  layout.code_type = address_of(&PyCode_Type);
  layout.text_type = address_of(&PyUnicode_Type);
  layout.bytes_type = address_of(&PyBytes_Type);
  for (PyThreadState* each = PyThreadState_Get(); each != nullptr; each = each->next) {
    layout.main_thread = address_of(each);  // the oldest is last
  }
  layout.type = offsetof(PyObject, ob_type);
  layout.size = offsetof(PyVarObject, ob_size);
  layout.bytes_data = offsetof(PyBytesObject, ob_sval);

  layout.thread.id = offsetof(PyThreadState, id);
  layout.thread.data_top = offsetof(PyThreadState, datastack_top);
  layout.thread.data_limit = offsetof(PyThreadState, datastack_limit);
  layout.frame.previous = offsetof(_PyInterpreterFrame, previous);
  layout.frame.owner = offsetof(_PyInterpreterFrame, owner);
  layout.frame.generator = FRAME_OWNED_BY_GENERATOR;
  layout.frame.first_shim = FRAME_OWNED_BY_FRAME_OBJECT + 1;
  layout.frame.begins_with_shim = PY_VERSION_HEX >= 0x030c0000;
  layout.frame.code_tags = 3;
#if PY_VERSION_HEX >= 0x030d0000
  layout.thread.frame = offsetof(PyThreadState, current_frame);
  layout.frame.code = offsetof(_PyInterpreterFrame, f_executable);
  layout.frame.instruction = offsetof(_PyInterpreterFrame, instr_ptr);
#else
  layout.thread.frame = offsetof(PyThreadState, cframe);
  layout.thread.in_c_frame = offsetof(_PyCFrame, current_frame);
  layout.frame.code = offsetof(_PyInterpreterFrame, f_code);
  layout.frame.instruction = offsetof(_PyInterpreterFrame, prev_instr);
#endif

  layout.code.file = offsetof(PyCodeObject, co_filename);
  layout.code.name = offsetof(PyCodeObject, co_name);
  layout.code.first_line = offsetof(PyCodeObject, co_firstlineno);
  layout.code.lines = offsetof(PyCodeObject, co_linetable);
  layout.code.first_traceable = offsetof(PyCodeObject, _co_firsttraceable);
  layout.code.instructions = offsetof(PyCodeObject, co_code_adaptive);

  layout.text.length = offsetof(PyASCIIObject, length);
  layout.text.state = offsetof(PyASCIIObject, state);
  layout.text.ascii_data = sizeof(PyASCIIObject);
  layout.text.other_data = sizeof(PyCompactUnicodeObject);
  layout.text.compact = mask_of([](auto& state) { state.compact = 1; });
  layout.text.ascii = mask_of([](auto& state) { state.ascii = 1; });
  layout.text.two_bytes = mask_of([](auto& state) { state.kind = PyUnicode_2BYTE_KIND; });
  layout.text.four_bytes = mask_of([](auto& state) { state.kind = PyUnicode_4BYTE_KIND; });
  return layout;
#else
  return std::nullopt;
#endif
}

stacks::Thread this_thread() { return {address_of(PyThreadState_Get()), PyThreadState_Get()->id}; }

std::string stack_trouble() {
  const std::optional<stacks::Layout> layout = interpreter_layout();
  if (!layout) return "unknown_layout";
  stacks::Memory memory;
  if (char byte; !memory.get(layout->code_type, byte)) return "unreadable";
  return is_own_stack(take_stack(memory, *layout, this_thread())) ? "" : "unknown_layout";
}

std::map<std::string, size_t> count_stacks(stacks::Thread thread, size_t count) {
  const stacks::Layout layout = interpreter_layout().value();
  const WithoutGil released;
  stacks::Memory memory;
  std::map<std::string, size_t> counts;
  while (count-- > 0) ++counts[to_text(take_stack(memory, layout, thread), SIZE_MAX)];
  return counts;
}

}  // namespace stepring::bindings
