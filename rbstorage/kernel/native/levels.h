/* Float planes that hold only 256 *levels*, because they were made from an image of bytes.
 *
 * A value counts as a level only if its bits are those in a table, so nothing is ever rounded, and
 * it does no harm to try a plane of integers. */
#ifndef RBSTORAGE_LEVELS_H
#define RBSTORAGE_LEVELS_H

#include "loops/loops.h"

/* What the level k stands for: k, k / 255, or k * (1 / 255), which is how GPUs divide. */
typedef enum { NO_LEVELS, WHOLE_NUMBERS, OVER_255, TIMES_RECIPROCAL, LEVELS_COUNT } Levels;

/* A smaller plane could save less than the head of its entry takes. */
static inline bool may_have_levels(const PlaneShape *shape) {
    size_t item = shape->item_bytes;
    return (item == 2 || item == 4 || item == 8) && shape->plane_bytes >= GROUP_BYTES;
}

/* Once, before the other two. */
void fill_level_tables(void);
/* Write a byte for each value at `bytes`, which holds rubbish after NO_LEVELS. */
Levels to_levels(const PlaneShape *shape, const uint8_t *plane, uint8_t *bytes);
void from_levels(const PlaneShape *shape, Levels levels, const uint8_t *bytes, uint8_t *plane);

#endif
