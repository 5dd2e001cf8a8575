# The hooks that every batch of a plain PyTorch loop calls. What is like the batches before it is
# recorded here, as it happens. All else is a call of the subclass in adapters/torch/loop.

cdef enum:
    MOST_STRAYS = 64


cdef class LoopBase:
    cdef public SpanStack _steps
    cdef public ModelsBase _models
    cdef public BatchesBase _batches
    cdef public UndecidedBase _undecided
    cdef public WorkBase work
    cdef public Outermost _calls
    cdef public Flag resting, _busy
    cdef public object _autograd, _has_grad, _call
    cdef public dict _passes
    cdef public unsigned long _thread
    cdef public int64_t _fetched_at
    cdef public bint _retired, _shared, _in_forward, _stepping
    cdef int strays  # calls in a forward pass since the last that had gradients

    def fetch(self, iterator, /):
        if self.resting.calls or not is_followed(self):
            return None
        if self._stepping:  # the step raised, or its closure reads a loader
            self._leave_step_that_raised()
        if self._busy.calls or self._retired or self._stepping:
            return None
        cdef _Fetch fetch = _Fetch.__new__(_Fetch)
        cdef PassBase source = self._passes.get(address(iterator))
        if source is None or source.iterator() is not iterator:
            source = self._add_pass(iterator)
        see_return(self)
        self._calls.lapse()  # a data set's transforms may be modules
        fetch.grad = self._has_grad()
        fetch.live = source.feeds and fetch.grad
        if fetch.live and holds_any(self._undecided):
            fetch.live = self._undecided.make_way_for_input()
        if in_batch(self._steps):
            fetch.live = self._fetch_in_batch(source, fetch.grad, fetch.live)
        if not fetch.live:
            fetch.start = source.began or native.monotonic_ns()
        elif not program_records(self._steps, native.kData):
            begin_fetch(self._steps, None, None, 0)
        fetch.flag, fetch.loop, fetch.source, fetch.iterator = self._busy, self, source, iterator
        fetch.steps, fetch.undecided = self._steps, self._undecided
        return fetch

    def forward(self, module, args=None, /):
        if self._calls.lapsed:
            self._calls.unwatch()
        elif self._busy.calls or self.resting.calls or not is_followed(self):
            pass
        elif self._stepping:
            self._see_call_in_step(module, inputs_of(args, current_frame()))
        else:
            begin_call(self, module, args, current_frame())

    @property
    def backward(self):
        return PyCFunction_NewEx(&BEGIN_BACKWARD, self, NULL)

    def begin_step(self, optimizer, args, kwargs, /):
        cdef bint first = self._undecided.first_batch
        if begin_learning(self, OPTIMIZER, None):
            self._calls.mark_step(current_frame())
            self._stepping = True
            if first:  # no backward pass came before it, so it may have a closure
                self._calls.watch()

    def end_step(self, optimizer, args, kwargs, /):
        if not self._stepping:  # a hook of the backward pass steps it, on any thread
            if is_innermost(self._steps, BACKWARD) and not self._shared:
                self._batches.stepped.append(address(optimizer))
        elif is_followed(self):
            self._batches.stepped.append(address(optimizer))
            if self._calls.is_step(current_frame()):  # else one optimizer is inside another
                leave_step(self, OK)
                if is_complete(self._batches):
                    leave_batch(self, NO_STATUS)

    def _begin_call(self, module, inputs, /):
        begin_call(self, module, inputs, None)

    def _see_return(self):
        see_return(self)

    def _join_batch(self, Py_ssize_t head, ModelBase model, int64_t since, /):
        return join_batch(self, head, model, since, None, None)

    def _end_batch(self, int status=NO_STATUS, /):
        leave_batch(self, status)


cdef inline bint is_followed(LoopBase loop) noexcept:
    return PyThread_get_thread_ident() == loop._thread


cdef inline bint is_ours(LoopBase loop) except -1:
    """Whether batches are ours to record."""
    if loop._retired or not (is_recording(loop._steps) or loop._connect()):
        return False
    if program_records_batches(loop._steps):
        loop._retire()
    return not loop._retired


# The wait for input.

@cython.final
@cython.no_gc
cdef class _Fetch(Sequel):
    cdef LoopBase loop
    cdef SpanStack steps
    cdef UndecidedBase undecided
    cdef PassBase source
    cdef object iterator
    cdef int64_t start
    cdef bint grad, live

    cdef int conclude(self, object item, object error) except -1:
        loop, source = self.loop, self.source
        if error is None:
            end(self.steps, native.kData, OK, 0, None)
            size_item(loop.work, source, self.iterator, item)
            self.undecided.source = source
            self.undecided.item += 1
            source.in_step, source.batch = source.batch != loop._batches.count, loop._batches.count
            source.items += 1
        else:
            source.exhausted = True
            if find(self.steps, native.kData) >= 0:
                self.steps.end_fetch(error)
        source.began, loop._fetched_at = 0, native.monotonic_ns()
        if not self.live:
            self.undecided.add_fetch(self.start, loop._fetched_at, source, error is None, self.grad)
        if loop._models.optimizers or self.steps.recorder is not None:
            loop._calls.watch()
        return 0


# Forward passes.

cdef object inputs_of(object args, object frame):
    """A pre-hook is not given the keywords, and to read them is slow."""
    return args if frame is None or args else frame.f_locals.get("kwargs")


cdef int begin_call(LoopBase loop, object module, object args, object frame) except -1:
    see_return(loop)
    cdef BatchesBase batches = loop._batches
    cdef ModelBase model = model_of(loop._models, module)
    cdef bint grad = loop._has_grad()
    if grad and loop.work.needs_calls:
        size_call(loop.work, module, inputs_of(args, frame) if loop.work.module == NULL else None)
    grad = (grad or loop._autograd.will_recompute()) and (model is None or model.trainable)
    cdef int64_t now = native.monotonic_ns()
    if loop._in_forward:
        loop.strays = 0 if grad and module.training else loop.strays + (model is not None)
        if loop.strays > MOST_STRAYS and not batches.passes:  # its backward pass was left out
            leave_batch(loop, NO_STATUS)
    elif (grad and model is not None and model.trains_in is module.training
          and is_as_usual(loop, model)):
        join_batch(loop, len(loop._undecided.acts), model, 0, args, frame)
    if not loop._in_forward:
        loop._call = loop._hold_call(now, module, model, grad, inputs_of(args, frame))
        return loop._calls.enter(frame, None)
    if grad and model is not None:
        if model in batches.called:
            batches.add_repeat(now, loop._autograd.next_node())
        else:
            batches.called.append(model)
            if model.trains_in is None:
                model.trains_in = module.training
    add_call(batches, now, 0)
    loop._call = batches
    return loop._calls.enter(frame, loop._steps if ends_at_returns(batches) else None)


cdef inline bint is_as_usual(LoopBase loop, ModelBase model) except -1:
    """Whether a call like training's comes where one did: after a fetch, if there was one."""
    if loop._undecided.in_doubt:
        return False
    if loop._undecided.source is not None or not loop._batches.had_input:
        return True
    # After its step a batch may be open only because an idle optimizer has yet to take one.
    return in_batch(loop._steps) and (
        not loop._batches.stepped or loop._batches.awaits_optimizer(model))


cdef bint join_batch(LoopBase loop, Py_ssize_t head, ModelBase model, int64_t since, object args,
                     object frame) except -1:
    cdef UndecidedBase undecided = loop._undecided
    if not is_ours(loop):
        loop._forget_calls()
        return False
    if holds_any(undecided) or undecided.earlier or in_batch(loop._steps):
        loop._take_acts(head, model, inputs_of(args, frame))
    if not in_batch(loop._steps):
        open_batch(loop._batches, since, undecided.source, model)
        undecided.source = None
    loop._in_forward, loop.strays = True, 0
    return True


cdef inline int see_return(LoopBase loop) except -1:
    if loop._call is None:
        return 0
    call, loop._call = loop._call, None
    cdef int64_t returned = loop._calls.leave()
    if call is loop._batches:
        loop._batches.returned = loop._batches.last = returned
    else:
        call.end = returned
    return 0


# Backward passes and steps.

cdef bint begin_learning(LoopBase loop, NameId phase, object outputs) except -1:
    """A backward pass or an optimizer's step shows that this is a training batch."""
    if loop._stepping:
        loop._leave_step_that_raised()
    if loop.resting.calls or loop._retired or loop._busy.calls or loop._stepping:
        return False
    if not is_followed(loop) and not loop._follows_this_thread():
        return False
    see_return(loop)
    cdef SpanStack steps = loop._steps
    cdef BatchesBase batches = loop._batches
    cdef bint as_usual = loop._in_forward or (
        phase == OPTIMIZER and in_batch(steps) and not holds_any(loop._undecided))
    if not as_usual and not loop._learn_in_hindsight(STANDARD_SPANS[phase], outputs):
        return False
    if not batches.passes and not is_ours(loop):
        return False
    if batches.repeats:
        batches.leave_out_unused(loop._autograd, outputs)
    if batches.returned:
        end_forward(batches, native.monotonic_ns())
    loop._in_forward = loop._undecided.first_batch = False
    batches.passes += 1
    if phase == BACKWARD:  # a compiled block that is recomputed must find the table as it first did
        loop._calls.unwatch()
    loop._calls.lapse()
    return begin_phase(steps, phase, 0) or steps.begin(STANDARD_SPANS[phase])


cdef object begin_backward(LoopBase loop, PyObject** arguments, Py_ssize_t count,
                           PyObject* keywords):
    """Cython's own wrapper would build a dict of the keywords."""
    outputs = <object>arguments[0] if count else None
    if not count and keywords != NULL and "tensors" in <tuple>keywords:
        outputs = <object>arguments[<Py_ssize_t>(<tuple>keywords).index("tensors")]
    if not begin_learning(loop, BACKWARD, outputs):
        return None
    cdef _Backward backward = _Backward.__new__(_Backward)
    backward.flag, backward.loop, backward.batches = loop._busy, loop, loop._batches
    backward.steps_before = len(loop._batches.stepped)
    loss = outputs if count == 1 or (count and arguments[1] == <PyObject*>None) else None
    log_work(loop.work, loop._batches, len(loop._models.optimizers), loss)
    return backward


cdef PyMethodDef BEGIN_BACKWARD = PyMethodDef(
    b"backward", <PyCFunction><void*>begin_backward, METH_FASTCALL | METH_KEYWORDS, NULL)


@cython.final
@cython.no_gc
cdef class _Backward(Sequel):
    cdef LoopBase loop
    cdef BatchesBase batches
    cdef Py_ssize_t steps_before

    cdef int conclude(self, object result, object error) except -1:
        loop = self.loop
        if error is None:
            end(loop._steps, BACKWARD, OK, 0, None)
        self.batches.last = native.monotonic_ns()
        if error is not None:
            leave_batch(loop, loop._steps.status_after(error))
        elif len(self.batches.stepped) > self.steps_before and is_complete(self.batches):
            leave_batch(loop, NO_STATUS)
        loop._calls.watch()
        return 0


cdef int leave_step(LoopBase loop, int status) except -1:
    loop._stepping = False
    end_phase(loop._steps, status)
    loop._batches.last = native.monotonic_ns()
    loop._calls.watch()
    return 0


cdef int leave_batch(LoopBase loop, int status) except -1:
    if loop._stepping:
        leave_step(loop, ABORTED if status in (NO_STATUS, OK) else status)
    loop._in_forward = False
    return close_batch(loop._batches, status)
