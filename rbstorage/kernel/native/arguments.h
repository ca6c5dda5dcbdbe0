/* From Python's objects to checked pointers. A function that fails has set Python's error. */
#ifndef RBSTORAGE_ARGUMENTS_H
#define RBSTORAGE_ARGUMENTS_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "array.h"
#include "shard.h"

/* The buffers and the memory that are held for one call, or for one table of shards. */
typedef struct {
    Py_buffer *views;
    Array *arrays;
    Shards shards;
    size_t view_count;
} Held;

/* `release` must follow, even if this fails. */
bool hold(Held *held, Py_ssize_t array_count, Py_ssize_t shard_count);
void release(Held *held);

bool require(bool is_true);
/* Point `*pointer` at contiguous bytes, which are a whole number of aligned items. Returns the
 * number of items, or -1. */
Py_ssize_t read_items(Held *held, PyObject *object, size_t item_bytes, size_t alignment, int flags,
                      void *pointer);
/* Fill `held->arrays` from a tuple. Returns the planes in all of them, or -1. */
Py_ssize_t read_arrays(Held *held, PyObject *tuple, int plane_ndim, Py_ssize_t plane_bytes,
                       int flags);
/* Add a `Source` to `held->shards`. */
bool read_shard(Held *held, PyObject *source);

#endif
