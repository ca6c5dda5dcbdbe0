/* The digest index, which finds the id of a stored plane. pool/index.py owns its memory.
 *
 * It may forget, and each of its answers is checked against the digest in the shard. So a fault in
 * it, or a kill half way through a change, costs space and never correctness.
 *
 * The low bits of a plane's *key*, which is part of its digest, pick its bucket. An entry is one
 * word: the low 16 bits of the shard's serial, the slot, and a *tag* of 24 more bits of the key.
 *
 * It grows by linear hashing, so that no write files every plane again. To double, the buckets are
 * split in order, a few with each write, by the next bit of the key, which is in the tag. */
#ifndef RBSTORAGE_INDEX_H
#define RBSTORAGE_INDEX_H

#include "shard.h"

enum { WAYS = 32, INDEX_HEAD_BYTES = 256 };

typedef struct {
    uint64_t entries[WAYS];
} IndexBucket;

/* The file `fd` starts with the number of buckets in use. `mapped` buckets are mapped, and those
 * past the ones in use may lie past the end of the file. No shard has a serial above `newest`. */
typedef struct Index {
    int64_t *in_use;
    IndexBucket *buckets;
    size_t mapped;
    int fd;
    uint64_t newest;
} Index;

/* Planes of two kinds can have the same bytes, so each `kind` has its own keys.
 *
 * Give each digest its id if that is below `end_id`, in a shard that does not start at
 * `leaving_id`, and else 0. Lists the positions that got 0 in `missing`, and returns their count.
 */
size_t look_up(const Index *index, size_t kind, const Shards *shards, int64_t leaving_id,
               int64_t end_id, const uint8_t *digests, size_t count, int64_t *ids,
               int64_t *missing);

/* File the digests of `count` entries under ids from `first_id` on. They pay for some growth. */
void file_entries(const Index *index, size_t kind, const uint8_t *entries, size_t count,
                  int64_t first_id);

#endif
