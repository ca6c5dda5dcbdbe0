/* From Python's objects to checked pointers. A function that fails has set Python's error. */
#ifndef RBSTORAGE_ARGUMENTS_H
#define RBSTORAGE_ARGUMENTS_H

#include "array.h"
#include "python.h"
#include "shard.h"

#define UNUSED(name) name __attribute__((unused))

/* The buffers and the memory that are held for one call, or for the life of a capsule. */
typedef struct {
    Py_buffer *views;
    Array *arrays;
    Shards shards;
    size_t view_count;
} Held;

/* The loops that this process uses. */
extern const Loops *chosen_loops;
/* The functions of ring_bindings.c. */
extern PyMethodDef ring_methods[];

/* `release` must follow, even if this fails. */
bool hold(Held *held, ptrdiff_t array_count, ptrdiff_t shard_count);
void release(Held *held);

bool require(bool is_true);
/* Point `*pointer` at contiguous bytes, which are a whole number of aligned items. Returns the
 * number of items, or -1. */
ptrdiff_t read_items(Held *held, PyObject *object, size_t item_bytes, size_t alignment, int flags,
                     void *pointer);
ptrdiff_t read_integers(Held *held, PyObject *object, int flags, void *pointer);
bool are_below(const int64_t *numbers, ptrdiff_t count, ptrdiff_t limit);
/* A `plane_ndim` of WHOLE makes all of the array one plane. */
enum { WHOLE = 0 };
bool read_array(Held *held, PyObject *object, int plane_ndim, int flags, Array *array);
/* Fill `held->arrays` from a tuple. Returns the planes in all of them, or -1. */
ptrdiff_t read_arrays(Held *held, PyObject *tuple, int plane_ndim, ptrdiff_t plane_bytes,
                      int flags);
/* From a `StoredPlanes`. */
bool read_shard(Held *held, PyObject *source, Shard *shard);
/* From what `DigestIndex.for_kernel` gives. */
struct Index;
bool read_index(Held *held, PyObject *tuple, struct Index *index);

/* A converter for PyArg_ParseTuple, from the capsule of a table of shards. */
extern const char SHARD_TABLE[];
int as_shards(PyObject *capsule, void *shards);

/* Another, from a `ByteShape` to a PlaneShape. */
int as_shape(PyObject *tuple, void *shape);

/* Call a hash function of the xxhash package, which gives `digest_bytes` bytes. */
bool call_hash(PyObject *function, const void *bytes, size_t size, void *digest,
               size_t digest_bytes);

#endif
