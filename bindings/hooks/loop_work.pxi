# Finds the size and the loss of a plain loop's batch, and logs them at its backward pass.

cdef enum:
    MOST_AHEAD = 2  # batches that are fetched and not yet trained on, as when a loader looks ahead

cdef Size NO_SIZE = Size(0, 0)


@cython.final
cdef class Sizes:
    cdef Size waiting[MOST_AHEAD + 1]
    cdef int count
    cdef int64_t rows

    def __cinit__(self, int64_t rows, /):
        self.rows = rows

    def __len__(self):
        return self.count


cdef class WorkBase:
    cdef public dict _queues
    cdef public object _given
    cdef public bint needs_calls
    cdef void* module  # the first that was called with gradients
    cdef Size arguments
    cdef int64_t batch  # the number of the latest to learn, or 0
    cdef bint in_turns  # several optimizers have a loss each, as in a GAN

    def forget(self):
        self._queues, self._given, self.needs_calls = {}, None, True
        self.module, self.arguments, self.batch, self.in_turns = NULL, NO_SIZE, 0, False

    def learn(self, BatchesBase batches not None, /):
        log_work(self, batches, 1, None)


cdef int size_item(WorkBase work, PassBase source, object iterator, object item) except -1:
    cdef Sizes queue = work._queues.get(source)
    if queue is None:
        queue = work._add_queue(source, iterator)
    cdef Size size = count_in(item, queue.rows)
    if queue.count <= MOST_AHEAD:
        queue.waiting[queue.count] = size
        queue.count += 1
    return 0


cdef int size_call(WorkBase work, object module, object inputs) except -1:
    """With gradients on. A model that is called twice may see one batch twice, or two."""
    if work.module == NULL:
        work.module = <void*>module
        work.arguments = count_in(inputs, 0)
        if work.arguments.samples and work._may_be_sequence_first(module):
            work.arguments.samples = 0
    elif work.module == <void*>module:
        work.arguments = NO_SIZE
    return 0


cdef int log_work(WorkBase work, BatchesBase batches, Py_ssize_t optimizers, object loss) except -1:
    cdef Size size = work.arguments
    cdef bint first = batches.count != work.batch
    given, work._given = work._given, None
    work.module, work.arguments = NULL, NO_SIZE
    if optimizers > 1:
        work.in_turns |= not first
        if work.in_turns or work.batch == 0:  # the first batch has yet to show which it is
            loss = None
    work.batch = batches.count
    if first and work._queues:
        size = take_size(work, size)
    elif not (work.needs_calls and (first or optimizers <= 1)):
        size = NO_SIZE
    return record_batch(batches._steps, size, loss if given is None or loss is None else given, 1)


cdef Size take_size(WorkBase work, Size of_arguments) except *:
    cdef Sizes queue
    cdef Size size
    if len(work._queues) > 1:
        work._choose_queue()
    for queue in work._queues.values():
        if 0 < queue.count <= MOST_AHEAD:
            work.needs_calls = False
            size, queue.waiting[0] = queue.waiting[0], queue.waiting[1]
            queue.count -= 1
            return size
        queue.count = 0
    return of_arguments if work.needs_calls else NO_SIZE
