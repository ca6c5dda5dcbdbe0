/* For libFuzzer: `make fuzz`. The input is a shard, which may be damaged in any way.
 *
 * Besides AddressSanitizer's checks, the vector loops must agree with the portable ones, and what
 * is encoded on top of the shard must decode to the same planes. */
#include <stdlib.h>
#include <string.h>

#include "delta.h"

enum { HEAD_BYTES = 4, MOST_SLOTS = 80, NEW_PLANES = 3 };

static void check(bool holds) {
    if (!holds)
        abort();
}

/* Exactly `size` bytes, so that a read past them is seen. */
static uint8_t *copy_of(const void *bytes, size_t size, size_t extra) {
    return memcpy(malloc(size + extra), bytes, size);
}

static void decode_with_both(const Shard *shard, size_t plane_bytes, size_t row_bytes) {
    Decoder plain, quick;
    decoder_init(&plain, portable_loops(), plane_bytes, row_bytes);
    decoder_init(&quick, avx2_loops() ? avx2_loops() : portable_loops(), plane_bytes, row_bytes);
    for (size_t step = 0; step < 2 * shard->count + 2; step++) {
        size_t slot = step * 7 % (shard->count + 1);
        const uint8_t *first, *second;
        prefetch_stored(shard, slot);
        Status status = decode_plane(&plain, shard, slot, &first);
        check(status == decode_plane(&quick, shard, slot, &second));
        check(status != OK || !memcmp(first, second, plane_bytes));
    }
    decoder_free(&plain);
    decoder_free(&quick);
}

/* Add planes made of the input's bytes, read them back, and then damage them too. */
static void encode_more(const Shard *shard, size_t plane_bytes, size_t row_bytes, uint8_t seed) {
    uint8_t *planes = calloc(NEW_PLANES, plane_bytes);
    for (size_t at = 0; at < shard->size; at++)
        planes[at * (1 + seed % 8) % (NEW_PLANES * plane_bytes)] += shard->data[at];
    uint8_t *data = copy_of(shard->data, shard->size, NEW_PLANES * plane_bytes);
    uint64_t *places = (uint64_t *)copy_of(shard->places, shard->count * 8, NEW_PLANES * 8);
    int64_t count = (int64_t)shard->count, bases[NEW_PLANES] = {count - seed / 8, count, count + 1};
    uint32_t sizes[NEW_PLANES];
    Addition addition = {
        planes, bases, NEW_PLANES, data + shard->size, sizes, NEW_PLANES * plane_bytes, 0};
    Shard longer = {data, (uint8_t *)places, shard->size, shard->count, 8};
    Decoder decoder;
    decoder_init(&decoder, seed & 1 && avx2_loops() ? avx2_loops() : portable_loops(), plane_bytes,
                 row_bytes);
    if (encode_planes(&decoder, shard, &addition) == OK) {
        check(addition.encoded == NEW_PLANES);
        for (size_t at = 0; at < NEW_PLANES; at++) {
            const uint8_t *plane;
            places[longer.count++] = (uint64_t)sizes[at] << 32 | longer.size;
            longer.size += sizes[at] & 0x3FFFFFFF;
            check(decode_plane(&decoder, &longer, longer.count - 1, &plane) == OK);
            check(!memcmp(plane, planes + at * plane_bytes, plane_bytes));
        }
        uint8_t *exact = copy_of(data, longer.size, 0);
        exact[longer.size - 1 - (size_t)seed * 13 % (longer.size - shard->size)] ^= seed;
        longer.data = exact;
        decode_with_both(&longer, plane_bytes, row_bytes);
        free(exact);
    }
    decoder_free(&decoder);
    free(planes), free(data), free(places);
}

/* Four bytes give the shape and the slots. Then come three for each place, and then the data. */
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size < HEAD_BYTES || size < HEAD_BYTES + 3 * (size_t)(input[2] % MOST_SLOTS))
        return 0;
    size_t row_bytes = 1 + input[0], plane_bytes = row_bytes * (1 + input[1] % 16);
    size_t count = input[2] % MOST_SLOTS, data_at = HEAD_BYTES + 3 * count;
    uint64_t *places = malloc(count * 8);
    for (size_t slot = 0; slot < count; slot++) {
        const uint8_t *bytes = input + HEAD_BYTES + 3 * slot;
        uint64_t offset = bytes[0] | (bytes[2] & 3u) << 8, length = bytes[1] | (bytes[2] & 28u)
                                                                                   << 6;
        places[slot] = bytes[2] & 32 ? ~(offset << 32 | length)
                                     : offset | length << 32 | (uint64_t)(bytes[2] >> 6) << 62;
    }
    uint8_t *data = copy_of(input + data_at, size - data_at, 0);
    Shard shard = {data, (uint8_t *)places, size - data_at, count, 8};
    decode_with_both(&shard, plane_bytes, row_bytes);
    encode_more(&shard, plane_bytes, row_bytes, input[3]);
    free(places), free(data);
    return 0;
}
