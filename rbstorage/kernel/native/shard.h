/* Shards as the kernel reads them. Their bytes are never trusted. */
#ifndef RBSTORAGE_SHARD_H
#define RBSTORAGE_SHARD_H

#include <string.h>

#include "loops/loops.h"

/* An id is a shard's serial, and then a slot. */
enum { SLOT_BITS = 24, SLOT_MASK = (1 << SLOT_BITS) - 1 };
enum { DIGEST_BYTES = 16, ENCODING_SHIFT = 30, SIZE_MASK = (1 << ENCODING_SHIFT) - 1 };

/* One slot of a shard's table. The top two bits of `size` are the encoding. */
typedef struct {
    uint8_t digest[DIGEST_BYTES];
    uint32_t offset, size;
} Entry;

/* The ids of its `count` slots follow from `first_id`. Unless it `has_patches`, `data` is raw
 * planes end to end, and only the digests of its table count, or it has none. */
typedef struct {
    int64_t first_id;
    const uint8_t *data, *table;
    size_t size, count;
    bool has_patches;
} Shard;

/* In the order of their ids. */
typedef struct {
    Shard *each;
    size_t count;
} Shards;

static inline Entry entry_of(const Shard *shard, size_t slot) {
    Entry entry;
    memcpy(&entry, shard->table + slot * sizeof entry, sizeof entry);
    return entry;
}

static inline bool holds(const Shard *shard, int64_t id) {
    return id >= shard->first_id && (size_t)(id - shard->first_id) < shard->count;
}

/* NULL if none holds the id. */
static inline const Shard *shard_with(const Shards *shards, int64_t id) {
    const Shard *low = shards->each;
    for (size_t count = shards->count; count > 1; count -= count / 2)
        low += low[count / 2].first_id <= id ? count / 2 : 0;
    return shards->count && holds(low, id) ? low : NULL;
}

#endif
