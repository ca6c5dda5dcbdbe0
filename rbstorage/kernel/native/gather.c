#include "gather.h"

#include <pthread.h>
#include <stdatomic.h>

/* A batch this large leaves the processor's own cache before anything can read it. */
enum { STREAMED_BYTES = 1 << 20 };
/* Starting a thread costs about as much as writing a megabyte. More than a few gain little, since
 * they share the memory's bandwidth. */
enum { BYTES_FOR_A_THREAD = 1 << 21, MOST_THREADS = 4, STRETCHES = 8, STACK_BYTES = 1 << 20 };
enum { COLOURS = 3, PIECE_PIXELS = 4096 };
/* How many planes ahead table entries are fetched, and then the bytes that they point to. */
enum { ENTRIES_AHEAD = 32, STORED_AHEAD = 16 };
/* A plane's bases are usually among the slots just before it. Of a large patch only the start is
 * fetched, since its decoder fetches the rest. */
enum { LIKELY_BASES = 32, MOST_FETCHED_BYTES = 128 };

/* A place in the order. It remembers its shard, which is usually the next plane's too. */
typedef struct {
    const Shard *shard;
    size_t slot;
    int64_t id;
    /* How far the id has moved since the plane before. */
    uint64_t step;
} Cursor;

/* False past the end, and if no shard has the plane. */
static bool move(Cursor *cursor, const Gathering *gathering, size_t position) {
    if (position >= gathering->count)
        return false;
    int64_t id = gathering->ids[gathering->order[position]];
    cursor->step = (uint64_t)id - (uint64_t)cursor->id, cursor->id = id;
    if (!cursor->shard || !holds(cursor->shard, id))
        cursor->shard = shard_with(gathering->shards, id);
    cursor->slot = cursor->shard ? (size_t)(id - cursor->shard->first_id) : 0;
    return cursor->shard;
}

static void prefetch(const uint8_t *bytes, size_t start, size_t stop) {
    for (; start < stop; start += CACHE_LINE_BYTES)
        __builtin_prefetch(bytes + start, 0, 2);
}

static void prefetch_entries(const Cursor *at) {
    size_t first = at->slot + 1 - at_most(at_most(at->step, LIKELY_BASES), at->slot + 1);
    prefetch(at->shard->table, first * sizeof(Entry), (at->slot + 1) * sizeof(Entry));
}

static void prefetch_stored(const Cursor *at, size_t plane_bytes) {
    Entry entry = entry_of(at->shard, at->slot);
    size_t size = at_most(entry.size & SIZE_MASK, MOST_FETCHED_BYTES);
    size_t back =
        at_most(at_most(at->step - 1, LIKELY_BASES) * size, at_most(entry.offset, plane_bytes));
    prefetch(at->shard->data, entry.offset - back, at_most(entry.offset + size, at->shard->size));
}

static Status read_at(Decoder *decoder, const Cursor *at, const uint8_t **bytes) {
    if (at->shard->has_patches)
        return decode_plane(decoder, at->shard, at->slot, bytes);
    if (at->slot >= at->shard->size / decoder->plane_bytes)
        return DAMAGED;
    *bytes = at->shard->data + at->slot * decoder->plane_bytes;
    return OK;
}

/* The output that has a plane, and where the plane starts. */
static const Array *target_of(const Gathering *gathering, size_t position, uint8_t **start) {
    size_t plane = (size_t)gathering->order[position];
    const Array *out = gathering->outs;
    for (; plane >= out->planes; out++)
        plane -= out->planes;
    *start = plane_at(out, plane);
    return out;
}

static void put_bytes(const Decoder *decoder, const Gathering *gathering, uint8_t *target,
                      const uint8_t *bytes, size_t size) {
    if (gathering->count * decoder->plane_bytes >= STREAMED_BYTES)
        decoder->loops->stream(target, bytes, size);
    else
        memcpy(target, bytes, size);
}

/* If the next three planes are the interleaved colours at `pixels`, write them in one pass. */
static bool put_colours(Decoder *decoder, const Gathering *gathering, size_t position,
                        uint8_t *pixels) {
    Cursor at[COLOURS] = {0};
    const uint8_t *planes[COLOURS];
    for (size_t colour = 0; colour < COLOURS; colour++) {
        uint8_t *start;
        if (!move(&at[colour], gathering, position + colour) ||
            target_of(gathering, position + colour, &start)->channels != COLOURS ||
            start != pixels + colour)
            return false;
    }
    for (size_t colour = 0; colour < COLOURS; colour++)
        if (read_at(decoder, &at[colour], &planes[colour]) != OK)
            return false;
    for (size_t colour = 0; colour < COLOURS; colour++)
        if (at[colour].shard->has_patches &&
            !still_has(decoder, at[colour].shard, at[colour].slot, planes[colour]))
            return false;
    uint8_t piece[COLOURS * PIECE_PIXELS];
    for (size_t done = 0; done < decoder->plane_bytes; done += PIECE_PIXELS) {
        size_t count = at_most(decoder->plane_bytes - done, PIECE_PIXELS);
        decoder->loops->interleave(piece, planes[0] + done, planes[1] + done, planes[2] + done,
                                   count);
        put_bytes(decoder, gathering, pixels + COLOURS * done, piece, COLOURS * count);
    }
    return true;
}

/* One thread's part in a gathering. Threads take stretches of the order until none is left, so one
 * that starts late, or on a busy core, only does less. */
typedef struct {
    const Gathering *gathering;
    atomic_size_t *next;
    size_t stretch, failed_at;
    Status status;
    Decoder decoder;
    pthread_t thread;
} Worker;

/* Returns the position that failed, or `stop`. */
static size_t fill(Worker *worker, size_t position, size_t stop) {
    const Gathering *gathering = worker->gathering;
    Decoder *decoder = &worker->decoder;
    Cursor at = {0}, entries = {0}, stored = {0};
    for (size_t fetched = position, read = position; position < stop; position++) {
        for (; fetched < at_most(position + ENTRIES_AHEAD, stop); fetched++)
            if (move(&entries, gathering, fetched) && entries.shard->has_patches)
                prefetch_entries(&entries);
        for (; read < at_most(position + STORED_AHEAD, stop); read++)
            if (move(&stored, gathering, read) && stored.shard->has_patches && stored.step)
                prefetch_stored(&stored, decoder->plane_bytes);
        uint8_t *target;
        const uint8_t *bytes;
        const Array *out = target_of(gathering, position, &target);
        if (out->channels == COLOURS && put_colours(decoder, gathering, position, target)) {
            position += COLOURS - 1;
            continue;
        }
        worker->status = move(&at, gathering, position) ? read_at(decoder, &at, &bytes) : DAMAGED;
        if (worker->status != OK)
            return position;
        if (out->channels == 1)
            put_bytes(decoder, gathering, target, bytes, out->plane_bytes);
        else
            write_plane(decoder->loops, out, target, bytes);
    }
    return stop;
}

static void *work(void *argument) {
    Worker *worker = argument;
    size_t start, count = worker->gathering->count;
    while (worker->status == OK &&
           (start = atomic_fetch_add(worker->next, worker->stretch)) < count)
        worker->failed_at = fill(worker, start, at_most(start + worker->stretch, count));
    worker->decoder.loops->finish_streaming();
    return NULL;
}

static size_t useful_threads(const Gathering *gathering) {
    for (size_t at = 0; at < gathering->out_count; at++)
        if (gathering->outs[at].channels > 1)
            return 1; /* Inserting a channel rewrites the others. */
    if (gathering->plane_bytes > BYTES_FOR_A_THREAD)
        return 1; /* Each thread would need room for several of them. */
    size_t worthwhile = gathering->count * gathering->plane_bytes / BYTES_FOR_A_THREAD;
    worthwhile = at_most(at_most(worthwhile, gathering->threads), MOST_THREADS);
    return worthwhile ? worthwhile : 1;
}

/* It gets its memory from this thread, because malloc would reserve 64 MB for a new one. */
static bool start(Worker *worker) {
    pthread_attr_t attributes;
    if (!decoder_reserve(&worker->decoder) || pthread_attr_init(&attributes))
        return false;
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    bool has_started = !pthread_create(&worker->thread, &attributes, work, worker);
    pthread_attr_destroy(&attributes);
    return has_started;
}

Status gather(const Loops *loops, const Gathering *gathering, size_t *failed) {
    Worker workers[MOST_THREADS];
    atomic_size_t next = 0;
    size_t count = useful_threads(gathering), started = 1, failed_at = SIZE_MAX;
    size_t stretch = count == 1 ? gathering->count : divide_up(gathering->count, STRETCHES * count);
    for (size_t at = 0; at < count; at++) {
        workers[at] = (Worker){.gathering = gathering, .next = &next, .stretch = stretch};
        decoder_init(&workers[at].decoder, loops, gathering->plane_bytes, gathering->row_bytes);
    }
    while (started < count && start(&workers[started]))
        started++;
    work(workers);
    Status status = OK;
    for (size_t at = 0; at < count; at++) {
        if (at && at < started)
            pthread_join(workers[at].thread, NULL);
        if (workers[at].status != OK && workers[at].failed_at < failed_at)
            status = workers[at].status, failed_at = workers[at].failed_at;
        decoder_free(&workers[at].decoder);
    }
    *failed = status == OK ? 0 : (size_t)gathering->order[failed_at];
    return status;
}
