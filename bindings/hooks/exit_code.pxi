# Exit handlers are not told the exit code. But just before it runs them, the interpreter reads
# `code` of the SystemExit that ends it, with no frame on the stack, and this sees that.

cdef extern from *:
    """
    static PyObject* system_exit_dict() {
      auto* const type = reinterpret_cast<PyTypeObject*>(PyExc_SystemExit);
    #if PY_VERSION_HEX >= 0x030c0000
      return PyType_GetDict(type);
    #else
      return Py_NewRef(type->tp_dict);
    #endif
    }

    // Python 3.11's sys.exit() raises the bare code, and makes no instance unless a handler wants
    // one. The function itself is changed, since the program may hold it under another name. Its
    // C function is left in place, as its hash depends on that.
    static void have_exit_raise_instances() {
    #if PY_VERSION_HEX < 0x030c0000
      static PyMethodDef own;
      static vectorcallfunc original;
      PyObject* const found = PySys_GetObject("exit");
      if (found == nullptr || !PyCFunction_CheckExact(found)) return;
      auto* const function = reinterpret_cast<PyCFunctionObject*>(found);
      if (original != nullptr || function->m_ml->ml_flags != METH_FASTCALL) return;
      original = function->vectorcall;
      function->vectorcall = [](PyObject* self, PyObject* const* arguments, size_t count,
                                PyObject* keywords) -> PyObject* {
        // In an instance, (0,) would become the code 0, and an exception would lose its own `code`.
        PyObject* const code = PyVectorcall_NARGS(count) == 1 ? *arguments : Py_None;
        const bool left_bare =
            PyTuple_Check(code) ? PyTuple_GET_SIZE(code) < 2
                                : PyExceptionInstance_Check(code) &&
                                      PyObject_HasAttrString(code, "code");
        PyObject* const result = original(self, arguments, count, keywords);
        if (result != nullptr || left_bare) return result;
        PyObject *type, *value, *traceback;
        PyErr_Fetch(&type, &value, &traceback);
        PyErr_NormalizeException(&type, &value, &traceback);
        PyErr_Restore(type, value, traceback);
        return nullptr;
      };
      own = *function->m_ml;
      own.ml_flags |= METH_COEXIST;  // no effect, but a warm interpreter then takes no short cut
      function->m_ml = &own;
    #endif
    }
    """
    dict system_exit_dict()
    void have_exit_raise_instances()
    unsigned int PyType_ClearCache()


@cython.final
cdef class _ExitCode:
    """Stands in front of `SystemExit.code`."""

    cdef object member
    cdef object ending

    def __get__(self, error, owner):
        code = self.member.__get__(error, owner)
        if error is not None and PyEval_GetFrame() == NULL:
            # No exception is kept, as its traceback would keep the program's frames alive.
            self.ending = SystemExit(code if code is None or isinstance(code, (int, str)) else 1)
        return code

    def __set__(self, error, code):
        self.member.__set__(error, code)

    def __delete__(self, error):
        self.member.__delete__(error)


cdef _ExitCode EXIT_CODE = _ExitCode()


def watch_exit_code():
    if EXIT_CODE.member is None:
        attributes = system_exit_dict()
        EXIT_CODE.member, attributes["code"] = attributes["code"], EXIT_CODE
        PyType_ClearCache()  # PyType_Modified asserts that the type is not a built-in
        have_exit_raise_instances()


def ending_exit():
    return EXIT_CODE.ending
