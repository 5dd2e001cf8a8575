# Sees a loop's own calls of modules begin and return, at no cost to the calls inside them.
#
# Any global hook slows every module's call, so ours is out of the table while a call is under way.
# A hook on the module would change how it pickles and which kernels it takes. So the return is seen
# as the release of a token that is left in PyTorch's frame for the call. No Python runs then, since
# an interrupt there would be swallowed.

cdef object HOOK_KEY = -0x57E9  # in PyTorch's tables of hooks, whose own keys count up from 0


@cython.final
cdef class Outermost:
    cdef object table, hook
    cdef bint in_table
    cdef readonly bint lapsed
    cdef SpanStack ends_phase_of
    cdef uint64_t calls  # a token counts only while this is its own number
    cdef readonly int64_t returned
    cdef _Token step  # held by the frame of an optimizer's step too, for as long as that lives
    cdef void* step_frame  # to hold it would keep the optimizer of a step that ran out of memory

    def __cinit__(self, table, hook):
        self.table, self.hook = table, hook

    cpdef watch(self):
        if not self.in_table:
            self.table[HOOK_KEY] = self.hook
        self.in_table, self.lapsed = True, False

    cpdef bint unwatch(self) except -1:
        cdef bint watched = self.in_table and not self.lapsed
        if self.in_table:
            self.in_table = self.lapsed = False
            try:
                del self.table[HOOK_KEY]
            except KeyError:  # the program has cleared the table
                pass
        return watched

    cdef void lapse(self) noexcept:
        """As unwatch(), where a call is unlikely: the table is slow, so it is left to that call."""
        self.lapsed = self.in_table

    cdef int enter(self, frame, SpanStack ends_phase_of) except -1:
        """A call begins. It returns when `frame` is released or, with none, at `see_return`."""
        cdef _Token token
        self.calls += 1
        self.returned, self.ends_phase_of = 0, ends_phase_of
        if frame is not None:
            token = leave_token(frame)
            token.owner, token.call, self.in_table = self, self.calls, True
        return self.unwatch()

    cpdef see_return(self):
        self.returned = native.monotonic_ns()
        self.watch()
        if self.ends_phase_of is not None:
            end_phase(self.ends_phase_of, OK)

    cpdef int64_t leave(self) noexcept:
        self.calls += 1
        self.ends_phase_of = None
        return self.returned or native.monotonic_ns()

    cdef int mark_step(self, frame) except -1:
        self.step, self.step_frame = leave_token(frame), <void*>frame
        return 0

    cpdef bint is_step(self, frame) noexcept:
        return <void*>frame == self.step_frame and Py_REFCNT(<PyObject*>self.step) > 1


@cython.final
@cython.no_gc
@cython.freelist(4)
cdef class _Token:
    cdef Outermost owner
    cdef uint64_t call

    def __call__(self, *event):
        """As a trace function, under sys.settrace()."""

    def __dealloc__(self):
        if self.owner is not None and self.owner.calls == self.call:
            self.owner.see_return()


cdef _Token leave_token(object frame):
    """In the frame's place for a trace function, if that is free: `f_locals` is slow to make."""
    cdef _Token token = _Token.__new__(_Token)
    if (trace := frame.f_trace) is None or type(trace) is _Token:
        frame.f_trace = token
    else:
        frame.f_locals["stepring_token"] = token
    return token
