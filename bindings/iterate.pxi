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
        # A loader starts its workers in iter(). In a `for` loop that is part of the first wait.
        if self.made_at != 0 and native.monotonic_ns() - self.made_at < AT_ONCE_NS:
            since_ns = self.asked_at
        self.made_at = 0
        return timed_next(self.tracer, self.iterator, since_ns)


cdef object timed_next(Tracer tracer, object iterator, int64_t since_ns):
    if since_ns == 0:
        record(tracer, Kind.kStart, native.kData, kNoStep)
    else:
        record_slowly(tracer, Kind.kStart, Status.kOk, native.kData, kNoStep, string_view(),
                      since_ns, True)
    try:
        item = next(iterator)
    except StopIteration:
        record_slowly(tracer, Kind.kEnd, Status.kSkipped, native.kData, kNoStep, string_view(), 0,
                      True)
        raise
    except BaseException as error:
        fail(tracer, native.kData, error)
        raise
    record(tracer, Kind.kEnd, native.kData, kNoStep)
    return item
