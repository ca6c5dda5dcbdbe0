#include "gather.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "openmp.h"

/* A batch this large leaves the processor's own cache before anything can read it. */
enum { STREAMED_BYTES = 1 << 20 };
/* Starting a thread costs about as much as writing a megabyte, and waking one of OpenMP's far less.
 * More than a few gain little, since they share the memory's bandwidth. */
enum { BYTES_FOR_A_THREAD = 1 << 21, BYTES_FOR_AN_OPENMP_THREAD = 1 << 19 };
enum { MOST_THREADS = 4, STRETCHES = 8, STACK_BYTES = 1 << 20 };
/* Fetching ahead starts again in each stretch. */
enum { FEWEST_PLANES_IN_A_STRETCH = 128 };
enum { PIECE_PIXELS = 1024, ROWS_AHEAD = 32 };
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

/* Rows are scattered, so they are asked for well before they are copied. */
void take(const Taking *columns, size_t column_count, const int64_t *rows, size_t count) {
    for (const Taking *each = columns; each < columns + column_count; each++)
        for (size_t at = 0; at < at_most(count, ROWS_AHEAD); at++)
            prefetch(each->data + (size_t)rows[at] * each->row_bytes, 0, 1);
    for (const Taking *each = columns; each < columns + column_count; each++)
        for (size_t at = 0, size = each->row_bytes; size && at < count; at++) {
            if (at + ROWS_AHEAD < count)
                prefetch(each->data + (size_t)rows[at + ROWS_AHEAD] * size, 0, 1);
            memcpy(each->out + at * size, each->data + (size_t)rows[at] * size, size);
        }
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
    if (at->slot >= at->shard->size / decoder->whole.shape.plane_bytes)
        return DAMAGED;
    *bytes = at->shard->data + at->slot * decoder->whole.shape.plane_bytes;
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
    if (gathering->count * decoder->whole.shape.plane_bytes >= STREAMED_BYTES)
        decoder->loops->stream(target, bytes, size);
    else
        memcpy(target, bytes, size);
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
    /* With more than one channel, the planes of the last image, and the id of each. */
    size_t channels;
    uint8_t *image;
    int64_t image_ids[MOST_CHANNELS];
} Worker;

/* Put a plane in its channel of the worker's image. The image before often has it, in a later
 * channel, and the decoder would have to start again from the root. */
static Status read_channel(Worker *worker, const Cursor *at, size_t channel) {
    size_t size = worker->gathering->shape.plane_bytes, found = channel;
    while (found < worker->channels && worker->image_ids[found] != at->id)
        found++;
    const uint8_t *bytes = worker->image + found * size;
    Status status = found < worker->channels ? OK : read_at(&worker->decoder, at, &bytes);
    if (status == OK && found != channel)
        memcpy(worker->image + channel * size, bytes, size), worker->image_ids[channel] = at->id;
    return status;
}

static void put_image(const Worker *worker, uint8_t *pixels) {
    const Decoder *decoder = &worker->decoder;
    size_t channels = worker->channels;
    uint8_t piece[(PIECE_PIXELS + 1) * MOST_CHANNELS];
    for (size_t done = 0; done < decoder->whole.shape.plane_bytes; done += PIECE_PIXELS) {
        size_t count = at_most(decoder->whole.shape.plane_bytes - done, PIECE_PIXELS);
        decoder->loops->interleave(piece, worker->image + done, decoder->whole.shape.plane_bytes,
                                   count, channels);
        put_bytes(decoder, worker->gathering, pixels + channels * done, piece, channels * count);
    }
}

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
                prefetch_stored(&stored, decoder->whole.shape.plane_bytes);
        uint8_t *target;
        const uint8_t *bytes = NULL;
        const Array *out = target_of(gathering, position, &target);
        size_t channel = worker->image ? position % worker->channels : 0;
        worker->status = !move(&at, gathering, position) ? DAMAGED
                         : worker->image                 ? read_channel(worker, &at, channel)
                                                         : read_at(decoder, &at, &bytes);
        if (worker->status != OK)
            return position;
        if (worker->image && channel == worker->channels - 1)
            put_image(worker, target - channel);
        else if (!worker->image && out->channels == 1)
            put_bytes(decoder, gathering, target, bytes, out->plane_bytes);
        else if (!worker->image)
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

typedef struct {
    Worker *workers;
    size_t count;
    atomic_size_t joined;
} Team;

static void join_team(void *argument) {
    Team *team = argument;
    size_t place = atomic_fetch_add(&team->joined, 1);
    if (place < team->count)
        work(&team->workers[place]);
}

static size_t useful_threads(const Gathering *gathering, size_t channels, size_t bytes_for_each) {
    for (size_t at = 0; at < gathering->out_count; at++)
        if (gathering->outs[at].channels > channels)
            return 1; /* Inserting a channel rewrites the others. */
    if (gathering->shape.plane_bytes > BYTES_FOR_A_THREAD)
        return 1; /* Each thread would need room for several of them. */
    size_t worthwhile = gathering->count * gathering->shape.plane_bytes / bytes_for_each;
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

/* `order` has the `channels` planes of each image side by side. */
static Status gather_in_order(const Loops *loops, const Gathering *gathering, size_t channels,
                              size_t *failed) {
    Worker workers[MOST_THREADS];
    atomic_size_t next = 0;
    size_t count = useful_threads(gathering, channels, BYTES_FOR_AN_OPENMP_THREAD);
    bool uses_openmp = count > 1 && has_openmp();
    if (!uses_openmp)
        count = useful_threads(gathering, channels, BYTES_FOR_A_THREAD);
    size_t started = 1, failed_at = SIZE_MAX;
    size_t for_each = divide_up(gathering->count, count * FEWEST_PLANES_IN_A_STRETCH);
    size_t stretches = count == 1 ? 1 : at_most(for_each, STRETCHES) * count;
    size_t stretch = divide_up(gathering->count / channels, stretches) * channels;
    size_t image_bytes = channels * gathering->shape.plane_bytes;
    uint8_t *images = channels > 1 ? malloc(count * image_bytes) : NULL;
    if (channels > 1 && !images)
        return NO_MEMORY;
    for (size_t at = 0; at < count; at++) {
        Worker *worker = &workers[at];
        *worker = (Worker){.gathering = gathering, .next = &next, .stretch = stretch};
        worker->channels = channels, worker->image = images ? images + at * image_bytes : NULL;
        memset(worker->image_ids, -1, sizeof worker->image_ids);
        decoder_init(&worker->decoder, loops, &gathering->shape);
    }
    if (uses_openmp) {
        run_on_openmp(join_team, &(Team){.workers = workers, .count = count});
    } else {
        while (started < count && start(&workers[started]))
            started++;
        work(workers);
    }
    Status status = OK;
    for (size_t at = 0; at < count; at++) {
        if (at && at < started)
            pthread_join(workers[at].thread, NULL);
        if (workers[at].status != OK && workers[at].failed_at < failed_at)
            status = workers[at].status, failed_at = workers[at].failed_at;
        decoder_free(&workers[at].decoder);
    }
    free(images);
    *failed = status == OK ? 0 : (size_t)gathering->order[failed_at];
    return status;
}

/* n, if in every output each n planes in turn are all the interleaved channels of one image. */
static size_t interleaved_channels(const Gathering *gathering) {
    size_t channels = gathering->count ? gathering->outs->channels : 1;
    for (const Array *out = gathering->outs; out < gathering->outs + gathering->out_count; out++) {
        size_t side_by_side = 1;
        for (int axis = out->ndim - out->plane_ndim - 1; axis >= 0; axis--)
            if (side_by_side < channels && out->shape[axis] > 1) {
                if (out->strides[axis] != (ptrdiff_t)side_by_side)
                    return 1;
                side_by_side *= (size_t)out->shape[axis];
            }
        if (out->channels != channels || side_by_side != channels)
            return 1;
    }
    return channels;
}

/* A radix sort of `planes` by their ids. Returns whichever of the two arrays then has them. */
static int64_t *sort_by_id(const int64_t *ids, int64_t *planes, int64_t *spare, size_t count) {
    uint64_t varying = 0;
    for (size_t at = 0; at < count; at++)
        varying |= (uint64_t)(ids[planes[at]] ^ ids[planes[0]]);
    for (int shift = 0; shift < 64; shift += 8) {
        if (!(varying >> shift & 255))
            continue;
        size_t starts[257] = {0};
        for (size_t at = 0; at < count; at++)
            starts[((uint64_t)ids[planes[at]] >> shift & 255) + 1]++;
        for (size_t byte = 1; byte < 256; byte++)
            starts[byte] += starts[byte - 1];
        for (size_t at = 0; at < count; at++)
            spare[starts[(uint64_t)ids[planes[at]] >> shift & 255]++] = planes[at];
        int64_t *sorted = spare;
        spare = planes, planes = sorted;
    }
    return planes;
}

/* In the order of their ids, planes are decoded once each, and after their bases. */
Status gather(const Loops *loops, const Gathering *gathering, size_t *failed) {
    if (gathering->order)
        return gather_in_order(loops, gathering, 1, failed);
    size_t channels = interleaved_channels(gathering), images = gathering->count / channels;
    int64_t *order = malloc((gathering->count + 2 * images + 1) * sizeof *order);
    if (!order)
        return NO_MEMORY;
    int64_t *firsts = order + gathering->count;
    for (size_t image = 0; image < images; image++)
        firsts[image] = (int64_t)(image * channels);
    firsts = sort_by_id(gathering->ids, firsts, firsts + images, images);
    for (size_t image = 0; image < images; image++)
        for (size_t channel = 0; channel < channels; channel++)
            order[image * channels + channel] = firsts[image] + (int64_t)channel;
    Gathering ordered = *gathering;
    ordered.order = order;
    Status status = gather_in_order(loops, &ordered, channels, failed);
    free(order);
    return status;
}
