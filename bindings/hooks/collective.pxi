# Records collectives as COMM spans, from wrappers of the calls that issue them and wait for them.
# It is native because there can be a thousand a second, each met with cold caches. The wrappers keep
# the rules of the exception barrier, and hold no group, work or tensor.

from sys import _getframe
from weakref import ref

cdef extern from "Python.h":
    object PyInstanceMethod_New(object function)

cdef enum:
    MOST_AWAITED = 1024  # past this, the oldest is taken never to be waited for
    MOST_GROUPS = 4096
    OVERLAY = -1  # as a time: now, but a span that is recorded in hindsight may begin before it


@cython.final
cdef class Group:
    """How the spans of a process group name it. `ranks` gives the world rank of each member."""

    cdef string name
    cdef vector[int64_t] ranks
    cdef bint on_device

    def __cinit__(self, str name not None, ranks, bint on_device):
        self.name, self.ranks, self.on_device = name.encode(), ranks, on_device


@cython.final
cdef class Transfer:
    """An open COMM span. Its address is its track, unless it blocks."""

    cdef Collectives owner
    cdef Tracer tracer  # None once it has ended
    cdef object key, watch  # what a wait finds it by, and a weak reference to its work
    cdef unsigned long thread
    cdef bint blocking

    def end(self, error=None):
        finish(self, OK if error is None else self.owner.status_after(error), 0)

    def __call__(self, watch):
        """Its work was dropped with no wait, so when it was done is not known."""
        finish(self, SKIPPED, 0)


@cython.final
cdef class Collectives:
    cdef readonly Tracer tracer  # None while nothing is recorded
    cdef object describe, absorb, plain, traced, in_mode, storage_of
    cdef dict groups  # a Group or None, by a process group's name or address
    cdef dict awaited  # a Transfer, by the address of its work or of its result's storage
    cdef list strays  # ended by another thread than their own, whose track alone pairs their END
    cdef Py_ssize_t names_seen
    cdef bint program_records
    cdef NameId comm, op, group, peer, size, blocking, enqueued, wait_ns

    def __cinit__(self, describe, absorb, *, tuple plain, tuple traced, in_mode, storage_of):
        self.describe, self.absorb, self.plain, self.traced = describe, absorb, plain, traced
        self.in_mode, self.storage_of = in_mode, storage_of
        self.groups, self.awaited, self.strays = {}, {}, []

    def record_to(self, Tracer tracer):
        self.tracer, self.names_seen = None, -1
        self.groups.clear()
        self.awaited.clear()
        self.strays.clear()
        if tracer is not None:
            self.comm = unmarked(tracer, "COMM")
            self.op, self.group, self.peer, self.size, self.blocking, self.enqueued, self.wait_ns = [
                resolve_key(tracer, key)
                for key in ("op", "group", "peer", "bytes", "blocking", "enqueued", "wait_ns")
            ]
            if self.wait_ns != <NameId>NO_NAME:  # else the program has used up all keys
                self.tracer = tracer

    def forget_groups(self, *_):
        self.groups.clear()

    @property
    def program_gives_layout(self):
        return self.tracer is not None and "RANK_LAYOUT" in self.tracer.names

    def record_layout(self, dict layout not None):
        cdef AttributeBuilder builder
        cdef Tracer tracer = self.tracer
        if tracer is not None:
            for axis, coordinate in layout.items():
                add_attribute(tracer, builder, axis, coordinate, False)
            record_slowly(tracer, Kind.kInstant, Status.kOk, unmarked(tracer, "RANK_LAYOUT"),
                          kNoStep, builder.bytes(), OVERLAY, True)

    def begin(self, str op not None, process_group, bint on_device):
        cdef Group group = self.find(process_group) if self.is_on() else None
        return None if group is None else self.start(op.encode(), group, -1, -1, True, on_device)

    cdef bint is_on(self) except -1:
        if self.tracer is None or not self.tracer.accepting:
            return False
        cdef dict names = self.tracer.names
        if len(names) != self.names_seen:
            self.names_seen = len(names)
            self.program_records = "COMM" in names or "COMM_START" in names
            if "RANK_LAYOUT" in names:
                self.groups.clear()
        return not self.program_records

    cdef Group find(self, process_group):
        key = process_group if type(process_group) is str else <size_t><PyObject*>process_group
        group = self.groups.get(key, self)
        if group is self:
            group = self.describe(process_group)
            if len(self.groups) < MOST_GROUPS:
                self.groups[key] = group
        return group

    cdef Transfer start(self, bytes op, Group group, int64_t peer, int64_t size, bint blocking,
                        bint on_device):
        cdef AttributeBuilder builder
        cdef Tracer tracer = self.tracer
        cdef unsigned long thread = PyThread_get_thread_ident()
        on_device |= group.on_device
        # Training does not wait for another thread, unless that runs a device's backward pass.
        if tracer is None or not (on_device or tracer.batch_thread in (0, thread)):
            return None
        if self.strays:
            strays, self.strays = self.strays[-MOST_AWAITED:], []
            for stray in strays:
                finish(stray, SKIPPED, 0)
        builder.add_text(self.op, string_view(<const char*>op, len(op)))
        builder.add_text(self.group, string_view(group.name.data(), group.name.size()))
        if 0 <= peer < <int64_t>group.ranks.size():
            builder.add_integer(self.peer, group.ranks[peer])
        if size >= 0:
            builder.add_integer(self.size, size)
        if not blocking:
            builder.add_bool(self.blocking, False)
        if on_device:
            builder.add_bool(self.enqueued, True)
        cdef Transfer transfer = Transfer.__new__(Transfer)
        transfer.owner, transfer.tracer = self, tracer
        transfer.thread, transfer.blocking = thread, blocking
        record_slowly(tracer, Kind.kStart, Status.kOk, self.comm, kNoStep, builder.bytes(), OVERLAY, True,
                      NULL if blocking else <void*>transfer)
        return transfer

    cdef int status_after(self, error) except -1:
        return FAILED if self.tracer is None else self.tracer._status_after(error)

    cdef bint is_ours(self, error) except -1:
        try:
            return self.absorb(error)
        except Exception:  # no stack or memory left for it
            return isinstance(error, Exception)


cdef NameId unmarked(Tracer tracer, str name) except? 0:
    """Its number. A name in the tracer's table would say that the program records it."""
    cdef AttributeBuilder unused
    cdef bint sound
    return resolve(tracer, name, NULL, unused, &sound)


cdef int finish(Transfer transfer, int status, int64_t wait_ns) except -1:
    cdef AttributeBuilder builder
    cdef Collectives owner = transfer.owner
    cdef Tracer tracer = transfer.tracer
    if transfer.key is not None:
        owner.awaited.pop(transfer.key, None)
    transfer.key = transfer.watch = None
    if tracer is None or tracer is not owner.tracer or not tracer.accepting:
        return 0
    if transfer.thread != <unsigned long>PyThread_get_thread_ident():
        owner.strays.append(transfer)
        return 0
    transfer.tracer = None
    if not transfer.blocking:
        builder.add_integer(owner.wait_ns, wait_ns)
    return record_slowly(tracer, Kind.kEnd, <Status>status, owner.comm, kNoStep, builder.bytes(), OVERLAY,
                         True, NULL if transfer.blocking else <void*>transfer)


@cython.final
cdef class Collective:
    """`original`, which issues the collective `op` or, with no `op`, waits for one.

    It is a functional collective, unless `as_method()` is used. The numbers are arguments' positions.
    """

    cdef void* vectorcall
    cdef Collectives collectives
    cdef object original
    cdef object blocking_caller  # the code of the function that waits at once
    cdef bytes op, name, doc
    cdef Py_ssize_t group, data, peer
    cdef bint is_method, blocks
    cdef PyMethodDef definition

    def __cinit__(self, Collectives collectives, original, str op=None, *, Py_ssize_t group=0,
                  Py_ssize_t data=-1, Py_ssize_t peer=-1, bint blocks=False, blocking_caller=None):
        self.collectives, self.original = collectives, original
        self.op = None if op is None else op.encode()
        self.group, self.data, self.peer = group, data, peer
        self.blocks, self.blocking_caller = blocks, blocking_caller
        self.vectorcall = <void*>call_wait if op is None else <void*>call_issue

    def as_method(self):
        """Of the very types that pybind11 gives its own.

        With any other, pybind11 would take it for a Python subclass's override, and call it without
        end, and torch.compile would call it with no `self`.
        """
        self.is_method = True
        self.name, self.doc = self.original.__name__.encode(), (self.original.__doc__ or "").encode()
        self.definition = PyMethodDef(self.name, <PyCFunction>self.vectorcall,
                                      METH_FASTCALL | METH_KEYWORDS, self.doc)
        return PyInstanceMethod_New(PyCFunction_NewEx(&self.definition, self, NULL))

    def __call__(self, /, *args, **kwargs):
        return PyVectorcall_Call(self, args, kwargs)

    def __getattr__(self, name):
        return getattr(self.original, name)

    def __hash__(self):
        return hash(self.original)  # an operator's hash is its function's, and it is in many tables


cdef object call_issue(Collective call, PyObject** arguments, size_t count, PyObject* keywords):
    cdef Transfer transfer = None
    try:
        if call.collectives.is_on():
            transfer = before_issue(call, arguments, PyVectorcall_NARGS(count), keywords)
    except BaseException as error:
        if not call.collectives.is_ours(error):
            raise
    if transfer is None:
        return PyObject_Vectorcall(call.original, arguments, count, keywords)
    result = call_or_fail(call, transfer, arguments, count, keywords)
    try:
        after_issue(call, transfer, result)
    except BaseException as error:
        if not call.collectives.is_ours(error):
            raise
    return result


cdef Transfer before_issue(Collective call, PyObject** arguments, Py_ssize_t count,
                           PyObject* keywords):
    cdef Collectives collectives = call.collectives
    cdef int64_t size = -1, peer = -1
    cdef bint on_device = False, blocking = False
    cdef Py_ssize_t given = count + (0 if keywords == NULL else PyTuple_GET_SIZE(<object>keywords))
    if call.group >= count:
        return None
    data = <object>arguments[call.data] if 0 <= call.data < count else None
    tensor = first_of(data)
    if type(tensor) in collectives.plain:
        on_device = not tensor.is_cpu
        if on_device and tensor.is_meta:
            return None
        size = size_of(data)
    elif not call.is_method or isinstance(tensor, collectives.traced):
        return None  # a subclass that really communicates calls the operator again, with plain ones
    if not call.is_method:
        for in_mode in collectives.in_mode:  # as does a mode
            if in_mode():
                return None
    elif call.blocking_caller is not None:
        caller = _getframe().f_back
        blocking = caller is not None and caller.f_code is call.blocking_caller
        if 0 <= call.peer < count and type(<object>arguments[call.peer]) is int:
            peer = <object>arguments[call.peer]
    else:
        blocking = call.blocks or getattr(<object>arguments[given - 1], "asyncOp", True) is False
    cdef Group group = collectives.find(<object>arguments[call.group])
    return None if group is None else collectives.start(call.op, group, peer, size, blocking,
                                                        on_device)


cdef int after_issue(Collective call, Transfer transfer, object result) except -1:
    cdef dict awaited = call.collectives.awaited
    if result is None:  # the back end has done the waiting, or has left it to a device
        return finish(transfer, OK, 0)
    key = key_of(call, result)
    if key is None:
        return finish(transfer, SKIPPED, 0)
    if (earlier := awaited.get(key)) is not None:
        finish(earlier, SKIPPED, 0)
    elif len(awaited) >= MOST_AWAITED:
        finish(next(iter(awaited.values())), SKIPPED, 0)
    if call.is_method:
        transfer.watch = ref(result, transfer)
    transfer.key = key
    awaited[key] = transfer
    return 0


cdef object call_wait(Collective call, PyObject** arguments, size_t count, PyObject* keywords):
    cdef Transfer transfer = None
    try:
        if call.collectives.awaited and PyVectorcall_NARGS(count) > 0:
            transfer = call.collectives.awaited.get(key_of(call, <object>arguments[0]))
    except BaseException as error:
        if not call.collectives.is_ours(error):
            raise
    if transfer is None:
        return PyObject_Vectorcall(call.original, arguments, count, keywords)
    cdef int64_t began_ns = 0 if transfer.blocking else native.monotonic_ns()
    result = call_or_fail(call, transfer, arguments, count, keywords)
    try:
        finish(transfer, OK, 0 if transfer.blocking else native.monotonic_ns() - began_ns)
    except BaseException as error:
        if not call.collectives.is_ours(error):
            raise
    return result


cdef object call_or_fail(Collective call, Transfer transfer, PyObject** arguments, size_t count,
                         PyObject* keywords):
    try:
        return PyObject_Vectorcall(call.original, arguments, count, keywords)
    except BaseException as raised:
        try:
            finish(transfer, call.collectives.status_after(raised) or ABORTED, 0)
        except Exception:  # no stack or memory left for it; the program's own exception must go on
            pass
        raise


cdef object key_of(Collective call, object result):
    """What a wait has in common with its call: the work, or else the result's storage."""
    if call.is_method:
        return <size_t><PyObject*>result
    tensor = first_of(result)
    try:
        if type(tensor) in call.collectives.plain:
            return call.collectives.storage_of(tensor)
    except RuntimeError:  # it has none
        pass
    return None


cdef inline object first_of(object data):
    while type(data) is list and len(<list>data) > 0:
        data = (<list>data)[0]
    return data


cdef int64_t size_of(object data) except -2:
    cdef int64_t total = 0, size
    if type(data) is not list:
        try:
            return data.nbytes
        except (RuntimeError, AttributeError):  # sparse, or a mistake that PyTorch will report
            return -1
    for each in <list>data:
        size = size_of(each)
        if size < 0:
            return -1
        total += size
    return total


cdef Collective SAMPLE = Collective(None, None)
call_as_function(SAMPLE, &SAMPLE.vectorcall)
