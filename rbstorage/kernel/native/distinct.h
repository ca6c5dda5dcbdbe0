/* Finding the distinct planes of a batch. `Distinct` in ../planes.py says what the results are. */
#ifndef RBSTORAGE_DISTINCT_H
#define RBSTORAGE_DISTINCT_H

#include "array.h"
#include "buffer.h"

/* Each array has `rows` rows, and a row has `row_planes` planes in all. An array with no
 * `item_bytes` stands for planes of zeros. */
typedef struct {
    const Array *arrays;
    const int64_t *lags;
    size_t array_count, rows, row_planes, plane_bytes;
    /* Filled in. `which` and `likes` have room for every plane, and `out` grows. */
    Buffer *out;
    int64_t *which, *likes;
    size_t found;
} Search;

Status find_distinct(const Loops *loops, Search *search);

#endif
