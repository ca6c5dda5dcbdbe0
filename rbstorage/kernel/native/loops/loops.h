/* The innermost loops, once in portable C and once for each set of vector instructions.
 *
 * The coding loops work on a plane that is padded with zeros to whole blocks of 32 bytes, and the
 * sparse and packed ones take it in groups of 16. Every version gives the same bytes.
 * docs/internals/format.md specifies them. */
#ifndef RBSTORAGE_LOOPS_H
#define RBSTORAGE_LOOPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { GROUP_BYTES = 16, BLOCK_BYTES = 32, CACHE_LINE_BYTES = 64, MOST_CHANNELS = 16 };

typedef enum { OK, DAMAGED, NO_MEMORY } Status;

/* The bytes of a plane, of one of its rows, and of one value. All are 0 for text. */
typedef struct {
    size_t plane_bytes, row_bytes, item_bytes;
} PlaneShape;

/* Stored bytes that may be damaged. Nothing outside them is ever read. */
typedef struct {
    const uint8_t *at, *end;
} Input;

/* The same `size` bytes of `count` rows that lie `stride` apart, and how checksums weigh them.
 * If there is a `source`, with the same stride, they are copied from it on the way. */
typedef struct {
    uint8_t *data;
    const uint8_t *source;
    size_t size, stride, count;
    const uint64_t *keys;
    uint64_t zero_sum, factor;
} Stripes;

typedef struct {
    const char *name;
    /* The encoders return the size, and need `encoded_capacity` bytes at `out`. The sparse one
     * may give up and return anything above `limit`. */
    size_t (*encode_sparse)(const uint8_t *plane, const uint8_t *base, size_t groups, size_t limit,
                            uint8_t *out);
    size_t (*encode_packed)(const uint8_t *plane, const uint8_t *base, size_t groups, uint8_t *out);
    /* `base` may be NULL. There must be a value of 0 before `plane`. */
    size_t (*encode_wide)(const uint8_t *plane, const uint8_t *base, const PlaneShape *shape,
                          uint8_t *out);
    /* The decoders turn the base, in `plane`, into the plane. False if the input is damaged. */
    bool (*decode_sparse)(Input input, size_t groups, uint8_t *plane);
    bool (*decode_packed)(Input input, size_t groups, uint8_t *plane);
    /* It may read a value before `plane`, and ignores it. */
    bool (*decode_wide)(Input input, const PlaneShape *shape, bool has_base, uint8_t *plane);
    /* Add to each byte those above it, `row_bytes` apart, and then that of `base` if it is given.
     * Both need a cache line of spare bytes after `size`. */
    void (*add_rows)(uint8_t *plane, const uint8_t *base, size_t size, size_t row_bytes);
    /* A weak hash, which only picks the planes worth comparing. It is 0 for a plane of zeros. */
    uint64_t (*fingerprint)(const uint8_t *plane, size_t size);
    /* Between a plane and one of 2 to MOST_CHANNELS interleaved channels. Inserting may rewrite the
     * other channels' bytes as they are, so no other thread may be writing those. */
    void (*extract)(uint8_t *plane, const uint8_t *pixels, size_t size, size_t channels);
    void (*insert)(uint8_t *pixels, const uint8_t *plane, size_t size, size_t channels);
    /* `size` pixels from planes that lie `stride` apart. It needs MOST_CHANNELS spare bytes after
     * the pixels. */
    void (*interleave)(uint8_t *pixels, const uint8_t *planes, size_t stride, size_t size,
                       size_t channels);
    /* A copy that need not leave `out` in the processor's cache. `finish_streaming` follows. */
    void (*stream)(uint8_t *out, const uint8_t *plane, size_t size);
    void (*finish_streaming)(void);
    /* Add to each row's sum what its stripe counts for in a checksum. */
    void (*add_stripes)(const Stripes *stripes, uint64_t *sums);
} Loops;

static inline size_t divide_up(size_t count, size_t unit) { return (count + unit - 1) / unit; }

static inline size_t at_most(size_t value, size_t limit) { return value < limit ? value : limit; }

static inline uint64_t load_item(const uint8_t *bytes, size_t item_bytes) {
    uint64_t item = 0;
    memcpy(&item, bytes, item_bytes);
    return item;
}

static inline bool is_valid_shape(const PlaneShape *shape) {
    return shape->item_bytes && shape->row_bytes && shape->row_bytes <= shape->plane_bytes &&
           shape->row_bytes % shape->item_bytes == 0 && shape->plane_bytes % shape->item_bytes == 0;
}

/* In a shorter row, a block would be predicted from itself. */
static inline bool may_be_wide(const PlaneShape *shape) {
    return (shape->item_bytes == 2 || shape->item_bytes == 4) && shape->row_bytes >= BLOCK_BYTES;
}

/* What one word adds to the sum of its stripe. */
static inline uint64_t keyed_term(uint64_t word, uint64_t key) {
    return ((word ^ key) & UINT32_MAX) * ((word ^ key) >> 32) + word;
}

static inline size_t encoded_capacity(size_t groups) { return groups * (GROUP_BYTES + 3) + 128; }

const Loops *portable_loops(void);
/* NULL where the processor or the compiler lacks the instructions. */
const Loops *avx2_loops(void);
const Loops *avx512_loops(void);
const Loops *neon_loops(void);

#endif
