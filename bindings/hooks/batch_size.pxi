# Counts a batch's samples and tokens from its arrays' shapes, which are known without a device.
# Where the shapes leave a doubt, the count is 0.

ctypedef struct Size:
    int64_t samples
    int64_t tokens

cdef enum:
    MOST_ARRAYS = 8  # that are looked at
    UNKNOWN = 0
    ARRAY = 1
    WRAPS_DICT = 2  # as the tokenizers' BatchEncoding does

cdef dict BASES = {
    ("torch", "Tensor"): ARRAY, ("numpy", "ndarray"): ARRAY, ("jax", "Array"): ARRAY,
    ("jaxlib", "ArrayImpl"): ARRAY, ("tensorflow", "EagerTensor"): ARRAY,
    ("collections", "UserDict"): WRAPS_DICT,
}
cdef dict kinds = {}  # by type
cdef dict holds_ids = {}  # by dtype


cdef int kind_of(object value) except -1:
    kind = kinds.get(type(value))
    if kind is None:
        kind = UNKNOWN
        for base in type(value).__mro__:
            kind = kind or BASES.get((str(base.__module__).partition(".")[0], base.__name__), 0)
        if len(kinds) < 256:
            kinds[type(value)] = kind
    return kind


cdef tuple shape_of(object value):
    """Empty for what is no array, or has no fixed shape."""
    if kind_of(value) != ARRAY:
        return ()
    try:
        shape = value.shape
    except RuntimeError:  # a nested tensor
        return ()
    if not isinstance(shape, tuple):
        shape = tuple(shape)
    for length in <tuple>shape:
        if type(length) is not int:
            return ()
    return <tuple>shape


cdef bint is_ids(object array) except -1:
    dtype = array.dtype
    found = holds_ids.get(dtype)
    if found is None:
        found = holds_ids[dtype] = "int64" in str(dtype) or "int32" in str(dtype)
    return found


def size_of_batch(batch, int64_t batch_size=0, /):
    cdef Size size = count_in(batch, batch_size)
    return size.samples, size.tokens


cdef Size count_in(object batch, int64_t batch_size) except *:
    cdef Size size = Size(0, 0)
    cdef tuple shape = (), other
    cdef Py_ssize_t seen = 0
    cdef bint alike = True
    if type(batch) is not list and kind_of(batch) == WRAPS_DICT:
        batch = batch.data
    if isinstance(batch, dict) and (shape := shape_of(dict.get(batch, "input_ids"))):
        size.tokens = 1
        for length in shape:
            size.tokens *= length
        if len(shape) == 1 or (shape[0] == 1 and batch_size != 1 and "position_ids" in batch):
            return size  # samples are packed into one row
    else:
        parts = (dict.values(batch) if isinstance(batch, dict)
                 else batch if isinstance(batch, (list, tuple)) else (batch,))
        for part in parts:
            if isinstance(part, dict) or kind_of(part) == WRAPS_DICT:
                return count_in_first(part, batch_size) if part is next(iter(parts)) else size
            if other := shape_of(part):
                if seen and other[0] != shape[0]:
                    return size
                # Token ids, alone or beside the next tokens'. Beside labels they may be categories.
                alike = alike and len(other) == 2 and (not seen or other == shape) and is_ids(part)
                shape = shape or other
            if (seen := seen + (len(shape) > 0)) == MOST_ARRAYS:
                break
        if not seen or (seen > 2 and type(batch) is list and batch_size == len(batch)):
            return size  # the latter is a list of samples
        size.tokens = shape[0] * shape[1] if alike else 0
    # The last batch may be short. With the sequence first, the loader's size is in second place.
    cdef int64_t rows = shape[0]
    if batch_size in (0, rows) or (rows < batch_size and shape[1:2] != (batch_size,)):
        size.samples = rows
    return size


cdef Size count_in_first(object inputs, int64_t batch_size) except *:
    """Of `(inputs, labels)`. It goes no deeper, as a batch may hold itself."""
    if not isinstance(inputs, dict):
        inputs = inputs.data
    arrays = {key: each for key, each in inputs.items() if kind_of(each) == ARRAY}
    return count_in(arrays, batch_size)
