# Records what pauses training unasked. A collection can begin inside any allocation, even one of
# ours, so its callback runs no Python code, allocates no object, never waits and cannot fail.

cdef int64_t LONG_GC_NS = 2_000_000
cdef int64_t SHORT_GC_SUM_NS = 10_000_000
cdef int64_t SHORT_GC_ONE_IN = 50  # short ones that take less of the time than this are left out
cdef object GENERATION = intern("generation")


@cython.final
cdef class Pauses:
    """Its address is the track of its spans, so they never disturb the program's nesting."""

    cdef Tracer tracer  # None while nothing is recorded
    cdef NameId gc, short_gc, generation, count, seconds
    cdef int64_t began_ns, short_since_ns, short_ns, short_count

    def record_to(self, Tracer tracer):
        self.poll_with(None)
        self.tracer = None
        self.began_ns = self.short_ns = self.short_count = 0
        if tracer is not None:
            self.gc, self.short_gc = unmarked(tracer, "GC"), unmarked(tracer, "SHORT_GC")
            self.generation, self.count, self.seconds = [
                resolve_key(tracer, key) for key in ("generation", "count", "seconds")
            ]
            self.tracer = tracer

    def gc_callback(self):
        return PyCFunction_NewEx(&ON_COLLECTION, self, NULL)

    def poll_with(self, poll):
        """`poll` is called as a batch ends, and returns after how many more to call it again."""
        if self.tracer is not None:
            self.tracer.poll, self.tracer.until_poll = poll, poll is not None

    def begin(self, str name not None, dict attributes not None):
        """Says whether it did: not if the program records spans of that name itself."""
        if self.tracer is None or name in self.tracer.names or name + "_START" in self.tracer.names:
            return False
        return self.put(Kind.kStart, name, attributes)

    def end(self, str name not None):
        self.put(Kind.kEnd, name, {})

    def emit(self, str name not None, dict attributes not None):
        self.put(Kind.kInstant, name, attributes)

    cdef bint put(self, Kind kind, str name, dict attributes) except -1:
        cdef AttributeBuilder builder
        cdef Tracer tracer = self.tracer
        if tracer is None or not is_open(tracer):  # a pause is no reason to open a child's ring
            return False
        for key, value in attributes.items():
            add_attribute(tracer, builder, key, value, True)
        record_slowly(tracer, kind, Status.kOk, unmarked(tracer, name), kNoStep, builder.bytes(),
                      OVERLAY, True, <void*>self)
        tracer.producer.count_pause()
        return True


cdef object on_collection(Pauses pauses, PyObject** arguments, Py_ssize_t count):
    cdef int64_t now_ns = native.monotonic_ns(), began_ns = pauses.began_ns
    pauses.began_ns = 0
    if count != 2 or not PyUnicode_CheckExact(arguments[0]) or type(<object>arguments[1]) is not dict:
        return
    if PyUnicode_GET_LENGTH(<object>arguments[0]) == len("start"):
        pauses.began_ns = now_ns
        return
    if began_ns == 0 or pauses.tracer is None or not is_open(pauses.tracer):
        return
    if now_ns - began_ns >= LONG_GC_NS and record_collection(pauses, <dict>arguments[1], began_ns, now_ns):
        return
    if pauses.short_count == 0:
        pauses.short_since_ns = began_ns
    pauses.short_count += 1
    pauses.short_ns += now_ns - began_ns
    if pauses.short_ns >= SHORT_GC_SUM_NS:
        record_short_collections(pauses, now_ns)


cdef bint record_collection(Pauses pauses, dict info, int64_t began_ns, int64_t now_ns) noexcept:
    cdef AttributeBuilder builder
    if "GC" in pauses.tracer.names or "GC_START" in pauses.tracer.names:
        return True
    generation = info.get(GENERATION)
    builder.add_integer(pauses.generation, native.small_step(<PyObject*>generation))
    if not write_at(pauses, Kind.kStart, pauses.gc, builder.bytes(), began_ns):
        return False
    write_at(pauses, Kind.kEnd, pauses.gc, string_view(), now_ns)  # a START leaves room for it
    return True


cdef void record_short_collections(Pauses pauses, int64_t now_ns) noexcept:
    cdef AttributeBuilder builder
    builder.add_integer(pauses.count, pauses.short_count)
    builder.add_float(pauses.seconds, pauses.short_ns * 1e-9)
    if (pauses.tracer.before_batches
            or pauses.short_ns * SHORT_GC_ONE_IN < now_ns - pauses.short_since_ns
            or write_at(pauses, Kind.kInstant, pauses.short_gc, builder.bytes(), now_ns)):
        pauses.short_ns = pauses.short_count = 0


cdef bint write_at(Pauses pauses, Kind kind, NameId name, string_view attributes,
                   int64_t time_ns) noexcept:
    """False if it would have to wait for room. A drop is counted, and is for others to warn of."""
    cdef native.Producer* producer = &pauses.tracer.producer
    native.select_track(dereference(producer), <void*>pauses)
    cdef uint64_t word = producer.stamp(kind, Status.kOk, name, kNoStep)
    cdef Result result = producer.write(word, attributes, -time_ns, kind != Kind.kEnd)
    if result == Result.kDone:
        producer.count_pause()
    return result != Result.kMustWait


cdef PyMethodDef ON_COLLECTION = PyMethodDef(
    b"record_collection", <PyCFunction><void*>on_collection, METH_FASTCALL, NULL)
