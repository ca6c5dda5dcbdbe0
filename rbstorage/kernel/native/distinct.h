/* Finding the distinct planes of a batch. ../distinct.py says what the results are. */
#ifndef RBSTORAGE_DISTINCT_H
#define RBSTORAGE_DISTINCT_H

#include "array.h"

/* Each array has `rows` rows, and a row has `row_planes` planes in all. */
typedef struct {
    const Array *arrays;
    const int64_t *lags;
    size_t array_count, rows, row_planes, plane_bytes, capacity;
    /* Filled in. `out` and `likes` have room for `capacity` planes, and `found` may be one more. */
    uint8_t *out;
    int64_t *which, *likes;
    size_t found;
} Search;

Status find_distinct(const Loops *loops, Search *search);

#endif
