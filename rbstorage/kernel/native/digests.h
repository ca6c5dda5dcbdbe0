/* Comparing planes with their digests. ../planes.py has the arguments. */
#ifndef RBSTORAGE_DIGESTS_H
#define RBSTORAGE_DIGESTS_H

#include "array.h"
#include "shard.h"

typedef struct {
    const Shards *shards;
    /* For each shard, the position of its first plane's flag. */
    const int64_t *first_flags;
    uint8_t *flags;
    size_t flag_count;
    /* The hash is not ours, so the caller compares. It gets `context` back. */
    bool (*has_digest)(void *context, const uint8_t *plane, size_t size, const uint8_t *digest);
    void *context;
} PlaneCheck;

/* The planes of `array` have the ids from `*position` on. It moves past those that match. */
Status check_planes(const Loops *loops, const PlaneCheck *check, const Array *array,
                    const int64_t *ids, size_t *position);

#endif
