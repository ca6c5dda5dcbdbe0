/* The parts of the loops that every version shares. A version defines LOOP, the attributes of its
 * functions, and then includes this file, so that the compiler vectorises them for it.
 * It goes on to define the four functions that are declared first. */
#include <string.h>

#include "loops.h"

/* A bit for each byte that differs. */
LOOP unsigned differing_bytes(const uint8_t *group, const uint8_t *base);
/* Write the bytes of `mask`, and perhaps rubbish after them. */
LOOP void write_masked(const uint8_t *group, unsigned mask, uint8_t *out);
/* The reverse, with at least as many bytes in `input` as `mask` has bits. */
LOOP void read_masked(Input input, unsigned mask, uint8_t *group);
/* Write each half of the group's difference from the base, at the fewest bits a byte that it needs.
 * Returns those two widths, four bits each. */
LOOP unsigned pack_group(const uint8_t *group, const uint8_t *base, uint8_t *out);

LOOP uint64_t load_word(const uint8_t *bytes) {
    uint64_t word;
    memcpy(&word, bytes, sizeof word);
    return word;
}

/* Treat the word as 8 x 8 bits, and swap rows with columns. It is its own inverse. */
LOOP uint64_t transpose_bits(uint64_t word) {
    uint64_t moved = (word ^ word >> 7) & 0x00AA00AA00AA00AA;
    word ^= moved ^ moved << 7;
    moved = (word ^ word >> 14) & 0x0000CCCC0000CCCC;
    word ^= moved ^ moved << 14;
    moved = (word ^ word >> 28) & 0x00000000F0F0F0F0;
    return word ^ moved ^ moved << 28;
}

LOOP void read_masked_bytewise(Input input, unsigned mask, uint8_t *group) {
    for (; mask; mask &= mask - 1)
        group[__builtin_ctz(mask)] = *input.at++;
}

LOOP size_t encode_sparse(const uint8_t *plane, const uint8_t *base, size_t groups, size_t limit,
                          uint8_t *out) {
    size_t blocks = divide_up(groups, GROUPS_IN_A_BLOCK), size = divide_up(blocks, 8);
    memset(out, 0, size);
    for (size_t block = 0; block < blocks && size <= limit; block++) {
        size_t first = block * GROUPS_IN_A_BLOCK, head = size++;
        unsigned changed = 0;
        for (size_t group = first; group < first + GROUPS_IN_A_BLOCK && group < groups; group++) {
            const uint8_t *bytes = plane + group * GROUP_BYTES;
            unsigned mask = differing_bytes(bytes, base + group * GROUP_BYTES);
            if (!mask)
                continue;
            changed |= 1u << (group - first);
            out[size] = (uint8_t)mask;
            out[size + 1] = (uint8_t)(mask >> 8);
            write_masked(bytes, mask, out + size + 2);
            size += 2 + (size_t)__builtin_popcount(mask);
        }
        if (changed) {
            out[head] = (uint8_t)changed;
            out[block / 8] |= (uint8_t)(1u << block % 8);
        } else {
            size = head;
        }
    }
    return size;
}

LOOP bool decode_block(Input *input, size_t first, size_t groups, uint8_t *plane) {
    if (input->at == input->end)
        return false;
    for (unsigned changed = *input->at++; changed; changed &= changed - 1) {
        size_t group = first + (size_t)__builtin_ctz(changed);
        if (group >= groups || input->end - input->at < 2)
            return false;
        unsigned mask = input->at[0] | (unsigned)input->at[1] << 8;
        input->at += 2;
        if (input->end - input->at < __builtin_popcount(mask))
            return false;
        read_masked(*input, mask, plane + group * GROUP_BYTES);
        input->at += __builtin_popcount(mask);
    }
    return true;
}

LOOP bool decode_sparse(Input input, size_t groups, uint8_t *plane) {
    const uint8_t *bitmap = input.at;
    size_t bitmap_bytes = divide_up(divide_up(groups, GROUPS_IN_A_BLOCK), 8);
    if ((size_t)(input.end - input.at) < bitmap_bytes)
        return false;
    input.at += bitmap_bytes;
    for (size_t at = 0; at < bitmap_bytes; at++)
        for (unsigned blocks = bitmap[at]; blocks; blocks &= blocks - 1) {
            size_t block = at * 8 + (size_t)__builtin_ctz(blocks);
            if (!decode_block(&input, block * GROUPS_IN_A_BLOCK, groups, plane))
                return false;
        }
    return input.at == input.end;
}

LOOP size_t packed_bytes(unsigned widths) { return (widths & 15) + (widths >> 4); }

LOOP bool are_valid(unsigned widths) { return (widths & 15) <= 8 && widths >> 4 <= 8; }

LOOP size_t encode_packed(const uint8_t *plane, const uint8_t *base, size_t groups, uint8_t *out) {
    size_t size = groups;
    for (size_t group = 0; group < groups; group++) {
        size_t at = group * GROUP_BYTES;
        unsigned widths = pack_group(plane + at, base + at, out + size);
        out[group] = (uint8_t)widths;
        size += packed_bytes(widths);
    }
    return size;
}

/* Decode the packed groups from `first` on. `input` is at that group's bits. */
LOOP bool unpack_from(size_t first, const uint8_t *widths, Input input, size_t groups,
                      uint8_t *plane) {
    for (size_t group = first; group < groups; group++) {
        unsigned both = widths[group];
        if (!are_valid(both) || (size_t)(input.end - input.at) < packed_bytes(both))
            return false;
        for (uint8_t *half = plane + group * GROUP_BYTES; both; half += 8, both >>= 4) {
            uint64_t word = 0;
            for (unsigned bit = 0; bit < (both & 15); bit++)
                word |= (uint64_t)*input.at++ << 8 * bit;
            word = transpose_bits(word);
            for (size_t at = 0; at < 8; at++, word >>= 8)
                half[at] += (uint8_t)((word & 255) >> 1 ^ -(word & 1));
        }
    }
    return input.at == input.end;
}

LOOP void add_row(uint8_t *restrict row, const uint8_t *restrict above, size_t size) {
    for (size_t at = 0; at < size; at++)
        row[at] += above[at];
}

LOOP void add_rows(uint8_t *plane, size_t size, size_t row_bytes) {
    for (size_t at = row_bytes; at < size; at += row_bytes)
        add_row(plane + at, plane + at - row_bytes, size - at < row_bytes ? size - at : row_bytes);
}

/* Running sums, and sums of those so that position counts, in lanes that vectorise. */
LOOP uint64_t fingerprint(const uint8_t *plane, size_t size) {
    enum { LANES = 8, STEP = LANES * 8 };
    const uint64_t odd = 0x9E3779B97F4A7C15;
    uint64_t sums[LANES] = {0}, weighted[LANES] = {0}, hash = 0;
    size_t at = 0;
    for (; at + STEP <= size; at += STEP)
        for (size_t lane = 0; lane < LANES; lane++) {
            sums[lane] += load_word(plane + at + 8 * lane);
            weighted[lane] += sums[lane] ^ sums[lane] >> 32;
        }
    for (size_t lane = 0; lane < LANES; lane++) {
        hash = ((hash ^ hash >> 29) + sums[lane]) * odd;
        hash = ((hash ^ hash >> 29) + weighted[lane]) * odd;
    }
    for (; at < size; at++)
        hash = (hash + plane[at]) * odd;
    return hash ^ hash >> 32;
}
