#include "index.h"

enum { TAG_SHIFT = 8, DIGESTS_AHEAD = 8 };

static uint64_t key_of(const Index *index, const uint8_t *digest) {
    uint64_t key;
    memcpy(&key, digest, sizeof key);
    return key ^ index->salt;
}

static IndexBucket *bucket_of(const Index *index, uint64_t key) {
    size_t half = (size_t)1 << (63 - __builtin_clzll(index->count));
    size_t number = key & (2 * half - 1);
    return &index->buckets[number < index->count ? number : number - half];
}

/* The newest id that is filed under the digest, or 0. */
static int64_t candidate(const Index *index, const uint8_t *digest) {
    uint64_t key = key_of(index, digest);
    const IndexBucket *bucket = bucket_of(index, key);
    int64_t id = 0;
    for (size_t way = 0; way < WAYS; way++)
        if (bucket->tags[way] == (uint32_t)(key >> TAG_SHIFT) && bucket->ids[way] > id)
            id = bucket->ids[way];
    return id;
}

static bool has_digest(const Shard *shard, int64_t id, const uint8_t *digest) {
    size_t slot = (size_t)(id - shard->first_id);
    return shard->table && !memcmp(shard->table + slot * sizeof(Entry), digest, DIGEST_BYTES);
}

size_t look_up(const Index *index, const Shards *shards, int64_t leaving_id, int64_t end_id,
               const uint8_t *digests, size_t count, int64_t *ids, int64_t *missing) {
    size_t missing_count = 0;
    for (size_t at = 0; at < count; at++, digests += DIGEST_BYTES) {
        if (index->count && at + DIGESTS_AHEAD < count) {
            uint64_t key = key_of(index, digests + DIGESTS_AHEAD * DIGEST_BYTES);
            __builtin_prefetch(bucket_of(index, key)->tags);
        }
        int64_t id = index->count ? candidate(index, digests) : 0;
        const Shard *shard = id && id < end_id ? shard_with(shards, id) : NULL;
        bool is_stored = shard && shard->first_id != leaving_id && has_digest(shard, id, digests);
        ids[at] = is_stored ? id : 0;
        if (!is_stored)
            missing[missing_count++] = (int64_t)at;
    }
    return missing_count;
}

void file_entries(const Index *index, const uint8_t *entries, size_t count, int64_t first_id) {
    for (size_t at = 0; at < count && index->count; at++) {
        uint64_t key = key_of(index, entries + at * sizeof(Entry));
        IndexBucket *bucket = bucket_of(index, key);
        size_t oldest = 0;
        for (size_t way = 1; way < WAYS; way++)
            oldest = bucket->ids[way] < bucket->ids[oldest] ? way : oldest;
        bucket->ids[oldest] = first_id + (int64_t)at;
        bucket->tags[oldest] = (uint32_t)(key >> TAG_SHIFT);
    }
}
