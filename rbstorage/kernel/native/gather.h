/* Filling a batch with planes from shards. */
#ifndef RBSTORAGE_GATHER_H
#define RBSTORAGE_GATHER_H

#include "array.h"
#include "delta.h"

/* Plane `i`, counting through all the outputs, has the id `ids[i]`. `order` lists the planes to
 * fill, and the caller has checked that they exist. */
typedef struct {
    const Shards *shards;
    const Array *outs;
    const int64_t *ids, *order;
    size_t out_count, count, plane_bytes, row_bytes;
    /* The most to use, with the caller's. None outlives the call. */
    size_t threads;
} Gathering;

/* After damage, `*failed` is the plane that could not be read. */
Status gather(const Loops *loops, const Gathering *gathering, size_t *failed);

#endif
