# Sees a loop's own calls of modules begin and return, at no cost to the calls inside them.
#
# Any global hook slows every module's call, so ours is out of the table while a call is under way.
# A hook on the module would change how it pickles and which kernels it takes. So the return is seen
# as the release of a token that is left among the locals of PyTorch's frame for the call. No Python
# runs then, since an interrupt there would be swallowed.

cdef object HOOK_KEY = -0x57E9  # in PyTorch's tables of hooks, whose own keys count up from 0


@cython.final
cdef class Outermost:
    cdef object table, pop, hook
    cdef SpanStack ends_phase_of
    cdef uint64_t calls  # a token counts only while this is its own number
    cdef readonly int64_t returned

    def __cinit__(self, table, hook):
        self.table, self.pop, self.hook = table, table.pop, hook

    cpdef watch(self):
        self.table[HOOK_KEY] = self.hook

    cpdef unwatch(self):
        return self.pop(HOOK_KEY, None)

    def enter(self, frame, SpanStack ends_phase_of, /):
        cdef _Token token
        self.calls += 1
        self.returned, self.ends_phase_of = 0, ends_phase_of
        if frame is not None:
            token = _Token.__new__(_Token)
            frame.f_locals["stepring_token"] = token
            token.owner, token.call = self, self.calls
        self.unwatch()

    cpdef see_return(self):
        self.returned = native.monotonic_ns()
        self.watch()
        if self.ends_phase_of is not None:
            end_phase(self.ends_phase_of, OK)

    def leave(self):
        self.calls += 1
        self.ends_phase_of = None
        return self.returned or native.monotonic_ns()


@cython.final
@cython.no_gc
cdef class _Token:
    cdef Outermost owner
    cdef uint64_t call

    def __dealloc__(self):
        if self.owner is not None and self.owner.calls == self.call:
            self.owner.see_return()
