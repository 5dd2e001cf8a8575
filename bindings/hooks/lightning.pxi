# The base of adapters/lightning's LightningFit: the hooks that every batch calls.

cdef extern from "Python.h":
    PyObject* PyErr_GetHandledException()


@cython.always_allow_keywords(False)  # so that `Hook` sees which take no arguments
cdef class LightningBase:
    cdef public SpanStack steps
    cdef public Flag _starting_loader
    cdef public object _trainer, _module, _batches, _rows
    cdef public int64_t _loader_start_ns
    cdef public bint _timing_input, _prefetched
    cdef object global_step  # from a fetch to its batch: it is slow to read
    cdef object handling  # the exception that was being handled when a fetch began
    cdef int64_t manual_since  # in a manual training_step, when the last phase ended

    def _before_fetch(self):
        cdef int64_t since_ns = 0
        if not self._timing_input or self._starting_loader.calls:
            return
        self.handling, global_step = handled_exception(), self._trainer.global_step
        if not in_batch(self.steps):
            self.global_step = global_step
        if self._loader_start_ns:
            since_ns, self._loader_start_ns = native.monotonic_ns() - self._loader_start_ns, 0
        begin_fetch(self.steps, self._batches.processed, global_step, since_ns)

    def _after_fetch(self):
        """Lightning calls this in a `finally`, so a loader's exception is the one in flight."""
        error = handled_exception()
        # A loader of unknown length is read one ahead, so a batch follows even its last wait.
        if error is self.handling or (self._prefetched and isinstance(error, StopIteration)):
            end(self.steps, native.kData, OK, 0, None)
        elif find(self.steps, native.kData) >= 0:
            self.steps.end_fetch(error)

    def begin_batch(self):
        if self._trainer is None:
            return
        global_step, self.global_step, self.manual_since = self.global_step, None, 0
        if global_step is None:
            global_step = self._trainer.global_step
        begin_batch(self.steps, self._batches.processed, global_step, 0, None)

    def end_batch(self, trainer, outputs, batch, /):
        """Lightning has divided the loss by the batches that it accumulates."""
        cdef Size size = NO_SIZE if self._rows is None else count_in(batch, self._rows)
        loss = outputs.get(LOSS) if isinstance(outputs, dict) else outputs
        record_batch(self.steps, size, loss, trainer.accumulate_grad_batches)
        end_batch(self.steps, OK, 0)

    def begin_backward(self):
        if self.manual_since and not in_phase(self.steps):
            # In hindsight: only now is it known to be a forward pass, and an open one would cut
            # across any span that the program has around its `manual_backward`.
            begin_phase(self.steps, FORWARD, self.manual_since)
        begin_phase(self.steps, BACKWARD, 0)

    def end_backward(self):
        end(self.steps, BACKWARD, OK, 0, None)
        if self.manual_since:
            self.manual_since = native.monotonic_ns()

    def begin_step(self):
        begin_phase(self.steps, OPTIMIZER, 0)

    def _training_step(self):
        """L-BFGS runs it again from inside the optimizer."""
        if self._module is None or self._module.automatic_optimization:
            begin_phase(self.steps, FORWARD, 0)
        else:
            self.manual_since = native.monotonic_ns()
        return end_of_phase(self, True)

    def _optimizer_step(self):
        """This call holds the forward and backward passes too, so only its end is of use."""
        return end_of_phase(self, False)


@cython.final
@cython.no_gc
cdef class _EndOfPhase(Sequel):
    cdef LightningBase fit
    cdef bint is_training_step

    cdef int conclude(self, object result, object error) except -1:
        cdef bint ended = error is None and end_phase(self.fit.steps, OK)
        if self.is_training_step:
            self.fit.manual_since = 0
        elif ended and self.fit.manual_since:
            self.fit.manual_since = native.monotonic_ns()
        return 0


cdef inline Sequel end_of_phase(LightningBase fit, bint is_training_step):
    cdef _EndOfPhase sequel = _EndOfPhase.__new__(_EndOfPhase)
    sequel.fit, sequel.is_training_step = fit, is_training_step
    return sequel


cdef inline object handled_exception():
    """As sys.exception()."""
    cdef PyObject* owned = PyErr_GetHandledException()
    if owned == NULL:
        return None
    error = <object>owned
    Py_DECREF(error)
    return error
