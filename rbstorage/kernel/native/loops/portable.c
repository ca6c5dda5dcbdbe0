/* The loops in plain C, for any processor. */
#define LOOP static inline
#define VECTOR_BYTES 16
#include "shared.h"
#include "wide.h"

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

SIZED Vector unpack_block(Block block, Vector last, uint8_t *out, size_t item_bytes) {
    uint8_t bits[BLOCK_BYTES + 8] = {0};
    memcpy(bits, block.bits, BLOCK_BYTES);
    uint64_t sum =
        load_item((uint8_t *)&last, item_bytes) - load_item(block.added - item_bytes, item_bytes);
    uint64_t kept = *block.left_mask, mask = ((uint64_t)1 << block.width) - 1, value = 0;
    for (size_t at = 0, bit = 0; at < BLOCK_BYTES; at += item_bytes, bit += block.width) {
        uint64_t code = load_word(bits + bit / 8) >> bit % 8 & mask;
        sum = (sum & kept) + (code >> 1 ^ -(code & 1));
        value = sum + load_item(block.added + at, item_bytes);
        memcpy(out + at, &value, item_bytes);
    }
    return repeated(value, item_bytes);
}

static void stream(uint8_t *out, const uint8_t *plane, size_t size) { memcpy(out, plane, size); }

static void finish_streaming(void) {}

static void add_stripes(const Stripes *given, uint64_t *restrict sums) {
    const Stripes stripes = *given;
    if (!add_if_short(&stripes, sums))
        for (size_t row = 0; row < stripes.count; row++)
            sums[row] += (sum_from(&stripes, row, 0) - stripes.zero_sum) * stripes.factor;
}

const Loops *portable_loops(void) {
    static const Loops loops = {
        .name = "portable",
        .encode_sparse = encode_sparse,
        .encode_packed = encode_packed,
        .encode_wide = encode_wide,
        .decode_sparse = decode_sparse,
        .decode_packed = decode_packed,
        .decode_wide = decode_wide,
        .add_rows = add_rows,
        .fingerprint = fingerprint,
        .extract = extract_bytewise,
        .insert = insert_bytewise,
        .interleave = interleave_plainly,
        .stream = stream,
        .finish_streaming = finish_streaming,
        .add_stripes = add_stripes,
    };
    return &loops;
}
