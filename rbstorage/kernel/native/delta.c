#include "delta.h"

#include <stdlib.h>
#include <string.h>

/* A place is a 32-bit offset, a 30-bit size and a 2-bit encoding. */
enum { RAW = 0, DELTA = 3, ENCODING_SHIFT = 30, SIZE_MASK = (1 << ENCODING_SHIFT) - 1 };
/* A delta starts with a byte for its form, and three for the distance back to its base. */
typedef enum { SPARSE, PACKED, ALONE, AS_IT_IS } Form;
enum { HEAD_BYTES = 4, LONGEST_CHAIN = 64 };

/* The encoder's choices, which reference.py repeats. Longer chains are smaller but slower to read.
 * A byte of a sparse patch takes about twice as long to decode as a packed one. */
enum { MOST_PATCHES = 15, SPARSE_WEIGHT = 2, NEW_ROOT_RATIO = 3 };
enum { MOST_DECODED_BYTES = 1 << 22 };

typedef struct {
    Form form;
    size_t base;
    Input body;
} Link;

static uint64_t place_of(const Shard *shard, size_t slot) {
    uint64_t place;
    memcpy(&place, shard->places + (ptrdiff_t)slot * shard->stride, sizeof place);
    return place;
}

static bool read_link(const Shard *shard, size_t slot, size_t plane_bytes, Link *link) {
    if (slot >= shard->count)
        return false;
    uint64_t place = place_of(shard, slot);
    size_t offset = (uint32_t)place, size = place >> 32 & SIZE_MASK;
    unsigned encoding = (unsigned)(place >> (32 + ENCODING_SHIFT));
    if (offset > shard->size || size > shard->size - offset)
        return false;
    const uint8_t *at = shard->data + offset;
    if (encoding == RAW) {
        *link = (Link){AS_IT_IS, slot, {at, at + size}};
        return size == plane_bytes;
    }
    if (encoding != DELTA || size < HEAD_BYTES)
        return false;
    unsigned form = at[0];
    size_t distance = at[1] | (size_t)at[2] << 8 | (size_t)at[3] << 16;
    *link = (Link){(Form)form, slot - distance, {at + HEAD_BYTES, at + size}};
    return form <= ALONE && distance <= slot && (distance == 0) == (form == ALONE);
}

static bool is_root(const Link *link) { return link->form >= ALONE; }

void prefetch_place(const Shard *shard, size_t slot) {
    for (size_t back = 0; back < 8 && back <= slot && slot < shard->count; back += 2)
        __builtin_prefetch(shard->places + (ptrdiff_t)(slot - back) * shard->stride);
}

void prefetch_stored(const Shard *shard, size_t slot) {
    size_t offset = slot < shard->count ? (uint32_t)place_of(shard, slot) : shard->size;
    /* Its bases are usually just before it. */
    for (size_t back = 0; back < 512 && back <= offset && offset < shard->size; back += 64)
        __builtin_prefetch(shard->data + offset - back);
}

void decoder_init(Decoder *decoder, const Loops *loops, size_t plane_bytes, size_t row_bytes) {
    size_t capacity = MOST_DECODED_BYTES / plane_bytes + 2;
    *decoder = (Decoder){
        .loops = loops,
        .plane_bytes = plane_bytes,
        .row_bytes = row_bytes,
        .groups = divide_up(plane_bytes, GROUP_BYTES),
        .capacity = capacity < MOST_DECODED ? capacity : MOST_DECODED,
    };
}

void decoder_free(Decoder *decoder) {
    for (size_t at = 0; at < decoder->capacity; at++)
        free(decoder->decoded[at].plane);
}

static Decoded *find_decoded(Decoder *decoder, const Shard *shard, size_t slot) {
    for (Decoded *each = decoder->decoded; each < decoder->decoded + decoder->capacity; each++)
        if (each->slot == slot && each->shard == shard) {
            each->used_at = ++decoder->clock;
            return each;
        }
    return NULL;
}

/* The buffer that was used longest ago, now holding nothing. */
static Decoded *take_buffer(Decoder *decoder) {
    Decoded *oldest = decoder->decoded;
    for (Decoded *each = oldest; each < decoder->decoded + decoder->capacity; each++)
        oldest = each->used_at < oldest->used_at ? each : oldest;
    if (!oldest->plane)
        oldest->plane = aligned_alloc(64, divide_up(decoder->plane_bytes, 64) * 64);
    *oldest = (Decoded){.used_at = ++decoder->clock, .plane = oldest->plane};
    return oldest->plane ? oldest : NULL;
}

static void pad_copy(const Decoder *decoder, uint8_t *padded, const uint8_t *plane) {
    memcpy(padded, plane, decoder->plane_bytes);
    memset(padded + decoder->plane_bytes, 0, decoder->groups * GROUP_BYTES - decoder->plane_bytes);
}

/* Turn the link's base, in `plane`, into its plane. A root needs no base. */
static bool apply(const Decoder *decoder, const Link *link, uint8_t *plane) {
    const Loops *loops = decoder->loops;
    size_t groups = decoder->groups;
    switch (link->form) {
    case SPARSE:
        return loops->decode_sparse(link->body, groups, plane);
    case PACKED:
        return loops->decode_packed(link->body, groups, plane);
    case ALONE:
        memset(plane, 0, groups * GROUP_BYTES);
        if (!loops->decode_packed(link->body, groups, plane))
            return false;
        loops->add_rows(plane, groups * GROUP_BYTES, decoder->row_bytes);
        return true;
    default:
        pad_copy(decoder, plane, link->body.at);
        return true;
    }
}

Status decode_plane(Decoder *decoder, const Shard *shard, size_t slot, const uint8_t **plane) {
    Link chain[LONGEST_CHAIN];
    size_t length = 0, at = slot;
    Decoded *decoded;
    while (!(decoded = find_decoded(decoder, shard, at))) {
        Link *link = &chain[length];
        if (length == LONGEST_CHAIN || !read_link(shard, at, decoder->plane_bytes, link))
            return DAMAGED;
        if (is_root(link)) {
            if (!(decoded = take_buffer(decoder)))
                return NO_MEMORY;
            if (!apply(decoder, link, decoded->plane))
                return DAMAGED;
            decoded->shard = shard, decoded->slot = at, decoded->is_root = true;
            break;
        }
        at = chain[length++].base;
    }
    if (length && decoded->is_root) {
        /* Many chains start from one root, so it is kept. Other bases are patched in place. */
        const uint8_t *root = decoded->plane;
        if (!(decoded = take_buffer(decoder)))
            return NO_MEMORY;
        memcpy(decoded->plane, root, decoder->groups * GROUP_BYTES);
    }
    decoded->shard = NULL;
    while (length)
        if (!apply(decoder, &chain[--length], decoded->plane))
            return DAMAGED;
    decoded->shard = shard, decoded->slot = slot;
    *plane = decoded->plane;
    return OK;
}

/* What lies between a plane and its root. */
typedef struct {
    size_t root, patches, weight;
} Chain;

typedef struct {
    Decoder *decoder;
    const Shard *shard;
    const Addition *addition;
    Chain *chains; /* Of the new planes. */
    /* `plane` has a row of zeros before it, so that the first row has one above it too. */
    uint8_t *plane, *base, *best, *trial;
    size_t best_size;
    Form best_form;
} Encoder;

static size_t weight_of(Form form, size_t size) {
    return form == SPARSE ? SPARSE_WEIGHT * size : size;
}

static bool chain_of(const Encoder *encoder, size_t slot, Chain *chain) {
    if (slot >= encoder->shard->count) {
        *chain = encoder->chains[slot - encoder->shard->count];
        return true;
    }
    Link link;
    for (*chain = (Chain){slot, 0, 0}; chain->patches < LONGEST_CHAIN; chain->patches++) {
        if (!read_link(encoder->shard, chain->root, encoder->decoder->plane_bytes, &link))
            return false;
        if (is_root(&link))
            return true;
        chain->weight += weight_of(link.form, (size_t)(link.body.end - link.body.at));
        chain->root = link.base;
    }
    return false;
}

static Status load_base(Encoder *encoder, size_t slot, const uint8_t **base) {
    Decoder *decoder = encoder->decoder;
    if (slot < encoder->shard->count)
        return decode_plane(decoder, encoder->shard, slot, base);
    size_t position = slot - encoder->shard->count;
    pad_copy(decoder, encoder->base, encoder->addition->planes + position * decoder->plane_bytes);
    *base = encoder->base;
    return OK;
}

/* Keep what is in `trial`, if it is smaller than `to_beat`. */
static void consider(Encoder *encoder, Form form, size_t size, size_t to_beat) {
    if (size < to_beat && size + HEAD_BYTES < encoder->decoder->plane_bytes) {
        uint8_t *kept = encoder->trial;
        encoder->trial = encoder->best, encoder->best = kept;
        encoder->best_form = form, encoder->best_size = size;
    }
}

/* Find the plane's form. A small patch ends the search, because the others cannot gain much. A
 * large sparse one is slow to decode, so it must be clearly smaller than a packed one. A sparse
 * patch on a root is repeated at the start of each chain, so it may pay to make a new root. */
static void choose_form(Encoder *encoder, const uint8_t *base, bool starts_chain) {
    const Loops *loops = encoder->decoder->loops;
    size_t size = encoder->decoder->plane_bytes, groups = encoder->decoder->groups;
    const uint8_t *plane = encoder->plane;
    encoder->best_form = AS_IT_IS, encoder->best_size = size;
    if (base) {
        size_t sparse = loops->encode_sparse(plane, base, groups, size / 4, encoder->trial);
        consider(encoder, SPARSE, sparse, size / 4);
        if (encoder->best_size > size / 16) {
            size_t packed = loops->encode_packed(plane, base, groups, encoder->trial);
            consider(encoder, PACKED, packed, encoder->best_size + encoder->best_size / 8);
        }
    }
    if (encoder->best_size > size / 16) {
        const uint8_t *above = plane - encoder->decoder->row_bytes;
        size_t alone = loops->encode_packed(plane, above, groups, encoder->trial);
        size_t ratio = starts_chain && encoder->best_form == SPARSE ? NEW_ROOT_RATIO : 1;
        consider(encoder, ALONE, alone, encoder->best_size * ratio);
    }
}

static Status encode_plane(Encoder *encoder, size_t position, size_t *base_slot) {
    size_t plane_bytes = encoder->decoder->plane_bytes, slot = encoder->shard->count + position;
    int64_t suggested = encoder->addition->bases[position];
    const uint8_t *base = NULL;
    Chain chain = {slot, 0, 0};
    bool starts_chain = false;
    *base_slot = slot;
    if (suggested >= 0 && (size_t)suggested < slot) {
        if (!chain_of(encoder, *base_slot = (size_t)suggested, &chain))
            return DAMAGED;
        starts_chain =
            chain.patches >= MOST_PATCHES || chain.weight >= plane_bytes + plane_bytes / 4;
        if (starts_chain)
            chain = (Chain){ *base_slot = chain.root, 0, 0};
        Status status = load_base(encoder, *base_slot, &base);
        if (status != OK)
            return status;
    }
    pad_copy(encoder->decoder, encoder->plane, encoder->addition->planes + position * plane_bytes);
    choose_form(encoder, base, starts_chain);
    if (encoder->best_form >= ALONE) {
        chain = (Chain){ *base_slot = slot, 0, 0};
    } else {
        chain.patches++;
        chain.weight += weight_of(encoder->best_form, encoder->best_size);
    }
    encoder->chains[position] = chain;
    return OK;
}

static Status encode_all(Encoder *encoder, Addition *addition) {
    size_t used = 0, base_slot;
    for (addition->encoded = 0; addition->encoded < addition->count; addition->encoded++) {
        Status status = encode_plane(encoder, addition->encoded, &base_slot);
        if (status != OK)
            return status;
        bool is_raw = encoder->best_form == AS_IT_IS;
        size_t size = encoder->best_size + (is_raw ? 0 : HEAD_BYTES);
        if (size > addition->room - used)
            break;
        uint8_t *out = addition->out + used;
        if (is_raw) {
            memcpy(out, encoder->plane, size);
        } else {
            size_t distance = encoder->shard->count + addition->encoded - base_slot;
            out[0] = (uint8_t)encoder->best_form;
            for (size_t at = 1; at < HEAD_BYTES; at++, distance >>= 8)
                out[at] = (uint8_t)distance;
            memcpy(out + HEAD_BYTES, encoder->best, encoder->best_size);
        }
        uint32_t encoding = is_raw ? RAW : DELTA;
        addition->sizes[addition->encoded] = (uint32_t)size | encoding << ENCODING_SHIFT;
        used += size;
    }
    return OK;
}

Status encode_planes(Decoder *decoder, const Shard *shard, Addition *addition) {
    size_t padded = decoder->groups * GROUP_BYTES, capacity = encoded_capacity(decoder->groups);
    uint8_t *memory = malloc(decoder->row_bytes + 2 * padded + 2 * capacity);
    Chain *chains = malloc((addition->count + 1) * sizeof *chains);
    Status status = NO_MEMORY;
    if (memory && chains) {
        Encoder encoder = {
            .decoder = decoder, .shard = shard, .addition = addition, .chains = chains};
        memset(memory, 0, decoder->row_bytes);
        encoder.plane = memory + decoder->row_bytes;
        encoder.base = encoder.plane + padded;
        encoder.best = encoder.base + padded;
        encoder.trial = encoder.best + capacity;
        status = encode_all(&encoder, addition);
    }
    free(memory);
    free(chains);
    return status;
}
