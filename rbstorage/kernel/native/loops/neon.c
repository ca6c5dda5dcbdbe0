/* The loops with NEON, which every 64-bit ARM processor has. */
#include "loops.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define LOOP static inline
#define VECTOR_BYTES 16
#include "shared.h"
#include "shuffles.h"
#include "wide.h"

/* By `item_bytes / 4` and the width. */
static Unpacking unpackings[2][33];

/* A bit for each byte that is all ones. The others are 0. */
LOOP unsigned mask_of(uint8x16_t flags) {
    uint8x16_t bits = flags & (uint8x16_t)vdupq_n_u64(0x8040201008040201);
    return vaddv_u8(vget_low_u8(bits)) | (unsigned)vaddv_u8(vget_high_u8(bits)) << 8;
}

LOOP unsigned differing_bytes(const uint8_t *group, const uint8_t *base) {
    return mask_of(~vceqq_u8(vld1q_u8(group), vld1q_u8(base)));
}

LOOP void write_masked(const uint8_t *group, unsigned mask, uint8_t *out) {
    vst1_u8(out, vtbl1_u8(vld1_u8(group), vld1_u8(to_front[mask & 255])));
    out += __builtin_popcount(mask & 255);
    vst1_u8(out, vtbl1_u8(vld1_u8(group + 8), vld1_u8(to_front[mask >> 8])));
}

LOOP void read_masked(Input input, unsigned mask, uint8_t *group) {
    if (input.end - input.at < GROUP_BYTES) {
        read_masked_bytewise(input, mask, group);
        return;
    }
    uint8x8_t in_low_half = vdup_n_u8((uint8_t)__builtin_popcount(mask & 255));
    uint8x16_t shuffle =
        vcombine_u8(vld1_u8(to_places[mask & 255]), vld1_u8(to_places[mask >> 8]) + in_low_half);
    /* Where an index is out of range, this keeps the group's own byte. */
    vst1q_u8(group, vqtbx1q_u8(vld1q_u8(group), vld1q_u8(input.at), shuffle));
}

LOOP uint64x2_t swap_bits(uint64x2_t words, int distance, uint64_t mask) {
    uint64x2_t moved = (words ^ words >> distance) & mask;
    return words ^ moved ^ moved << distance;
}

/* `transpose_bits`, on both halves. */
LOOP uint8x16_t transpose_two(uint8x16_t bytes) {
    uint64x2_t words = swap_bits((uint64x2_t)bytes, 7, 0x00AA00AA00AA00AA);
    words = swap_bits(words, 14, 0x0000CCCC0000CCCC);
    return (uint8x16_t)swap_bits(words, 28, 0x00000000F0F0F0F0);
}

LOOP size_t encode_packed(const uint8_t *plane, const uint8_t *base, size_t groups, uint8_t *out) {
    size_t size = groups;
    for (size_t group = 0, at = 0; group < groups; group++, at += GROUP_BYTES) {
        uint8x16_t difference = vld1q_u8(plane + at) - vld1q_u8(base + at);
        uint8x16_t bits = transpose_two(difference << 1 ^ -(difference >> 7));
        unsigned widths = widths_for(mask_of(vtstq_u8(bits, bits)));
        vst1q_u8(out + size, vqtbl1q_u8(bits, vld1q_u8(together[widths])));
        out[group] = (uint8_t)widths;
        size += packed_bytes(widths);
    }
    return size;
}

LOOP bool decode_packed(Input input, size_t groups, uint8_t *plane) {
    const uint8_t *widths = input.at;
    if ((size_t)(input.end - input.at) < groups)
        return false;
    input.at += groups;
    size_t group = 0;
    /* For as long as a whole vector can be loaded from the input. */
    for (; group < groups && input.end - input.at >= GROUP_BYTES; group++) {
        unsigned both = widths[group];
        if (sizes[both] > GROUP_BYTES)
            return false;
        prefetch_input(input);
        uint8x16_t codes = transpose_two(vqtbl1q_u8(vld1q_u8(input.at), vld1q_u8(apart[both])));
        uint8_t *out = plane + group * GROUP_BYTES;
        vst1q_u8(out, vld1q_u8(out) + (codes >> 1 ^ -(codes & 1)));
        input.at += sizes[both];
    }
    return unpack_from(group, widths, input, groups, plane);
}

/* Those of the half of a block that starts at its byte `at`. */
SIZED Vector unpack_codes(Block block, size_t at, size_t item_bytes) {
    const Unpacking *way = &unpackings[item_bytes / 4][block.width];
    uint8x16_t bits = vld1q_u8(block.bits + (at ? block.width * 2 / item_bytes : 0));
    uint8x16_t first = vqtbl1q_u8(bits, vld1q_u8(way->first + at));
    uint8x16_t rest = vqtbl1q_u8(bits, vld1q_u8(way->rest + at));
    Vector shifts = vector_at(way->shifts + at);
    Vector codes = item_bytes == 2 ? (Vector)((Vector16)first >> (Vector16)shifts |
                                              (Vector16)rest << (8 - (Vector16)shifts))
                                   : (Vector)((Vector32)first >> (Vector32)shifts |
                                              (Vector32)rest << (8 - (Vector32)shifts));
    return codes & vector_at(way->mask + at);
}

SIZED Vector running_sums(Vector items, size_t item_bytes) {
    uint8x16_t zero = vdupq_n_u8(0);
    if (item_bytes == 2)
        items = plus(items, (Vector)vextq_u8(zero, (uint8x16_t)items, 14), item_bytes);
    items = plus(items, (Vector)vextq_u8(zero, (uint8x16_t)items, 12), item_bytes);
    return plus(items, (Vector)vextq_u8(zero, (uint8x16_t)items, 8), item_bytes);
}

SIZED Vector unpack_block(Block block, Vector last, uint8_t *out, size_t item_bytes) {
    uint8x16_t if_from_left = (uint8x16_t)vdupq_n_u64(*block.left_mask);
    for (size_t at = 0; at < BLOCK_BYTES; at += VECTOR_BYTES) {
        Vector differences = unfolded(unpack_codes(block, at, item_bytes), item_bytes);
        Vector corner = repeated(load_item(block.added + at - item_bytes, item_bytes), item_bytes);
        Vector sums = plus(running_sums(differences, item_bytes), minus(last, corner, item_bytes),
                           item_bytes);
        Vector values = (Vector)vbslq_u8(if_from_left, (uint8x16_t)sums, (uint8x16_t)differences);
        values = *(Vector *)(out + at) = plus(values, vector_at(block.added + at), item_bytes);
        last =
            repeated(item_bytes == 2 ? ((Vector16)values)[7] : ((Vector32)values)[3], item_bytes);
    }
    return last;
}

/* NEON loads up to four interleaved channels by itself. The last pixels are left, since a vector
 * would overrun there. */
LOOP void extract(uint8_t *plane, const uint8_t *pixels, size_t size, size_t channels) {
    size_t at = 0;
    for (; channels <= 4 && at + 16 < size; at += 16, pixels += 16 * channels)
        vst1q_u8(plane + at, channels == 2   ? vld2q_u8(pixels).val[0]
                             : channels == 3 ? vld3q_u8(pixels).val[0]
                                             : vld4q_u8(pixels).val[0]);
    extract_bytewise(plane + at, pixels, size - at, channels);
}

const Loops *neon_loops(void) {
    static Loops loops;
    if (!loops.name) {
        fill_shuffles();
        for (size_t item_bytes = 2; item_bytes <= 4; item_bytes += 2)
            for (size_t width = 0; width <= 8 * item_bytes; width++)
                unpackings[item_bytes / 4][width] = unpacking_for(width, item_bytes);
        loops = *portable_loops();
        loops.name = "neon", loops.extract = extract;
        loops.encode_sparse = encode_sparse, loops.decode_sparse = decode_sparse;
        loops.encode_packed = encode_packed, loops.decode_packed = decode_packed;
        loops.encode_wide = encode_wide, loops.decode_wide = decode_wide;
    }
    return &loops;
}
#else
const Loops *neon_loops(void) { return NULL; }
#endif
