/* The loops in plain C, for any processor. */
#define LOOP static inline
#define VECTOR_BYTES 16
#include "shared.h"

LOOP unsigned differing_bytes(const uint8_t *group, const uint8_t *base) {
    unsigned mask = 0;
    if (memcmp(group, base, GROUP_BYTES))
        for (unsigned at = 0; at < GROUP_BYTES; at++)
            mask |= (unsigned)(group[at] != base[at]) << at;
    return mask;
}

LOOP void write_masked(const uint8_t *group, unsigned mask, uint8_t *out) {
    for (; mask; mask &= mask - 1)
        *out++ = group[__builtin_ctz(mask)];
}

LOOP void read_masked(Input input, unsigned mask, uint8_t *group) {
    read_masked_bytewise(input, mask, group);
}

static size_t encode_packed(const uint8_t *plane, const uint8_t *base, size_t groups,
                            uint8_t *out) {
    uint8_t *bits = (uint8_t *)memset(out, 0, groups) + groups;
    for (size_t half = 0; half < 2 * groups; half++, plane += 8, base += 8) {
        uint64_t word = 0;
        for (unsigned at = 0; at < 8; at++) {
            uint8_t difference = (uint8_t)(plane[at] - base[at]);
            word |= (uint64_t)(uint8_t)(difference << 1 ^ -(difference >> 7)) << 8 * at;
        }
        for (word = transpose_bits(word); word; word >>= 8, out[half / 2] += half % 2 ? 16 : 1)
            *bits++ = (uint8_t)word;
    }
    return (size_t)(bits - out);
}

static bool decode_packed(Input input, size_t groups, uint8_t *plane) {
    return (size_t)(input.end - input.at) >= groups &&
           unpack_from(0, input.at, (Input){input.at + groups, input.end}, groups, plane);
}

static void stream(uint8_t *out, const uint8_t *plane, size_t size) { memcpy(out, plane, size); }

static void finish_streaming(void) {}

static void add_blocks(const Blocks *given, uint64_t *restrict sums) {
    const Blocks blocks = *given;
    if (!add_if_short(&blocks, sums))
        for (size_t row = 0; row < blocks.count; row++)
            sums[row] += (sum_from(&blocks, row, 0) - blocks.zero_sum) * blocks.factor;
}

const Loops *portable_loops(void) {
    static const Loops loops = {
        .name = "portable",
        .encode_sparse = encode_sparse,
        .encode_packed = encode_packed,
        .decode_sparse = decode_sparse,
        .decode_packed = decode_packed,
        .add_rows = add_rows,
        .fingerprint = fingerprint,
        .extract = extract_bytewise,
        .insert = insert_bytewise,
        .interleave = interleave_plainly,
        .stream = stream,
        .finish_streaming = finish_streaming,
        .add_blocks = add_blocks,
    };
    return &loops;
}
