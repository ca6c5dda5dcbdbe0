/* The loops in plain C, for any processor. */
#define LOOP static inline
#include "loops_shared.h"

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

LOOP unsigned pack_group(const uint8_t *group, const uint8_t *base, uint8_t *out) {
    uint64_t words[2] = {0, 0};
    unsigned all = 0, width = 0;
    for (unsigned at = 0; at < GROUP_BYTES; at++) {
        uint8_t difference = (uint8_t)(group[at] - base[at]);
        uint8_t folded = (uint8_t)(difference << 1 ^ -(difference >> 7));
        words[at / 8] |= (uint64_t)folded << 8 * (at % 8);
        all |= folded;
    }
    while (all >> width)
        width++;
    for (unsigned half = 0; half < 2; half++) {
        uint64_t bits = transpose_bits(words[half]);
        for (unsigned bit = 0; bit < width; bit++)
            *out++ = (uint8_t)(bits >> 8 * bit);
    }
    return width;
}

static bool decode_packed(Input input, size_t groups, uint8_t *plane) {
    const uint8_t *widths = input.at;
    if ((size_t)(input.end - input.at) < divide_up(groups, 2))
        return false;
    input.at += divide_up(groups, 2);
    return unpack_from(0, widths, input, groups, plane);
}

static void stream(uint8_t *out, const uint8_t *plane, size_t size) { memcpy(out, plane, size); }

static void finish_streaming(void) {}

const Loops *portable_loops(void) {
    static const Loops loops = {
        "portable", encode_sparse, encode_packed, decode_sparse,    decode_packed,
        add_rows,   fingerprint,   stream,        finish_streaming,
    };
    return &loops;
}
