# log(), and what adapters log in the program's place. Both write the event METRICS. A value that is
# not a plain number or CPU tensor goes to recording/_values.py.

cdef object METRICS = intern("METRICS"), INFERRED = intern("inferred")
cdef object SAMPLES = intern("samples"), TOKENS = intern("tokens"), LOSS = intern("loss")
cdef dict IN_VALIDATION = {
    name: intern(f"validation_{name}") for name in ("samples", "tokens", "flops", "loss")
}
cdef object plain_tensor = None  # torch.Tensor, once one has been seen


cdef object log(Tracer tracer, PyObject** arguments, Py_ssize_t count, PyObject* keywords):
    cdef AttributeBuilder builder
    cdef Py_ssize_t i
    if not is_open(tracer) and not tracer.shut:
        tracer.shut = tracer._on_closed()
    if not is_open(tracer) or not select(tracer, NULL):
        return
    cdef bint validating = tracer.producer.is_validating()
    cdef int64_t step = to_step(tracer, arguments[0]) if count else kNoStep
    for i in range(1, count):
        lose(tracer, native.kBadAttributes, (None, <object>arguments[i]))
    cdef dict others = None
    for i in range(0 if keywords == NULL else PyTuple_GET_SIZE(<object>keywords)):
        key, value = <object>PyTuple_GET_ITEM(<object>keywords, i), <object>arguments[count + i]
        if validating:
            key = IN_VALIDATION.get(key, key)
        if key is STEP or (PyUnicode_GET_LENGTH(key) == 4 and key == STEP):
            step = to_step(tracer, <PyObject*>value)
        elif (number := to_number(value)) is not None:
            add_logged(tracer, builder, key, number)
        elif others is None:
            others = {key: value}
        else:
            others[key] = value
    if others is not None or tracer.values_waiting:
        for key, number in read_values(tracer, step, others, 0, validating).items():
            add_logged(tracer, builder, key, number)
    if not builder.bytes().empty():
        record_metrics(tracer, step, builder)


cdef inline int add_logged(Tracer tracer, AttributeBuilder& builder, key, number) except -1:
    add_attribute(tracer, builder, key, number, False)
    cdef _Name entry = <_Name>known_name(tracer, <PyObject*>key)
    entry.logged = entry is not BLANK_NAME
    return 0


cdef int record_metrics(Tracer tracer, int64_t step, AttributeBuilder& builder) except -1:
    cdef Kind kind = Kind.kInstant
    cdef NameId name = resolve_event(tracer, METRICS, &kind, builder)
    return record_slowly(tracer, kind, Status.kOk, name, step, builder.bytes(), 0, True)


cdef object to_number(object value):
    """An int or a float, if it is to be had at once and with no Python code. Otherwise None."""
    cdef int overflow = 0
    if isinstance(value, float):
        return value
    if isinstance(value, int):
        number = PyLong_AsLongLongAndOverflow(value, &overflow)
        return None if overflow else number
    if type(value) is plain_tensor:
        try:
            return to_number(value.item()) if value.is_cpu else None
        except Exception as error:  # it has several elements, or a mode of PyTorch's refuses
            from stepring.recording._exceptions import is_asynchronous

            if is_asynchronous(error):
                raise
            return None
    cdef Scalar scalar = numpy_scalar(value)
    return None if scalar == OTHER else float(value) if scalar == FLOATING else to_number(int(value))


cdef dict read_values(Tracer tracer, int64_t step, dict values, double scale, bint validating=False):
    """Those that can be read now. The rest, and earlier ones, are recorded when they are ready.

    `scale` is 0 for the program's own values.
    """
    global plain_tensor
    if tracer._values is None:
        from stepring.recording._values import ValueReader

        tracer._values = ValueReader(tracer)
    if plain_tensor is None:
        plain_tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if step == kNoStep:
        step = tracer.producer.latest_step()
    numbers, lost, waiting = tracer._values.read(
        None if step == kNoStep else step, values, scale, validating)
    tracer.values_waiting = waiting
    for _ in range(lost if is_open(tracer) else 0):
        tracer.producer.count(native.kBadAttributes)
    return numbers


def log_batch(SpanStack stack not None, tuple size, loss=None, double scale=1, /):
    record_batch(stack, Size(0, 0) if size is None else Size(size[0], size[1]), loss, scale)


cdef int record_batch(SpanStack stack, Size size, object loss, double scale) except -1:
    cdef AttributeBuilder builder
    cdef Tracer tracer = stack.tracer
    if tracer is None or not tracer._infers or not is_open(tracer) or not in_batch(stack):
        return 0
    add_attribute(tracer, builder, INFERRED, True, True)
    cdef size_t bare = builder.bytes().size()
    if size.samples and not is_logged(tracer, SAMPLES):
        add_attribute(tracer, builder, SAMPLES, size.samples, True)
    if size.tokens and not is_logged(tracer, TOKENS):
        add_attribute(tracer, builder, TOKENS, size.tokens, True)
    if loss is not None and not is_logged(tracer, LOSS):
        if tracer.values_waiting or (number := to_number(loss)) is None:
            number = read_values(tracer, kNoStep, {LOSS: loss}, scale).get(LOSS)
        if number is not None:
            add_attribute(tracer, builder, LOSS, <double>number * scale, True)
    elif tracer.values_waiting:
        read_values(tracer, kNoStep, None, scale)
    if builder.bytes().size() > bare:
        record_metrics(tracer, kNoStep, builder)
    return 0


cdef inline bint is_logged(Tracer tracer, object key) except -1:
    return (<_Name>known_name(tracer, <PyObject*>key)).logged


cdef PyMethodDef LOG = PyMethodDef(
    b"log", <PyCFunction><void*>log, METH_FASTCALL | METH_KEYWORDS,
    b"log($self, /, step=None, **values)\n--\n\n"
    b"Record numbers for the latest batch. `samples`, `tokens` and `flops` are this rank's work.",
)
