#include "append.h"

#include "delta.h"
#include "os.h"

enum { PIECE_BYTES = 1 << 23, TYPICAL_TEXT_BYTES = 4096 };

static size_t planes_in(const Pool *pool, size_t kind) {
    return pool->header.catalog_fills->of_kind[kind] >> 32;
}

/* Where in the open shard the next plane goes. */
static size_t end_of(const Pool *pool, size_t kind) {
    return pool->kinds[kind].data_offset + (uint32_t)pool->header.catalog_fills->of_kind[kind];
}

void find_stored(const Pool *pool, NewPlanes *planes, size_t count, int64_t *missing) {
    const Kind *kind = &pool->kinds[planes->kind];
    /* The open shard is the kind's latest, and the end of its table may be a hole. */
    int64_t first_id = kind->open.first_id;
    int64_t end_id = first_id ? first_id + (int64_t)planes_in(pool, planes->kind) : INT64_MAX;
    int64_t leaving_id = *pool->header.catalog_leaving << SLOT_BITS;
    planes->count = look_up(&pool->index, planes->kind, kind->shards, leaving_id, end_id,
                            planes->digests, count, planes->ids, missing);
    planes->positions = missing, planes->done = 0;
}

size_t piece_planes(const Pool *pool, const NewPlanes *planes) {
    size_t size = pool->kinds[planes->kind].shape.plane_bytes;
    return at_most(planes->count - planes->done,
                   divide_up(PIECE_BYTES, size ? size : TYPICAL_TEXT_BYTES));
}

Input new_plane_at(const Pool *pool, const NewPlanes *planes, size_t ahead) {
    size_t position = (size_t)planes->positions[planes->done + ahead];
    size_t size = pool->kinds[planes->kind].shape.plane_bytes;
    if (!size)
        return planes->texts[position];
    return (Input){planes->planes + position * size, planes->planes + (position + 1) * size};
}

static Reason encode_deltas(const Pool *pool, const NewPlanes *planes, Piece *piece, size_t room) {
    const Kind *kind = &pool->kinds[planes->kind];
    room = at_most(room, piece->count * kind->shape.plane_bytes);
    if (!reserve(&piece->bytes, room))
        return OUT_OF_MEMORY;
    Addition addition = {
        .planes = planes->planes,
        .digests = planes->digests,
        .positions = planes->positions + planes->done,
        .likes = planes->likes,
        .ids = planes->ids,
        .count = piece->count,
        .plane_count = planes->plane_count,
        .id_count = planes->id_count,
        .frame_planes = kind->frame_planes,
        .out = piece->bytes.data,
        .entries = piece->entries.data,
        .offset = end_of(pool, planes->kind),
        .room = room,
    };
    Shard earlier = kind->open;
    earlier.count = planes_in(pool, planes->kind);
    Decoder decoder;
    decoder_init(&decoder, pool->loops, &kind->shape);
    Status status = encode_planes(&decoder, &earlier, &addition);
    decoder_free(&decoder);
    piece->count = addition.encoded, piece->size = addition.used, piece->has_entries = true;
    return status == OK ? DONE : status == DAMAGED ? SHARD_DAMAGED : OUT_OF_MEMORY;
}

static Reason copy_raw(const Pool *pool, const NewPlanes *planes, Piece *piece, size_t room) {
    for (size_t at = 0, used = 0; at < piece->count; at++) {
        Input plane = new_plane_at(pool, planes, at);
        size_t size = (size_t)(plane.end - plane.at);
        if (size > room - used) {
            piece->count = at;
            break;
        }
        if (!reserve(&piece->bytes, used + size))
            return OUT_OF_MEMORY;
        memcpy((uint8_t *)piece->bytes.data + used, plane.at, size);
        ((Entry *)piece->entries.data)[at].size = (uint32_t)size;
        used += size;
    }
    return DONE;
}

static Reason encode(const Pool *pool, const NewPlanes *planes, Piece *piece, size_t room) {
    const Kind *kind = &pool->kinds[planes->kind];
    size_t free_slots = kind->open.count - planes_in(pool, planes->kind);
    piece->count = at_most(piece_planes(pool, planes), free_slots);
    piece->has_entries = piece->has_room = false;
    if (!reserve(&piece->entries, piece->count * sizeof(Entry)))
        return OUT_OF_MEMORY;
    if (kind->codec == DELTA_CODEC)
        return encode_deltas(pool, planes, piece, room);
    if (kind->codec == NO_CODEC)
        return copy_raw(pool, planes, piece, room);
    piece->amount = (int64_t)room;
    return NEED_ENCODE;
}

/* Keep as many planes as fit, and give them their ids and the rest of their entries. */
static void make_entries(NewPlanes *planes, Piece *piece, size_t offset, size_t room) {
    Entry *entries = piece->entries.data;
    size_t at = 0, used = 0;
    for (; at < piece->count && (entries[at].size & SIZE_MASK) <= room - used; at++) {
        size_t position = (size_t)planes->positions[planes->done + at];
        memcpy(entries[at].digest, planes->digests + position * DIGEST_BYTES, DIGEST_BYTES);
        entries[at].offset = (uint32_t)(offset + used);
        planes->ids[position] = piece->first_id + (int64_t)at;
        used += entries[at].size & SIZE_MASK;
    }
    piece->count = at, piece->size = used, piece->has_entries = true;
}

/* store/capacity/budget.py grants the credit. Preallocated space is handed over by Python. */
static bool draw_credit(const Header *header, int tier, int64_t size) {
    int64_t *credit = &header->budget_credits->of_tier[tier];
    if (size > *credit || *header->reservation_planned_bytes ||
        monotonic_seconds() > *header->budget_credits_expire)
        return false;
    *credit -= size;
    return true;
}

static Reason write_piece(const Pool *pool, size_t number, Piece *piece) {
    const Kind *kind = &pool->kinds[number];
    size_t table_end = kind->table_offset + planes_in(pool, number) * sizeof(Entry);
    FileStatus file = {.links = 1};
    int error = kind->tier == DISK ? -rbstorage_system_calls.status(kind->fd, &file) : 0;
    if (!file.links) /* Other processes, and `resume`, could not find these planes. */
        return SHARD_REMOVED;
    if (!error)
        error = write_all(kind->fd, piece->bytes.data, piece->size,
                          kind->file_offset + (int64_t)end_of(pool, number));
    if (!error)
        error = write_all(kind->fd, piece->entries.data, piece->count * sizeof(Entry),
                          kind->file_offset + (int64_t)table_end);
    /* A full server would otherwise drop the planes later, after rows refer to them. */
    if (!error && pool->is_on_network && kind->tier == DISK)
        error = -rbstorage_system_calls.flush(kind->fd);
    piece->amount = error;
    return error ? APPEND_FAILED : DONE;
}

Reason append_piece(const Pool *pool, NewPlanes *planes, Piece *piece, int tier) {
    const Kind *kind = &pool->kinds[planes->kind];
    size_t held = planes_in(pool, planes->kind), offset = end_of(pool, planes->kind);
    bool is_suited = kind->tier == tier && (kind->codec == pool->codec || !kind->shape.plane_bytes);
    if (!kind->open.first_id || !is_suited || held >= kind->open.count || offset > kind->most_bytes)
        return NEED_SHARD;
    size_t room = kind->most_bytes - offset;
    Reason reason;
    if (piece->first_id != kind->open.first_id + (int64_t)held) {
        piece->first_id = kind->open.first_id + (int64_t)held;
        if ((reason = encode(pool, planes, piece, room)))
            return reason;
    }
    if (!piece->has_entries)
        make_entries(planes, piece, offset, room);
    if (!piece->count)
        return NEED_SHARD;
    if (!piece->has_room) {
        piece->has_room = true,
        piece->amount = (int64_t)(piece->size + piece->count * sizeof(Entry));
        if (kind->fd < 0 || !draw_credit(&pool->header, tier, piece->amount))
            return NEED_ROOM;
    }
    if ((reason = write_piece(pool, planes->kind, piece)))
        return reason;
    pool->header.catalog_fills->of_kind[planes->kind] += (uint64_t)piece->count << 32 | piece->size;
    file_entries(&pool->index, planes->kind, piece->entries.data, piece->count, piece->first_id);
    planes->done += piece->count, piece->first_id = 0;
    return DONE;
}
