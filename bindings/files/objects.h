// From Python's objects, as a JSON parser gives them, to those of csrc/files.
#pragma once

#include <charconv>

#include "../core.h"
#include "files/slice.h"
#include "structmember.h"

namespace stepring::bindings {

// Lets other threads run, and signals take effect.
inline void tick() {
  without_gil([] {});
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

// What it gives points into the objects, or into itself until reset().
class Converter {
 public:
  // A list or an object becomes a value of type `nested`, whose text is what `describe` returns.
  Converter(nb::object describe, files::Value::Type nested)
      : describe_(std::move(describe)), nested_(nested) {}

  void reset() {
    kept_.clear();
    digits_end_ = 0;
  }

  // `errors` is for a lone surrogate.
  std::string_view text(nb::handle given, const char* errors = "backslashreplace") {
    if (!PyUnicode_Check(given.ptr())) given = keep(PyObject_Str(given.ptr()));
    if (PyUnicode_IS_COMPACT_ASCII(given.ptr())) [[likely]] {
      return {static_cast<const char*>(PyUnicode_DATA(given.ptr())),
              static_cast<size_t>(PyUnicode_GET_LENGTH(given.ptr()))};
    }
    return view_of(keep(PyUnicode_AsEncodedString(given.ptr(), "utf-8", errors)));
  }

  // Bytes that tell it from any other value.
  std::string_view identity(nb::handle given) {
    if (given.is_none()) return {};
    int overflow = 1;
    if (PyLong_CheckExact(given.ptr())) {
      put_fixed(identity_ + 1, PyLong_AsLongLongAndOverflow(given.ptr(), &overflow));
    }
    if (overflow == 0) return {identity_, sizeof identity_};
    return text(keep(PyObject_Repr(given.ptr())));
  }

  files::Value value(nb::handle given) {
    using files::Value;
    PyObject* const object = given.ptr();
    if (PyBool_Check(object)) return {.type = object == Py_True ? Value::kTrue : Value::kFalse};
    if (PyLong_Check(object)) {
      int overflow = 0;
      const int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
      if (overflow == 0) return Value::of_integer(number);
      return {.type = Value::kDigits, .text = digits(given)};
    }
    if (PyUnicode_Check(object)) return Value::of_text(text(given));
    if (PyFloat_Check(object)) return Value::of_float(PyFloat_AS_DOUBLE(object));
    if (given.is_none()) return {};
    return {.type = nested_, .text = text(keep(PyObject_CallOneArg(describe_.ptr(), object)))};
  }

  // `given` is a dict or None.
  void fill(files::Fields& fields, nb::handle given) {
    fields.clear();
    if (given.is_none()) return;
    PyObject *key = nullptr, *item = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(given.ptr(), &at, &key, &item);) {
      fields.add(text(key), value(item));
    }
  }

 private:
  nb::handle keep(PyObject* made) { return kept_.emplace_back(checked(made)); }

  // DFTracer's hashes have 64 bits, and str() would cost as much as the rest of their line.
  std::string_view digits(nb::handle integer) {
    const unsigned long number = PyLong_AsUnsignedLong(integer.ptr());
    if (number == ULONG_MAX && PyErr_Occurred()) {
      PyErr_Clear();
      return text(integer);
    }
    char* const start = digits_ + digits_end_;
    const auto [end, error] = std::to_chars(start, std::end(digits_), number);
    if (error != std::errc()) return text(integer);
    digits_end_ = static_cast<size_t>(end - digits_);
    return {start, end};
  }

  nb::object describe_;
  files::Value::Type nested_;
  std::vector<nb::object> kept_;
  char digits_[256];
  size_t digits_end_ = 0;
  char identity_[1 + sizeof(long long)] = {};  // no repr() begins with a zero byte
};

// Reads one field of a class with __slots__, without looking up its name each time.
class Slot {
 public:
  Slot(const nb::type_object& owner, const char* name) {
    const nb::object descriptor = owner.attr(name);
    if (!Py_IS_TYPE(descriptor.ptr(), &PyMemberDescr_Type)) throw nb::type_error(name);
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(descriptor.ptr())->d_member;
    if (member.type != T_OBJECT_EX) throw nb::type_error(name);
    offset_ = member.offset;
  }

  // `object` has passed require_instance(). The result lives as long as it is unchanged.
  nb::handle of(nb::handle object) const {
    PyObject* const value = load<PyObject*>(reinterpret_cast<const char*>(object.ptr()) + offset_);
    return nb::handle(value != nullptr ? value : Py_None);
  }

 private:
  Py_ssize_t offset_;
};

inline void require_instance(nb::handle object, const nb::type_object& owner) {
  if (!PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(owner.ptr()))) {
    throw nb::type_error("a line is not of the class that was named");
  }
}

// Of an int whose range has been checked.
inline int64_t integer_or(nb::handle given, int64_t otherwise) {
  if (given.is_none()) return otherwise;
  const int64_t number = PyLong_AsLong(given.ptr());
  if (number == -1 && PyErr_Occurred()) throw nb::python_error();
  return number;
}

// Of a thread or a task. `fit` makes one of anything else.
inline uint32_t id32(nb::handle given, const nb::object& fit) {
  if (PyLong_CheckExact(given.ptr())) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(given.ptr(), &overflow);
    if (number >= 0 && number <= UINT32_MAX) return static_cast<uint32_t>(number);
  }
  return nb::cast<uint32_t>(fit(given));
}

// Goes through the lines of `block` from the offset `at`, where line `number` has just ended. It
// stops before the first that `decode` refuses, or whose result `take(object, number)` does, and
// returns the offset and the number that it came to.
template <typename Take>
std::pair<size_t, int64_t> take_lines(const nb::bytes& block, size_t at, int64_t number,
                                      const nb::object& decode, Take&& take) {
  constexpr size_t kLongest = (1 << 20) - 1;
  constexpr int64_t kLinesInTick = 128;  // the thread that reads ahead waits for one
  const auto lines = view_of(block);
  for (size_t end; (end = lines.find('\n', at)) != lines.npos; at = end + 1, ++number) {
    if (number % kLinesInTick == 0) tick();
    std::string_view line = lines.substr(at, end - at);
    if (line.size() > kLongest) break;
    while (line.ends_with(' ') || line.ends_with('\t')) line.remove_suffix(1);
    if (line.empty()) continue;
    if (line.ends_with(',')) line.remove_suffix(1);
    if (!line.ends_with('}')) break;
    const auto object = nb::steal(PyObject_CallOneArg(decode.ptr(), to_bytes(line).ptr()));
    if (!object.is_valid()) {
      if (!PyErr_ExceptionMatches(PyExc_Exception)) throw nb::python_error();
      PyErr_Clear();
      break;
    }
    try {
      if (!take(object, number + 1)) break;
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_RecursionError)) throw;
      break;
    }
  }
  return {at, number};
}

// A slice that owns its texts.
struct OwnedSlice {
  explicit OwnedSlice(const files::Slice& slice) : start_ns(slice.start_ns), end_ns(slice.end_ns) {
    std::string buffer;
    packed = slice.pack(buffer);
  }

  files::Slice view() const {
    files::Slice slice{start_ns, end_ns};
    slice.unpack(packed);
    return slice;
  }

  int64_t start_ns;
  int64_t end_ns;
  std::string packed;
};

}  // namespace stepring::bindings
