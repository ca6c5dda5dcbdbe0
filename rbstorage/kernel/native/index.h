/* Searching and adding to the digest index. pool/index.py explains it, and makes it grow. */
#ifndef RBSTORAGE_INDEX_H
#define RBSTORAGE_INDEX_H

#include "shard.h"

enum { WAYS = 8 };

typedef struct {
    int64_t ids[WAYS];
    uint32_t tags[WAYS];
} IndexBucket;

/* `count` buckets are in use. `salt` keeps apart planes of two kinds with the same bytes. */
typedef struct {
    IndexBucket *buckets;
    size_t count;
    uint64_t salt;
} Index;

/* Give each digest its id if that is below `end_id`, in a shard that does not start at
 * `leaving_id`, and else 0. Lists the positions that got 0 in `missing`, and returns their count.
 */
size_t look_up(const Index *index, const Shards *shards, int64_t leaving_id, int64_t end_id,
               const uint8_t *digests, size_t count, int64_t *ids, int64_t *missing);

/* File the digests of `count` entries under ids from `first_id` on. */
void file_entries(const Index *index, const uint8_t *entries, size_t count, int64_t first_id);

#endif
