#include "batch.h"

#include <stdlib.h>
#include <string.h>

/* A batch this large leaves the processor's own cache before anything can read it. */
enum { STREAMED_BYTES = 1 << 22 };
/* Planes with one fingerprint that are compared before another is taken for distinct. */
enum { MOST_COMPARISONS = 8 };
enum { PLACES_AHEAD = 48, STORED_AHEAD = 24 };

size_t measure_array(Array *array) {
    size_t plane_bytes = array->item_bytes;
    int first = array->ndim - array->plane_ndim;
    array->has_contiguous_planes = true;
    for (int axis = array->ndim - 1; axis >= first; axis--) {
        if (array->shape[axis] > 1 && array->strides[axis] != (ptrdiff_t)plane_bytes)
            array->has_contiguous_planes = false;
        plane_bytes *= (size_t)array->shape[axis];
    }
    array->planes = 1;
    for (int axis = 0; axis < first; axis++)
        array->planes *= (size_t)array->shape[axis];
    return plane_bytes;
}

static uint8_t *plane_at(const Array *array, size_t plane) {
    uint8_t *at = array->data;
    for (int axis = array->ndim - array->plane_ndim - 1; axis > 0; axis--) {
        at += (ptrdiff_t)(plane % (size_t)array->shape[axis]) * array->strides[axis];
        plane /= (size_t)array->shape[axis];
    }
    return at + (ptrdiff_t)plane * array->strides[0];
}

static inline void copy_items(uint8_t *restrict to, ptrdiff_t to_step, const uint8_t *restrict from,
                              ptrdiff_t from_step, ptrdiff_t count, size_t item_bytes) {
#pragma GCC unroll 8
    for (ptrdiff_t at = 0; at < count; at++)
        memcpy(to + at * to_step, from + at * from_step, item_bytes);
}

/* Constant sizes let the compiler turn each memcpy into a move. */
static void copy_line(uint8_t *to, ptrdiff_t to_step, const uint8_t *from, ptrdiff_t from_step,
                      ptrdiff_t count, size_t item_bytes) {
    if (to_step == from_step && to_step == (ptrdiff_t)item_bytes)
        memcpy(to, from, (size_t)count * item_bytes);
    else if (item_bytes == 1)
        copy_items(to, to_step, from, from_step, count, 1);
    else if (item_bytes == 4)
        copy_items(to, to_step, from, from_step, count, 4);
    else
        copy_items(to, to_step, from, from_step, count, item_bytes);
}

/* Copy between the axes of a strided plane from `axis` on, and `flat`. Returns the end of that. */
static uint8_t *copy_strided(const Array *array, int axis, uint8_t *strided, uint8_t *flat,
                             bool is_to_flat) {
    ptrdiff_t count = array->shape[axis], step = array->strides[axis];
    ptrdiff_t item = (ptrdiff_t)array->item_bytes;
    if (axis < array->ndim - 1) {
        for (ptrdiff_t at = 0; at < count; at++)
            flat = copy_strided(array, axis + 1, strided + at * step, flat, is_to_flat);
        return flat;
    }
    if (is_to_flat)
        copy_line(flat, item, strided, step, count, array->item_bytes);
    else
        copy_line(strided, step, flat, item, count, array->item_bytes);
    return flat + count * item;
}

typedef struct {
    uint64_t fingerprint;
    size_t position_plus_one;
} Bucket;

typedef struct {
    const Loops *loops;
    Bucket *buckets;
    uint8_t *out;
    size_t bucket_mask, plane_bytes, capacity, found;
} Finder;

/* The caller's memory may change meanwhile. So planes are compared with our copies, never with each
 * other, and a plane that changes can spoil only its own answer. */
static int64_t position_of(Finder *finder, const uint8_t *plane) {
    size_t size = finder->plane_bytes;
    uint64_t fingerprint = finder->loops->fingerprint(plane, size);
    if (!fingerprint && !plane[0] && !memcmp(plane, plane + 1, size - 1))
        return -1;
    size_t at = fingerprint & finder->bucket_mask, comparisons = 0;
    for (; finder->buckets[at].position_plus_one; at = (at + 1) & finder->bucket_mask) {
        size_t position = finder->buckets[at].position_plus_one - 1;
        if (finder->buckets[at].fingerprint != fingerprint)
            continue;
        if (!memcmp(finder->out + position * size, plane, size))
            return (int64_t)position;
        if (++comparisons == MOST_COMPARISONS)
            break;
    }
    if (finder->found < finder->capacity)
        memcpy(finder->out + finder->found * size, plane, size);
    finder->buckets[at] = (Bucket){fingerprint, ++finder->found};
    return (int64_t)finder->found - 1;
}

Status find_distinct(const Loops *loops, const Array *arrays, size_t array_count,
                     size_t plane_bytes, uint8_t *out, size_t capacity, int64_t *which,
                     size_t *found) {
    size_t bucket_count = 4;
    while (bucket_count < 2 * capacity + 2)
        bucket_count *= 2;
    Bucket *buckets = calloc(bucket_count, sizeof *buckets);
    uint8_t *flat = malloc(plane_bytes);
    Finder finder = {loops, buckets, out, bucket_count - 1, plane_bytes, capacity, 0};
    Status status = buckets && flat ? OK : NO_MEMORY;
    for (const Array *array = arrays; status == OK && array < arrays + array_count; array++)
        for (size_t plane = 0; plane < array->planes && finder.found <= capacity; plane++) {
            uint8_t *at = plane_at(array, plane);
            if (!array->has_contiguous_planes)
                copy_strided(array, array->ndim - array->plane_ndim, at, flat, true);
            *which++ = position_of(&finder, array->has_contiguous_planes ? at : flat);
        }
    *found = finder.found;
    free(buckets);
    free(flat);
    return status;
}

/* The source and slot of the plane at `position` in the order; NULL if there is no such plane. */
static const Shard *source_at(const Gathering *gathering, size_t position, size_t *slot) {
    if (position >= gathering->order_count)
        return NULL;
    size_t plane = (size_t)gathering->order[position];
    if (plane >= gathering->plane_count ||
        (size_t)gathering->numbers[plane] >= gathering->source_count)
        return NULL;
    *slot = (size_t)gathering->slots[plane];
    return &gathering->sources[gathering->numbers[plane]];
}

static void prefetch_ahead(const Gathering *gathering, size_t position) {
    size_t slot;
    const Shard *shard = source_at(gathering, position + PLACES_AHEAD, &slot);
    if (shard && shard->places)
        prefetch_place(shard, slot);
    shard = source_at(gathering, position + STORED_AHEAD, &slot);
    if (shard && shard->places)
        prefetch_stored(shard, slot);
}

static void put_plane(const Decoder *decoder, const Gathering *gathering, size_t plane,
                      const uint8_t *bytes) {
    const Array *out = gathering->outs;
    for (; plane >= out->planes; out++)
        plane -= out->planes;
    uint8_t *at = plane_at(out, plane);
    if (!out->has_contiguous_planes)
        copy_strided(out, out->ndim - out->plane_ndim, at, (uint8_t *)bytes, false);
    else if (gathering->plane_count * decoder->plane_bytes >= STREAMED_BYTES)
        decoder->loops->stream(at, bytes, decoder->plane_bytes);
    else
        memcpy(at, bytes, decoder->plane_bytes);
}

Status gather(Decoder *decoder, const Gathering *gathering, size_t *source) {
    Status status = OK;
    for (size_t position = 0, slot; status == OK && position < gathering->order_count; position++) {
        const Shard *shard = source_at(gathering, position, &slot);
        const uint8_t *bytes = NULL;
        *source = shard ? (size_t)(shard - gathering->sources) : 0;
        prefetch_ahead(gathering, position);
        if (shard && shard->places)
            status = decode_plane(decoder, shard, slot, &bytes);
        else if (shard && slot < shard->size / decoder->plane_bytes)
            bytes = shard->data + slot * decoder->plane_bytes;
        else
            status = DAMAGED;
        if (status == OK)
            put_plane(decoder, gathering, (size_t)gathering->order[position], bytes);
    }
    decoder->loops->finish_streaming();
    return status;
}
