/* Filling a batch: first its rows from the columns, and then its planes from the shards. */
#ifndef RBSTORAGE_GATHER_H
#define RBSTORAGE_GATHER_H

#include "array.h"
#include "delta.h"

/* A column, and the memory that gets some of its rows. */
typedef struct {
    const uint8_t *data;
    uint8_t *out;
    size_t row_bytes;
} Taking;

/* The caller has checked the rows. */
void take(const Taking *columns, size_t column_count, const int64_t *rows, size_t count);

/* Plane `i`, counting through all the outputs, has the id `ids[i]`. `order` lists `count` planes to
 * fill, and the caller has checked that they exist. If it is NULL, `count` is that of all. */
typedef struct {
    const Shards *shards;
    const Array *outs;
    const int64_t *ids, *order;
    size_t out_count, count;
    PlaneShape shape;
    /* The most to use, with the caller's. */
    size_t threads;
} Gathering;

/* After damage, `*failed` is the plane that could not be read. */
Status gather(const Loops *loops, const Gathering *gathering, size_t *failed);

#endif
