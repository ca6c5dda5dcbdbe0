#include "arguments.h"

enum { MOST_OTHER_VIEWS = 8 };

bool hold(Held *held, Py_ssize_t array_count, Py_ssize_t shard_count) {
    size_t views = (size_t)(array_count + 2 * shard_count + MOST_OTHER_VIEWS);
    *held = (Held){
        .views = PyMem_Malloc(views * sizeof(Py_buffer)),
        .arrays = PyMem_Malloc((size_t)array_count * sizeof(Array)),
        .shards.each = PyMem_Malloc((size_t)shard_count * sizeof(Shard)),
    };
    if (held->views && held->arrays && held->shards.each)
        return true;
    PyErr_NoMemory();
    return false;
}

void release(Held *held) {
    while (held->view_count)
        PyBuffer_Release(&held->views[--held->view_count]);
    PyMem_Free(held->views);
    PyMem_Free(held->arrays);
    PyMem_Free(held->shards.each);
}

bool require(bool is_true) {
    if (!is_true)
        PyErr_SetString(PyExc_ValueError, "The sizes of the kernel's arguments do not agree.");
    return is_true;
}

static Py_buffer *view_of(Held *held, PyObject *object, int flags) {
    Py_buffer *view = &held->views[held->view_count];
    if (PyObject_GetBuffer(object, view, flags) < 0)
        return NULL;
    held->view_count++;
    return view;
}

Py_ssize_t read_items(Held *held, PyObject *object, size_t item_bytes, size_t alignment, int flags,
                      void *pointer) {
    Py_buffer *view = view_of(held, object, flags);
    if (!view || !require(item_bytes && (size_t)view->len % item_bytes == 0) ||
        !require(!view->len || (uintptr_t)view->buf % alignment == 0))
        return -1;
    memcpy(pointer, &view->buf, sizeof view->buf);
    return (Py_ssize_t)((size_t)view->len / item_bytes);
}

Py_ssize_t read_arrays(Held *held, PyObject *tuple, int plane_ndim, Py_ssize_t plane_bytes,
                       int flags) {
    size_t planes = 0;
    for (Py_ssize_t at = 0; at < PyTuple_Size(tuple); at++) {
        Py_buffer *view = view_of(held, PyTuple_GetItem(tuple, at), PyBUF_STRIDES | flags);
        if (!view || !require(plane_ndim > 0 && view->ndim >= plane_ndim))
            return -1;
        Array *array = &held->arrays[at];
        *array = (Array){.data = view->buf, .ndim = view->ndim, .plane_ndim = plane_ndim};
        array->shape = view->shape, array->strides = view->strides;
        array->item_bytes = (size_t)view->itemsize;
        measure_array(array);
        if (!require(array->plane_bytes == (size_t)plane_bytes))
            return -1;
        planes += array->planes;
    }
    return (Py_ssize_t)planes;
}

bool read_shard(Held *held, PyObject *source) {
    PyObject *data, *table;
    Py_ssize_t count, size, entries = 0;
    long long first_id;
    int has_patches;
    Shard shard = {0};
    if (!PyArg_ParseTuple(source, "LnOOp", &first_id, &count, &data, &table, &has_patches) ||
        (size = read_items(held, data, 1, 1, 0, &shard.data)) < 0 ||
        (table != Py_None &&
         (entries = read_items(held, table, sizeof(Entry), 1, 0, &shard.table)) < 0) ||
        !require(first_id >= 0 && count >= 0) ||
        !require(count <= entries || (table == Py_None && !has_patches)))
        return false;
    shard.first_id = first_id, shard.count = (size_t)count;
    shard.size = (size_t)size, shard.has_patches = has_patches;
    held->shards.each[held->shards.count++] = shard;
    return true;
}
