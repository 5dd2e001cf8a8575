# The exception barrier; recording/_barrier.py has its rules. It is native because no line of Python
# is safe from an exception, and because it then adds no frame between a framework and its methods.

cdef extern from "Python.h":
    ctypedef struct CallableType "PyTypeObject":
        Py_ssize_t tp_vectorcall_offset
        unsigned long tp_flags

    enum:
        Py_TPFLAGS_HAVE_VECTORCALL
        Py_TPFLAGS_METHOD_DESCRIPTOR
        PYGEN_NEXT
        PYGEN_ERROR

    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* names)
    Py_ssize_t PyVectorcall_NARGS(size_t count)
    object PyObject_CallNoArgs(object function)
    object PyVectorcall_Call(object function, object args, object kwargs)
    object PyMethod_New(object function, object instance)
    bint PyGen_CheckExact(object value)
    int PyIter_Send(object generator, object value, PyObject** result) except PYGEN_ERROR
    void Py_DECREF(object value)


@cython.final
cdef class Flag:
    """True while a call that it was given to is under way."""

    cdef Py_ssize_t calls

    def __bool__(self):
        return self.calls > 0

    def __call__(self, /, *args, **kwargs):
        return self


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
        self.vectorcall = <void*>call_alone if original is None else <void*>call_around

    def __call__(self, /, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __getattr__(self, name):
        return getattr(self.function if self.original is None else self.original, name)

    def __reduce__(self):
        return vars(self).get("_reduced") or self.__qualname__


cdef int absorb(Hook hook, object error) except -1:
    """Whether `error` is ours, and has been dealt with."""
    cdef bint ours = isinstance(error, Exception)
    try:
        ours = hook.absorb(error)
    except Exception:  # no stack or memory left for it
        pass
    return ours


cdef object call_alone(Hook hook, PyObject** arguments, size_t count, PyObject* keywords):
    for _ in range(hook.tries):
        try:
            return PyObject_Vectorcall(hook.function, arguments, count, keywords)
        except BaseException as error:
            if not absorb(hook, error):
                raise
    return hook.default


cdef object call_around(Hook hook, PyObject** arguments, size_t count, PyObject* keywords):
    cdef bint paused = False
    cdef Flag flag = None
    cdef tuple args = None
    cdef dict kwargs = None
    advice = generator = None
    for _ in range(0 if hook.errors_only else hook.tries):
        try:
            advice = (PyObject_Vectorcall(hook.function, arguments, count, keywords)
                      if hook.takes_arguments else PyObject_CallNoArgs(hook.function))
            if PyGen_CheckExact(advice):
                generator = advice
                advice = advance(generator, None, &paused)
            if type(advice) is tuple:
                args, kwargs = advice
            break
        except BaseException as error:
            advice = None
            if not absorb(hook, error):
                raise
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
            conclude(hook, generator, None, error)
        raise
    if flag is not None:
        flag.calls -= 1
    return conclude(hook, generator, result, None) if paused else result


cdef object conclude(Hook hook, object generator, object result, object raised):
    cdef bint paused = False
    try:
        if generator is None:
            hook.function(raised)
        elif (replacement := advance(generator, (result, raised), &paused)) is not None:
            return replacement
    except BaseException as error:
        if not absorb(hook, error):
            raise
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
