/* The delta codec: a plane as a patch on its *base*, an earlier plane of the same shard.
 *
 * Patches form a *chain* through time, which starts at a *root*. A root either stands alone, or is
 * a patch on another colour of its own frame. A plane of floats that has levels (levels.h) is coded
 * as its *narrow* plane of a byte for each value, and then so is its base. Every stored offset,
 * length and base is checked before it is used. docs/internals/format.md specifies the bytes. */
#ifndef RBSTORAGE_DELTA_H
#define RBSTORAGE_DELTA_H

#include "levels.h"
#include "shard.h"

enum { RAW = 0, DELTA = 3 };
/* A delta starts with a byte for its form and its levels, and three for the distance back to its
 * base. A RAW entry has no head, and counts as AS_IT_IS. */
typedef enum { SPARSE, PACKED, ALONE, COLOUR, WIDE, WIDE_ALONE, AS_IT_IS } Form;
enum { LEVELS_SHIFT = 4, FORM_MASK = 15, HEAD_BYTES = 4, MOST_LINKS = 64, MOST_DECODED = 32 };

/* One stored plane. If it has no base, `base` is its own slot. */
typedef struct {
    Form form;
    Levels levels;
    size_t base;
    Input body;
} Link;

static inline bool is_root(Form form) { return form != SPARSE && form != PACKED && form != WIDE; }

static inline bool has_base(Form form) { return !is_root(form) || form == COLOUR; }

/* The shape in which a plane is coded, and its size in groups, and once it is padded. */
typedef struct {
    PlaneShape shape;
    size_t groups, padded_bytes;
} Coded;

typedef struct {
    size_t slot;
    uint64_t used_at;
    bool is_root;
    Levels levels;
    uint8_t *plane;
} Decoded;

/* Keeps the latest planes of one shard, since the next is usually a patch on one of them. */
typedef struct {
    const Loops *loops;
    const Shard *shard;
    Coded whole, narrow;
    size_t count, capacity;
    uint64_t clock;
    Decoded decoded[MOST_DECODED];
    /* The floats of the last plane that had levels. */
    Decoded widened;
} Decoder;

static inline const Coded *coded_as(const Decoder *decoder, Levels levels) {
    return levels ? &decoder->narrow : &decoder->whole;
}

void decoder_init(Decoder *decoder, const Loops *loops, const PlaneShape *shape);
/* Allocate now all that it may need. False if there is no memory. */
bool decoder_reserve(Decoder *decoder);
void decoder_free(Decoder *decoder);
/* False if it is damaged. */
bool read_link(const Decoder *decoder, const Shard *shard, size_t slot, Link *link);
/* Fill the bytes after a plane with zeros. Returns the plane. */
uint8_t *pad(const Coded *coded, uint8_t *plane);
/* In both of these, the plane is good until the next call. The first gives it padded, and narrow if
 * it has levels. The second gives the bytes that were written. */
Status decode_coded(Decoder *decoder, const Shard *shard, size_t slot, Decoded **decoded);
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
