#include "levels.h"

#include <string.h>

/* The bits of each level as a float16, a float32 and a float64, by `item_bytes / 4`. */
static uint64_t tables[3][LEVELS_COUNT][256];

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* A float16 has 13 bits fewer than a float32, and an exponent whose bias is 112 less. */
enum { FEWER_BITS = 13, BIAS_DIFFERENCE = 112 << 23 };

/* The nearest, with ties to even. It is for 0 and for normal positive numbers. */
static uint32_t as_half(float value) {
    uint32_t bits = bits_of(value) - BIAS_DIFFERENCE;
    bits += (1 << (FEWER_BITS - 1)) - 1 + (bits >> FEWER_BITS & 1);
    return value ? bits >> FEWER_BITS : 0;
}

void fill_level_tables(void) {
    for (int level = 0; level < 256; level++) {
        float singles[] = {0, (float)level, (float)level / 255, (float)level * (1.0f / 255)};
        double doubles[] = {0, level, level / 255.0, level * (1.0 / 255)};
        for (Levels levels = WHOLE_NUMBERS; levels < LEVELS_COUNT; levels++) {
            tables[0][levels][level] = as_half(singles[levels]);
            tables[1][levels][level] = bits_of(singles[levels]);
            memcpy(&tables[2][levels][level], &doubles[levels], sizeof(double));
        }
    }
}

/* Near enough to tell which level it is, if it is one. */
static inline float roughly(uint64_t bits, size_t item_bytes) {
    double wide;
    float value;
    uint32_t single = (uint32_t)(item_bytes == 2 ? (bits << FEWER_BITS) + BIAS_DIFFERENCE : bits);
    memcpy(&wide, &bits, sizeof wide), memcpy(&value, &single, sizeof value);
    return item_bytes == 8 ? (float)wide : value;
}

static inline bool are_levels(const uint8_t *restrict plane, size_t count, Levels levels,
                              uint8_t *restrict bytes, size_t item_bytes) {
    const uint64_t *table = tables[item_bytes / 4][levels];
    float scale = levels == WHOLE_NUMBERS ? 1 : 255;
    for (size_t at = 0; at < count; at++) {
        uint64_t bits = load_item(plane + at * item_bytes, item_bytes);
        /* After adding 2^23, the nearest integer is in the lowest bits. */
        uint8_t level = (uint8_t)bits_of(roughly(bits, item_bytes) * scale + 0x1p23f);
        if (table[level] != bits)
            return false;
        bytes[at] = level;
    }
    return true;
}

/* In both of these, constant sizes let the compiler turn each memcpy into a move. */
Levels to_levels(const PlaneShape *shape, const uint8_t *plane, uint8_t *bytes) {
    size_t size = shape->item_bytes, count = shape->plane_bytes / size;
    for (Levels levels = WHOLE_NUMBERS; may_have_levels(shape) && levels < LEVELS_COUNT; levels++)
        if (size == 2   ? are_levels(plane, count, levels, bytes, 2)
            : size == 4 ? are_levels(plane, count, levels, bytes, 4)
                        : are_levels(plane, count, levels, bytes, 8))
            return levels;
    return NO_LEVELS;
}

static inline void look_up_all(const uint8_t *restrict bytes, size_t count, Levels levels,
                               uint8_t *restrict plane, size_t item_bytes) {
    const uint64_t *table = tables[item_bytes / 4][levels];
#pragma GCC unroll 8
    for (size_t at = 0; at < count; at++)
        memcpy(plane + at * item_bytes, &table[bytes[at]], item_bytes);
}

void from_levels(const PlaneShape *shape, Levels levels, const uint8_t *bytes, uint8_t *plane) {
    size_t count = shape->plane_bytes / shape->item_bytes;
    if (shape->item_bytes == 2)
        look_up_all(bytes, count, levels, plane, 2);
    else if (shape->item_bytes == 4)
        look_up_all(bytes, count, levels, plane, 4);
    else
        look_up_all(bytes, count, levels, plane, 8);
}
