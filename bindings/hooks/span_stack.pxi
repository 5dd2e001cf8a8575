# The open spans of a step machine. It is native so that a change to the stack and its event are
# one act, which no exception can split.

from types import MethodDescriptorType

cdef dict STANDARD_NUMBERS = {intern(text): number for number, text in enumerate(STANDARD_SPANS)}
cdef NameId TRAINING = STANDARD_NUMBERS["TRAINING"], EPOCH = STANDARD_NUMBERS["EPOCH"]
cdef NameId FORWARD = STANDARD_NUMBERS["FORWARD"], OPTIMIZER = STANDARD_NUMBERS["OPTIMIZER"]
cdef NameId BACKWARD = STANDARD_NUMBERS["BACKWARD"], CHECKPOINT = STANDARD_NUMBERS["CHECKPOINT"]
cdef NameId CHECKPOINT_SYNC = STANDARD_NUMBERS["CHECKPOINT_SYNC"]

cdef extern from "Python.h":
    ctypedef struct PyMethodDescrObject:
        PyMethodDef* d_method

cdef enum:
    OK, FAILED, SKIPPED, ABORTED


cdef class SpanStack:
    cdef Tracer tracer  # None while nothing is recorded
    cdef vector[NameId] open
    cdef void* track  # not NULL if these spans nest apart from the program's
    cdef bint spoiled  # the open batch may have missed its end
    cdef list waiting  # for the next span, or None
    cdef readonly unsigned long thread

    def record_to(self, Tracer tracer, bint apart=False):
        self.tracer, self.track = tracer, <void*>self if apart else NULL
        self.open.clear()
        self.spoiled = False

    @property
    def recording(self):
        return is_recording(self)

    @property
    def next_step(self):
        return 0 if self.tracer is None else self.tracer.producer.next_step()

    @property
    def in_batch(self):
        return in_batch(self)

    @property
    def phase(self):
        return STANDARD_SPANS[self.open.back()] if in_phase(self) else None

    def __contains__(self, name):
        return not self.open.empty() and find(self, number_of(self, name)) >= 0

    def program_records(self, name):
        return self.tracer is not None and name in self.tracer.names

    def before_next_span(self, action):
        self.waiting = [*(self.waiting or ()), action]

    def begin(self, name, int64_t since_ns=0, step=None, dict attributes=None):
        announce(self, name, since_ns)
        if self.tracer is None:
            return False
        cdef NameId number = number_of(self, name)
        if self.spoiled and not FORWARD <= number <= OPTIMIZER:
            end(self, native.kBatch, ABORTED, 0, None)
        return find(self, number) < 0 and push(self, number, step, None, attributes, since_ns)

    def begin_fetch(self, step=None, global_step=None, int64_t since_ns=0):
        begin_fetch(self, step, global_step, since_ns)

    def begin_batch(self, step=None, global_step=None, int64_t since_ns=0, dict attributes=None):
        begin_batch(self, step, global_step, since_ns, attributes)

    def begin_phase(self, name, int64_t since_ns=0):
        return in_batch(self) and begin_phase(self, number_of(self, name), since_ns)

    def end_phase(self, int status=OK):
        return end_phase(self, status)

    def end_batch(self, int status=OK, int64_t at_ns=0):
        end_batch(self, status, at_ns)

    def end(self, name, int status=OK, int64_t at_ns=0, dict attributes=None):
        if not self.open.empty():
            end(self, number_of(self, name), status, at_ns, attributes)

    def end_all(self, int status):
        while not self.open.empty():
            pop(self, status, 0, None)

    def end_unsure(self, int status):
        while not self.open.empty() and self.open.back() not in (TRAINING, EPOCH, native.kBatch):
            pop(self, status, 0, None)
        self.spoiled = in_batch(self)


def with_fast_spans(type cls not None):
    """As with_fast_calls(), for a subclass of SpanStack."""
    if not issubclass(cls, SpanStack):
        raise TypeError("not a SpanStack")
    for name, method in vars(SpanStack).items():
        if type(method) is MethodDescriptorType and name not in vars(cls):
            setattr(cls, name, PyDescr_NewMethod(<PyTypeObject*>cls,
                                                 (<PyMethodDescrObject*>method).d_method))
    return cls


cdef inline int announce(SpanStack stack, object name, int64_t since_ns) except -1:
    if stack.waiting is not None:
        actions, stack.waiting = stack.waiting, None
        for action in actions:
            action(name, since_ns)
    return 0


cdef NameId number_of(SpanStack stack, object name) except? 0:
    """Unlike the program's own calls, this leaves no mark in the tracer's table of names."""
    cdef AttributeBuilder unused
    cdef bint sound
    number = STANDARD_NUMBERS.get(name)
    return resolve(stack.tracer, name, NULL, unused, &sound) if number is None else number


cdef inline Py_ssize_t find(SpanStack stack, NameId name) noexcept:
    cdef Py_ssize_t index = <Py_ssize_t>stack.open.size() - 1
    while index >= 0 and stack.open[index] != name:
        index -= 1
    return index


cdef inline bint is_recording(SpanStack stack) noexcept:
    return stack.tracer is not None and stack.tracer.accepting


cdef inline bint in_batch(SpanStack stack) noexcept:
    return find(stack, native.kBatch) >= 0


cdef inline bint is_innermost(SpanStack stack, NameId name) noexcept:
    return not stack.open.empty() and stack.open.back() == name


cdef inline bint program_records(SpanStack stack, NameId name) except -1:
    return stack.tracer is not None and programs_spans(stack.tracer) & 1u << name != 0


cdef inline bint program_records_batches(SpanStack stack) except -1:
    cdef uint32_t batches = 1u << native.kBatch | 1u << FORWARD | 1u << BACKWARD | 1u << OPTIMIZER
    return stack.tracer is not None and (
        stack.tracer.producer.latest_step() != stack.tracer.latest_stack_step
        or programs_spans(stack.tracer) & batches != 0)


cdef inline uint32_t programs_spans(Tracer tracer) except? 0xffffffff:
    """A bit for each standard span that the program has named. Names are only ever added."""
    if tracer.names_counted != len(tracer.names):
        tracer.names_counted, tracer.standard_names = len(tracer.names), 0
        for text, number in STANDARD_NUMBERS.items():
            tracer.standard_names |= <uint32_t>(text in tracer.names) << <NameId>number
    return tracer.standard_names


cdef int begin_fetch(SpanStack stack, object step, object global_step, int64_t since_ns) except -1:
    announce(stack, "DATA", since_ns)
    end(stack, native.kBatch if stack.spoiled else native.kData, ABORTED, 0, None)
    return push(stack, native.kData, step, global_step, None, since_ns)


cdef int begin_batch(SpanStack stack, object step, object global_step, int64_t since_ns,
                     dict attributes) except -1:
    announce(stack, "BATCH", since_ns)
    end(stack, native.kData, OK, 0, None)
    end(stack, native.kBatch, SKIPPED, 0, None)
    return push(stack, native.kBatch, step, global_step, attributes, since_ns)


cdef inline int end_batch(SpanStack stack, int status, int64_t at_ns) except -1:
    end_phase(stack, status)
    return end(stack, native.kBatch, status, at_ns, None)


cdef bint begin_phase(SpanStack stack, NameId name, int64_t since_ns) except -1:
    if not in_batch(stack):
        return False
    end_phase(stack, OK)
    return push(stack, name, None, None, None, since_ns)


cdef inline bint in_phase(SpanStack stack) noexcept:
    return not stack.open.empty() and FORWARD <= stack.open.back() <= OPTIMIZER


cdef inline bint end_phase(SpanStack stack, int status) except -1:
    if not in_phase(stack):
        return False
    pop(stack, FAILED if status == OK and stack.open.back() == BACKWARD else status, 0, None)
    return True


cdef bint push(SpanStack stack, NameId name, object step, object global_step, dict attributes,
               int64_t since_ns) except -1:
    cdef Tracer tracer = stack.tracer
    if tracer is None:
        return False
    stack.open.push_back(name)
    stack.thread = PyThread_get_thread_ident()
    try:
        write_boundary(stack, Kind.kStart, name, OK, step, global_step, attributes, since_ns)
    finally:
        if name == native.kBatch:
            tracer.latest_stack_step = tracer.producer.latest_step()
    return True


cdef inline int end(SpanStack stack, NameId name, int status, int64_t at_ns,
                    dict attributes) except -1:
    # A signal handler can run inside pop(), and change the stack.
    while find(stack, name) >= 0:
        if stack.open.back() == name:
            return pop(stack, status, at_ns, attributes)
        pop(stack, status or ABORTED, 0, None)
    return 0


cdef int pop(SpanStack stack, int status, int64_t at_ns, dict attributes) except -1:
    cdef NameId name = stack.open.back()
    stack.open.pop_back()
    if name == native.kBatch and stack.spoiled:
        stack.spoiled = False
        status = FAILED if status == FAILED else ABORTED
    name = CHECKPOINT_SYNC if name == CHECKPOINT else name
    return write_boundary(stack, Kind.kEnd, name, status, None, None, attributes, at_ns)


cdef int write_boundary(SpanStack stack, Kind kind, NameId name, int status, object step,
                        object global_step, dict attributes, int64_t since_ns) except -1:
    cdef Tracer tracer = stack.tracer
    cdef int64_t number = to_step(tracer, <PyObject*>step)
    if (global_step is None and attributes is None and status == OK and since_ns == 0
            and stack.track == NULL and name != <NameId>NO_NAME):
        return record(tracer, kind, name, number)
    cdef AttributeBuilder builder
    if global_step is not None and not add_value(builder, native.kGlobalStep, global_step):
        lose(tracer, native.kBadAttributes, ("global_step", global_step))
    if attributes is not None:
        for key, value in attributes.items():
            add_attribute(tracer, builder, key, value, True)
    return record_slowly(tracer, kind, <Status>status, name, number, builder.bytes(), since_ns,
                         True, stack.track)
