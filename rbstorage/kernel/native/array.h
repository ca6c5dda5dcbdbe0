/* The planes of an array with any strides. */
#ifndef RBSTORAGE_ARRAY_H
#define RBSTORAGE_ARRAY_H

#include "loops/loops.h"

/* Its last `plane_ndim` axes make a plane. With no `strides`, the planes lie end to end. */
typedef struct {
    uint8_t *data;
    const ptrdiff_t *shape, *strides;
    int ndim, plane_ndim;
    size_t item_bytes;
    /* Filled in by `measure_array`. `channels` is 1 if a plane is contiguous, n if it is every nth
     * byte, and 0 for any other strides. */
    size_t planes, plane_bytes, channels;
} Array;

void measure_array(Array *array);
uint8_t *plane_at(const Array *array, size_t plane);
/* Copy between the plane that starts `at` and contiguous bytes. */
void read_plane(const Loops *loops, const Array *array, uint8_t *at, uint8_t *flat);
void write_plane(const Loops *loops, const Array *array, uint8_t *at, const uint8_t *flat);

#endif
