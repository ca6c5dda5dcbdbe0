/* `commit` and `append` for Python, and the capsules that they work on. ../ring.py documents them.
 *
 * Both let go of the GIL to encode and to write files. What they call in Python is written in C, so
 * Ctrl-C cannot strike inside them. */
#include "arguments.h"
#include "commit.h"

/* The memory of larger writes is given back. Faulting it in again costs as much as filling it. */
enum { MOST_KEPT_BYTES = 1 << 29 };
static const char POOL[] = "rbstorage.kernel.Pool", RING[] = "rbstorage.kernel.Ring",
                  PROGRESS[] = "rbstorage.kernel.Progress";

/* What a capsule points to. It keeps its arguments, and so the capsules among them, alive. */
typedef struct {
    Held held;
    PyObject *arguments, *long_hash, *short_hash;
    union {
        Pool pool;
        Ring ring;
    };
    Column columns[];
} Capsule;

static void free_capsule(Capsule *capsule) {
    release(&capsule->held);
    Py_DecRef(capsule->arguments);
    free(capsule);
}

static void free_pool(PyObject *object) { free_capsule(PyCapsule_GetPointer(object, POOL)); }

static void free_ring(PyObject *object) { free_capsule(PyCapsule_GetPointer(object, RING)); }

static Capsule *new_capsule(PyObject *arguments, ptrdiff_t columns, ptrdiff_t kinds) {
    Capsule *capsule = calloc(1, sizeof *capsule + (size_t)columns * sizeof(Column));
    if (!capsule)
        return (void *)PyErr_NoMemory();
    Py_IncRef(capsule->arguments = arguments);
    if (hold(&capsule->held, columns, kinds) && require(kinds <= MAX_KINDS))
        return capsule;
    free_capsule(capsule);
    return NULL;
}

static PyObject *wrap(Capsule *capsule, bool is_ready, const char *name, void (*end)(PyObject *)) {
    PyObject *object = is_ready ? PyCapsule_New(capsule, name, end) : NULL;
    if (!object && capsule)
        free_capsule(capsule);
    return object;
}

static void *field_at(uint8_t *memory, ptrdiff_t size, PyObject *places, const char *name,
                      size_t field_bytes) {
    PyObject *place = PyDict_GetItemString(places, name);
    ptrdiff_t offset, bytes;
    bool is_found = require(place) && PyArg_ParseTuple(place, "nn", &offset, &bytes) &&
                    require((size_t)bytes == field_bytes && 0 <= offset && offset + bytes <= size);
    return is_found ? memory + offset : NULL;
}

static bool read_header(Held *held, PyObject *object, PyObject *places, Header *header) {
    uint8_t *memory;
    ptrdiff_t size = read_items(held, object, 1, sizeof(int64_t), PyBUF_WRITABLE, &memory);
#define FIND(type, part, name)                                                                     \
    &&(header->part##_##name = field_at(memory, size, places, #part "." #name, sizeof(type)))
    return size >= 0 HEADER_FIELDS(FIND);
#undef FIND
}

static bool read_kind(Held *held, PyObject *tuple, Kind *kind) {
    PyObject *open, *source;
    long long file_offset = 0;
    if (!PyArg_ParseTuple(tuple, "O&O&nO", as_shards, &kind->shards, as_shape, &kind->shape,
                          &kind->frame_planes, &open))
        return false;
    bool is_read =
        open == Py_None ||
        (PyArg_ParseTuple(open, "OnnniiiL", &source, &kind->table_offset, &kind->data_offset,
                          &kind->most_bytes, &kind->tier, &kind->codec, &kind->fd, &file_offset) &&
         read_shard(held, source, &kind->open) &&
         require(kind->codec != DELTA_CODEC ||
                 (kind->open.has_patches && kind->frame_planes && is_valid_shape(&kind->shape))));
    kind->file_offset = file_offset;
    return is_read;
}

static PyObject *py_pool(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *header, *places, *index, *kinds;
    int codec, is_on_network;
    if (!PyArg_ParseTuple(arguments, "OOOO!ip", &header, &places, &index, &PyTuple_Type, &kinds,
                          &codec, &is_on_network))
        return NULL;
    Capsule *capsule = new_capsule(arguments, 0, PyTuple_Size(kinds));
    if (!capsule)
        return NULL;
    Pool *pool = &capsule->pool;
    pool->loops = chosen_loops, pool->codec = codec, pool->is_on_network = is_on_network;
    pool->kind_count = (size_t)PyTuple_Size(kinds);
    bool is_ready = read_header(&capsule->held, header, places, &pool->header) &&
                    read_index(&capsule->held, index, &pool->index);
    for (ptrdiff_t at = 0; is_ready && at < PyTuple_Size(kinds); at++)
        is_ready = read_kind(&capsule->held, PyTuple_GetItem(kinds, at), &pool->kinds[at]);
    return wrap(capsule, is_ready, POOL, free_pool);
}

static bool read_column(Held *held, PyObject *tuple, const Ring *ring, Column *column) {
    PyObject *rows;
    unsigned long long seed;
    int copies_on_write;
    ptrdiff_t size;
    if (!PyArg_ParseTuple(tuple, "OKip", &rows, &seed, &column->kind, &copies_on_write) ||
        (size = read_items(held, rows, 1, 1, PyBUF_WRITABLE, &column->data)) < 0)
        return false;
    column->row_bytes = (size_t)size / ring->max_rows;
    column->seed = seed, column->copies_on_write = copies_on_write;
    return require(NO_KIND <= column->kind && column->kind < (int)ring->pool->kind_count);
}

/* Every column of the kind must be listed, and the lags must cover their planes. */
static bool read_kind_columns(Held *held, PyObject *tuple, Ring *ring, int kind) {
    KindColumns *own = &ring->of_kind[kind];
    PyObject *numbers, *lags;
    ptrdiff_t count, row_planes;
    if (!PyArg_ParseTuple(tuple, "OOi", &numbers, &lags, &own->plane_ndim) ||
        (count = read_integers(held, numbers, 0, &own->numbers)) < 0 ||
        (row_planes = read_integers(held, lags, 0, &own->lags)) < 0 ||
        !require(are_below(own->numbers, count, (ptrdiff_t)ring->column_count)))
        return false;
    own->count = (size_t)count, own->row_planes = (size_t)row_planes;
    size_t listed_bytes = 0, all_bytes = 0;
    for (size_t at = 0; at < own->count; at++)
        if (ring->columns[own->numbers[at]].kind == kind)
            listed_bytes += ring->columns[own->numbers[at]].row_bytes;
    for (size_t number = 0; number < ring->column_count; number++)
        all_bytes += ring->columns[number].kind == kind ? ring->columns[number].row_bytes : 0;
    return require(listed_bytes == all_bytes && all_bytes == own->row_planes * sizeof(int64_t));
}

static PyObject *py_ring(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *pool_object, *columns, *kinds, *hidden, *long_hash, *short_hash;
    long long generation, files_epoch, most_kept;
    unsigned long long version;
    Ring ring = {0};
    Capsule *pool, *capsule;
    if (!PyArg_ParseTuple(arguments, "OO!O!On(LLK)(iiii)Ld(OO)", &pool_object, &PyTuple_Type,
                          &columns, &PyTuple_Type, &kinds, &hidden, &ring.width, &generation,
                          &files_epoch, &version, &ring.state_fd, &ring.redo_fd, &ring.ram_redo_fd,
                          &ring.lock_fd, &most_kept, &ring.lease_seconds, &long_hash,
                          &short_hash) ||
        !(pool = PyCapsule_GetPointer(pool_object, POOL)) ||
        !(capsule = new_capsule(arguments, PyTuple_Size(columns), PyTuple_Size(kinds))))
        return NULL;
    capsule->long_hash = long_hash, capsule->short_hash = short_hash;
    ring.pool = &pool->pool, ring.columns = capsule->columns;
    ring.column_count = (size_t)PyTuple_Size(columns) - 1, ring.version = version;
    ring.generation = generation, ring.files_epoch = files_epoch;
    ring.most_kept_record_bytes = most_kept;
    ptrdiff_t max_rows = read_items(&capsule->held, hidden, 1, 1, PyBUF_WRITABLE, &ring.hidden);
    ring.max_rows = (size_t)max_rows;
    bool is_ready = require(max_rows > 0 && ring.width && PyTuple_Size(columns) &&
                            (size_t)PyTuple_Size(kinds) == ring.pool->kind_count);
    for (ptrdiff_t at = 0; is_ready && at < PyTuple_Size(columns); at++)
        is_ready =
            read_column(&capsule->held, PyTuple_GetItem(columns, at), &ring, &capsule->columns[at]);
    is_ready = is_ready && require(ring.columns[ring.column_count].row_bytes == sizeof(RowRecord));
    for (int kind = 0; is_ready && kind < PyTuple_Size(kinds); kind++)
        is_ready = read_kind_columns(&capsule->held, PyTuple_GetItem(kinds, kind), &ring, kind);
    capsule->ring = ring;
    return wrap(capsule, is_ready, RING, free_ring);
}

static void free_progress(PyObject *object) {
    Progress *progress = PyCapsule_GetPointer(object, PROGRESS);
    trim(progress, 0);
    free(progress);
}

static PyObject *py_progress(PyObject *UNUSED(self), PyObject *UNUSED(arguments)) {
    Progress *progress = calloc(1, sizeof *progress);
    PyObject *object = progress ? PyCapsule_New(progress, PROGRESS, free_progress) : NULL;
    if (!object)
        free(progress);
    return progress ? object : PyErr_NoMemory();
}

struct Host {
    PyObject *long_hash, *short_hash, *addresses, *kept;
    PyThreadState *thread;
};

void host_pause(Host *host) { host->thread = PyEval_SaveThread(); }

void host_resume(Host *host) { PyEval_RestoreThread(host->thread); }

Reason host_check_values(Host *host) {
    for (ptrdiff_t at = 0; at + 1 < PyList_Size(host->addresses); at += 2) {
        PyObject *now = PyObject_CallFunctionObjArgs(PyList_GetItem(host->addresses, at), NULL);
        if (!now)
            return HOST_FAILED;
        void *address = PyLong_AsVoidPtr(now);
        Py_DecRef(now);
        if (address != PyLong_AsVoidPtr(PyList_GetItem(host->addresses, at + 1)))
            return MOVED;
    }
    return DONE;
}

bool host_digests(Host *host, const uint8_t *planes, size_t size, size_t count, uint8_t *digests) {
    bool is_done = true;
    for (size_t at = 0; is_done && at < count; at++)
        is_done = call_hash(host->long_hash, planes + at * size, size, digests + at * DIGEST_BYTES,
                            DIGEST_BYTES);
    return is_done;
}

bool host_short_digest(Host *host, const void *bytes, size_t size, uint8_t *digest) {
    return call_hash(host->short_hash, bytes, size, digest, sizeof(uint64_t));
}

static bool read_text(PyObject *object, Input *text) {
    char *start = "";
    ptrdiff_t size = 0;
    if (object && PyBytes_AsStringAndSize(object, &start, &size))
        return false;
    *text = (Input){(uint8_t *)start, (uint8_t *)start + size};
    return require(size <= SIZE_MASK);
}

bool host_texts(Host *host, void *const *objects, size_t count, Input *texts, uint8_t *digests) {
    bool is_done = true;
    memset(digests, 0, count * DIGEST_BYTES);
    for (size_t at = 0; is_done && at < count; at++)
        is_done = read_text(objects[at], &texts[at]) &&
                  (texts[at].at == texts[at].end ||
                   call_hash(host->long_hash, texts[at].at, (size_t)(texts[at].end - texts[at].at),
                             digests + at * DIGEST_BYTES, DIGEST_BYTES));
    return is_done;
}

uint8_t *host_keep(Host *host, size_t size) {
    char *start = NULL;
    ptrdiff_t length;
    if ((host->kept = PyBytes_FromStringAndSize(NULL, (ptrdiff_t)size)))
        PyBytes_AsStringAndSize(host->kept, &start, &length);
    return (uint8_t *)start;
}

/* Python's answer to NEED_ENCODE: the bytes end to end, and each plane's size with its encoding. */
static bool read_encoded(Held *held, PyObject *answer, Piece *piece) {
    PyObject *bytes_object, *sizes_object;
    const uint8_t *bytes;
    const int64_t *sizes;
    ptrdiff_t size, count, total = 0;
    if (answer == Py_None)
        return true;
    if (!PyArg_ParseTuple(answer, "OO", &bytes_object, &sizes_object) ||
        (size = read_items(held, bytes_object, 1, 1, 0, &bytes)) < 0 ||
        (count = read_integers(held, sizes_object, 0, &sizes)) < 0 ||
        !require(piece->first_id && !piece->has_entries && (size_t)count <= piece->count))
        return false;
    if (!reserve(&piece->bytes, (size_t)size))
        return PyErr_NoMemory();
    memcpy(piece->bytes.data, bytes, (size_t)size);
    for (ptrdiff_t at = 0; at < count; at++) {
        ((Entry *)piece->entries.data)[at].size = (uint32_t)sizes[at];
        total += sizes[at] & SIZE_MASK;
    }
    piece->count = (size_t)count;
    return require(total == size);
}

/* Copies of the next planes, for the reasons that need them. Otherwise an empty list. */
static PyObject *next_planes(Reason reason, const Pool *pool, const NewPlanes *planes,
                             const Piece *piece) {
    size_t count = reason == NEED_ENCODE  ? piece->count
                   : reason == NEED_SHARD ? piece_planes(pool, planes)
                                          : 0;
    /* Only a codec with a reference looks past the first plane to open a shard. */
    if (pool->codec == NO_CODEC || pool->codec == DELTA_CODEC)
        count = at_most(count, 1);
    PyObject *list = PyList_New(0);
    for (size_t at = 0; list && at < count; at++) {
        Input plane = new_plane_at(pool, planes, at);
        PyObject *copy = PyBytes_FromStringAndSize((const char *)plane.at, plane.end - plane.at);
        if (!copy || PyList_Append(list, copy))
            Py_DecRef(list), list = NULL;
        Py_DecRef(copy);
    }
    return list;
}

/* None after DONE, and otherwise the fields of a `Request`. */
static PyObject *request_for(Reason reason, const Pool *pool, const NewPlanes *planes,
                             const Progress *progress) {
    if (reason == DONE)
        return Py_BuildValue("");
    if (reason >= OUT_OF_MEMORY)
        return reason == OUT_OF_MEMORY ? PyErr_NoMemory() : NULL;
    const Piece *piece = &progress->piece;
    return Py_BuildValue("inLnNd", (int)reason, (ptrdiff_t)planes->kind,
                         (long long)progress->amount,
                         (ptrdiff_t)(piece->size + piece->count * sizeof(Entry)),
                         next_planes(reason, pool, planes, piece), placed_share(progress));
}

/* The rows lie end to end from an address, for which the caller vouches. */
static bool read_address(PyObject *number, size_t plane_bytes, size_t planes, Array *array) {
    *array = (Array){
        .data = PyLong_AsVoidPtr(number),
        .item_bytes = 1,
        .planes = planes,
        .plane_bytes = plane_bytes,
        .channels = 1,
    };
    return require(array->data);
}

static bool read_values(Held *held, PyObject *list, const Ring *ring, size_t rows) {
    for (size_t number = 0; number < ring->column_count; number++) {
        const Column *column = &ring->columns[number];
        PyObject *object = PyList_GetItem(list, (ptrdiff_t)number);
        Array *array = &held->arrays[number];
        *array = (Array){0};
        if (object == Py_None)
            continue;
        size_t plane_bytes =
            column->kind == NO_KIND ? 0 : ring->pool->kinds[column->kind].shape.plane_bytes;
        int plane_ndim = plane_bytes ? ring->of_kind[column->kind].plane_ndim : WHOLE;
        size_t size = rows * column->row_bytes;
        bool is_text = column->kind != NO_KIND && !plane_bytes;
        if (PyObject_CheckBuffer(object) || is_text
                ? !read_array(held, object, plane_ndim, 0, array)
                : !read_address(object, plane_bytes ? plane_bytes : size,
                                plane_bytes ? size / sizeof(int64_t) : 1, array))
            return false;
        /* An array of texts has an object in the place of each id. */
        bool agrees = plane_bytes ? array->plane_bytes == plane_bytes &&
                                        array->planes * sizeof(int64_t) == size
                                  : array->plane_bytes == size;
        if (!require(agrees))
            return false;
    }
    return true;
}

/* From an array, or from one number, which is then kept in `*one`. Returns their count, or -1. */
static ptrdiff_t read_rows(Held *held, PyObject *object, int64_t *one, const int64_t **rows) {
    if (PyObject_CheckBuffer(object))
        return read_integers(held, object, 0, rows);
    *one = PyLong_AsLongLong(object), *rows = one;
    return 1;
}

static PyObject *py_commit(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *ring_object, *progress_object, *rows, *values, *addresses, *receipts,
        *answer = Py_None;
    int is_whole, moves_cursor, is_undoable, step = TRY;
    Write write;
    int64_t one_row;
    Capsule *capsule;
    Progress *progress;
    if (!PyArg_ParseTuple(arguments, "OOOO!O!npppO!|iO", &ring_object, &progress_object, &rows,
                          &PyList_Type, &values, &PyList_Type, &addresses, &write.given_rows,
                          &is_whole, &moves_cursor, &is_undoable, &PyList_Type, &receipts, &step,
                          &answer) ||
        !(capsule = PyCapsule_GetPointer(ring_object, RING)) ||
        !(progress = PyCapsule_GetPointer(progress_object, PROGRESS)))
        return NULL;
    const Ring *ring = &capsule->ring;
    Held held;
    PyObject *result = NULL;
    ptrdiff_t count;
    if (hold(&held, (ptrdiff_t)ring->column_count, 0) &&
        require((size_t)PyList_Size(values) == ring->column_count) &&
        (count = read_rows(&held, rows, &one_row, &write.rows)) >= 0 &&
        require(are_below(write.rows, count, (ptrdiff_t)ring->max_rows)) &&
        read_values(&held, values, ring, (size_t)count) &&
        read_encoded(&held, answer, &progress->piece)) {
        write.values = held.arrays, write.count = (size_t)count, write.is_whole = is_whole;
        write.moves_cursor = moves_cursor, write.is_undoable = is_undoable;
        Host host = {capsule->long_hash, capsule->short_hash, addresses, NULL, NULL};
        Reason reason = commit(ring, progress, &write, (Step)step, &host);
        const Shared *shared = &progress->shared[at_most(progress->kind, MAX_KINDS - 1)];
        if (!progress->has_landed || !PyList_Append(receipts, host.kept ? host.kept : Py_None))
            result = request_for(reason, ring->pool, &shared->new_planes, progress);
        if (progress->has_landed && write.count > 1)
            trim(progress, MOST_KEPT_BYTES);
        Py_DecRef(host.kept);
    }
    release(&held);
    return result;
}

static PyObject *py_copy_values(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *values, *out, *result = NULL;
    Host host = {0};
    Held held;
    Array array;
    uint8_t *flat;
    ptrdiff_t size;
    if (!PyArg_ParseTuple(arguments, "OOO!", &values, &out, &PyList_Type, &host.addresses))
        return NULL;
    if (hold(&held, 0, 0) && read_array(&held, values, WHOLE, 0, &array) &&
        (size = read_items(&held, out, 1, 1, PyBUF_WRITABLE, &flat)) >= 0 &&
        require((size_t)size == array.plane_bytes)) {
        Reason reason = host_check_values(&host);
        if (reason == DONE && size)
            read_plane(chosen_loops, &array, array.data, flat);
        result = reason == HOST_FAILED ? NULL : Py_BuildValue("i", reason == DONE);
    }
    release(&held);
    return result;
}

static bool read_planes(Held *held, PyObject *object, size_t plane_bytes, ptrdiff_t count,
                        Buffer *texts, NewPlanes *planes) {
    if (plane_bytes)
        return require(read_items(held, object, plane_bytes, 1, 0, &planes->planes) == count);
    if (!reserve(texts, (size_t)count * sizeof(Input)))
        return PyErr_NoMemory();
    planes->texts = texts->data;
    bool is_read = require(PyList_Size(object) == count);
    for (ptrdiff_t at = 0; is_read && at < count; at++)
        is_read = read_text(PyList_GetItem(object, at), (Input *)texts->data + at);
    return is_read;
}

static PyObject *py_append(PyObject *UNUSED(self), PyObject *arguments) {
    PyObject *pool_object, *progress_object, *data, *digests, *likes, *positions, *ids, *answer;
    NewPlanes planes = {0};
    Capsule *capsule;
    Progress *progress;
    int tier, step;
    if (!PyArg_ParseTuple(arguments, "OOn(OOOOO)piO", &pool_object, &progress_object, &planes.kind,
                          &data, &digests, &likes, &positions, &ids, &tier, &step, &answer) ||
        !(capsule = PyCapsule_GetPointer(pool_object, POOL)) ||
        !(progress = PyCapsule_GetPointer(progress_object, PROGRESS)))
        return NULL;
    const Pool *pool = &capsule->pool;
    Shared *shared = progress->shared;
    Held held;
    PyObject *result = NULL;
    ptrdiff_t all, count, id_count;
    if (step == BEGIN)
        shared->new_planes.done = 0, progress->piece.first_id = 0;
    if (hold(&held, 0, 0) && require(planes.kind < pool->kind_count) &&
        (all = read_items(&held, digests, DIGEST_BYTES, 1, 0, &planes.digests)) >= 0 &&
        read_planes(&held, data, pool->kinds[planes.kind].shape.plane_bytes, all, &shared->texts,
                    &planes) &&
        require(read_integers(&held, likes, 0, &planes.likes) == all) &&
        (count = read_integers(&held, positions, 0, &planes.positions)) >= 0 &&
        require(are_below(planes.positions, count, all)) &&
        require((id_count = read_integers(&held, ids, PyBUF_WRITABLE, &planes.ids)) >= all) &&
        read_encoded(&held, answer, &progress->piece)) {
        planes.count = (size_t)count, planes.id_count = (size_t)id_count;
        planes.plane_count = (size_t)all, planes.done = shared->new_planes.done;
        PyThreadState *thread = PyEval_SaveThread();
        Reason reason = DONE;
        while (planes.done < planes.count && !reason)
            reason = append_piece(pool, &planes, &progress->piece, tier);
        PyEval_RestoreThread(thread);
        shared->new_planes.done = planes.done, progress->amount = progress->piece.amount;
        result = request_for(reason, pool, &planes, progress);
    }
    release(&held);
    return result;
}

PyMethodDef ring_methods[] = {
    {"pool", py_pool, METH_VARARGS, NULL},
    {"ring", py_ring, METH_VARARGS, NULL},
    {"progress", py_progress, METH_VARARGS, NULL},
    {"commit", py_commit, METH_VARARGS, NULL},
    {"copy_values", py_copy_values, METH_VARARGS, NULL},
    {"append", py_append, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
