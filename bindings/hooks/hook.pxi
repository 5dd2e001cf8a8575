# The exception barrier; recording/_barrier.py has its rules. It is native because no line of Python
# is safe from an exception, and because it then adds no frame between a framework and its methods.

cdef extern from "Python.h":
    ctypedef struct CallableType "PyTypeObject":
        Py_ssize_t tp_vectorcall_offset
        unsigned long tp_flags

    enum:
        Py_TPFLAGS_HAVE_VECTORCALL
        Py_TPFLAGS_METHOD_DESCRIPTOR
        METH_NOARGS
        PYGEN_NEXT
        PYGEN_ERROR

    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)
    Py_ssize_t PyVectorcall_NARGS(size_t count)
    object PyObject_CallNoArgs(object function)
    object PyVectorcall_Call(object function, object args, object kwargs)
    object PyMethod_New(object function, object instance)
    bint PyCFunction_Check(object value)
    int PyCFunction_GetFlags(object function)
    bint PyGen_CheckExact(object value)
    int PyIter_Send(object generator, object value, PyObject** result) except PYGEN_ERROR
    void Py_DECREF(object value)

cdef extern from *:
    """
    static inline bool frames_are_intercepted() {
      return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) !=
             _PyEval_EvalFrameDefault;
    }
    """
    bint frames_are_intercepted()

cdef object set_compiler = None


@cython.final
cdef class Flag:
    """True while a call that it was given to is under way."""

    cdef Py_ssize_t calls

    def __bool__(self):
        return self.calls > 0

    def __call__(self, /, *args, **kwargs):
        return self


@cython.no_gc
cdef class Sequel:
    """What a native hook gives in place of a generator: the part that follows the call."""

    cdef Flag flag

    cdef int conclude(self, object result, object error) except -1:
        raise NotImplementedError


@cython.final
cdef class Hook:
    cdef void* vectorcall
    cdef dict __dict__
    cdef object __weakref__
    cdef object function, absorb, original, default
    cdef bint takes_arguments, errors_only
    cdef int tries

    def __cinit__(self, function, absorb, *, original=None, default=None, int tries=1,
                  bint takes_arguments=True, bint errors_only=False):
        self.function, self.absorb = function, absorb
        self.original, self.default = original, default
        self.tries, self.takes_arguments, self.errors_only = tries, takes_arguments, errors_only
        if PyCFunction_Check(function) and PyCFunction_GetFlags(function) & METH_NOARGS:
            self.takes_arguments = False
        self.vectorcall = <void*>call_alone if original is None else <void*>call_around

    def __call__(self, /, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __getattr__(self, name):
        return getattr(self.function if self.original is None else self.original, name)

    def __reduce__(self):
        return vars(self).get("_reduced") or self.__qualname__


cdef inline object current_frame():
    return <object>PyEval_GetFrame() if PyEval_GetFrame() != NULL else None


cdef int absorb(Hook hook, object error) except -1:
    """Whether `error` is ours, and has been dealt with."""
    cdef bint ours = isinstance(error, Exception)
    try:
        ours = hook.absorb(error)
    except Exception:  # no stack or memory left for it
        pass
    return ours


def pause_compiler_with(function):
    global set_compiler
    set_compiler = function


cdef inline object pause_compiler():
    """At a graph break, torch.compile would compile whatever Python a hook runs."""
    return set_compiler(None) if set_compiler is not None and frames_are_intercepted() else None


cdef inline int resume_compiler(object compiler) except -1:
    if compiler is not None:
        set_compiler(compiler)
    return 0


cdef object call_alone(Hook hook, PyObject** arguments, size_t count, PyObject* keywords):
    compiler = pause_compiler()
    try:
        for _ in range(hook.tries):
            try:
                return PyObject_Vectorcall(hook.function, arguments, count, keywords)
            except BaseException as error:
                if not absorb(hook, error):
                    raise
        return hook.default
    finally:
        resume_compiler(compiler)


cdef object call_around(Hook hook, PyObject** arguments, size_t count, PyObject* keywords):
    cdef bint paused = False
    cdef Flag flag = None
    cdef tuple args = None
    cdef dict kwargs = None
    advice = sequel = None
    compiler = pause_compiler()
    try:
        for _ in range(0 if hook.errors_only else hook.tries):
            try:
                advice = (PyObject_Vectorcall(hook.function, arguments, count, keywords)
                          if hook.takes_arguments else PyObject_CallNoArgs(hook.function))
                if isinstance(advice, Sequel):
                    sequel, advice, paused = advice, (<Sequel>advice).flag, True
                elif PyGen_CheckExact(advice):
                    sequel = advice
                    advice = advance(sequel, None, &paused)
                if type(advice) is tuple:
                    args, kwargs = advice
                break
            except BaseException as error:
                advice = None
                if not absorb(hook, error):
                    raise
    finally:
        resume_compiler(compiler)
    if type(advice) is Flag:
        flag = <Flag>advice
        flag.calls += 1
    try:
        if args is not None and kwargs is not None:
            result = PyObject_Call(hook.original, args, kwargs)
        else:
            result = PyObject_Vectorcall(hook.original, arguments, count, keywords)
    except BaseException as error:
        if flag is not None:
            flag.calls -= 1
        if paused or hook.errors_only:
            conclude(hook, sequel, None, error)
        raise
    if flag is not None:
        flag.calls -= 1
    return conclude(hook, sequel, result, None) if paused else result


cdef object conclude(Hook hook, object sequel, object result, object raised):
    cdef bint paused = False
    compiler = pause_compiler()
    try:
        if sequel is None:
            hook.function(raised)
        elif not PyGen_CheckExact(sequel):
            (<Sequel>sequel).conclude(result, raised)
        elif (replacement := advance(sequel, (result, raised), &paused)) is not None:
            return replacement
    except BaseException as error:
        if not absorb(hook, error):
            raise
    finally:
        resume_compiler(compiler)
    return result


cdef inline object advance(object generator, object value, bint* paused):
    """What `generator` yields or returns next. Unlike send(), this makes no StopIteration."""
    cdef PyObject* owned = NULL
    paused[0] = PyIter_Send(generator, value, &owned) == PYGEN_NEXT
    result = <object>owned
    Py_DECREF(result)
    return result


def show_binding(function):
    set_on_type(<PyTypeObject*>Hook, "__get__", function)


cdef int call_as_function(object sample, void** vectorcall) except -1:
    """Its type, with no tuple of arguments and no bound method, which Cython cannot ask for."""
    cdef CallableType* kind = <CallableType*>(<PyObject*>sample).ob_type
    kind.tp_vectorcall_offset = <char*>vectorcall - <char*><PyObject*>sample
    kind.tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR
    return 0


cdef Hook SAMPLE_HOOK = Hook(None, None)
call_as_function(SAMPLE_HOOK, &SAMPLE_HOOK.vectorcall)
