/* For libFuzzer: `make fuzz`. The input is a shard, which may be damaged in any way.
 *
 * Besides AddressSanitizer's checks, the vector loops must agree with the portable ones, and what
 * is encoded on top of the shard must decode to the same planes. */
#include <stdlib.h>

#include "gather.h"

enum { SHAPE_BYTES = 4, MOST_SLOTS = 80, NEW_PLANES = 3, FIRST_ID = 100, VERSIONS = 3 };

static void check(bool is_true) {
    if (!is_true)
        abort();
}

static const Loops *loops_of(size_t version) {
    const Loops *loops = version == 0 ? NULL : version == 1 ? avx2_loops() : avx512_loops();
    loops = version && !loops ? neon_loops() : loops;
    return loops ? loops : portable_loops();
}

/* Exactly `size` bytes, so that a read past them is seen. */
static uint8_t *copy_of(const void *bytes, size_t size, size_t extra) {
    return memcpy(malloc(size + extra), bytes, size);
}

static void decode_with_each(const Shard *shard, PlaneShape sizes) {
    Decoder decoders[VERSIONS];
    for (size_t version = 0; version < VERSIONS; version++)
        decoder_init(&decoders[version], loops_of(version), &sizes);
    for (size_t step = 0; step < 2 * shard->count + 2; step++) {
        size_t slot = step * 7 % (shard->count + 1);
        const uint8_t *first, *other;
        Status status = decode_plane(decoders, shard, slot, &first);
        for (size_t version = 1; version < VERSIONS; version++) {
            check(status == decode_plane(&decoders[version], shard, slot, &other));
            check(status != OK || !memcmp(first, other, sizes.plane_bytes));
        }
    }
    for (size_t version = 0; version < VERSIONS; version++)
        decoder_free(&decoders[version]);
}

/* The last slots, as the interleaved channels of one frame. NULL if they are damaged. */
static uint8_t *gather_last(const Loops *loops, Shard *shard, PlaneShape sizes, size_t channels) {
    size_t plane_bytes = sizes.plane_bytes;
    int64_t ids[MOST_CHANNELS];
    for (size_t at = 0; at < channels; at++)
        ids[at] = (int64_t)(FIRST_ID + shard->count + at - channels);
    ptrdiff_t shape[] = {(ptrdiff_t)channels, (ptrdiff_t)plane_bytes}, strides[] = {1, shape[0]};
    Array out = {.data = calloc(channels, plane_bytes),
                 .shape = shape,
                 .strides = strides,
                 .ndim = 2,
                 .plane_ndim = 1,
                 .item_bytes = 1};
    measure_array(&out);
    Gathering gathering = {&(Shards){shard, 1}, &out, ids, NULL, 1, channels, sizes, 1};
    size_t failed;
    if (gather(loops, &gathering, &failed) == OK)
        return out.data;
    free(out.data);
    return NULL;
}

/* Add planes made of the input's bytes, read them back, and then damage them too. */
static void encode_more(const Shard *shard, PlaneShape sizes, uint8_t seed) {
    size_t plane_bytes = sizes.plane_bytes;
    const Loops *loops = loops_of(seed % VERSIONS);
    uint8_t *planes = calloc(NEW_PLANES, plane_bytes), digests[NEW_PLANES * DIGEST_BYTES] = {0};
    for (size_t at = 0; at < shard->size; at++)
        planes[at * (1 + seed % 8) % (NEW_PLANES * plane_bytes)] += shard->data[at];
    for (size_t at = plane_bytes; seed & 64 && at < NEW_PLANES * plane_bytes; at++)
        planes[at] += planes[at - plane_bytes] + 100;
    for (size_t at = 0; seed & 128 && may_have_levels(&sizes) && at < NEW_PLANES; at++) {
        uint8_t *narrow = copy_of(planes + at * plane_bytes, plane_bytes, 0);
        if (*narrow % LEVELS_COUNT)
            from_levels(&sizes, *narrow % LEVELS_COUNT, narrow, planes + at * plane_bytes);
        free(narrow);
    }
    uint8_t *data = copy_of(shard->data, shard->size, NEW_PLANES * plane_bytes);
    uint8_t *table =
        copy_of(shard->table, shard->count * sizeof(Entry), NEW_PLANES * sizeof(Entry));
    int64_t ids[] = {0, 0, 0, FIRST_ID + (int64_t)shard->count - seed / 8};
    Addition addition = {
        .planes = planes,
        .digests = digests,
        .positions = (int64_t[]){0, 1, 2},
        .likes = (int64_t[]){3, seed & 16 ? 0 : -1, 1},
        .ids = ids,
        .count = NEW_PLANES,
        .id_count = NEW_PLANES + 1,
        .frame_planes = seed & 32 ? 3 : 1,
        .out = data + shard->size,
        .entries = table + shard->count * sizeof(Entry),
        .offset = shard->size,
        .room = NEW_PLANES * plane_bytes,
    };
    Decoder decoder;
    decoder_init(&decoder, loops, &sizes);
    if (encode_planes(&decoder, shard, &addition) == OK) {
        check(addition.encoded == NEW_PLANES);
        Shard longer = {
            FIRST_ID, data, table, shard->size + addition.used, shard->count + NEW_PLANES, true};
        uint8_t *pixels = gather_last(loops, &longer, sizes, NEW_PLANES);
        check(pixels);
        for (size_t at = 0; at < NEW_PLANES * plane_bytes; at++)
            check(pixels[at % plane_bytes * NEW_PLANES + at / plane_bytes] == planes[at]);
        free(pixels);
        uint8_t *exact = copy_of(data, longer.size, 0);
        exact[longer.size - 1 - (size_t)seed * 13 % addition.used] ^= seed;
        longer.data = exact;
        decode_with_each(&longer, sizes);
        free(gather_last(loops, &longer, sizes, 1 + seed % MOST_CHANNELS));
        free(exact);
    }
    decoder_free(&decoder);
    free(planes), free(data), free(table);
}

int LLVMFuzzerInitialize(int *count, char ***arguments) {
    (void)count, (void)arguments;
    fill_level_tables();
    return 0;
}

/* Four bytes give the shape and the slots. Then come three for each entry, and then the data. */
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size < SHAPE_BYTES || size < SHAPE_BYTES + 3 * (size_t)(input[2] % MOST_SLOTS))
        return 0;
    size_t item_bytes = (size_t)1 << input[1] / 16 % 4,
           row_bytes = (input[0] / item_bytes + 1) * item_bytes;
    PlaneShape sizes = {row_bytes * (1 + input[1] % 16), row_bytes, item_bytes};
    size_t count = input[2] % MOST_SLOTS, data_at = SHAPE_BYTES + 3 * count;
    Entry *table = calloc(count, sizeof *table);
    for (size_t slot = 0; slot < count; slot++) {
        const uint8_t *bytes = input + SHAPE_BYTES + 3 * slot;
        uint32_t flags = bytes[2], flipped = flags & 32 ? UINT32_MAX : 0;
        table[slot].offset = (bytes[0] | (flags & 3) << 8) ^ flipped;
        table[slot].size = (bytes[1] | (flags & 28) << 6 | flags >> 6 << ENCODING_SHIFT) ^ flipped;
    }
    uint8_t *data = copy_of(input + data_at, size - data_at, 0);
    Shard shard = {FIRST_ID, data, (uint8_t *)table, size - data_at, count, true};
    decode_with_each(&shard, sizes);
    encode_more(&shard, sizes, input[3]);
    free(table), free(data);
    return 0;
}
