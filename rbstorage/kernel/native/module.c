/* The Python module. Its functions are those of reference.py, which documents them.
 * Each checks its arguments' sizes, and then works without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "batch.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The files are little-endian."
#endif

static const Loops *loops;

/* The buffers and the memory of one call, which are released together. */
typedef struct {
    Py_buffer *views;
    Array *arrays;
    Shard *shards;
    size_t view_count;
} Call;

static bool begin(Call *call, Py_ssize_t array_count, Py_ssize_t shard_count) {
    *call = (Call){
        .views = PyMem_Calloc((size_t)(array_count + 2 * shard_count + 4), sizeof(Py_buffer)),
        .arrays = PyMem_Calloc((size_t)array_count + 1, sizeof(Array)),
        .shards = PyMem_Calloc((size_t)shard_count + 1, sizeof(Shard)),
    };
    if (call->views && call->arrays && call->shards)
        return true;
    PyErr_NoMemory();
    return false;
}

/* Returns `result`, unless an error is set or `status` is NO_MEMORY. */
static PyObject *end(Call *call, Status status, Py_ssize_t result) {
    while (call->view_count)
        PyBuffer_Release(&call->views[--call->view_count]);
    PyMem_Free(call->views);
    PyMem_Free(call->arrays);
    PyMem_Free(call->shards);
    if (status == NO_MEMORY)
        return PyErr_NoMemory();
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(result);
}

static bool require(bool holds) {
    if (!holds)
        PyErr_SetString(PyExc_ValueError, "The sizes of the kernel's arguments do not agree.");
    return holds;
}

static Py_buffer *view_of(Call *call, PyObject *object, int flags) {
    Py_buffer *view = &call->views[call->view_count];
    if (PyObject_GetBuffer(object, view, flags) < 0)
        return NULL;
    call->view_count++;
    return view;
}

/* A contiguous array of integers of `item_bytes`. Returns their count, or -1. */
static Py_ssize_t integers(Call *call, PyObject *object, Py_ssize_t item_bytes, int flags,
                           void *out) {
    Py_buffer *view = view_of(call, object, PyBUF_ND | flags);
    if (!view || !require(view->itemsize == item_bytes && (uintptr_t)view->buf % item_bytes == 0))
        return -1;
    memcpy(out, &view->buf, sizeof view->buf);
    return view->len / item_bytes;
}

/* Returns the planes in all of them, or -1. */
static Py_ssize_t read_arrays(Call *call, PyObject *tuple, int plane_ndim, Py_ssize_t plane_bytes,
                              int flags) {
    size_t planes = 0;
    for (Py_ssize_t at = 0; at < PyTuple_Size(tuple); at++) {
        Py_buffer *view = view_of(call, PyTuple_GetItem(tuple, at), PyBUF_STRIDES | flags);
        if (!view || !require(plane_ndim > 0 && view->ndim > plane_ndim))
            return -1;
        Array *array = &call->arrays[at];
        *array = (Array){.data = view->buf, .ndim = view->ndim, .plane_ndim = plane_ndim};
        array->shape = view->shape, array->strides = view->strides;
        array->item_bytes = (size_t)view->itemsize;
        if (!require(measure_array(array) == (size_t)plane_bytes))
            return -1;
        planes += array->planes;
    }
    return (Py_ssize_t)planes;
}

static bool read_shard(Call *call, PyObject *pair, Shard *shard) {
    PyObject *data, *places;
    Py_buffer *view;
    if (!PyArg_ParseTuple(pair, "OO", &data, &places) ||
        !(view = view_of(call, data, PyBUF_SIMPLE)))
        return false;
    *shard = (Shard){.data = view->buf, .size = (size_t)view->len};
    if (places == Py_None)
        return true;
    if (!(view = view_of(call, places, PyBUF_STRIDES)) ||
        !require(view->ndim == 1 && view->itemsize == 8))
        return false;
    shard->places = view->buf, shard->count = (size_t)view->shape[0],
    shard->stride = view->strides[0];
    return true;
}

static PyObject *py_find_distinct(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *arrays, *out_object, *which_object;
    Py_ssize_t plane_bytes, planes, which_count;
    int plane_ndim;
    if (!PyArg_ParseTuple(arguments, "O!inOO", &PyTuple_Type, &arrays, &plane_ndim, &plane_bytes,
                          &out_object, &which_object))
        return NULL;
    Call call;
    Py_buffer *out;
    int64_t *which;
    size_t array_count = (size_t)PyTuple_Size(arrays), found = 0;
    Status status = OK;
    if (begin(&call, (Py_ssize_t)array_count, 0) && require(plane_bytes > 0) &&
        (planes = read_arrays(&call, arrays, plane_ndim, plane_bytes, 0)) >= 0 &&
        (out = view_of(&call, out_object, PyBUF_WRITABLE)) &&
        (which_count = integers(&call, which_object, 8, PyBUF_WRITABLE, &which)) >= 0 &&
        require(which_count == planes)) {
        PyThreadState *thread = PyEval_SaveThread();
        status = find_distinct(loops, call.arrays, array_count, (size_t)plane_bytes, out->buf,
                               (size_t)(out->len / plane_bytes), which, &found);
        PyEval_RestoreThread(thread);
    }
    return end(&call, status, (Py_ssize_t)found);
}

static PyObject *py_encode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *pair, *planes_object, *bases_object, *out_object, *sizes_object;
    Py_ssize_t plane_bytes, row_bytes, count, size_count;
    if (!PyArg_ParseTuple(arguments, "O!nnOOOO", &PyTuple_Type, &pair, &plane_bytes, &row_bytes,
                          &planes_object, &bases_object, &out_object, &sizes_object))
        return NULL;
    Call call;
    Py_buffer *planes, *out;
    Addition addition = {0};
    Status status = OK;
    if (begin(&call, 0, 1) && require(0 < row_bytes && row_bytes <= plane_bytes) &&
        read_shard(&call, pair, call.shards) &&
        (planes = view_of(&call, planes_object, PyBUF_SIMPLE)) &&
        (out = view_of(&call, out_object, PyBUF_WRITABLE)) &&
        (count = integers(&call, bases_object, 8, 0, &addition.bases)) >= 0 &&
        (size_count = integers(&call, sizes_object, 4, PyBUF_WRITABLE, &addition.sizes)) >= 0 &&
        require(size_count == count && planes->len / plane_bytes == count)) {
        addition.planes = planes->buf, addition.count = (size_t)count;
        addition.out = out->buf, addition.room = (size_t)out->len;
        PyThreadState *thread = PyEval_SaveThread();
        Decoder decoder;
        decoder_init(&decoder, loops, (size_t)plane_bytes, (size_t)row_bytes);
        status = encode_planes(&decoder, call.shards, &addition);
        decoder_free(&decoder);
        PyEval_RestoreThread(thread);
    }
    return end(&call, status, status == OK ? (Py_ssize_t)addition.encoded : -1);
}

static PyObject *py_gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *sources, *numbers, *slots, *order, *outs;
    Py_ssize_t plane_bytes, row_bytes, planes, number_count, slot_count, order_count;
    int plane_ndim;
    if (!PyArg_ParseTuple(arguments, "O!nnOOOO!i", &PyTuple_Type, &sources, &plane_bytes,
                          &row_bytes, &numbers, &slots, &order, &PyTuple_Type, &outs, &plane_ndim))
        return NULL;
    Call call;
    Gathering gathering = {0};
    size_t source = 0;
    Status status = OK;
    bool is_ready = begin(&call, PyTuple_Size(outs), PyTuple_Size(sources));
    for (Py_ssize_t at = 0; is_ready && at < PyTuple_Size(sources); at++)
        is_ready = read_shard(&call, PyTuple_GetItem(sources, at), &call.shards[at]);
    if (is_ready && require(0 < row_bytes && row_bytes <= plane_bytes) &&
        (planes = read_arrays(&call, outs, plane_ndim, plane_bytes, PyBUF_WRITABLE)) >= 0 &&
        (number_count = integers(&call, numbers, 8, 0, &gathering.numbers)) >= 0 &&
        (slot_count = integers(&call, slots, 8, 0, &gathering.slots)) >= 0 &&
        (order_count = integers(&call, order, 8, 0, &gathering.order)) >= 0 &&
        require(number_count == planes && slot_count == planes)) {
        gathering.sources = call.shards, gathering.source_count = (size_t)PyTuple_Size(sources);
        gathering.outs = call.arrays;
        gathering.plane_count = (size_t)planes, gathering.order_count = (size_t)order_count;
        PyThreadState *thread = PyEval_SaveThread();
        Decoder decoder;
        decoder_init(&decoder, loops, (size_t)plane_bytes, (size_t)row_bytes);
        status = gather(&decoder, &gathering, &source);
        decoder_free(&decoder);
        PyEval_RestoreThread(thread);
    }
    return end(&call, status, status == OK ? -1 : (Py_ssize_t)source);
}

static PyObject *py_use(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int allows_vectors;
    if (!PyArg_ParseTuple(arguments, "p", &allows_vectors))
        return NULL;
    const Loops *vectors = allows_vectors ? avx2_loops() : NULL;
    loops = vectors ? vectors : portable_loops();
    return PyUnicode_FromString(loops->name);
}

static PyMethodDef methods[] = {
    {"find_distinct", py_find_distinct, METH_VARARGS, NULL},
    {"encode", py_encode, METH_VARARGS, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"use", py_use, METH_VARARGS, "Choose the loops, with or without vectors; returns their name."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "rbstorage.kernel._native",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void) {
    loops = portable_loops();
    return PyModule_Create(&definition);
}
