/* Whole batches: finding their distinct planes, and filling them from shards. */
#ifndef RBSTORAGE_BATCH_H
#define RBSTORAGE_BATCH_H

#include "delta.h"

/* An array with any strides, whose last `plane_ndim` axes make a plane. */
typedef struct {
    uint8_t *data;
    const ptrdiff_t *shape, *strides;
    int ndim, plane_ndim;
    size_t item_bytes, planes;
    bool has_contiguous_planes;
} Array;

/* Fill in `planes` and `has_contiguous_planes`. Returns the bytes of one plane. */
size_t measure_array(Array *array);

/* Copy each distinct plane but that of zeros to `out`, and give every plane's position there in
 * `which`, or -1. `*found` is more than `capacity` if they did not all fit. */
Status find_distinct(const Loops *loops, const Array *arrays, size_t array_count,
                     size_t plane_bytes, uint8_t *out, size_t capacity, int64_t *which,
                     size_t *found);

/* Plane `i`, counting through all the outputs, is slot `slots[i]` of source `numbers[i]`. `order`
 * lists the planes to fill. A source without places is raw planes, end to end. */
typedef struct {
    const Shard *sources;
    const Array *outs;
    const int64_t *numbers, *slots, *order;
    size_t source_count, plane_count, order_count;
} Gathering;

/* After damage, `*source` is the number of the source that has it. */
Status gather(Decoder *decoder, const Gathering *gathering, size_t *source);

#endif
