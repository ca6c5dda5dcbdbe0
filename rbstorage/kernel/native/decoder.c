#include <stdlib.h>

#include "delta.h"

enum { MOST_DECODED_BYTES = 1 << 22 };
#define NO_SLOT SIZE_MAX

static bool is_possible(const Decoder *decoder, const Link *link) {
    if (link->form > AS_IT_IS || link->levels >= LEVELS_COUNT ||
        (link->levels && !may_have_levels(&decoder->whole.shape)))
        return false;
    const PlaneShape *shape = &coded_as(decoder, link->levels)->shape;
    if (link->form == AS_IT_IS)
        return (size_t)(link->body.end - link->body.at) == shape->plane_bytes;
    return (link->form != WIDE && link->form != WIDE_ALONE) || may_be_wide(shape);
}

bool read_link(const Decoder *decoder, const Shard *shard, size_t slot, Link *link) {
    if (slot >= shard->count)
        return false;
    Entry entry = entry_of(shard, slot);
    size_t size = entry.size & SIZE_MASK;
    if (entry.offset > shard->size || size > shard->size - entry.offset)
        return false;
    const uint8_t *at = shard->data + entry.offset;
    if (entry.size >> ENCODING_SHIFT == RAW) {
        *link = (Link){AS_IT_IS, NO_LEVELS, slot, {at, at + size}};
        return is_possible(decoder, link);
    }
    if (entry.size >> ENCODING_SHIFT != DELTA || size < HEAD_BYTES)
        return false;
    size_t head = load_item(at, HEAD_BYTES), distance = head >> 8;
    *link = (Link){(Form)(head & FORM_MASK),
                   (Levels)((head & 255) >> LEVELS_SHIFT),
                   slot - distance,
                   {at + HEAD_BYTES, at + size}};
    return is_possible(decoder, link) && distance <= slot &&
           (distance != 0) == has_base(link->form);
}

static Coded coded_in(PlaneShape shape) {
    return (Coded){shape, divide_up(shape.plane_bytes, GROUP_BYTES),
                   divide_up(shape.plane_bytes, BLOCK_BYTES) * BLOCK_BYTES};
}

void decoder_init(Decoder *decoder, const Loops *loops, const PlaneShape *shape) {
    size_t capacity = MOST_DECODED_BYTES / shape->plane_bytes + 6, item = shape->item_bytes;
    *decoder = (Decoder){
        .loops = loops,
        .whole = coded_in(*shape),
        .narrow = coded_in((PlaneShape){shape->plane_bytes / item, shape->row_bytes / item, 1}),
        .capacity = at_most(capacity, MOST_DECODED),
    };
}

/* False if it had no buffer, and there is no memory for one. The loops may touch a cache line on
 * either side of a plane. */
static bool allocate(const Decoder *decoder, Decoded *decoded) {
    size_t lines = divide_up(decoder->whole.padded_bytes, CACHE_LINE_BYTES) + 2;
    uint8_t *memory;
    if (!decoded->plane && (memory = aligned_alloc(CACHE_LINE_BYTES, lines * CACHE_LINE_BYTES)))
        decoded->plane = memory + CACHE_LINE_BYTES;
    return decoded->plane;
}

static void deallocate(Decoded *decoded) {
    if (decoded->plane)
        free(decoded->plane - CACHE_LINE_BYTES);
}

bool decoder_reserve(Decoder *decoder) {
    for (size_t at = 0; at < decoder->capacity; at++)
        if (!allocate(decoder, &decoder->decoded[at]))
            return false;
    return !may_have_levels(&decoder->whole.shape) || allocate(decoder, &decoder->widened);
}

void decoder_free(Decoder *decoder) {
    for (size_t at = 0; at < decoder->capacity; at++)
        deallocate(&decoder->decoded[at]);
    deallocate(&decoder->widened);
}

static Decoded *find_decoded(Decoder *decoder, size_t slot) {
    for (Decoded *each = decoder->decoded; each < decoder->decoded + decoder->count; each++)
        if (each->slot == slot) {
            each->used_at = ++decoder->clock;
            return each;
        }
    return NULL;
}

/* A spare buffer, or else the one that was used longest ago, now holding nothing. */
static Decoded *take_buffer(Decoder *decoder) {
    Decoded *taken = decoder->decoded;
    if (decoder->count < decoder->capacity)
        taken += decoder->count++;
    else
        for (Decoded *each = taken; each < decoder->decoded + decoder->count; each++)
            taken = each->used_at < taken->used_at ? each : taken;
    *taken = (Decoded){.slot = NO_SLOT, .used_at = ++decoder->clock, .plane = taken->plane};
    return allocate(decoder, taken) ? taken : NULL;
}

uint8_t *pad(const Coded *coded, uint8_t *plane) {
    memset(plane + coded->shape.plane_bytes, 0, coded->padded_bytes - coded->shape.plane_bytes);
    return plane;
}

/* Slots are asked for in order, so planes that lie well before a new root are done with. Their
 * buffers are in the processor's cache, which spare ones are not. */
static void forget_if_far_before(Decoder *decoder, size_t root) {
    for (size_t at = 0; at < decoder->count; at++)
        if (decoder->decoded[at].slot == NO_SLOT || decoder->decoded[at].slot + MOST_DECODED > root)
            return;
    decoder->count = 0;
}

static Status decode_within(Decoder *decoder, size_t slot, size_t links_left, Decoded **result);

/* Whether both are narrow, or neither is. */
static bool is_alike(const Decoded *base, const Link *link) {
    return !base->levels == !link->levels;
}

static Status decode_root(Decoder *decoder, size_t slot, const Link *link, size_t links_left,
                          Decoded **result) {
    const Loops *loops = decoder->loops;
    const Coded *coded = coded_as(decoder, link->levels);
    Decoded *base = NULL, *root;
    forget_if_far_before(decoder, slot);
    Status status =
        link->form == COLOUR ? decode_within(decoder, link->base, links_left, &base) : OK;
    if (status != OK)
        return status;
    if (base && !is_alike(base, link))
        return DAMAGED;
    if (!(*result = root = take_buffer(decoder)))
        return NO_MEMORY;
    if (link->form == AS_IT_IS) {
        pad(coded, memcpy(root->plane, link->body.at, coded->shape.plane_bytes));
    } else if (link->form == WIDE_ALONE) {
        if (!loops->decode_wide(link->body, &coded->shape, false, root->plane))
            return DAMAGED;
    } else {
        memset(root->plane, 0, coded->padded_bytes);
        if (!loops->decode_packed(link->body, coded->groups, root->plane))
            return DAMAGED;
        loops->add_rows(root->plane, base ? base->plane : NULL, coded->groups * GROUP_BYTES,
                        coded->shape.row_bytes);
    }
    root->slot = slot, root->is_root = true, root->levels = link->levels;
    return OK;
}

/* False if it is damaged. */
static bool apply_patch(const Decoder *decoder, const Link *link, Decoded *decoded) {
    const Loops *loops = decoder->loops;
    const Coded *coded = coded_as(decoder, link->levels);
    if (!is_alike(decoded, link))
        return false;
    decoded->levels = link->levels;
    if (link->form == WIDE)
        return loops->decode_wide(link->body, &coded->shape, true, decoded->plane);
    return (link->form == SPARSE ? loops->decode_sparse
                                 : loops->decode_packed)(link->body, coded->groups, decoded->plane);
}

static Status decode_within(Decoder *decoder, size_t slot, size_t links_left, Decoded **result) {
    Link chain[MOST_LINKS];
    size_t length = 0;
    Decoded *decoded;
    for (size_t at = slot; !(decoded = find_decoded(decoder, at)); at = chain[length++].base) {
        Link *link = &chain[length];
        if (length == links_left || !read_link(decoder, decoder->shard, at, link))
            return DAMAGED;
        if (is_root(link->form)) {
            Status status = decode_root(decoder, at, link, links_left - length - 1, &decoded);
            if (status != OK)
                return status;
            break;
        }
    }
    if (length && decoded->is_root) {
        /* Many chains start from one root, so it is kept. Other bases are patched in place. */
        const Decoded *root = decoded;
        if (!(decoded = take_buffer(decoder)))
            return NO_MEMORY;
        memcpy(decoded->plane, root->plane, coded_as(decoder, root->levels)->padded_bytes);
        decoded->levels = root->levels;
    }
    decoded->slot = NO_SLOT;
    while (length--)
        if (!apply_patch(decoder, &chain[length], decoded))
            return DAMAGED;
    decoded->slot = slot;
    *result = decoded;
    return OK;
}

Status decode_coded(Decoder *decoder, const Shard *shard, size_t slot, Decoded **decoded) {
    if (decoder->shard != shard)
        decoder->shard = shard, decoder->count = 0, decoder->widened.slot = NO_SLOT;
    return slot < shard->count ? decode_within(decoder, slot, MOST_LINKS, decoded) : DAMAGED;
}

Status decode_plane(Decoder *decoder, const Shard *shard, size_t slot, const uint8_t **plane) {
    Decoded *decoded, *widened = &decoder->widened;
    Status status = decode_coded(decoder, shard, slot, &decoded);
    if (status != OK)
        return status;
    if (decoded->levels && widened->slot != slot) {
        if (!allocate(decoder, widened))
            return NO_MEMORY;
        from_levels(&decoder->whole.shape, decoded->levels, decoded->plane, widened->plane);
        widened->slot = slot;
    }
    *plane = decoded->levels ? widened->plane : decoded->plane;
    return OK;
}
