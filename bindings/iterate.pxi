# The iterator behind Recorder.iterate().

cdef int64_t AT_ONCE_NS = 1_000_000


@cython.final
cdef class TimedIterator:
    """Records each wait for an item as a DATA span; the wait that finds the end is `skipped`."""

    cdef Tracer tracer
    cdef object iterator
    cdef int64_t asked_at
    cdef int64_t made_at

    def __cinit__(self, Tracer tracer not None, iterable):
        self.tracer = tracer
        self.asked_at = native.monotonic_ns()
        self.iterator = iter(iterable)
        self.made_at = native.monotonic_ns()

    def __iter__(self):
        return self

    def __next__(self):
        cdef int64_t since_ns = 0
        if self.made_at == 0:
            record(self.tracer, Kind.kStart, native.kData, kNoStep)
        else:
            # A loader starts its workers in iter(). In a `for` loop that is part of the first wait.
            if native.monotonic_ns() - self.made_at < AT_ONCE_NS:
                since_ns = self.asked_at
            self.made_at = 0
            record_slowly(self.tracer, Kind.kStart, Status.kOk, native.kData, kNoStep,
                          string_view(), since_ns, True)
        try:
            item = next(self.iterator)
        except StopIteration:
            record_slowly(self.tracer, Kind.kEnd, Status.kSkipped, native.kData, kNoStep,
                          string_view(), 0, True)
            raise
        except BaseException as error:
            fail(self.tracer, native.kData, error)
            raise
        record(self.tracer, Kind.kEnd, native.kData, kNoStep)
        return item
