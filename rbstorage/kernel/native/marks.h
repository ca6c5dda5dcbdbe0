/* Marking the ids that rows use. `mark` in ../planes.py says what for. */
#ifndef RBSTORAGE_MARKS_H
#define RBSTORAGE_MARKS_H

#include <stddef.h>
#include <stdint.h>

/* `count` ids from `first_id` on, whose marks start at `first_mark`. */
typedef struct {
    uint64_t first_id, count, first_mark;
} IdRange;

typedef struct {
    const IdRange *ranges; /* In the order of their ids. */
    uint8_t *marks;
    size_t range_count, mark_count;
} Marking;

void mark(const Marking *marking, const int64_t *ids, size_t count);

#endif
