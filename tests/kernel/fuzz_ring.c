/* For libFuzzer: `make fuzz`. The input drives a small ring through `commit`, `take` and `gather`.
 *
 * Each step writes rows, makes a system call fail, or damages what would be a file. Until the first
 * damage every row must read as it was written. After it, only the sanitizers have a say.
 * With THREADED defined it is a program for ThreadSanitizer instead: `make test-threads`. */
#include <errno.h>
#include <pthread.h>

#include "commit.h"
#include "gather.h"
#include "os.h"

enum { ROWS = 24, MOST_WRITTEN = 5, STACK = 3, SLOTS = 200, SERIAL = 7, BUCKETS = 256 };
enum { STEP_BYTES = 4, STATE_BYTES = 12, TABLE_BYTES = SLOTS * sizeof(Entry) };
enum { FRAMES, STATE, RECORDS, COLUMNS, SHARD_FD = 3, OTHER_FD };

#define MEMBER(type, part, name) type part##_##name;
typedef struct {
    HEADER_FIELDS(MEMBER)
} Fields;

static struct {
    Fields fields;
    Pool pool;
    Ring ring;
    Progress progress;
    Column columns[COLUMNS];
    Shard each[2];
    Shards shards;
    uint8_t *file, *zeros, *expected, expected_states[ROWS][STATE_BYTES];
    size_t plane_bytes, file_bytes, calls_until_failure;
    int64_t buckets_in_use;
    bool is_damaged;
} the;

static void check(bool is_true) {
    if (!is_true)
        abort();
}

static void digest_of(const uint8_t *bytes, size_t size, uint8_t *digest, size_t digest_bytes) {
    uint64_t words[2] = {1, 2};
    for (size_t at = 0; at < size; at++) {
        words[0] = (words[0] ^ words[0] >> 29 ^ bytes[at]) * 0x9E3779B97F4A7C15;
        words[1] += words[0] ^ words[1] >> 31;
    }
    memcpy(digest, words, digest_bytes);
}

bool host_digests(Host *host, const uint8_t *planes, size_t size, size_t count, uint8_t *digests) {
    for (size_t at = 0; at < count; at++)
        digest_of(planes + at * size, size, digests + at * DIGEST_BYTES, DIGEST_BYTES);
    return !host;
}

bool host_short_digest(Host *host, const void *bytes, size_t size, uint8_t *digest) {
    digest_of(bytes, size, digest, sizeof(uint64_t));
    return !host;
}

bool host_texts(Host *host, void *const *objects, size_t count, Input *texts, uint8_t *digests) {
    (void)host, (void)objects, (void)count, (void)texts, (void)digests;
    abort(); /* The ring has no text. */
}

Reason host_check_values(Host *host) { return host ? HOST_FAILED : DONE; }

void host_pause(Host *host) { (void)host; }

void host_resume(Host *host) { (void)host; }

uint8_t *host_keep(Host *host, size_t size) {
    static uint8_t *kept;
    (void)host;
    return kept = realloc(kept, size);
}

static int64_t write_to_memory(int fd, const void *bytes, size_t size, int64_t offset) {
    if (the.calls_until_failure && !--the.calls_until_failure)
        return -ENOSPC;
    if (fd == SHARD_FD)
        memcpy(the.file + offset, bytes, size);
    return (int64_t)size;
}

static int status_of_any(int fd, FileStatus *status) {
    *status = (FileStatus){.links = fd > 0};
    return 0;
}

/* Each part gets exactly its own size from malloc, so that a step past it is seen. */
static void set_up(size_t row_bytes, size_t height, bool is_delta, const Loops *loops) {
    static const int64_t numbers[] = {FRAMES}, lags[STACK] = {STACK, STACK, STACK};
    size_t size = row_bytes * height, sizes[] = {STACK * sizeof(int64_t), STATE_BYTES, 16};
    size_t data_offset = is_delta ? TABLE_BYTES : 0, table_offset = is_delta ? 0 : SLOTS * size;
    memset(&the, 0, sizeof the);
    rbstorage_system_calls.write = write_to_memory, rbstorage_system_calls.status = status_of_any;
    fill_checksum_keys();
    the.plane_bytes = size, the.file_bytes = TABLE_BYTES + SLOTS * size;
    the.file = calloc(the.file_bytes, 1), the.zeros = calloc(size, 1);
    the.expected = calloc(ROWS * STACK, size), the.buckets_in_use = BUCKETS;
    size_t data_bytes = data_offset + SLOTS * size;
    the.each[0] = (Shard){0, the.zeros, NULL, size, 1, false};
    the.each[1] = (Shard){(int64_t)SERIAL << SLOT_BITS,
                          the.file,
                          the.file + table_offset,
                          data_bytes,
                          SLOTS,
                          is_delta};
    the.shards = (Shards){the.each, 2};
    the.pool = (Pool){.loops = loops, .kind_count = 1, .codec = is_delta ? DELTA_CODEC : NO_CODEC};
    the.pool.index = (Index){&the.buckets_in_use, calloc(BUCKETS, sizeof(IndexBucket)), BUCKETS,
                             OTHER_FD, SERIAL};
    the.pool.kinds[0] = (Kind){&the.shards,
                               {size, row_bytes, 1},
                               1,
                               the.each[1],
                               table_offset,
                               data_offset,
                               data_bytes,
                               DISK,
                               the.pool.codec,
                               SHARD_FD,
                               0};
#define POINT(type, part, name) the.pool.header.part##_##name = &the.fields.part##_##name;
    HEADER_FIELDS(POINT)
    for (size_t at = 0; at < COLUMNS; at++)
        the.columns[at] =
            (Column){calloc(ROWS, sizes[at]), sizes[at], at, at == FRAMES ? 0 : NO_KIND, false};
    the.ring = (Ring){.pool = &the.pool, .columns = the.columns, .column_count = RECORDS};
    the.ring.of_kind[0] = (KindColumns){numbers, lags, 1, STACK, 1};
    the.ring.max_rows = ROWS, the.ring.width = 1, the.ring.hidden = calloc(ROWS, 1);
    the.ring.state_fd = the.ring.redo_fd = the.ring.lock_fd = OTHER_FD;
}

static void tear_down(void) {
    for (size_t at = 0; at < COLUMNS; at++)
        free(the.columns[at].data);
    trim(&the.progress, 0);
    free(the.file), free(the.zeros), free(the.expected);
    free(the.pool.index.buckets), free(the.ring.hidden);
}

/* Frames follow each other in time. Most differ from the last in one byte, and some in all. */
static void fill_frames(uint8_t *frames, size_t rows, uint8_t time) {
    for (size_t plane = 0; plane < rows * STACK; plane++) {
        size_t now = time + plane / STACK + plane % STACK;
        uint8_t *frame = frames + plane * the.plane_bytes;
        for (size_t at = 0; at < the.plane_bytes; at++)
            frame[at] = (uint8_t)(at * at * (now / 16) + (at == now % the.plane_bytes ? now : 0));
    }
}

static void write_rows(const uint8_t *step) {
    size_t count = step[1] % (MOST_WRITTEN + 1), stack_bytes = STACK * the.plane_bytes;
    int64_t rows[MOST_WRITTEN];
    uint8_t *frames = malloc(count * stack_bytes + 1), states[MOST_WRITTEN][STATE_BYTES];
    for (size_t at = 0; at < count; at++)
        rows[at] = (int64_t)((step[2] + at * (step[1] & 64 ? 5 : 1)) % ROWS);
    fill_frames(frames, count, step[3]);
    memset(states, step[3], sizeof states);
    bool is_whole = !(step[0] & 16), has_frames = is_whole || step[0] & 32;
    Array values[] = {
        {has_frames ? frames : NULL, NULL, NULL, 0, 0, has_frames, count * STACK, the.plane_bytes,
         1},
        {*states, NULL, NULL, 0, 0, 1, 1, count * STATE_BYTES, 1},
    };
    Write write = {rows, values, count, count, is_whole, true, step[0] & 64};
    Reason reason = commit(&the.ring, &the.progress, &write, BEGIN, NULL);
    /* Python would deal with these, and call again. */
    while (reason == NEED_ROOM || (reason >= TIER_CHANGED && reason <= NEED_JOURNAL))
        reason = commit(&the.ring, &the.progress, &write, GO_ON, NULL);
    check(the.progress.has_landed == (reason == DONE || reason == LANDED));
    for (size_t at = 0; the.progress.has_landed && at < count; at++) {
        memcpy(the.expected_states[rows[at]], states[at], STATE_BYTES);
        if (has_frames)
            memcpy(the.expected + (size_t)rows[at] * stack_bytes, frames + at * stack_bytes,
                   stack_bytes);
    }
    free(frames);
}

static void take_all(int64_t *ids) {
    int64_t rows[ROWS];
    uint8_t states[ROWS][STATE_BYTES];
    for (int64_t row = 0; row < ROWS; row++)
        rows[row] = row;
    Taking columns[] = {{the.columns[FRAMES].data, (uint8_t *)ids, STACK * sizeof *ids},
                        {the.columns[STATE].data, *states, STATE_BYTES}};
    take(columns, 2, rows, ROWS);
    check(the.is_damaged || !memcmp(states, the.expected_states, sizeof states));
}

static void gather_all(const int64_t *ids, const uint8_t *expected, bool is_channels_last) {
    ptrdiff_t size = (ptrdiff_t)the.plane_bytes, shape[] = {ROWS, STACK, size};
    ptrdiff_t strides[] = {STACK * size, is_channels_last ? 1 : size, is_channels_last ? STACK : 1};
    Array out = {malloc(ROWS * STACK * the.plane_bytes), shape, strides, 3, 1, 1, 0, 0, 0};
    measure_array(&out);
    Gathering gathering = {
        &the.shards, &out, ids, NULL, 1, ROWS * STACK, the.pool.kinds[0].shape, 4};
    size_t failed;
    Status status = gather(the.pool.loops, &gathering, &failed);
    check(status == OK || the.is_damaged);
    for (size_t plane = 0; !the.is_damaged && plane < ROWS * STACK; plane++) {
        const uint8_t *found = plane_at(&out, plane);
        for (ptrdiff_t at = 0; at < size; at++)
            check(found[at * strides[2]] == *expected++);
    }
    free(out.data);
}

#ifndef THREADED
static void damage(const uint8_t *step) {
    size_t place = step[1] | (size_t)step[2] << 8;
    uint8_t *parts[] = {the.file + the.pool.kinds[0].table_offset,
                        the.file + the.pool.kinds[0].data_offset, the.columns[FRAMES].data,
                        the.columns[RECORDS].data, (uint8_t *)the.pool.index.buckets};
    size_t sizes[] = {TABLE_BYTES, SLOTS * the.plane_bytes, ROWS * STACK * sizeof(int64_t),
                      ROWS * sizeof(RowRecord), BUCKETS * sizeof(IndexBucket)};
    size_t part = step[0] / 8 % 5;
    parts[part][place % sizes[part]] ^= step[3];
    the.is_damaged = true;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size < STEP_BYTES)
        return 0;
    const Loops *versions[] = {portable_loops(), avx2_loops(), avx512_loops()};
    const Loops *loops = versions[input[3] % 3];
    set_up(1 + input[0] % 40, 1 + input[1] % 8, input[2] % 4, loops ? loops : portable_loops());
    for (size_t at = STEP_BYTES; at + STEP_BYTES <= size; at += STEP_BYTES) {
        const uint8_t *step = input + at;
        int64_t ids[ROWS * STACK];
        if (step[0] % 8 == 7)
            damage(step);
        else if (step[0] % 8 == 6)
            the.calls_until_failure = 1 + step[1] % 4;
        else
            write_rows(step);
        take_all(ids);
        gather_all(ids, the.expected, step[0] & 128);
    }
    tear_down();
    return 0;
}
#else
enum { THREADS = 3, ROUNDS = 40 };
static pthread_mutex_t store_lock = PTHREAD_MUTEX_INITIALIZER;

/* As in a store, rows are written and taken under the lock, and planes are gathered outside it. */
static void *write_and_read(void *number) {
    size_t size = ROWS * STACK * the.plane_bytes;
    uint8_t *expected = malloc(size);
    for (size_t round = 0; round < ROUNDS; round++) {
        uint8_t time = (uint8_t)(round * THREADS + (uintptr_t)number);
        int64_t ids[ROWS * STACK];
        pthread_mutex_lock(&store_lock);
        write_rows((uint8_t[]){0, 2, time, time});
        check(the.progress.has_landed);
        take_all(ids);
        memcpy(expected, the.expected, size);
        pthread_mutex_unlock(&store_lock);
        gather_all(ids, expected, round % 2);
    }
    free(expected);
    return NULL;
}

/* The planes are so large that `gather` starts threads of its own too. */
int main(void) {
    pthread_t threads[THREADS];
    set_up(256, 256, true, avx2_loops() ? avx2_loops() : portable_loops());
    for (uintptr_t at = 0; at < THREADS; at++)
        check(!pthread_create(&threads[at], NULL, write_and_read, (void *)at));
    for (size_t at = 0; at < THREADS; at++)
        pthread_join(threads[at], NULL);
    tear_down();
}
#endif
