/* The Python module. Its functions are those of the numpy reference, which documents them.
 * Each checks its arguments' sizes, and those that can take long then work without the GIL. */
#include "arguments.h"

#include "checksums.h"
#include "digests.h"
#include "distinct.h"
#include "gather.h"
#include "index.h"
#include "marks.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The files are little-endian."
#endif

static const Loops *loops;
static const char SHARD_TABLE[] = "rbstorage.kernel.ShardTable";

static Py_ssize_t read_integers(Held *held, PyObject *object, int flags, void *pointer) {
    return read_items(held, object, sizeof(int64_t), sizeof(int64_t), flags, pointer);
}

static bool are_below(const int64_t *numbers, Py_ssize_t count, Py_ssize_t limit) {
    bool all = true;
    for (Py_ssize_t at = 0; at < count; at++)
        all &= (uint64_t)numbers[at] < (uint64_t)limit;
    return all;
}

/* Returns `result`, unless an error is set or `status` is NO_MEMORY. */
static PyObject *finish(Held *held, Status status, Py_ssize_t result) {
    release(held);
    if (status == NO_MEMORY)
        return PyErr_NoMemory();
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(result);
}

static void free_table(PyObject *capsule) {
    Held *held = PyCapsule_GetPointer(capsule, SHARD_TABLE);
    release(held);
    PyMem_Free(held);
}

static PyObject *py_shard_table(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *sources, *capsule = NULL;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &sources))
        return NULL;
    Held *held = PyMem_Malloc(sizeof *held);
    if (!held)
        return PyErr_NoMemory();
    bool is_ready = hold(held, 0, PyTuple_Size(sources));
    for (Py_ssize_t at = 0; is_ready && at < PyTuple_Size(sources); at++)
        is_ready = read_shard(held, PyTuple_GetItem(sources, at));
    if (!is_ready || !(capsule = PyCapsule_New(held, SHARD_TABLE, free_table))) {
        release(held);
        PyMem_Free(held);
    }
    return capsule;
}

/* A converter for PyArg_ParseTuple. */
static int as_shards(PyObject *capsule, void *shards) {
    Held *held = PyCapsule_GetPointer(capsule, SHARD_TABLE);
    *(const Shards **)shards = held ? &held->shards : NULL;
    return held != NULL;
}

static bool have_whole_rows(const Search *search) {
    bool all = true;
    for (size_t at = 0; at < search->array_count; at++)
        all &= search->arrays[at].planes % search->rows == 0;
    return all;
}

static PyObject *py_find_distinct(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *arrays, *lags, *out, *which, *likes;
    Py_ssize_t plane_bytes, planes, row_planes, capacity;
    int plane_ndim;
    if (!PyArg_ParseTuple(arguments, "O!inOOOO", &PyTuple_Type, &arrays, &plane_ndim, &plane_bytes,
                          &lags, &out, &which, &likes))
        return NULL;
    Held held;
    Search search = {.array_count = (size_t)PyTuple_Size(arrays),
                     .plane_bytes = (size_t)plane_bytes};
    Status status = OK;
    if (hold(&held, PyTuple_Size(arrays), 0) &&
        (planes = read_arrays(&held, arrays, plane_ndim, plane_bytes, 0)) > 0 &&
        (row_planes = read_integers(&held, lags, 0, &search.lags)) >= 0 &&
        (capacity = read_items(&held, out, search.plane_bytes, 1, PyBUF_WRITABLE, &search.out)) >=
            0 &&
        require(read_integers(&held, which, PyBUF_WRITABLE, &search.which) == planes) &&
        require(read_integers(&held, likes, PyBUF_WRITABLE, &search.likes) >= capacity) &&
        require(row_planes && planes % row_planes == 0)) {
        search.arrays = held.arrays, search.capacity = (size_t)capacity;
        search.row_planes = (size_t)row_planes, search.rows = (size_t)(planes / row_planes);
        if (require(have_whole_rows(&search))) {
            PyThreadState *thread = PyEval_SaveThread();
            status = find_distinct(loops, &search);
            PyEval_RestoreThread(thread);
        }
    }
    return finish(&held, status, (Py_ssize_t)search.found);
}

static PyObject *py_encode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *source, *planes, *digests, *likes, *positions, *ids, *out, *entries;
    Py_ssize_t plane_bytes, row_bytes, frame_planes, offset, plane_count, id_count, count, room;
    if (!PyArg_ParseTuple(arguments, "O!(nnn)(OOOOO)nOO", &PyTuple_Type, &source, &plane_bytes,
                          &row_bytes, &frame_planes, &planes, &digests, &likes, &positions, &ids,
                          &offset, &out, &entries))
        return NULL;
    Held held;
    Addition new = {.frame_planes = (size_t)frame_planes, .offset = (size_t)offset};
    Status status = OK;
    if (hold(&held, 0, 1) && require(0 < row_bytes && row_bytes <= plane_bytes) &&
        read_shard(&held, source) && require(held.shards.each->has_patches && frame_planes > 0) &&
        (plane_count = read_items(&held, planes, (size_t)plane_bytes, 1, 0, &new.planes)) >= 0 &&
        require(read_items(&held, digests, DIGEST_BYTES, 1, 0, &new.digests) == plane_count) &&
        require(read_integers(&held, likes, 0, &new.likes) == plane_count) &&
        (count = read_integers(&held, positions, 0, &new.positions)) >= 0 &&
        require(are_below(new.positions, count, plane_count)) &&
        require((id_count = read_integers(&held, ids, PyBUF_WRITABLE, &new.ids)) >= plane_count) &&
        (room = read_items(&held, out, 1, 1, PyBUF_WRITABLE, &new.out)) >= 0 &&
        require(read_items(&held, entries, sizeof(Entry), 1, PyBUF_WRITABLE, &new.entries) ==
                count)) {
        new.count = (size_t)count, new.id_count = (size_t)id_count, new.room = (size_t)room;
        PyThreadState *thread = PyEval_SaveThread();
        Decoder decoder;
        decoder_init(&decoder, loops, (size_t)plane_bytes, (size_t)row_bytes);
        status = encode_planes(&decoder, held.shards.each, &new);
        decoder_free(&decoder);
        PyEval_RestoreThread(thread);
    }
    PyObject *encoded = finish(&held, status, status == OK ? (Py_ssize_t) new.encoded : -1);
    return encoded ? Py_BuildValue("Nn", encoded, (Py_ssize_t) new.used) : NULL;
}

static PyObject *py_gather(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *ids, *order, *outs;
    Py_ssize_t plane_bytes, row_bytes, planes, count, threads;
    Gathering gathering;
    int plane_ndim;
    if (!PyArg_ParseTuple(arguments, "O&(nn)OOO!in", as_shards, &gathering.shards, &plane_bytes,
                          &row_bytes, &ids, &order, &PyTuple_Type, &outs, &plane_ndim, &threads))
        return NULL;
    Held held;
    size_t failed = 0;
    Status status = OK;
    if (hold(&held, PyTuple_Size(outs), 0) && require(0 < row_bytes && row_bytes <= plane_bytes) &&
        (planes = read_arrays(&held, outs, plane_ndim, plane_bytes, PyBUF_WRITABLE)) >= 0 &&
        require(read_integers(&held, ids, 0, &gathering.ids) == planes) &&
        (count = read_integers(&held, order, 0, &gathering.order)) >= 0 &&
        require(are_below(gathering.order, count, planes))) {
        gathering.outs = held.arrays, gathering.count = (size_t)count;
        gathering.out_count = (size_t)PyTuple_Size(outs), gathering.threads = (size_t)threads;
        gathering.plane_bytes = (size_t)plane_bytes, gathering.row_bytes = (size_t)row_bytes;
        PyThreadState *thread = PyEval_SaveThread();
        status = gather(loops, &gathering, &failed);
        PyEval_RestoreThread(thread);
    }
    return finish(&held, status, status == OK ? -1 : (Py_ssize_t)failed);
}

/* False too if the function raises. It must not keep its argument. */
static bool has_digest(void *function, const uint8_t *plane, size_t size, const uint8_t *digest) {
    PyObject *view = PyMemoryView_FromMemory((char *)plane, (Py_ssize_t)size, PyBUF_READ);
    PyObject *found = view ? PyObject_CallFunctionObjArgs(function, view, NULL) : NULL;
    bool is_same = found && PyBytes_Size(found) == DIGEST_BYTES &&
                   !memcmp(PyBytes_AsString(found), digest, DIGEST_BYTES);
    Py_XDECREF(found);
    Py_XDECREF(view);
    return is_same;
}

/* It keeps the GIL, because the hash is a Python function. */
static PyObject *py_check_planes(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *first_flags, *flags, *ids_object, *arrays, *function;
    Py_ssize_t plane_bytes, planes, flag_count;
    PlaneCheck check = {.has_digest = has_digest};
    int plane_ndim;
    if (!PyArg_ParseTuple(arguments, "O&OOOO!inO", as_shards, &check.shards, &first_flags, &flags,
                          &ids_object, &PyTuple_Type, &arrays, &plane_ndim, &plane_bytes,
                          &function))
        return NULL;
    Held held;
    const int64_t *ids;
    size_t failed = 0;
    Status status = OK;
    if (hold(&held, PyTuple_Size(arrays), 0) && require(plane_bytes > 0) &&
        (planes = read_arrays(&held, arrays, plane_ndim, plane_bytes, 0)) >= 0 &&
        require(read_integers(&held, ids_object, 0, &ids) == planes) &&
        require(read_integers(&held, first_flags, 0, &check.first_flags) ==
                (Py_ssize_t)check.shards->count) &&
        (flag_count = read_items(&held, flags, 1, 1, PyBUF_WRITABLE, &check.flags)) >= 0) {
        check.flag_count = (size_t)flag_count, check.context = function;
        for (Py_ssize_t at = 0; status == OK && at < PyTuple_Size(arrays); at++)
            status = check_planes(loops, &check, &held.arrays[at], ids, &failed);
    }
    return finish(&held, status, status == OK ? -1 : (Py_ssize_t)failed);
}

static bool read_index(Held *held, PyObject *buckets, Py_ssize_t count, int salt, Index *index) {
    *index = (Index){.count = (size_t)count, .salt = (uint64_t)salt};
    Py_ssize_t mapped = read_items(held, buckets, sizeof(IndexBucket), sizeof(int64_t),
                                   PyBUF_WRITABLE, &index->buckets);
    return require(0 <= count && count <= mapped);
}

static PyObject *py_look_up(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *buckets, *digests_object, *ids_object, *missing_object;
    Py_ssize_t bucket_count, count;
    long long leaving_id, end_id;
    const Shards *shards;
    int salt;
    if (!PyArg_ParseTuple(arguments, "(Oni)O&LLOOO", &buckets, &bucket_count, &salt, as_shards,
                          &shards, &leaving_id, &end_id, &digests_object, &ids_object,
                          &missing_object))
        return NULL;
    Held held;
    Index index;
    const uint8_t *digests;
    int64_t *ids, *missing;
    size_t found = 0;
    if (hold(&held, 0, 0) && read_index(&held, buckets, bucket_count, salt, &index) &&
        (count = read_items(&held, digests_object, DIGEST_BYTES, 1, 0, &digests)) >= 0 &&
        require(read_integers(&held, ids_object, PyBUF_WRITABLE, &ids) >= count) &&
        require(read_integers(&held, missing_object, PyBUF_WRITABLE, &missing) >= count))
        found = look_up(&index, shards, leaving_id, end_id, digests, (size_t)count, ids, missing);
    return finish(&held, OK, (Py_ssize_t)found);
}

static PyObject *py_file_entries(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *buckets, *entries_object;
    Py_ssize_t bucket_count, count = 0;
    long long first_id;
    int salt;
    if (!PyArg_ParseTuple(arguments, "(Oni)OL", &buckets, &bucket_count, &salt, &entries_object,
                          &first_id))
        return NULL;
    Held held;
    Index index;
    const uint8_t *entries;
    if (hold(&held, 0, 0) && read_index(&held, buckets, bucket_count, salt, &index) &&
        (count = read_items(&held, entries_object, sizeof(Entry), 1, 0, &entries)) >= 0)
        file_entries(&index, entries, (size_t)count, first_id);
    return finish(&held, OK, count);
}

static PyObject *py_mark(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *ids_object, *ranges_object, *marks_object;
    if (!PyArg_ParseTuple(arguments, "OOO", &ids_object, &ranges_object, &marks_object))
        return NULL;
    Held held;
    const int64_t *ids;
    Marking marking;
    Py_ssize_t count, range_count, mark_count;
    if (hold(&held, 0, 0) && (count = read_integers(&held, ids_object, 0, &ids)) >= 0 &&
        (range_count = read_items(&held, ranges_object, sizeof(IdRange), sizeof(int64_t), 0,
                                  &marking.ranges)) >= 0 &&
        (mark_count = read_items(&held, marks_object, 1, 1, PyBUF_WRITABLE, &marking.marks)) >= 0) {
        marking.range_count = (size_t)range_count, marking.mark_count = (size_t)mark_count;
        mark(&marking, ids, (size_t)count);
    }
    return finish(&held, OK, 0);
}

static bool read_summand(Held *held, PyObject *tuple, Py_ssize_t rows, Py_ssize_t count,
                         Summand *summand) {
    PyObject *values, *shards, *source;
    unsigned long long seed;
    Py_ssize_t size;
    *summand = (Summand){0};
    if (!PyArg_ParseTuple(tuple, "OKOO", &values, &seed, &shards, &source) ||
        (size = read_items(held, values, 1, 1, source == Py_None ? 0 : PyBUF_WRITABLE,
                           &summand->data)) < 0 ||
        !require(size % rows == 0))
        return false;
    summand->row_bytes = (size_t)(size / rows), summand->seed = seed;
    if (shards != Py_None)
        return require(source == Py_None && summand->row_bytes % sizeof(int64_t) == 0) &&
               as_shards(shards, &summand->shards);
    return source == Py_None ||
           require(read_items(held, source, summand->row_bytes, 1, 0, &summand->source) == count);
}

static PyObject *py_checksum_rows(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *columns, *rows_object, *records_object;
    unsigned long long first_number;
    if (!PyArg_ParseTuple(arguments, "O!OOK", &PyTuple_Type, &columns, &rows_object,
                          &records_object, &first_number))
        return NULL;
    Held held;
    const int64_t *rows;
    RowRecord *records;
    Py_ssize_t column_count = PyTuple_Size(columns), count, record_count, read = 0;
    Summand *summands = PyMem_Malloc((size_t)column_count * sizeof *summands);
    if (hold(&held, 2 * column_count, 0) && summands &&
        (count = read_integers(&held, rows_object, 0, &rows)) > 0 &&
        (record_count = read_items(&held, records_object, sizeof *records, sizeof(uint64_t),
                                   PyBUF_WRITABLE, &records)) >= 0 &&
        require(are_below(rows, count, record_count))) {
        while (read < column_count && read_summand(&held, PyTuple_GetItem(columns, read),
                                                   record_count, count, &summands[read]))
            read++;
        if (read == column_count) {
            PyThreadState *thread = PyEval_SaveThread();
            checksum_rows(loops, summands, (size_t)read, rows, (size_t)count, first_number,
                          records);
            PyEval_RestoreThread(thread);
        }
    }
    Status status = summands ? OK : NO_MEMORY;
    PyMem_Free(summands);
    return finish(&held, status, 0);
}

static PyObject *py_use(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name))
        return NULL;
    const Loops *chosen = strcmp(name, "avx512") ? NULL : avx512_loops();
    if (!chosen && strcmp(name, "portable"))
        chosen = avx2_loops();
    loops = chosen ? chosen : portable_loops();
    return PyUnicode_FromString(loops->name);
}

static PyMethodDef methods[] = {
    {"shard_table", py_shard_table, METH_VARARGS, NULL},
    {"find_distinct", py_find_distinct, METH_VARARGS, NULL},
    {"encode", py_encode, METH_VARARGS, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"check_planes", py_check_planes, METH_VARARGS, NULL},
    {"look_up", py_look_up, METH_VARARGS, NULL},
    {"file_entries", py_file_entries, METH_VARARGS, NULL},
    {"mark", py_mark, METH_VARARGS, NULL},
    {"checksum_rows", py_checksum_rows, METH_VARARGS, NULL},
    {"use", py_use, METH_VARARGS, "Choose the loops of that name, or slower ones; returns theirs."},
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
    fill_checksum_keys();
    return PyModule_Create(&definition);
}
