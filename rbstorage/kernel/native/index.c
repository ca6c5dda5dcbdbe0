#include "index.h"

#include "os.h"

enum { TAG_SHIFT = 8, TAG_BITS = 24, TAG_MASK = (1 << TAG_BITS) - 1, SERIAL_MASK = 0xFFFF };
enum { DIGESTS_AHEAD = 8, SPLITS_AT_A_TIME = 64 };

static uint64_t key_of(const uint8_t *digest, size_t kind) {
    uint64_t key;
    memcpy(&key, digest, sizeof key);
    return key ^ kind;
}

static size_t buckets_in_use(const Index *index) {
    return index->mapped ? at_most((size_t)*index->in_use, index->mapped) : 0;
}

static size_t highest_bit(size_t count) { return (size_t)1 << (63 - __builtin_clzll(count)); }

static IndexBucket *bucket_of(const Index *index, size_t buckets, uint64_t key) {
    size_t half = highest_bit(buckets), number = key & (2 * half - 1);
    return &index->buckets[number < buckets ? number : number - half];
}

/* The latest serial that has the entry's 16 bits is taken for its own. */
static int64_t id_in(const Index *index, uint64_t entry) {
    uint64_t age = (index->newest - (entry >> (TAG_BITS + SLOT_BITS))) & SERIAL_MASK;
    return (int64_t)((index->newest - age) << SLOT_BITS | (entry >> TAG_BITS & SLOT_MASK));
}

static bool is_stored(const Shards *shards, int64_t leaving_id, int64_t id, const uint8_t *digest) {
    const Shard *shard = shard_with(shards, id);
    return shard && shard->first_id != leaving_id && shard->table &&
           !memcmp(shard->table + (size_t)(id - shard->first_id) * sizeof(Entry), digest,
                   DIGEST_BYTES);
}

static void prefetch_bucket(const IndexBucket *bucket) {
    for (size_t at = 0; at < sizeof *bucket; at += CACHE_LINE_BYTES)
        __builtin_prefetch((const uint8_t *)bucket + at);
}

size_t look_up(const Index *index, size_t kind, const Shards *shards, int64_t leaving_id,
               int64_t end_id, const uint8_t *digests, size_t count, int64_t *ids,
               int64_t *missing) {
    size_t missing_count = 0, buckets = buckets_in_use(index);
    for (size_t at = 0, fetched = 0; at < count; at++) {
        for (; buckets && fetched < at_most(at + DIGESTS_AHEAD, count); fetched++)
            prefetch_bucket(
                bucket_of(index, buckets, key_of(digests + fetched * DIGEST_BYTES, kind)));
        const uint8_t *digest = digests + at * DIGEST_BYTES;
        uint64_t key = key_of(digest, kind);
        const IndexBucket *bucket = buckets ? bucket_of(index, buckets, key) : NULL;
        int64_t newest = 0;
        for (size_t way = 0; bucket && way < WAYS; way++) {
            if ((bucket->entries[way] ^ key >> TAG_SHIFT) & TAG_MASK)
                continue;
            int64_t id = id_in(index, bucket->entries[way]);
            if (id > newest && id < end_id && is_stored(shards, leaving_id, id, digest))
                newest = id;
        }
        if (!(ids[at] = newest))
            missing[missing_count++] = (int64_t)at;
    }
    return missing_count;
}

/* The new buckets are written to the file, where a lack of memory is an error and no signal. */
static bool split_some(const Index *index) {
    size_t first = buckets_in_use(index), half = highest_bit(first);
    size_t count = at_most(at_most(index->mapped, 2 * half) - first, SPLITS_AT_A_TIME);
    IndexBucket *old = index->buckets + first - half, added[SPLITS_AT_A_TIME];
    for (size_t at = 0; at < count; at++)
        for (size_t way = 0; way < WAYS; way++) {
            uint64_t entry = old[at].entries[way];
            added[at].entries[way] = entry & half >> TAG_SHIFT ? entry : 0;
        }
    int64_t offset = (int64_t)(INDEX_HEAD_BYTES + first * sizeof *added);
    if (!count || write_all(index->fd, added, count * sizeof *added, offset))
        return false;
    *index->in_use = (int64_t)(first + count);
    for (size_t at = 0; at < count; at++)
        for (size_t way = 0; way < WAYS; way++)
            old[at].entries[way] ^= added[at].entries[way];
    return true;
}

/* An empty way, or else that of the oldest id. */
static uint64_t *way_to_replace(const Index *index, IndexBucket *bucket) {
    uint64_t *oldest = bucket->entries, origin = (index->newest + 1) << (TAG_BITS + SLOT_BITS);
    for (uint64_t *way = oldest; way < bucket->entries + WAYS; way++) {
        if (!*way)
            return way;
        oldest = *way - origin < *oldest - origin ? way : oldest;
    }
    return oldest;
}

void file_entries(const Index *index, size_t kind, const uint8_t *entries, size_t count,
                  int64_t first_id) {
    if (!buckets_in_use(index))
        return;
    /* With a split for each plane, a doubling is over before the buckets are 5% fuller. */
    for (size_t paid = 0; paid < count && buckets_in_use(index) < index->mapped;)
        paid = split_some(index) ? paid + SPLITS_AT_A_TIME : count;
    for (size_t at = 0, buckets = buckets_in_use(index); at < count; at++) {
        uint64_t key = key_of(entries + at * sizeof(Entry), kind), id = (uint64_t)first_id + at;
        *way_to_replace(index, bucket_of(index, buckets, key)) =
            id << TAG_BITS | (key >> TAG_SHIFT & TAG_MASK);
    }
}
