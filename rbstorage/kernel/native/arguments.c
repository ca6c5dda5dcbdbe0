#include "arguments.h"

#include <stdlib.h>

#include "index.h"

enum { MOST_OTHER_VIEWS = 8 };
const char SHARD_TABLE[] = "rbstorage.kernel.ShardTable";

bool hold(Held *held, ptrdiff_t array_count, ptrdiff_t shard_count) {
    size_t views = (size_t)(array_count + 2 * shard_count + MOST_OTHER_VIEWS);
    size_t size = views * sizeof(Py_buffer) + (size_t)array_count * sizeof(Array) +
                  (size_t)shard_count * sizeof(Shard);
    *held = (Held){.views = malloc(size)};
    if (!held->views)
        return PyErr_NoMemory();
    held->arrays = (Array *)(held->views + views);
    held->shards.each = (Shard *)(held->arrays + array_count);
    return true;
}

void release(Held *held) {
    while (held->view_count)
        PyBuffer_Release(&held->views[--held->view_count]);
    free(held->views);
}

bool require(bool is_true) {
    if (!is_true && !PyErr_Occurred())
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

ptrdiff_t read_items(Held *held, PyObject *object, size_t item_bytes, size_t alignment, int flags,
                     void *pointer) {
    Py_buffer *view = view_of(held, object, flags);
    if (!view || !require(item_bytes && (size_t)view->len % item_bytes == 0) ||
        !require(!view->len || (uintptr_t)view->buf % alignment == 0))
        return -1;
    memcpy(pointer, &view->buf, sizeof view->buf);
    return (ptrdiff_t)((size_t)view->len / item_bytes);
}

ptrdiff_t read_integers(Held *held, PyObject *object, int flags, void *pointer) {
    return read_items(held, object, sizeof(int64_t), sizeof(int64_t), flags, pointer);
}

bool are_below(const int64_t *numbers, ptrdiff_t count, ptrdiff_t limit) {
    bool all = true;
    for (ptrdiff_t at = 0; at < count; at++)
        all &= (uint64_t)numbers[at] < (uint64_t)limit;
    return all;
}

bool read_array(Held *held, PyObject *object, int plane_ndim, int flags, Array *array) {
    Py_buffer *view = view_of(held, object, PyBUF_STRIDES | flags);
    if (!view || !require(view->ndim >= plane_ndim && view->itemsize > 0))
        return false;
    *array = (Array){
        .data = view->buf,
        .shape = view->shape,
        .strides = view->strides,
        .ndim = view->ndim,
        .plane_ndim = plane_ndim == WHOLE ? view->ndim : plane_ndim,
        .item_bytes = (size_t)view->itemsize,
    };
    measure_array(array);
    return true;
}

ptrdiff_t read_arrays(Held *held, PyObject *tuple, int plane_ndim, ptrdiff_t plane_bytes,
                      int flags) {
    size_t planes = 0;
    for (ptrdiff_t at = 0; at < PyTuple_Size(tuple); at++) {
        Array *array = &held->arrays[at];
        if (!require(plane_ndim > 0) ||
            !read_array(held, PyTuple_GetItem(tuple, at), plane_ndim, flags, array) ||
            !require(array->plane_bytes == (size_t)plane_bytes))
            return -1;
        planes += array->planes;
    }
    return (ptrdiff_t)planes;
}

bool read_shard(Held *held, PyObject *source, Shard *shard) {
    PyObject *data, *table;
    ptrdiff_t count, size, entries = 0;
    long long first_id;
    int has_patches;
    *shard = (Shard){0};
    if (!PyArg_ParseTuple(source, "LnOOp", &first_id, &count, &data, &table, &has_patches) ||
        (size = read_items(held, data, 1, 1, 0, &shard->data)) < 0 ||
        (table != Py_None &&
         (entries = read_items(held, table, sizeof(Entry), 1, 0, &shard->table)) < 0) ||
        !require(first_id >= 0 && count >= 0) ||
        !require(count <= entries || (table == Py_None && !has_patches)))
        return false;
    shard->first_id = first_id, shard->count = (size_t)count;
    shard->size = (size_t)size, shard->has_patches = has_patches;
    return true;
}

bool read_index(Held *held, PyObject *tuple, Index *index) {
    PyObject *memory;
    unsigned long long newest;
    uint8_t *start;
    *index = (Index){0};
    if (!PyArg_ParseTuple(tuple, "OiK", &memory, &index->fd, &newest))
        return false;
    /* The head is as large as a bucket. */
    ptrdiff_t count =
        read_items(held, memory, sizeof(IndexBucket), sizeof(int64_t), PyBUF_WRITABLE, &start);
    index->newest = newest;
    if (count > 0) {
        index->in_use = (int64_t *)start, index->mapped = (size_t)count - 1;
        index->buckets = (IndexBucket *)(start + INDEX_HEAD_BYTES);
    }
    return count >= 0;
}

int as_shards(PyObject *capsule, void *shards) {
    Held *held = PyCapsule_GetPointer(capsule, SHARD_TABLE);
    *(const Shards **)shards = held ? &held->shards : NULL;
    return held != NULL;
}

int as_shape(PyObject *tuple, void *shape) {
    PlaneShape *sizes = shape;
    return PyArg_ParseTuple(tuple, "nnn", &sizes->plane_bytes, &sizes->row_bytes,
                            &sizes->item_bytes);
}

bool call_hash(PyObject *function, const void *bytes, size_t size, void *digest,
               size_t digest_bytes) {
    PyObject *view = PyMemoryView_FromMemory((char *)bytes, (ptrdiff_t)size, PyBUF_READ);
    PyObject *found = view ? PyObject_CallFunctionObjArgs(function, view, NULL) : NULL;
    char *start;
    ptrdiff_t length;
    bool is_done = found && !PyBytes_AsStringAndSize(found, &start, &length) &&
                   require((size_t)length == digest_bytes);
    if (is_done)
        memcpy(digest, start, digest_bytes);
    Py_DecRef(found);
    Py_DecRef(view);
    return is_done;
}
