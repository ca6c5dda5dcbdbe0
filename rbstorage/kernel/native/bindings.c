/* The functions on planes, for Python. ../planes.py documents them.
 * Each checks its arguments' sizes, and those that can take long then work without the GIL. */
#include "arguments.h"

#include "checksums.h"
#include "digests.h"
#include "distinct.h"
#include "gather.h"
#include "index.h"
#include "marks.h"
#include "os.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The files are little-endian."
#endif

const Loops *chosen_loops;

/* Returns `result`, unless an error is set or `status` is NO_MEMORY. */
static PyObject *finish(Held *held, Status status, ptrdiff_t result) {
    release(held);
    if (status == NO_MEMORY)
        return PyErr_NoMemory();
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(result);
}

static void free_table(PyObject *capsule) {
    Held *held = PyCapsule_GetPointer(capsule, SHARD_TABLE);
    release(held);
    free(held);
}

static PyObject *py_shard_table(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *sources, *capsule = NULL;
    if (!PyArg_ParseTuple(arguments, "O!", &PyTuple_Type, &sources))
        return NULL;
    Held *held = malloc(sizeof *held);
    if (!held)
        return PyErr_NoMemory();
    bool is_ready = hold(held, 0, PyTuple_Size(sources));
    for (ptrdiff_t at = 0; is_ready && at < PyTuple_Size(sources); at++)
        is_ready = read_shard(held, PyTuple_GetItem(sources, at),
                              &held->shards.each[held->shards.count++]);
    if (!is_ready || !(capsule = PyCapsule_New(held, SHARD_TABLE, free_table))) {
        release(held);
        free(held);
    }
    return capsule;
}

static bool have_whole_rows(const Search *search) {
    bool all = true;
    for (size_t at = 0; at < search->array_count; at++)
        all &= search->arrays[at].planes % search->rows == 0;
    return all;
}

static PyObject *py_find_distinct(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *arrays, *lags, *which, *likes, *found = NULL;
    ptrdiff_t plane_bytes, planes, row_planes;
    int plane_ndim;
    if (!PyArg_ParseTuple(arguments, "O!inOOO", &PyTuple_Type, &arrays, &plane_ndim, &plane_bytes,
                          &lags, &which, &likes))
        return NULL;
    Held held;
    Buffer out = {0};
    Search search = {.array_count = (size_t)PyTuple_Size(arrays),
                     .plane_bytes = (size_t)plane_bytes,
                     .out = &out};
    if (hold(&held, PyTuple_Size(arrays), 0) &&
        (planes = read_arrays(&held, arrays, plane_ndim, plane_bytes, 0)) >= 0 &&
        (row_planes = read_integers(&held, lags, 0, &search.lags)) >= 0 &&
        require(read_integers(&held, which, PyBUF_WRITABLE, &search.which) == planes) &&
        require(read_integers(&held, likes, PyBUF_WRITABLE, &search.likes) == planes) &&
        require(row_planes && planes % row_planes == 0)) {
        search.arrays = held.arrays;
        search.row_planes = (size_t)row_planes, search.rows = (size_t)(planes / row_planes);
        if (require(!planes || have_whole_rows(&search))) {
            PyThreadState *thread = PyEval_SaveThread();
            Status status = find_distinct(chosen_loops, &search);
            PyEval_RestoreThread(thread);
            found = status != OK ? PyErr_NoMemory()
                                 : PyBytes_FromStringAndSize(out.data,
                                                             (ptrdiff_t)search.found * plane_bytes);
        }
    }
    free(out.data);
    release(&held);
    return found;
}

static PyObject *py_encode(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *source, *planes, *digests, *likes, *positions, *ids, *out, *entries;
    PlaneShape shape;
    ptrdiff_t frame_planes, offset, plane_count, id_count, count, room;
    if (!PyArg_ParseTuple(arguments, "O!O&n(OOOOO)nOO", &PyTuple_Type, &source, as_shape, &shape,
                          &frame_planes, &planes, &digests, &likes, &positions, &ids, &offset, &out,
                          &entries))
        return NULL;
    Held held;
    Addition new = {.frame_planes = (size_t)frame_planes, .offset = (size_t)offset};
    Status status = OK;
    if (hold(&held, 0, 1) && require(is_valid_shape(&shape)) &&
        read_shard(&held, source, held.shards.each) &&
        require(held.shards.each->has_patches && frame_planes > 0) &&
        (plane_count = read_items(&held, planes, shape.plane_bytes, 1, 0, &new.planes)) >= 0 &&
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
        decoder_init(&decoder, chosen_loops, &shape);
        status = encode_planes(&decoder, held.shards.each, &new);
        decoder_free(&decoder);
        PyEval_RestoreThread(thread);
    }
    PyObject *encoded = finish(&held, status, status == OK ? (ptrdiff_t)new.encoded : -1);
    return encoded ? Py_BuildValue("Nn", encoded, (ptrdiff_t)new.used) : NULL;
}

static bool read_taking(Held *held, PyObject *column, PyObject *out, size_t count, size_t length,
                        Taking *taking) {
    ptrdiff_t size, out_size;
    if ((size = read_items(held, column, 1, 1, 0, &taking->data)) < 0 ||
        (out_size = read_items(held, out, 1, 1, PyBUF_WRITABLE, &taking->out)) < 0)
        return false;
    taking->row_bytes = count ? (size_t)out_size / count : 0;
    return require(taking->row_bytes * length <= (size_t)size);
}

static PyObject *py_take(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *columns, *rows_object, *outs;
    ptrdiff_t length, count, read = 0;
    if (!PyArg_ParseTuple(arguments, "O!OnO!", &PyList_Type, &columns, &rows_object, &length,
                          &PyList_Type, &outs))
        return NULL;
    Held held;
    const int64_t *rows;
    ptrdiff_t column_count = PyList_Size(columns);
    Taking *takings = malloc((size_t)(column_count + 1) * sizeof *takings);
    bool is_done = hold(&held, 2 * column_count, 0) && takings &&
                   require(PyList_Size(outs) == column_count) &&
                   (count = read_integers(&held, rows_object, 0, &rows)) >= 0 &&
                   are_below(rows, count, length);
    for (; is_done && read < column_count; read++)
        is_done = read_taking(&held, PyList_GetItem(columns, read), PyList_GetItem(outs, read),
                              (size_t)count, (size_t)length, &takings[read]);
    if (is_done) {
        PyThreadState *thread = PyEval_SaveThread();
        take(takings, (size_t)column_count, rows, (size_t)count);
        PyEval_RestoreThread(thread);
    }
    Status status = takings ? OK : NO_MEMORY;
    free(takings);
    return finish(&held, status, is_done);
}

static PyObject *py_gather(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *ids, *order, *outs;
    ptrdiff_t planes, count, threads;
    Gathering gathering = {0};
    int plane_ndim;
    if (!PyArg_ParseTuple(arguments, "O&O&OOO!in", as_shards, &gathering.shards, as_shape,
                          &gathering.shape, &ids, &order, &PyTuple_Type, &outs, &plane_ndim,
                          &threads))
        return NULL;
    Held held;
    size_t failed = 0;
    Status status = OK;
    if (hold(&held, PyTuple_Size(outs), 0) && require(is_valid_shape(&gathering.shape)) &&
        (planes = read_arrays(&held, outs, plane_ndim, (ptrdiff_t)gathering.shape.plane_bytes,
                              PyBUF_WRITABLE)) >= 0 &&
        require(read_integers(&held, ids, 0, &gathering.ids) == planes) &&
        (count = order == Py_None ? planes : read_integers(&held, order, 0, &gathering.order)) >=
            0 &&
        require(order == Py_None || are_below(gathering.order, count, planes))) {
        gathering.outs = held.arrays, gathering.count = (size_t)count;
        gathering.out_count = (size_t)PyTuple_Size(outs), gathering.threads = (size_t)threads;
        PyThreadState *thread = PyEval_SaveThread();
        status = gather(chosen_loops, &gathering, &failed);
        PyEval_RestoreThread(thread);
    }
    return finish(&held, status, status == OK ? -1 : (ptrdiff_t)failed);
}

/* False too if the function raises. It must not keep its argument. */
static bool has_digest(void *function, const uint8_t *plane, size_t size, const uint8_t *digest) {
    uint8_t found[DIGEST_BYTES];
    return call_hash(function, plane, size, found, sizeof found) &&
           !memcmp(found, digest, sizeof found);
}

/* It keeps the GIL, because the hash is a Python function. */
static PyObject *py_check_planes(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *first_flags, *flags, *ids_object, *arrays, *function;
    ptrdiff_t plane_bytes, planes, flag_count;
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
                (ptrdiff_t)check.shards->count) &&
        (flag_count = read_items(&held, flags, 1, 1, PyBUF_WRITABLE, &check.flags)) >= 0) {
        check.flag_count = (size_t)flag_count, check.context = function;
        for (ptrdiff_t at = 0; status == OK && at < PyTuple_Size(arrays); at++)
            status = check_planes(chosen_loops, &check, &held.arrays[at], ids, &failed);
    }
    return finish(&held, status, status == OK ? -1 : (ptrdiff_t)failed);
}

static PyObject *py_look_up(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *index_object, *digests_object, *ids_object, *missing_object;
    ptrdiff_t kind, count;
    long long leaving_id, end_id;
    const Shards *shards;
    if (!PyArg_ParseTuple(arguments, "OnO&LLOOO", &index_object, &kind, as_shards, &shards,
                          &leaving_id, &end_id, &digests_object, &ids_object, &missing_object))
        return NULL;
    Held held;
    Index index;
    const uint8_t *digests;
    int64_t *ids, *missing;
    size_t found = 0;
    if (hold(&held, 0, 0) && read_index(&held, index_object, &index) &&
        (count = read_items(&held, digests_object, DIGEST_BYTES, 1, 0, &digests)) >= 0 &&
        require(read_integers(&held, ids_object, PyBUF_WRITABLE, &ids) >= count) &&
        require(read_integers(&held, missing_object, PyBUF_WRITABLE, &missing) >= count))
        found = look_up(&index, (size_t)kind, shards, leaving_id, end_id, digests, (size_t)count,
                        ids, missing);
    return finish(&held, OK, (ptrdiff_t)found);
}

static PyObject *py_file_entries(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *index_object, *entries_object;
    ptrdiff_t kind, count = 0;
    long long first_id;
    if (!PyArg_ParseTuple(arguments, "OnOL", &index_object, &kind, &entries_object, &first_id))
        return NULL;
    Held held;
    Index index;
    const uint8_t *entries;
    if (hold(&held, 0, 0) && read_index(&held, index_object, &index) &&
        (count = read_items(&held, entries_object, sizeof(Entry), 1, 0, &entries)) >= 0)
        file_entries(&index, (size_t)kind, entries, (size_t)count, first_id);
    return finish(&held, OK, count);
}

static PyObject *py_can_write(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *part;
    if (!PyArg_ParseTuple(arguments, "O", &part))
        return NULL;
    Held held;
    uint8_t *start;
    ptrdiff_t size;
    bool is_writable = false;
    if (hold(&held, 0, 0) && (size = read_items(&held, part, 1, 1, PyBUF_WRITABLE, &start)) >= 0) {
        PyThreadState *thread = PyEval_SaveThread();
        is_writable = !size || can_write(start, (size_t)size);
        PyEval_RestoreThread(thread);
    }
    return finish(&held, OK, is_writable);
}

static PyObject *py_put_rows(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *column_object, *rows_object, *values_object;
    ptrdiff_t row_bytes, limit, count;
    if (!PyArg_ParseTuple(arguments, "OnOO", &column_object, &row_bytes, &rows_object,
                          &values_object))
        return NULL;
    Held held;
    uint8_t *column;
    const uint8_t *values;
    const int64_t *rows;
    size_t size = (size_t)row_bytes;
    if (hold(&held, 0, 0) &&
        (limit = read_items(&held, column_object, size, 1, PyBUF_WRITABLE, &column)) >= 0 &&
        (count = read_integers(&held, rows_object, 0, &rows)) >= 0 &&
        require(read_items(&held, values_object, size, 1, 0, &values) == count) &&
        require(are_below(rows, count, limit)))
        for (size_t at = 0; at < (size_t)count; at++)
            copy_by_page(column + (size_t)rows[at] * size, values + at * size, size);
    return finish(&held, OK, 0);
}

static PyObject *py_mark(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *ids_object, *ranges_object, *marks_object;
    if (!PyArg_ParseTuple(arguments, "OOO", &ids_object, &ranges_object, &marks_object))
        return NULL;
    Held held;
    const int64_t *ids;
    Marking marking;
    ptrdiff_t count, range_count, mark_count;
    if (hold(&held, 0, 0) && (count = read_integers(&held, ids_object, 0, &ids)) >= 0 &&
        (range_count = read_items(&held, ranges_object, sizeof(IdRange), sizeof(int64_t), 0,
                                  &marking.ranges)) >= 0 &&
        (mark_count = read_items(&held, marks_object, 1, 1, PyBUF_WRITABLE, &marking.marks)) >= 0) {
        marking.range_count = (size_t)range_count, marking.mark_count = (size_t)mark_count;
        mark(&marking, ids, (size_t)count);
    }
    return finish(&held, OK, 0);
}

static bool read_summand(Held *held, PyObject *tuple, ptrdiff_t rows, ptrdiff_t count,
                         Summand *summand) {
    PyObject *values, *shards, *source;
    unsigned long long seed;
    ptrdiff_t size;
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

static PyObject *py_checksum_rows(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *columns, *rows_object, *records_object;
    unsigned long long first_number;
    if (!PyArg_ParseTuple(arguments, "O!OOK", &PyTuple_Type, &columns, &rows_object,
                          &records_object, &first_number))
        return NULL;
    Held held;
    const int64_t *rows;
    RowRecord *records;
    ptrdiff_t column_count = PyTuple_Size(columns), count, record_count, read = 0;
    Summand *summands = malloc((size_t)(column_count + 1) * sizeof *summands);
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
            checksum_rows(chosen_loops, &(Checksumming){summands, (size_t)read, rows, (size_t)count,
                                                        first_number, records, false});
            PyEval_RestoreThread(thread);
        }
    }
    Status status = summands ? OK : NO_MEMORY;
    free(summands);
    return finish(&held, status, 0);
}

static PyObject *py_use(PyObject *UNUSED(self), PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name))
        return NULL;
    const Loops *all[] = {avx512_loops(), avx2_loops(), neon_loops(), portable_loops()};
    for (size_t at = 0; at < sizeof all / sizeof *all; at++)
        if (all[at] && !strcmp(all[at]->name, name))
            chosen_loops = all[at];
    return Py_BuildValue("s", chosen_loops->name);
}

static PyMethodDef methods[] = {
    {"shard_table", py_shard_table, METH_VARARGS, NULL},
    {"find_distinct", py_find_distinct, METH_VARARGS, NULL},
    {"encode", py_encode, METH_VARARGS, NULL},
    {"take", py_take, METH_VARARGS, NULL},
    {"gather", py_gather, METH_VARARGS, NULL},
    {"check_planes", py_check_planes, METH_VARARGS, NULL},
    {"look_up", py_look_up, METH_VARARGS, NULL},
    {"file_entries", py_file_entries, METH_VARARGS, NULL},
    {"mark", py_mark, METH_VARARGS, NULL},
    {"checksum_rows", py_checksum_rows, METH_VARARGS, NULL},
    {"can_write", py_can_write, METH_VARARGS, NULL},
    {"put_rows", py_put_rows, METH_VARARGS, NULL},
    {"use", py_use, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static bool add_functions(PyObject *dict, PyMethodDef *method) {
    bool is_added = true;
    for (; is_added && method->name; method++) {
        PyObject *function = PyCFunction_NewEx(method, NULL, NULL);
        is_added = function && !PyDict_SetItemString(dict, method->name, function);
        Py_DecRef(function);
    }
    return is_added;
}

/* Python calls it once, through ctypes. The functions in the dict then cost no more to call than
 * those of an extension module. */
__attribute__((visibility("default"))) PyObject *rbstorage_functions(void) {
    PyObject *dict = PyDict_New();
    chosen_loops = portable_loops();
    fill_checksum_keys(), fill_level_tables();
    if (dict && add_functions(dict, methods) && add_functions(dict, ring_methods))
        return dict;
    Py_DecRef(dict);
    return NULL;
}
