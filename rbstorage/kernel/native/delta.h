/* The delta codec: a plane as a patch on its *base*, an earlier plane of the same shard.
 *
 * Bases form a *chain* that ends in a *root*, a plane that stands alone. Stored bytes are never
 * trusted: every offset, length and base is checked before it is used. */
#ifndef RBSTORAGE_DELTA_H
#define RBSTORAGE_DELTA_H

#include "loops.h"

typedef enum { OK, DAMAGED, NO_MEMORY } Status;

/* `count` places, `stride` bytes apart, each the offset, size and encoding of a plane in `data`. */
typedef struct {
    const uint8_t *data, *places;
    size_t size, count;
    ptrdiff_t stride;
} Shard;

enum { MOST_DECODED = 32 };

typedef struct {
    const Shard *shard;
    size_t slot;
    uint64_t used_at;
    bool is_root;
    uint8_t *plane;
} Decoded;

/* Keeps the latest planes, since the next one is usually a patch on one of them. */
typedef struct {
    const Loops *loops;
    size_t plane_bytes, row_bytes, groups, capacity;
    uint64_t clock;
    Decoded decoded[MOST_DECODED];
} Decoder;

void decoder_init(Decoder *decoder, const Loops *loops, size_t plane_bytes, size_t row_bytes);
void decoder_free(Decoder *decoder);
/* The plane, padded to whole groups, is good until the next call. */
Status decode_plane(Decoder *decoder, const Shard *shard, size_t slot, const uint8_t **plane);
/* Have the processor fetch a slot's place, and some time later the bytes that it points to. */
void prefetch_place(const Shard *shard, size_t slot);
void prefetch_stored(const Shard *shard, size_t slot);

/* `count` planes, end to end, that are to follow those of a shard. `bases` suggests a slot for
 * each, which may be among the new ones; any other number is no suggestion. */
typedef struct {
    const uint8_t *planes;
    const int64_t *bases;
    size_t count;
    /* Filled in: the stored bytes, end to end, and for each plane its size and encoding. */
    uint8_t *out;
    uint32_t *sizes;
    size_t room, encoded;
} Addition;

/* Encode planes for as long as they fit in `room`. */
Status encode_planes(Decoder *decoder, const Shard *shard, Addition *addition);

#endif
