/* The delta codec: a plane as a patch on its *base*, an earlier plane of the same shard.
 *
 * Sparse and packed patches form a *chain* through time, which starts at a *root*. A root either
 * stands alone, or is a patch on another colour of its own frame. Every stored offset, length and
 * base is checked before it is used. docs/format.md specifies the bytes. */
#ifndef RBSTORAGE_DELTA_H
#define RBSTORAGE_DELTA_H

#include "shard.h"

enum { RAW = 0, DELTA = 3 };
/* A delta starts with a byte for its form, and three for the distance back to its base. */
typedef enum { SPARSE, PACKED, ALONE, COLOUR, AS_IT_IS } Form;
enum { HEAD_BYTES = 4, MOST_LINKS = 64, MOST_DECODED = 32 };

/* One stored plane. If it has no base, `base` is its own slot. */
typedef struct {
    Form form;
    size_t base;
    Input body;
} Link;

static inline bool is_root(Form form) { return form >= ALONE; }

/* False if it is damaged. */
bool read_link(const Shard *shard, size_t slot, size_t plane_bytes, Link *link);

typedef struct {
    size_t slot;
    uint64_t used_at;
    bool is_root;
    uint8_t *plane;
} Decoded;

/* Keeps the latest planes of one shard, since the next is usually a patch on one of them. */
typedef struct {
    const Loops *loops;
    const Shard *shard;
    size_t plane_bytes, row_bytes, groups, count, capacity;
    uint64_t clock;
    Decoded decoded[MOST_DECODED];
} Decoder;

void decoder_init(Decoder *decoder, const Loops *loops, size_t plane_bytes, size_t row_bytes);
/* Allocate now all that it may need. False if there is no memory. */
bool decoder_reserve(Decoder *decoder);
void decoder_free(Decoder *decoder);
void pad_copy(const Decoder *decoder, uint8_t *padded, const uint8_t *plane);
/* The plane, padded to whole groups, is good until the next call. */
Status decode_plane(Decoder *decoder, const Shard *shard, size_t slot, const uint8_t **plane);

/* `count` planes that are to follow those of a shard: the rows `positions` of `planes`, `digests`,
 * `likes` and `ids`. `NewPlanes` in ../planes.py explains them. */
typedef struct {
    const uint8_t *planes, *digests;
    const int64_t *positions, *likes;
    int64_t *ids;
    size_t count, plane_count, id_count, frame_planes;
    /* Filled in: the stored bytes, which will lie from `offset` on, and their entries. */
    uint8_t *out, *entries;
    size_t offset, room, encoded, used;
} Addition;

/* Encode planes for as long as they fit in `room`. */
Status encode_planes(Decoder *decoder, const Shard *shard, Addition *addition);

#endif
