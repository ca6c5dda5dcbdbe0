/* The innermost loops, once in portable C and once for each set of vector instructions.
 *
 * They work on a plane that is padded with zeros to whole groups of 16 bytes. Every version gives
 * the same bytes. docs/format.md specifies the sparse and the packed form. */
#ifndef RBSTORAGE_LOOPS_H
#define RBSTORAGE_LOOPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { GROUP_BYTES = 16, GROUPS_IN_A_BLOCK = 8 };

/* Stored bytes that may be damaged. Nothing outside them is ever read. */
typedef struct {
    const uint8_t *at, *end;
} Input;

typedef struct {
    const char *name;
    /* The encoders return the size, and need `encoded_capacity` bytes at `out`. The sparse one
     * may give up and return anything above `limit`. */
    size_t (*encode_sparse)(const uint8_t *plane, const uint8_t *base, size_t groups, size_t limit,
                            uint8_t *out);
    size_t (*encode_packed)(const uint8_t *plane, const uint8_t *base, size_t groups, uint8_t *out);
    /* The decoders turn the base, in `plane`, into the plane. False if the input is damaged. */
    bool (*decode_sparse)(Input input, size_t groups, uint8_t *plane);
    bool (*decode_packed)(Input input, size_t groups, uint8_t *plane);
    /* Add to each byte the one `row_bytes` before it, from the top down. */
    void (*add_rows)(uint8_t *plane, size_t size, size_t row_bytes);
    /* A weak hash, which only picks the planes worth comparing. It is 0 for a plane of zeros. */
    uint64_t (*fingerprint)(const uint8_t *plane, size_t size);
    /* A copy that need not leave `out` in the processor's cache. `finish_streaming` follows. */
    void (*stream)(uint8_t *out, const uint8_t *plane, size_t size);
    void (*finish_streaming)(void);
} Loops;

static inline size_t divide_up(size_t count, size_t unit) { return (count + unit - 1) / unit; }

static inline size_t encoded_capacity(size_t groups) { return groups * (GROUP_BYTES + 4) + 64; }

const Loops *portable_loops(void);
/* NULL where the processor or the compiler lacks the instructions. */
const Loops *avx2_loops(void);

#endif
