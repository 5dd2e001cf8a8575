# The native base of Recorder, and the one way by which an event reaches the ring.

cdef enum:
    CACHE_SLOTS = 256
    UNRESOLVED = 0xffffffff
    NO_NAME = 0xfffffffe  # a bad name: its events are left out


@cython.final
cdef class _Name:
    """What one string means as an event's name, a span's name and an attribute's key."""

    cdef object text
    cdef NameId event
    cdef Kind event_kind
    cdef NameId key
    cdef bint logged  # by the program, so that no adapter need
    cdef Span span  # handed out again whenever nobody else holds it

    def __cinit__(self):
        self.event = self.key = UNRESOLVED


cdef _Name BLANK_NAME = _Name()
cdef int64_t LONG_WAIT_NS = 10_000_000_000

LOSSES = tuple([native.kLossNames[i].data().decode() for i in range(<int>native.kLossCount)])
cdef tuple STANDARD_SPANS = tuple(
    [native.kBuiltInNames[i].data().decode() for i in range(<int>native.kCheckpointAsync)])


cdef class Tracer:
    cdef native.Producer producer
    cdef bint accepting
    cdef bint before_batches
    cdef bint shut  # for good, so that _on_closed() need not be asked again
    cdef uint32_t warned  # a bit for each Loss
    cdef public object _timer  # told of each start and end of a standard span
    cdef public object _values  # reads what is logged and is no plain number; made on first use
    cdef bint values_waiting
    cdef public bint _infers  # whether adapters log sizes and losses
    cdef int64_t latest_stack_step  # of a SpanStack's batch; any other batch is the program's own
    cdef unsigned long batch_thread  # the one that trains, or 0 before the first batch
    cdef object poll  # see Pauses.poll_with
    cdef int64_t until_poll  # ends of batches, or 0 for never
    cdef dict names
    cdef Py_ssize_t names_counted  # see programs_spans()
    cdef uint32_t standard_names
    cdef PyObject* recent[CACHE_SLOTS]  # borrowed from `names`, and found by a string's address

    def __cinit__(self):
        self.latest_stack_step = kNoStep
        self.forget_names()

    cdef forget_names(self):
        for slot in range(CACHE_SLOTS):
            self.recent[slot] = <PyObject*>BLANK_NAME
        self.names, self.names_counted = {}, -1

    @property
    def step(self):
        """The number of the next batch. Assign to it when resuming."""
        return self.producer.next_step()

    @step.setter
    def step(self, step):
        cdef int64_t number = to_step(self, <PyObject*>step)
        if number != kNoStep:
            self.producer.set_next_step(number)

    def _open(self, *, bytes directory, str key, str stream, size_t ring_bytes, bytes run_path,
              dict about, uint64_t max_journal_bytes, uint32_t rank, bint child, bint wait,
              list helper_arguments, list helper_environment, bint stacks):
        cdef native.SessionOptions options
        options.place.directory = directory
        options.place.key = key.encode()
        options.stream = stream.encode()
        options.ring_bytes = ring_bytes
        options.description.run_path = run_path
        options.description.about = {to_utf8(k): to_utf8(v) for k, v in about.items()}
        options.description.max_journal_bytes = max_journal_bytes
        options.description.rank = rank
        options.description.flags = native.kChild if child else 0
        options.helper.arguments = helper_arguments
        options.helper.environment = helper_environment
        if stacks:
            options.interpreter = native.interpreter_layout()
        self.accepting = False
        self.producer.open(options, wait)

    def _begin(self, int64_t since_ns=0):
        self.accepting = self.before_batches = True
        record_slowly(self, Kind.kInstant, Status.kOk, native.kProcessStart, kNoStep,
                      string_view(), since_ns, False)

    def _finish(self, int status, dict attributes):
        cdef AttributeBuilder builder
        for key, value in attributes.items():
            add_attribute(self, builder, key, value, True)
        if self.producer.session() != NULL:
            self.producer.session().stop_stacks()
        record_slowly(self, Kind.kInstant, <Status>status, native.kProcessEnd, kNoStep,
                      builder.bytes(), 0, False)
        self.accepting = False
        self.producer.deselect()

    def _close(self):
        self.accepting = False
        self.producer.close()
        self.forget_names()

    def _record(self, name, step=None, dict attributes=None, int status=0, int64_t since_ns=0):
        cdef AttributeBuilder builder
        cdef Kind kind = Kind.kInstant
        cdef NameId number = resolve_event(self, name, &kind, builder)
        if attributes is not None:
            for key, value in attributes.items():
                add_attribute(self, builder, key, value, True)
        record_slowly(self, kind, <Status>status, number, to_step(self, <PyObject*>step),
                      builder.bytes(), since_ns, True)

    def _next(self, iterator):
        return timed_next(self, iterator, 0)

    def _step_or_latest(self, step):
        cdef int64_t number = to_step(self, <PyObject*>step)
        if number == kNoStep:
            number = self.producer.latest_step()
        return None if number == kNoStep else number

    def _set_rank(self, uint32_t rank):
        cdef native.Session* session = self.producer.session()
        if session != NULL:
            session.header().rank.store(rank)
            session.header().flags.fetch_and(~(<uint32_t>native.kChild))

    def _request_flush(self):
        if self.producer.session() != NULL:
            self.producer.session().request_flush()

    def _report_journal_error(self):
        if self.producer.session() != NULL:
            self.producer.session().keeper().report_journal_error()

    def _status(self):
        cdef native.Session* session = self.producer.session()
        if session == NULL:
            return None
        return {
            "recorded": dereference(session.writer()).recorded(),
            "journalled": session.header().journalled.load(),
            "exported": session.header().exported.load(),
            "rejected": session.header().rejected.load(),
            "losses": {
                loss: session.header().losses[<int>i].load() for i, loss in enumerate(LOSSES)
            },
            "attended": session.attended(),
            "helper_failures": session.keeper().failures(),
            "journal_error": session.header().journal_error.load(),
            "export_error": session.export_error().decode("utf-8", "replace"),
        }


cdef inline int record(Tracer tracer, Kind kind, NameId name, int64_t step) except -1:
    """Records an event that has no attributes and did not fail."""
    cdef uint64_t word
    if not native.is_selected(tracer.producer) or (
        name == native.kBatch and (tracer.before_batches or is_poll_due(tracer, kind))
    ):
        return record_slowly(tracer, kind, Status.kOk, name, step, string_view(), 0, True)
    word = tracer.producer.stamp(kind, Status.kOk, name, step)
    if tracer.producer.try_write(word):
        return 0
    return write(tracer, word, string_view(), 0, True, NULL)


cdef inline bint is_poll_due(Tracer tracer, Kind kind) noexcept:
    """Counts a batch's end, unless it is the one to poll at."""
    if kind != Kind.kEnd or tracer.until_poll <= 1:
        return kind == Kind.kEnd and tracer.until_poll == 1
    tracer.until_poll -= 1
    return False


cdef int record_slowly(Tracer tracer, Kind kind, Status status, NameId name, int64_t step,
                       string_view attributes, int64_t since_ns, bint may_wait,
                       void* track=NULL) except -1:
    """With a `track`, the event nests with those of that track, and not of its context."""
    if name == <NameId>NO_NAME:
        return 0
    if not is_open(tracer):
        # An END has nothing to end there, so it is no reason to open a forked child's ring.
        if kind != Kind.kEnd and not tracer.shut:
            tracer.shut = tracer._on_closed()
        if not is_open(tracer):
            tracer.producer.stamp(kind, status, name, step)  # the program may rely on `step`
            return 0
    if name == native.kBatch and is_poll_due(tracer, kind):
        batches = 1
        tracer.until_poll = 0
        try:
            batches = tracer.poll()  # before the END, so that what it finds is of this step
        finally:
            record_slowly(tracer, kind, status, name, step, attributes, since_ns, may_wait, track)
            tracer.until_poll = 0 if tracer.poll is None else batches
        return 0
    if name == native.kBatch:
        tracer.batch_thread = PyThread_get_thread_ident()
    if name == native.kBatch and tracer.before_batches:
        tracer.before_batches = False
        tracer._on_first_batch()
    if not select(tracer, track):
        return 0
    cdef uint64_t word = tracer.producer.stamp(kind, status, name, step)
    write(tracer, word, attributes, since_ns, may_wait, track)
    if tracer._timer is not None:
        tracer.producer.forget_thread()  # so the fast path needs no test of its own
        if kind != Kind.kInstant and name < <NameId>native.kCheckpointAsync:
            tracer._timer.on_boundary(STANDARD_SPANS[name], kind == Kind.kStart, <int>status,
                                      since_ns != 0, tracer.producer.latest_step())
    return 0


cdef inline bint is_open(Tracer tracer) noexcept:
    return tracer.accepting and tracer.producer.session() != NULL


cdef bint select(Tracer tracer, void* track) noexcept:
    if track != NULL and is_open(tracer):
        native.select_track(tracer.producer, track)
        return True
    if native.is_selected(tracer.producer):
        return True
    native.ensure_context()  # may collect garbage, and so run any code: hence the order
    if not is_open(tracer):
        return False
    native.select_this_thread(tracer.producer)
    return True


cdef int write(Tracer tracer, uint64_t word, string_view attributes, int64_t since_ns,
               bint may_wait, void* track) except -1:
    cdef Result result = tracer.producer.write(word, attributes, since_ns, may_wait)
    cdef int64_t complain_at = 0
    while result == Result.kMustWait:
        if complain_at == 0:
            complain_at = native.monotonic_ns() + LONG_WAIT_NS
        elif native.monotonic_ns() > complain_at:
            complain_at += LONG_WAIT_NS
            tracer._on_long_wait()
        native.pause_without_gil(100_000)
        try:
            PyErr_CheckSignals()
        except BaseException:  # the program's own handler raised, say for Ctrl-C
            if select(tracer, track):
                tracer.producer.write(word, attributes, since_ns, False)
            raise
        if not select(tracer, track):
            return 0
        result = tracer.producer.write(word, attributes, since_ns, True)
    if result == Result.kLost:
        warn(tracer, native.kDropped, None)
    return 0


cdef int lose(Tracer tracer, Loss loss, object culprit) except -1:
    """Counts something that could not be recorded as given."""
    if not is_open(tracer) and not tracer.shut:
        tracer.shut = tracer._on_closed()
    if is_open(tracer):
        tracer.producer.count(loss)
        warn(tracer, loss, culprit)
    return 0


cdef int warn(Tracer tracer, Loss loss, object culprit) except -1:
    if not tracer.warned & 1u << <int>loss:
        tracer.warned |= 1u << <int>loss
        tracer._on_loss(LOSSES[<int>loss], culprit)
    return 0
