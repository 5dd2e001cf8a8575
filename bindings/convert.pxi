# Turns names, steps and attributes into what the ring holds. Whatever is given, none of it raises
# or calls a method of the caller's own: that is how a device tensor is never read.

cdef enum Scalar:
    OTHER
    BOOLEAN
    INTEGER
    FLOATING


cdef Scalar numpy_scalar(object value) noexcept:
    """Tells NumPy's scalars by the names of their types, so as not to import it."""
    cdef PyTypeObject* kind = (<PyObject*>value).ob_type
    cdef string_view name
    while kind != NULL:
        name = string_view(kind.tp_name)
        if name == string_view(b"numpy.floating"):
            return FLOATING
        if name == string_view(b"numpy.integer"):
            return INTEGER
        if name == string_view(b"numpy.bool") or name == string_view(b"numpy.bool_"):
            return BOOLEAN
        if name == string_view(b"numpy.timedelta64"):
            break
        kind = kind.tp_base
    return OTHER


cdef bytes to_utf8(object text):
    """A lone surrogate becomes its escape: one invalid byte would fail a whole OTLP request."""
    return str.encode(text, "utf-8", "backslashreplace")


cdef inline int64_t to_step(Tracer tracer, PyObject* step) except -2:
    cdef int64_t number = native.small_step(step)
    if number != kNoStep or step == <PyObject*>None:
        return number
    return to_step_slowly(tracer, <object>step)


cdef int64_t to_step_slowly(Tracer tracer, object step) except -2:
    cdef int overflow = 0
    cdef int64_t number
    if (isinstance(step, int) and not isinstance(step, bool)) or numpy_scalar(step) == INTEGER:
        number = PyLong_AsLongLongAndOverflow(step, &overflow)
        if 0 <= number <= native.kMaxStep:
            return number
    lose(tracer, native.kBadSteps, step)
    return kNoStep


cdef inline size_t slot_of(PyObject* text) noexcept:
    return (<size_t>text >> 4) % CACHE_SLOTS


cdef inline PyObject* known_name(Tracer tracer, PyObject* text) except NULL:
    """The _Name of `text`, borrowed; the blank one if there is none."""
    cdef PyObject* entry = tracer.recent[slot_of(text)]
    if <PyObject*>(<_Name>entry).text == text:
        return entry
    return look_up(tracer, text)


cdef PyObject* look_up(Tracer tracer, PyObject* text) except NULL:
    if not PyUnicode_CheckExact(text):
        return <PyObject*>BLANK_NAME
    cdef _Name entry = <_Name>tracer.names.get(<object>text, BLANK_NAME)
    if entry is not BLANK_NAME:
        entry.text = <object>text
        tracer.recent[slot_of(text)] = <PyObject*>entry
    return <PyObject*>entry


cdef _Name remember(Tracer tracer, object text):
    """Only names that got a number of their own are remembered, which bounds the cache."""
    if not PyUnicode_CheckExact(<PyObject*>text):
        return _Name()
    return <_Name>tracer.names.setdefault(text, _Name())


cdef NameId resolve(Tracer tracer, object text, Kind* kind, AttributeBuilder& attributes,
                    bint* sound) except? 0:
    """The number of a span's name or, if `kind` is given, of an event's."""
    sound[0] = False
    if not isinstance(text, str) or str.__len__(text) == 0:
        lose(tracer, native.kBadNames, text)
        return NO_NAME
    cdef bytes encoded = to_utf8(text)
    cdef string_view whole = string_view(<const char*>encoded, len(encoded))
    cdef native.SplitName split
    if kind != NULL:
        split = native.split_event_name(whole)
        whole = split.base
        kind[0] = split.kind
    cdef string_view base = native.cut_utf8(whole, native.kMaxNameBytes)
    cdef optional[NameId] number = tracer.producer.intern(base, False)
    if not number.has_value():
        attributes.add_text(native.kTrueName, base)
        lose(tracer, native.kExcessNames, text)
        return native.kOverflow
    if native.kProcessStart <= number.value() <= native.kProcessLost or (
        kind == NULL and encoded == b"PROCESS"
    ):
        lose(tracer, native.kBadNames, text)
        return NO_NAME
    if base.size() < whole.size():
        lose(tracer, native.kBadNames, text)
    else:
        sound[0] = True
    return number.value()


cdef NameId resolve_event(Tracer tracer, object text, Kind* kind,
                          AttributeBuilder& attributes) except? 0:
    cdef _Name entry = <_Name>known_name(tracer, <PyObject*>text)
    if entry.event != <NameId>UNRESOLVED:
        kind[0] = entry.event_kind
        return entry.event
    cdef bint sound = False
    cdef NameId number = resolve(tracer, text, kind, attributes, &sound)
    if sound:
        entry = remember(tracer, text)
        entry.event = number
        entry.event_kind = kind[0]
    return number


cdef NameId resolve_key(Tracer tracer, object text) except? 0:
    if not isinstance(text, str):
        return NO_NAME
    cdef bytes encoded = to_utf8(text)
    if not 0 < <size_t>len(encoded) <= native.kMaxNameBytes:
        return NO_NAME
    cdef string_view key = string_view(<const char*>encoded, len(encoded))
    cdef optional[NameId] number = tracer.producer.intern(key, True)
    if not number.has_value():
        return NO_NAME
    if number.value() >= native.kBuiltInCount and native.is_reserved_key(key):
        return NO_NAME
    remember(tracer, text).key = number.value()
    return number.value()


cdef int add_attribute(Tracer tracer, AttributeBuilder& builder, object text, object value,
                       bint ours) except -1:
    cdef NameId key = (<_Name>known_name(tracer, <PyObject*>text)).key
    if key == <NameId>UNRESOLVED:
        key = resolve_key(tracer, text)
    if not ours and native.kExceptionNumber <= key <= native.kSeen:
        key = NO_NAME
    if key == <NameId>NO_NAME or not add_value(builder, key, value):
        lose(tracer, native.kBadAttributes, (text, value))
    return 0


cdef bint add_value(AttributeBuilder& builder, NameId key, object value) except -1:
    if isinstance(value, float):
        return builder.add_float(key, PyFloat_AS_DOUBLE(value))
    if value is True or value is False:
        return builder.add_bool(key, value is True)
    if isinstance(value, int):
        return add_integer(builder, key, value)
    if isinstance(value, str):
        return add_text(builder, key, value)
    cdef Scalar scalar = numpy_scalar(value)
    if scalar == FLOATING:
        return builder.add_float(key, float(value))
    if scalar == INTEGER:
        return add_integer(builder, key, int(value))
    return scalar == BOOLEAN and builder.add_bool(key, value)


cdef bint add_integer(AttributeBuilder& builder, NameId key, object value) except -1:
    cdef int overflow = 0
    cdef int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow)
    if not overflow:
        return builder.add_integer(key, number)
    try:
        return add_text(builder, key, int.__repr__(value))  # OTLP's rule for what int64 cannot hold
    except ValueError:  # more digits than Python will print
        return False


cdef bint add_text(AttributeBuilder& builder, NameId key, object value) except -1:
    cdef Py_ssize_t size = 0
    cdef const char* start
    cdef bytes escaped
    if <size_t>PyUnicode_GET_LENGTH(value) > native.kMaxTextBytes:  # no need to encode all of it
        value = PyUnicode_Substring(value, 0, native.kMaxTextBytes + 1)
    try:
        start = PyUnicode_AsUTF8AndSize(value, &size)
    except UnicodeEncodeError:
        escaped = to_utf8(value)
        start = escaped
        size = len(escaped)
    return builder.add_text(key, string_view(start, size))
