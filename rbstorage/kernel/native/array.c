#include "array.h"

#include <string.h>

void measure_array(Array *array) {
    int first = array->ndim - array->plane_ndim;
    ptrdiff_t step = array->item_bytes == 1 && array->ndim ? array->strides[array->ndim - 1] : 1;
    array->channels = step >= 1 && step <= MOST_CHANNELS ? (size_t)step : 0;
    array->planes = 1, array->plane_bytes = array->item_bytes;
    for (int axis = array->ndim - 1; axis >= first; axis--) {
        size_t expected = array->plane_bytes * array->channels;
        if (array->shape[axis] > 1 && array->strides[axis] != (ptrdiff_t)expected)
            array->channels = 0;
        array->plane_bytes *= (size_t)array->shape[axis];
    }
    for (int axis = 0; axis < first; axis++)
        array->planes *= (size_t)array->shape[axis];
}

uint8_t *plane_at(const Array *array, size_t plane) {
    uint8_t *at = array->data;
    if (!array->strides)
        return at + plane * array->plane_bytes;
    for (int axis = array->ndim - array->plane_ndim - 1; axis > 0; axis--) {
        at += (ptrdiff_t)(plane % (size_t)array->shape[axis]) * array->strides[axis];
        plane /= (size_t)array->shape[axis];
    }
    return at + (ptrdiff_t)plane * array->strides[0];
}

static inline void copy_items(uint8_t *restrict to, ptrdiff_t to_step, const uint8_t *restrict from,
                              ptrdiff_t from_step, ptrdiff_t count, size_t item_bytes) {
#pragma GCC unroll 8
    for (ptrdiff_t at = 0; at < count; at++)
        memcpy(to + at * to_step, from + at * from_step, item_bytes);
}

/* Constant sizes let the compiler turn each memcpy into a move. */
static void copy_line(uint8_t *to, ptrdiff_t to_step, const uint8_t *from, ptrdiff_t from_step,
                      ptrdiff_t count, size_t item_bytes) {
    if (to_step == from_step && to_step == (ptrdiff_t)item_bytes)
        memcpy(to, from, (size_t)count * item_bytes);
    else if (item_bytes == 1)
        copy_items(to, to_step, from, from_step, count, 1);
    else if (item_bytes == 4)
        copy_items(to, to_step, from, from_step, count, 4);
    else
        copy_items(to, to_step, from, from_step, count, item_bytes);
}

/* Copy between the axes of a strided plane from `axis` on, and `flat`. Returns the end of that. */
static uint8_t *copy_strided(const Array *array, int axis, uint8_t *strided, uint8_t *flat,
                             bool is_to_flat) {
    ptrdiff_t count = array->shape[axis], step = array->strides[axis];
    ptrdiff_t item = (ptrdiff_t)array->item_bytes;
    if (axis < array->ndim - 1) {
        for (ptrdiff_t at = 0; at < count; at++)
            flat = copy_strided(array, axis + 1, strided + at * step, flat, is_to_flat);
        return flat;
    }
    if (is_to_flat)
        copy_line(flat, item, strided, step, count, array->item_bytes);
    else
        copy_line(strided, step, flat, item, count, array->item_bytes);
    return flat + count * item;
}

void read_plane(const Loops *loops, const Array *array, uint8_t *at, uint8_t *flat) {
    if (array->channels == 1)
        memcpy(flat, at, array->plane_bytes);
    else if (array->channels)
        loops->extract(flat, at, array->plane_bytes, array->channels);
    else
        copy_strided(array, array->ndim - array->plane_ndim, at, flat, true);
}

void write_plane(const Loops *loops, const Array *array, uint8_t *at, const uint8_t *flat) {
    if (array->channels == 1)
        memcpy(at, flat, array->plane_bytes);
    else if (array->channels)
        loops->insert(at, flat, array->plane_bytes, array->channels);
    else
        copy_strided(array, array->ndim - array->plane_ndim, at, (uint8_t *)flat, false);
}
