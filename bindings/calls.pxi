# emit(), span() and `with`, as C functions that take the interpreter's argument vector as it is.
# Cython's own wrappers would build a dict for **attributes on every call.

cdef inline bint is_plain(Py_ssize_t count, PyObject* keywords) noexcept:
    """Whether a call has a name, perhaps a step, and nothing else."""
    if keywords == NULL:
        return count == 1 or count == 2
    return (count == 1 and PyTuple_GET_SIZE(<object>keywords) == 1
            and PyTuple_GET_ITEM(<object>keywords, 0) == <PyObject*>STEP)


cdef inline int64_t plain_step(Tracer tracer, PyObject** arguments, Py_ssize_t count,
                               PyObject* keywords) except -2:
    return kNoStep if count == 1 and keywords == NULL else to_step(tracer, arguments[1])


cdef object STEP = intern("step")


cdef int64_t read_arguments(Tracer tracer, PyObject** arguments, Py_ssize_t count,
                            PyObject* keywords, AttributeBuilder& builder) except -2:
    """Adds a call's attributes to `builder`, and returns its step."""
    cdef int64_t step = to_step(tracer, arguments[1]) if count > 1 else kNoStep
    cdef Py_ssize_t i
    for i in range(2, count):
        lose(tracer, native.kBadAttributes, (None, <object>arguments[i]))
    if keywords != NULL:
        for i in range(PyTuple_GET_SIZE(<object>keywords)):
            key = <object>PyTuple_GET_ITEM(<object>keywords, i)
            if key is STEP or (PyUnicode_GET_LENGTH(key) == 4 and key == STEP):
                step = to_step(tracer, arguments[count + i])
            else:
                add_attribute(tracer, builder, key, <object>arguments[count + i], False)
    return step


cdef object emit(Tracer tracer, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef PyObject* entry
    cdef NameId name
    cdef Kind kind
    if is_plain(count, keywords):
        entry = known_name(tracer, arguments[0])
        name = (<_Name>entry).event
        kind = (<_Name>entry).event_kind
        if name != <NameId>UNRESOLVED:
            record(tracer, kind, name, plain_step(tracer, arguments, count, keywords))
            return None
    return emit_in_full(tracer, arguments, count, keywords)


cdef object emit_in_full(Tracer tracer, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef AttributeBuilder builder
    cdef Kind kind = Kind.kInstant
    cdef NameId name = resolve_event(tracer, <object>arguments[0] if count else None, &kind, builder)
    cdef int64_t step = read_arguments(tracer, arguments, count, keywords, builder)
    record_slowly(tracer, kind, Status.kOk, name, step, builder.bytes(), 0, True)


@cython.final
cdef class _Opening:
    """What a Span records. It is apart from the Span so that the bound methods make no cycle."""

    cdef Tracer tracer
    cdef NameId name
    cdef int64_t step
    cdef string attributes


@cython.final
@cython.no_gc_clear
cdef class Span:
    """A context manager and decorator that records a span each time it is used."""

    cdef _Opening opening
    cdef object enter
    cdef object exit
    cdef readonly object _name

    def __init__(self):
        raise TypeError("spans come from Recorder.span()")

    def __call__(self, function):
        return self.opening.tracer._decorate(self, function)

    def _arguments(self):
        step = None if self.opening.step == kNoStep else self.opening.step
        return self.opening.tracer, self._name, step

    def __copy__(self):
        return self

    def __deepcopy__(self, memo):
        return self

    def __repr__(self):
        return f"<stepring span {self._name!r}>"


cdef Span new_span(Tracer tracer, object text, NameId name):
    cdef Span span = Span.__new__(Span)
    span._name = text if isinstance(text, str) else None
    span.opening = _Opening.__new__(_Opening)
    span.opening.tracer = tracer
    span.opening.name = name
    span.enter = PyCFunction_NewEx(&ENTER, span.opening, NULL)
    span.exit = PyCFunction_NewEx(&EXIT, span.opening, NULL)
    return span


cdef inline bint is_spare(PyObject* span) noexcept:
    # A `with` block that is under way holds only `exit`, which needs nothing but the name.
    return (span != <PyObject*>None and Py_REFCNT(span) == 1
            and Py_REFCNT(<PyObject*>(<Span>span).enter) == 1)


cdef object span(Tracer tracer, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef int64_t step
    cdef PyObject* cached
    if is_plain(count, keywords):
        cached = <PyObject*>(<_Name>known_name(tracer, arguments[0])).span
        if is_spare(cached):
            result = <object>cached
            step = plain_step(tracer, arguments, count, keywords)
            (<Span>result).opening.step = step
            (<Span>result).opening.attributes.clear()
            return result
    return span_in_full(tracer, arguments, count, keywords)


cdef object span_in_full(Tracer tracer, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef AttributeBuilder builder
    cdef bint sound = False
    cdef Span result
    text = <object>arguments[0] if count else None
    cdef _Name entry = <_Name>known_name(tracer, <PyObject*>text)
    if is_spare(<PyObject*>entry.span):
        result = entry.span
    elif entry.span is not None:
        result = entry.span = new_span(tracer, text, entry.span.opening.name)
    else:
        result = new_span(tracer, text, resolve(tracer, text, NULL, builder, &sound))
        if sound:
            remember(tracer, text).span = result
    result.opening.step = read_arguments(tracer, arguments, count, keywords, builder)
    result.opening.attributes.assign(builder.bytes().data(), builder.bytes().size())
    return result


cdef object enter(_Opening opening, PyObject** arguments, Py_ssize_t count):
    if opening.attributes.empty() and opening.name != <NameId>NO_NAME:
        record(opening.tracer, Kind.kStart, opening.name, opening.step)
    else:
        record_slowly(opening.tracer, Kind.kStart, Status.kOk, opening.name, opening.step,
                      string_view(opening.attributes.data(), opening.attributes.size()), 0, True)


cdef object exit(_Opening opening, PyObject** arguments, Py_ssize_t count):
    if count == 3 and arguments[0] != <PyObject*>None:
        fail(opening.tracer, opening.name, <object>arguments[1])
    elif opening.name != <NameId>NO_NAME:
        record(opening.tracer, Kind.kEnd, opening.name, kNoStep)


cdef int fail(Tracer tracer, NameId name, object error) except -1:
    """Ends a span that `error` is leaving."""
    cdef Status status = Status.kFailed
    try:
        status = <Status><int>tracer._status_after(error)
    except Exception:  # no stack or memory left for it; the program's own exception must go on
        pass
    return record_slowly(tracer, Kind.kEnd, status, name, kNoStep, string_view(), 0, True)


@cython.final
cdef class _Bound:
    """Span.__enter__ or __exit__. `with` gets it ready bound, and ExitStack as a function."""

    cdef bint entering
    cdef object function

    def __get__(self, instance, owner):
        if type(instance) is not Span:
            return self.function
        return (<Span>instance).enter if self.entering else (<Span>instance).exit


def _enter_span(Span span not None, /):
    return span.enter()


def _exit_span(Span span not None, kind, error, traceback, /):
    return span.exit(kind, error, traceback)


cdef PyMethodDef ENTER = PyMethodDef(b"__enter__", <PyCFunction><void*>enter, METH_FASTCALL, NULL)
cdef PyMethodDef EXIT = PyMethodDef(b"__exit__", <PyCFunction><void*>exit, METH_FASTCALL, NULL)
cdef PyMethodDef EMIT = PyMethodDef(
    b"emit", <PyCFunction><void*>emit, METH_FASTCALL | METH_KEYWORDS,
    b"emit($self, name, /, step=None, **attributes)\n--\n\n"
    b"Record one event. X_START and X_END pair into a span X.",
)
cdef PyMethodDef SPAN = PyMethodDef(
    b"span", <PyCFunction><void*>span, METH_FASTCALL | METH_KEYWORDS,
    b"span($self, name, /, step=None, **attributes)\n--\n\n"
    b"A context manager and decorator that records a span. It can be kept, nested and shared.",
)


cdef extern from *:
    """
    static int set_on_type(PyTypeObject* type, PyObject* name, PyObject* value) {
      const int result = PyDict_SetItem(type->tp_dict, name, value);
      PyType_Modified(type);
      return result;
    }
    """
    int set_on_type(PyTypeObject* type, object name, object value) except -1


cdef int bind(str name, bint entering, object function) except -1:
    cdef _Bound descriptor = _Bound()
    descriptor.entering = entering
    descriptor.function = function
    return set_on_type(<PyTypeObject*>Span, name, descriptor)


bind("__enter__", True, _enter_span)
bind("__exit__", False, _exit_span)


def with_fast_calls(type cls not None):
    """Gives a subclass of Tracer emit(), span() and log().

    The interpreter takes its quickest way to a C method only on the very class that defines it.
    """
    if not issubclass(cls, Tracer):
        raise TypeError("not a Tracer")
    cls.emit = PyDescr_NewMethod(<PyTypeObject*>cls, &EMIT)
    cls.span = PyDescr_NewMethod(<PyTypeObject*>cls, &SPAN)
    cls.log = PyDescr_NewMethod(<PyTypeObject*>cls, &LOG)
    return cls
