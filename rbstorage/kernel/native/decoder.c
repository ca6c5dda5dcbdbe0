#include <stdlib.h>

#include "delta.h"

enum { MOST_DECODED_BYTES = 1 << 22 };
#define NO_SLOT SIZE_MAX

bool read_link(const Shard *shard, size_t slot, size_t plane_bytes, Link *link) {
    if (slot >= shard->count)
        return false;
    Entry entry = entry_of(shard, slot);
    size_t size = entry.size & SIZE_MASK;
    if (entry.offset > shard->size || size > shard->size - entry.offset)
        return false;
    const uint8_t *at = shard->data + entry.offset;
    if (entry.size >> ENCODING_SHIFT == RAW) {
        *link = (Link){AS_IT_IS, slot, {at, at + size}};
        return size == plane_bytes;
    }
    if (entry.size >> ENCODING_SHIFT != DELTA || size < HEAD_BYTES)
        return false;
    unsigned form = at[0];
    size_t distance = at[1] | (size_t)at[2] << 8 | (size_t)at[3] << 16;
    *link = (Link){(Form)form, slot - distance, {at + HEAD_BYTES, at + size}};
    return form <= COLOUR && distance <= slot && (distance == 0) == (form == ALONE);
}

void decoder_init(Decoder *decoder, const Loops *loops, size_t plane_bytes, size_t row_bytes) {
    size_t capacity = MOST_DECODED_BYTES / plane_bytes + 6;
    *decoder = (Decoder){
        .loops = loops,
        .plane_bytes = plane_bytes,
        .row_bytes = row_bytes,
        .groups = divide_up(plane_bytes, GROUP_BYTES),
        .capacity = capacity < MOST_DECODED ? capacity : MOST_DECODED,
    };
}

static uint8_t *new_buffer(const Decoder *decoder) {
    size_t lines = divide_up(decoder->plane_bytes, CACHE_LINE_BYTES) + 1;
    return aligned_alloc(CACHE_LINE_BYTES, lines * CACHE_LINE_BYTES);
}

bool decoder_reserve(Decoder *decoder) {
    for (Decoded *each = decoder->decoded; each < decoder->decoded + decoder->capacity; each++)
        if (!each->plane && !(each->plane = new_buffer(decoder)))
            return false;
    return true;
}

void decoder_free(Decoder *decoder) {
    for (size_t at = 0; at < decoder->capacity; at++)
        free(decoder->decoded[at].plane);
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
    uint8_t *plane = taken->plane ? taken->plane : new_buffer(decoder);
    *taken = (Decoded){.slot = NO_SLOT, .used_at = ++decoder->clock, .plane = plane};
    return plane ? taken : NULL;
}

void pad_copy(const Decoder *decoder, uint8_t *padded, const uint8_t *plane) {
    memcpy(padded, plane, decoder->plane_bytes);
    memset(padded + decoder->plane_bytes, 0, decoder->groups * GROUP_BYTES - decoder->plane_bytes);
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

static Status decode_root(Decoder *decoder, size_t slot, const Link *link, size_t links_left,
                          Decoded **result) {
    const Loops *loops = decoder->loops;
    size_t size = decoder->groups * GROUP_BYTES;
    Decoded *base = NULL, *root;
    forget_if_far_before(decoder, slot);
    Status status =
        link->form == COLOUR ? decode_within(decoder, link->base, links_left, &base) : OK;
    if (status != OK)
        return status;
    if (!(*result = root = take_buffer(decoder)))
        return NO_MEMORY;
    if (link->form == AS_IT_IS) {
        pad_copy(decoder, root->plane, link->body.at);
    } else {
        memset(root->plane, 0, size);
        if (!loops->decode_packed(link->body, decoder->groups, root->plane))
            return DAMAGED;
        loops->add_rows(root->plane, base ? base->plane : NULL, size, decoder->row_bytes);
    }
    root->slot = slot, root->is_root = true;
    return OK;
}

static Status decode_within(Decoder *decoder, size_t slot, size_t links_left, Decoded **result) {
    Link chain[MOST_LINKS];
    size_t length = 0;
    Decoded *decoded;
    for (size_t at = slot; !(decoded = find_decoded(decoder, at)); at = chain[length++].base) {
        Link *link = &chain[length];
        if (length == links_left || !read_link(decoder->shard, at, decoder->plane_bytes, link))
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
        const uint8_t *root = decoded->plane;
        if (!(decoded = take_buffer(decoder)))
            return NO_MEMORY;
        memcpy(decoded->plane, root, decoder->groups * GROUP_BYTES);
    }
    decoded->slot = NO_SLOT;
    while (length--) {
        const Link *link = &chain[length];
        const Loops *loops = decoder->loops;
        if (!(link->form == SPARSE ? loops->decode_sparse : loops->decode_packed)(
                link->body, decoder->groups, decoded->plane))
            return DAMAGED;
    }
    decoded->slot = slot;
    *result = decoded;
    return OK;
}

Status decode_plane(Decoder *decoder, const Shard *shard, size_t slot, const uint8_t **plane) {
    if (decoder->shard != shard)
        decoder->shard = shard, decoder->count = 0;
    Decoded *decoded;
    Status status =
        slot < shard->count ? decode_within(decoder, slot, MOST_LINKS, &decoded) : DAMAGED;
    *plane = status == OK ? decoded->plane : NULL;
    return status;
}
