# The bases of adapters/torch/loop's classes: the fields and the steps that every batch uses.

cdef enum:
    # What follows a call is part of the forward pass only if it is too short to matter. A longer
    # time may be a loss, but as well a fetch with no loader, or an environment's step.
    SHORT_NS = 1_000_000
    LONG_NS = 100_000_000  # between two calls, even if it is not the loop's habit
    HABIT = 2  # batches
    NO_STATUS = -1


cdef class PassBase:
    cdef public object iterator
    cdef public int64_t began, items, batches, batch
    cdef public bint feeds, exhausted, in_step


cdef class ModelBase:
    cdef public object trains_in
    cdef public bint trainable


cdef class ModelsBase:
    cdef public dict optimizers, _known

    def of(self, module, /):
        return model_of(self, module)


cdef inline ModelBase model_of(ModelsBase models, object module):
    cdef tuple known = models._known.get(address(module))
    if known is None or known[0]() is not module:
        return models._add(module)
    return known[1]


cdef inline object address(object value):
    """As id(), which is a call and an audit event."""
    return <size_t><PyObject*>value


cdef class UndecidedBase:
    cdef public list acts
    cdef public set earlier
    cdef public object aside
    cdef public PassBase source
    cdef public int64_t item
    cdef public bint in_doubt, first_batch


cdef inline bint holds_any(UndecidedBase undecided) except -1:
    return undecided.aside is not None or len(undecided.acts) > 0


cdef class DoubtsBase:
    cdef public list held
    cdef readonly int64_t updates
    cdef readonly bint trained


cdef class BatchesBase:
    cdef public SpanStack _steps
    cdef public ModelsBase _models
    cdef public DoubtsBase _doubts
    cdef public PassBase source, _loader
    cdef public list stepped, called
    cdef public size_t _sole
    cdef public object repeats
    cdef public int64_t count, last, returned, passes
    cdef public bint fetched, renewed
    cdef readonly bint _in_step
    cdef bint had_input  # a fetch came before the open batch
    cdef bint paused  # it had a long time after a call
    cdef int64_t pauses  # how many batches in a row did

    def begin(self, int64_t since, PassBase source, ModelBase model, /):
        open_batch(self, since, source, model)

    def end(self, int status, /):
        close_batch(self, status)

    def call(self, int64_t start, /):
        add_call(self, start, start)

    def end_forward(self, int64_t now, /):
        end_forward(self, now)


cdef int open_batch(BatchesBase batches, int64_t since, PassBase source,
                    ModelBase model) except -1:
    cdef bint renewed = batches.renewed or (model is not None and model.trains_in is None)
    batches.passes = batches.returned = 0
    batches.stepped, batches.called = [], []
    if batches.repeats:
        batches.repeats.clear()
    batches.had_input = source is not None
    batches.source = source if source is not None and source.in_step else None
    batches.pauses = batches.pauses + 1 if batches.paused else 0
    batches.fetched = batches.paused = batches.renewed = False
    begin_batch(batches._steps, None, None, since, None)
    if renewed or batches.count == 0:
        batches._begin_training(since)
    if source is not None and (source.feeds or not source.is_over()):  # or it is an evaluation's
        batches._loader = source
    if batches._loader is not None:
        batches._loader.batches += 1
        batches._in_step = batches._loader.in_step and batches._loader.batch == batches.count
    batches.count += 1
    return 0


cdef int close_batch(BatchesBase batches, int status) except -1:
    cdef DoubtsBase doubts = batches._doubts
    if not in_batch(batches._steps):
        return 0
    if status == NO_STATUS:
        status = OK if batches.passes else SKIPPED
    if status in (OK, SKIPPED):
        end_forward(batches, 0)
    end_batch(batches._steps, status, batches.last if status in (OK, SKIPPED) else 0)
    doubts.trained = True
    doubts.updates += len(batches.stepped) > 0
    if doubts.held and doubts.updates > 1:
        doubts.settle()
    return 0


cdef int add_call(BatchesBase batches, int64_t start, int64_t since) except -1:
    cdef SpanStack steps = batches._steps
    cdef int64_t gap = start - batches.returned if batches.returned else 0
    batches.paused |= gap > SHORT_NS
    if gap > LONG_NS:
        end(steps, FORWARD, OK, batches.returned, None)
    batches.returned = 0
    if not is_innermost(steps, FORWARD):
        begin_phase(steps, FORWARD, since)
    return 0


cdef inline bint ends_at_returns(BatchesBase batches) noexcept:
    """If long times follow calls, they are not to be seen live as FORWARD."""
    # A device's timer is Python, which must not run at a return.
    return batches.pauses >= HABIT and (
        batches._steps.tracer is None or batches._steps.tracer._timer is None)


cdef int end_forward(BatchesBase batches, int64_t now) except -1:
    cdef bint is_long = now - batches.returned > SHORT_NS
    if batches.returned:
        batches.paused |= is_long
        end(batches._steps, FORWARD, OK, batches.returned if is_long or not now else now, None)
        batches.returned = 0
    return 0


cdef inline bint is_complete(BatchesBase batches) except -1:
    """After a step: whether no other optimizer can be due."""
    if (len(batches._models.optimizers) <= 1 and len(batches.stepped) == 1
            and <size_t>batches.stepped[0] == batches._sole):
        return True
    return batches._have_all_stepped()
