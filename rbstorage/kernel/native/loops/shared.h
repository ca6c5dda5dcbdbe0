/* The parts of the loops that every version shares. A version defines LOOP, the attributes of its
 * functions, and VECTOR_BYTES. Then it includes this file, which the compiler vectorises for it.
 * It goes on to define the three functions that are declared first. */
#include "loops.h"

/* A bit for each byte that differs. */
LOOP unsigned differing_bytes(const uint8_t *group, const uint8_t *base);
/* Write the bytes of `mask`, and perhaps rubbish after them. */
LOOP void write_masked(const uint8_t *group, unsigned mask, uint8_t *out);
/* The reverse, with at least as many bytes in `input` as `mask` has bits. */
LOOP void read_masked(Input input, unsigned mask, uint8_t *group);

/* An index for which a shuffle of bytes gives 0. */
enum { ZERO_BYTE = 0x80 };

LOOP uint64_t load_word(const uint8_t *bytes) { return load_item(bytes, 8); }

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

/* A sparse body is the new bytes, then a record for each group that has some, then the count of
 * records. With the records apart, decoding has no branch that depends on the image. */
enum { RECORD_BYTES = 3, COUNT_BYTES = 2, LONGEST_GAP = 255, MOST_RECORDS = 65535 };

LOOP uint8_t *write_record(uint8_t *out, size_t gap, unsigned mask) {
    out[0] = (uint8_t)gap, out[1] = (uint8_t)mask, out[2] = (uint8_t)(mask >> 8);
    return out + RECORD_BYTES;
}

LOOP size_t encode_sparse(const uint8_t *plane, const uint8_t *base, size_t groups, size_t limit,
                          uint8_t *out) {
    uint8_t *records = out + (groups + 1) * GROUP_BYTES, *next_record = records;
    size_t size = 0, previous = 0;
    for (size_t group = 0; group < groups; group++) {
        const uint8_t *bytes = plane + group * GROUP_BYTES;
        unsigned mask = differing_bytes(bytes, base + group * GROUP_BYTES);
        if (!mask)
            continue;
        if (size + (size_t)(next_record - records) > limit)
            return SIZE_MAX;
        for (; group - previous > LONGEST_GAP; previous += LONGEST_GAP)
            next_record = write_record(next_record, LONGEST_GAP, 0);
        next_record = write_record(next_record, group - previous, mask);
        write_masked(bytes, mask, out + size);
        size += (size_t)__builtin_popcount(mask), previous = group;
    }
    size_t count = (size_t)(next_record - records) / RECORD_BYTES;
    memmove(out + size, records, count * RECORD_BYTES);
    size += count * RECORD_BYTES;
    out[size] = (uint8_t)count, out[size + 1] = (uint8_t)(count >> 8);
    return count > MOST_RECORDS ? SIZE_MAX : size + COUNT_BYTES;
}

LOOP bool decode_sparse(Input input, size_t groups, uint8_t *plane) {
    size_t size = (size_t)(input.end - input.at), group = 0;
    if (size < COUNT_BYTES)
        return false;
    const uint8_t *records_end = input.end - COUNT_BYTES;
    size_t count = records_end[0] | (size_t)records_end[1] << 8;
    if (count * RECORD_BYTES > size - COUNT_BYTES)
        return false;
    const uint8_t *records = records_end - count * RECORD_BYTES;
    for (const uint8_t *record = records; record < records_end; record += RECORD_BYTES) {
        unsigned mask = record[1] | (unsigned)record[2] << 8;
        group += record[0];
        if (group >= groups || records - input.at < __builtin_popcount(mask))
            return false;
        read_masked(input, mask, plane + group * GROUP_BYTES);
        input.at += __builtin_popcount(mask);
    }
    return input.at == records;
}

LOOP size_t packed_bytes(unsigned widths) { return (widths & 15) + (widths >> 4); }

LOOP bool are_valid(unsigned widths) { return (widths & 15) <= 8 && widths >> 4 <= 8; }

/* The next plane to decode usually follows this one. The processor's own guess stops at each page.
 */
LOOP void prefetch_input(Input input) { __builtin_prefetch((void *)((uintptr_t)input.at + 2048)); }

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

/* A strip of columns at a time, from the top down, so that its sums stay in a register. */
LOOP void add_rows(uint8_t *plane, const uint8_t *base, size_t size, size_t row_bytes) {
    typedef uint8_t Strip __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
    for (size_t left = 0; left < row_bytes; left += sizeof(Strip)) {
        Strip sums = {0}, in_row = {0};
        memset(&in_row, 255, at_most(row_bytes - left, sizeof in_row));
        for (size_t at = left; at < size; at += row_bytes) {
            Strip bytes = *(Strip *)(plane + at), added = sums;
            if (base)
                added += *(const Strip *)(base + at);
            *(Strip *)(plane + at) = bytes + (added & in_row);
            sums += bytes;
        }
    }
}

LOOP void interleave_bytewise(uint8_t *restrict pixels, const uint8_t *restrict planes,
                              size_t stride, size_t size, size_t channels) {
    for (size_t at = 0; at < size; at++)
        for (size_t channel = 0; channel < channels; channel++)
            pixels[at * channels + channel] = planes[channel * stride + at];
}

/* Compilers vectorise it for a few channels, if their number is a constant. */
LOOP void interleave_plainly(uint8_t *pixels, const uint8_t *planes, size_t stride, size_t size,
                             size_t channels) {
    if (channels == 2)
        interleave_bytewise(pixels, planes, stride, size, 2);
    else if (channels == 3)
        interleave_bytewise(pixels, planes, stride, size, 3);
    else if (channels == 4)
        interleave_bytewise(pixels, planes, stride, size, 4);
    else
        interleave_bytewise(pixels, planes, stride, size, channels);
}

LOOP void extract_bytewise(uint8_t *plane, const uint8_t *pixels, size_t size, size_t channels) {
    for (size_t at = 0; at < size; at++)
        plane[at] = pixels[at * channels];
}

LOOP void insert_bytewise(uint8_t *pixels, const uint8_t *plane, size_t size, size_t channels) {
    for (size_t at = 0; at < size; at++)
        pixels[at * channels] = plane[at];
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

/* Constant sizes let the compiler take several rows at a time. */
LOOP void add_short_rows(Stripes stripes, size_t size, uint64_t *restrict sums) {
    if (stripes.source)
        memcpy(stripes.data, stripes.source, stripes.count * size);
    for (size_t row = 0; row < stripes.count; row++) {
        const uint8_t *data = stripes.data + row * size;
        uint32_t half = *data;
        memcpy(&half, data, size == sizeof half ? size : 0);
        uint64_t term = keyed_term(size == 8 ? load_word(data) : half, stripes.keys[0]);
        sums[row] += (term - stripes.zero_sum) * stripes.factor;
    }
}

/* False unless the rows are of a size that it has a loop for. */
LOOP bool add_if_short(const Stripes *stripes, uint64_t *restrict sums) {
    if (stripes->stride == 1)
        add_short_rows(*stripes, 1, sums);
    else if (stripes->stride == 4)
        add_short_rows(*stripes, 4, sums);
    else if (stripes->stride == 8)
        add_short_rows(*stripes, 8, sums);
    else
        return false;
    return true;
}

/* The terms of one stripe, from its byte `at` on, which starts a word. */
LOOP uint64_t sum_from(const Stripes *stripes, size_t row, size_t at) {
    uint8_t *data = stripes->data + row * stripes->stride;
    uint64_t sum = 0, last = 0;
    if (stripes->source)
        memcpy(data + at, stripes->source + row * stripes->stride + at, stripes->size - at);
    for (; at + 8 <= stripes->size; at += 8)
        sum += keyed_term(load_word(data + at), stripes->keys[at / 8]);
    for (size_t byte = at; byte < stripes->size; byte++)
        last |= (uint64_t)data[byte] << byte % 8 * 8;
    return at < stripes->size ? sum + keyed_term(last, stripes->keys[at / 8]) : sum;
}
