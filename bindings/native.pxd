# The C++ that writer.pyx calls.

from cpython.object cimport PyObject
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libcpp cimport bool as cbool
from libcpp.atomic cimport atomic
from libcpp.map cimport map
from libcpp.memory cimport shared_ptr
from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

cdef extern from "writer_glue.h" namespace "stepring::bindings":
    void raise_python_error()

cdef extern from "writer_glue.h" namespace "stepring":
    ctypedef uint32_t NameId

    enum class Kind:
        kInstant
        kStart
        kEnd

    enum class Status:
        kOk
        kFailed
        kSkipped

    enum Loss:
        kDropped
        kBadNames
        kBadSteps
        kBadAttributes
        kExcessNames
        kLossCount

    enum:
        kChild

    const int64_t kNoStep
    const int64_t kMaxStep
    const size_t kMaxNameBytes
    const size_t kMaxTextBytes
    string_view kLossNames[]
    string_view kBuiltInNames[]

    cppclass SplitName:
        string_view base
        Kind kind

    cppclass AttributeBuilder:
        string_view bytes()
        bint add_bool(NameId key, bint value)
        bint add_integer(NameId key, int64_t value)
        bint add_float(NameId key, double value)
        bint add_text(NameId key, string_view text)

    bint is_reserved_key(string_view key)
    SplitName split_event_name(string_view text)
    string_view cut_utf8(string_view text, size_t limit)
    int64_t monotonic_ns()
    bint cycle_counter_is_trusted "stepring::ring::cycle_counter_is_trusted"()

cdef extern from "writer_glue.h" namespace "stepring::name":
    enum:
        kOverflow
        kBatch
        kData
        kCheckpointAsync
        kProcessStart
        kProcessEnd
        kProcessLost
        kExceptionNumber
        kTrueName
        kSeen
        kGlobalStep
        kBuiltInCount

cdef extern from "writer_glue.h" namespace "stepring::stacks":
    cppclass Layout:
        pass

    ctypedef struct Thread:
        size_t state
        uint64_t id

cdef extern from "writer_glue.h" namespace "stepring::ring":
    cppclass Header:
        atomic[uint32_t] rank
        atomic[uint32_t] flags
        atomic[uint64_t] losses[1]
        atomic[uint64_t] journalled
        atomic[uint64_t] exported
        atomic[uint64_t] rejected
        atomic[int32_t] journal_error

    cppclass Place:
        string directory
        string key

    cppclass Description:
        string run_path
        map[string, string] about
        uint64_t max_journal_bytes
        uint32_t rank
        uint32_t flags

    cppclass HelperCommand:
        vector[string] arguments
        vector[string] environment

    cppclass SessionOptions:
        Place place
        string stream
        size_t ring_bytes
        Description description
        HelperCommand helper
        optional[Layout] interpreter

    cppclass Writer:
        uint64_t recorded()

    cppclass Keeper:
        int failures()
        void report_journal_error() except +raise_python_error

    cppclass Session:
        shared_ptr[Writer] writer()
        Header& header()
        Keeper& keeper()
        void stop_stacks()
        bint attended()
        void request_flush()
        string export_error() except +raise_python_error

    enum class Result "stepring::ring::Producer::Result":
        kDone
        kLost
        kMustWait

    cppclass Producer:
        void open(const SessionOptions& options, bint wait) except +raise_python_error
        void close()
        Session* session()
        optional[NameId] intern(string_view text, bint is_key) except +raise_python_error
        void count(Loss loss)
        int64_t next_step()
        int64_t latest_step()
        bint is_validating()
        void set_next_step(int64_t step)
        void forget_thread()
        void count_pause()
        void deselect()
        uint64_t stamp(Kind kind, Status status, NameId name, int64_t step)
        bint try_write(uint64_t word)
        Result write(uint64_t word, string_view attributes, int64_t since_ns, bint may_wait)

cdef extern from "writer_glue.h" namespace "stepring::bindings":
    bint is_selected(const Producer& producer)
    void select_this_thread(Producer& producer)
    void select_track(Producer& producer, const void* track)
    void ensure_context()
    optional[Layout] interpreter_layout()
    Thread this_thread()
    string stack_trouble() except +raise_python_error
    map[string, size_t] count_stacks(Thread thread, size_t count) except +raise_python_error
    int64_t small_step(PyObject* step)
    void pause_without_gil(int64_t duration_ns)
    void sweep_without_gil(string directory, string key, int64_t ns) except +raise_python_error
