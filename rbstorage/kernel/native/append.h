/* Adding planes to the open shards, for a commit or for compaction.
 *
 * Bytes are written before the shard's fill counts them, so a failure or a kill at any point leaves
 * nothing worse than bytes that no row uses. Callers hold the store's lock. */
#ifndef RBSTORAGE_APPEND_H
#define RBSTORAGE_APPEND_H

#include "buffer.h"
#include "header.h"
#include "index.h"

/* Why Python must step in. ../ring.py has the same list, and says what each one asks for. */
typedef enum {
    DONE,
    NOT_READY,
    NEED_SHARD,
    NEED_ROOM,
    NEED_ENCODE,
    APPEND_FAILED,
    SHARD_REMOVED,
    SHARD_DAMAGED,
    TIER_CHANGED,
    FORECAST_DUE,
    GAP,
    UNWRITABLE,
    NEED_STATE,
    NEED_JOURNAL,
    RECORD_FAILED,
    LANDED,
    MOVED,
    /* The binding raises these two. */
    OUT_OF_MEMORY,
    HOST_FAILED,
} Reason;

enum { NO_CODEC = 0, DELTA_CODEC = 2 };

/* The shards of one kind of plane. */
typedef struct {
    const Shards *shards;
    PlaneShape shape;
    size_t frame_planes;
    /* The rest is about its open shard, and `open.first_id` is 0 if there is none. */
    Shard open;
    size_t table_offset, data_offset, most_bytes;
    int tier, codec;
    /* It lies in the file `fd` from `file_offset` on. -1 until this process has opened that. */
    int fd;
    int64_t file_offset;
} Kind;

/* The shards that one manifest lists. */
typedef struct {
    const Loops *loops;
    Header header;
    Index index;
    Kind kinds[MAX_KINDS];
    size_t kind_count;
    int codec;
    bool is_on_network;
} Pool;

/* The planes at `count` `positions`, of which `done` are appended. `NewPlanes` in ../planes.py
 * explains the arrays. A kind of text has `texts` in the place of `planes`. */
typedef struct {
    size_t kind;
    const uint8_t *planes, *digests;
    const Input *texts;
    const int64_t *likes, *positions;
    int64_t *ids;
    size_t count, plane_count, id_count, done;
} NewPlanes;

/* Planes on their way into a shard. They are encoded once, however often Python steps in. */
typedef struct {
    /* The id that the first is encoded to get, or 0 for no piece. */
    int64_t first_id;
    size_t count, size;
    Buffer bytes, entries;
    bool has_entries, has_room;
    /* What goes with the reason: a number of bytes, or an error number. */
    int64_t amount;
} Piece;

/* Append the next of the planes. After DONE, `piece` has their `count` and the `size` of their
 * bytes.
 *
 * After NEED_ENCODE, the caller puts up to `count` encoded planes end to end in `bytes`, and their
 * number in `count`. Each gets its `size`, with its encoding, in `entries`. */
Reason append_piece(const Pool *pool, NewPlanes *planes, Piece *piece, int tier);

/* How many planes `append_piece` takes at most. */
size_t piece_planes(const Pool *pool, const NewPlanes *planes);
/* The plane that lies `ahead` of the next to be appended. */
Input new_plane_at(const Pool *pool, const NewPlanes *planes, size_t ahead);

/* As `look_up`. It leaves in `planes` those that are not stored yet. */
void find_stored(const Pool *pool, NewPlanes *planes, size_t count, int64_t *missing);

#endif
