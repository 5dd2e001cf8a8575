# cython: language_level=3, binding=False, auto_pickle=False, boundscheck=False, wraparound=False
# cython: cdivision=True, optimize.unpack_method_calls=False
"""The per-event calls."""

import sys

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyCFunction, PyObject, PyObject_Call, PyTypeObject
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_GET_SIZE
from cpython.unicode cimport PyUnicode_GET_LENGTH, PyUnicode_Substring
from cython.operator cimport dereference
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.optional cimport optional
from libcpp.string cimport string
from libcpp.string_view cimport string_view
from libcpp.vector cimport vector

cimport native
from native cimport AttributeBuilder, Kind, Loss, NameId, Result, Status, kNoStep

cdef extern from "Python.h":
    ctypedef struct PyMethodDef:
        const char* ml_name
        PyCFunction ml_meth
        int ml_flags
        const char* ml_doc

    enum:
        METH_FASTCALL
        METH_KEYWORDS

    object PyDescr_NewMethod(PyTypeObject* type, PyMethodDef* method)
    object PyCFunction_NewEx(PyMethodDef* method, object self, PyObject* module)
    const char* PyUnicode_AsUTF8AndSize(object text, Py_ssize_t* size) except NULL
    Py_ssize_t Py_REFCNT(PyObject* object)
    bint PyUnicode_CheckExact(PyObject* object)
    void* PyEval_GetFrame()

include "tracer.pxi"
include "convert.pxi"
include "calls.pxi"
include "iterate.pxi"
include "hooks/span_stack.pxi"
include "hooks/batch_size.pxi"
include "log.pxi"
include "hooks/hook.pxi"
include "hooks/outermost.pxi"
include "hooks/loop_batches.pxi"
include "hooks/loop_work.pxi"
include "hooks/loop.pxi"
include "hooks/lightning.pxi"
include "hooks/collective.pxi"
include "hooks/pauses.pxi"
include "hooks/exit_code.pxi"


def sweep(bytes directory, str keep, double timeout):
    native.sweep_without_gil(directory, keep.encode(), <int64_t>(timeout * 1e9))


def uses_cycle_counter():
    return native.cycle_counter_is_trusted()


def stack_trouble():
    return native.stack_trouble().decode() or None


def this_thread():
    return native.this_thread()


def count_stacks(native.Thread thread, size_t count):
    cdef dict counts = native.count_stacks(thread, count)
    return {text.decode(): times for text, times in counts.items()}
