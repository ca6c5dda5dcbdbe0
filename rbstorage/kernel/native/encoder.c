/* The encoder's choices are not part of the format, but the numpy reference repeats them. */
#include <stdlib.h>

#include "delta.h"

/* Longer chains are smaller, and slower to read. A third colour is a patch on the second. */
enum { MOST_PATCHES = 15, MOST_COLOUR_LINKS = 2 };

/* The patches between a plane and its root, and the COLOUR links that decoding it follows. */
typedef struct {
    size_t root, patches, weight, colour_links;
    bool is_narrow;
} Chain;

typedef struct {
    Decoder *decoder;
    const Shard *shard;
    const Addition *addition;
    Chain *chains; /* Of the new planes. */
    /* How the plane in hand is coded. */
    Levels levels;
    const Coded *coded;
    /* These two have a row of zeros before them, so that their first row has one above it too. */
    uint8_t *plane, *difference;
    uint8_t *base, *best, *trial;
    size_t best_size;
    Form best_form;
} Encoder;

/* The time that a patch takes to decode, in bytes. The others visit the whole plane. */
static size_t weight_of(const Encoder *encoder, Form form, size_t size) {
    size_t plane_bytes = encoder->coded->shape.plane_bytes;
    return form == SPARSE ? 2 * size : form == WIDE ? 2 * plane_bytes : size + plane_bytes / 8;
}

static bool is_full(const Encoder *encoder, const Chain *chain) {
    size_t size = encoder->coded->shape.plane_bytes;
    return chain->patches >= MOST_PATCHES || chain->weight >= size + size / 4;
}

static bool chain_of(const Encoder *encoder, size_t slot, Chain *chain) {
    if (slot >= encoder->shard->count) {
        *chain = encoder->chains[slot - encoder->shard->count];
        return true;
    }
    Link link;
    *chain = (Chain){.root = slot};
    for (size_t links = 0; links < MOST_LINKS; links++, slot = link.base) {
        if (!read_link(encoder->decoder, encoder->shard, slot, &link))
            return false;
        if (!links)
            chain->is_narrow = link.levels;
        if (link.base == slot)
            return true;
        chain->colour_links += link.form == COLOUR;
        if (!chain->colour_links) {
            chain->root = link.base, chain->patches++;
            chain->weight += weight_of(encoder, link.form, (size_t)(link.body.end - link.body.at));
        }
    }
    return false;
}

static const uint8_t *new_plane(const Encoder *encoder, size_t slot) {
    size_t position = (size_t)encoder->addition->positions[slot - encoder->shard->count];
    return encoder->addition->planes + position * encoder->decoder->whole.shape.plane_bytes;
}

/* The plane that the caller suggests for `slot`, if it has that plane's bytes too. A row brings the
 * frames before its newest, so this usually saves decoding the base's chain. */
static const uint8_t *given_base(const Encoder *encoder, size_t slot, size_t base_slot) {
    const Addition *addition = encoder->addition;
    size_t like = (size_t)addition->likes[addition->positions[slot - encoder->shard->count]];
    bool is_given = like < addition->plane_count &&
                    addition->ids[like] == encoder->shard->first_id + (int64_t)base_slot;
    return is_given ? addition->planes + like * encoder->decoder->whole.shape.plane_bytes : NULL;
}

/* The base is padded, and narrow if the plane is. The caller has checked that it is stored so. */
static Status load_base(Encoder *encoder, size_t slot, size_t base_slot, const uint8_t **base) {
    const Coded *coded = encoder->coded;
    *base = base_slot < encoder->shard->count ? given_base(encoder, slot, base_slot)
                                              : new_plane(encoder, base_slot);
    if (!*base) {
        Decoded *decoded;
        Status status = decode_coded(encoder->decoder, encoder->shard, base_slot, &decoded);
        *base = status == OK ? decoded->plane : NULL;
        return status;
    }
    if (encoder->levels) {
        if (!to_levels(&encoder->decoder->whole.shape, *base, encoder->base))
            return DAMAGED;
        *base = pad(coded, encoder->base);
    } else if (coded->padded_bytes != coded->shape.plane_bytes) {
        *base = pad(coded, memcpy(encoder->base, *base, coded->shape.plane_bytes));
    }
    return OK;
}

/* Keep what is in `trial`, if it is smaller than `to_beat`. */
static bool consider(Encoder *encoder, Form form, size_t size, size_t to_beat) {
    if (size >= to_beat || size + HEAD_BYTES >= encoder->coded->shape.plane_bytes)
        return false;
    uint8_t *kept = encoder->trial;
    encoder->trial = encoder->best, encoder->best = kept;
    encoder->best_form = form, encoder->best_size = size;
    return true;
}

static size_t pack(Encoder *encoder, const uint8_t *plane, const uint8_t *base) {
    return encoder->decoder->loops->encode_packed(plane, base, encoder->coded->groups,
                                                  encoder->trial);
}

/* As `consider`, for a body that has every value: a patch on `base`, or a root if that is NULL. */
static bool consider_dense(Encoder *encoder, const uint8_t *base, size_t to_beat) {
    const PlaneShape *shape = &encoder->coded->shape;
    const uint8_t *plane = encoder->plane;
    if (may_be_wide(shape))
        return consider(encoder, base ? WIDE : WIDE_ALONE,
                        encoder->decoder->loops->encode_wide(plane, base, shape, encoder->trial),
                        to_beat);
    return consider(encoder, base ? PACKED : ALONE,
                    pack(encoder, plane, base ? base : plane - shape->row_bytes), to_beat);
}

/* A large sparse patch is slow to decode, so it must be clearly smaller than a dense one. */
static void try_patches(Encoder *encoder, const uint8_t *base) {
    const Coded *coded = encoder->coded;
    size_t limit = coded->shape.plane_bytes / 4;
    size_t size = encoder->decoder->loops->encode_sparse(encoder->plane, base, coded->groups, limit,
                                                         encoder->trial);
    consider(encoder, SPARSE, size, limit);
    if (encoder->best_size > coded->shape.plane_bytes / 16)
        consider_dense(encoder, base, encoder->best_size + encoder->best_size / 8);
}

/* The size under which a new root is better than the best patch; 0 if it is not worth trying.
 * A patch on a root is repeated at the start of each chain, so there a larger root pays. A wide
 * patch takes as long to decode as its root does, so it must be clearly smaller than a new one. */
static size_t root_to_beat(const Encoder *encoder, bool starts_chain) {
    size_t size = encoder->coded->shape.plane_bytes, best = encoder->best_size;
    if (encoder->best_form == WIDE)
        return best + best / 4;
    if (best <= (starts_chain ? size / 16 : size * 3 / 8))
        return 0;
    if (starts_chain)
        return best * (encoder->best_form == SPARSE ? 3 : 2);
    return best + best / 4;
}

/* Colours rise and fall together, so one less another is nearly flat. */
static Status try_colour(Encoder *encoder, size_t slot, size_t to_beat, Chain *chain) {
    const uint8_t *plane = encoder->plane, *base;
    uint8_t *difference = encoder->difference;
    Chain other;
    if (!chain_of(encoder, slot - 1, &other))
        return DAMAGED;
    if (other.colour_links >= MOST_COLOUR_LINKS || other.is_narrow != chain->is_narrow)
        return OK;
    Status status = load_base(encoder, slot, slot - 1, &base);
    if (status != OK)
        return status;
    for (size_t at = 0, size = encoder->coded->groups * GROUP_BYTES; at < size; at++)
        difference[at] = (uint8_t)(plane[at] - base[at]);
    size_t size = pack(encoder, difference, difference - encoder->coded->shape.row_bytes);
    if (consider(encoder, COLOUR, size, to_beat))
        *chain = (Chain){
            .root = slot, .colour_links = other.colour_links + 1, .is_narrow = other.is_narrow};
    return OK;
}

/* The slot to try patches on, or `slot` if there is none. A suggestion outside the shard is
 * replaced by the same colour of the last frame. */
static size_t suggested_base(const Encoder *encoder, size_t slot) {
    const Addition *addition = encoder->addition;
    size_t like = (size_t)addition->likes[addition->positions[slot - encoder->shard->count]];
    size_t base = like < addition->id_count ? (size_t)addition->ids[like] : SIZE_MAX;
    base -= (size_t)encoder->shard->first_id;
    return base < slot                     ? base
           : slot < addition->frame_planes ? slot
                                           : slot - addition->frame_planes;
}

static void take_plane(Encoder *encoder, size_t slot) {
    const uint8_t *plane = new_plane(encoder, slot);
    encoder->levels = to_levels(&encoder->decoder->whole.shape, plane, encoder->plane);
    encoder->coded = coded_as(encoder->decoder, encoder->levels);
    encoder->best_form = AS_IT_IS, encoder->best_size = encoder->coded->shape.plane_bytes;
    if (!encoder->levels)
        memcpy(encoder->plane, plane, encoder->best_size);
    pad(encoder->coded, encoder->plane);
}

static Status encode_plane(Encoder *encoder, size_t slot, size_t *base_slot) {
    Chain *chain = &encoder->chains[slot - encoder->shard->count];
    Status status = OK;
    take_plane(encoder, slot);
    bool starts_chain = false, is_narrow = encoder->levels;
    if ((*base_slot = suggested_base(encoder, slot)) < slot &&
        !chain_of(encoder, *base_slot, chain))
        return DAMAGED;
    if (*base_slot < slot && chain->is_narrow == is_narrow) {
        const uint8_t *base;
        if ((starts_chain = is_full(encoder, chain)))
            *base_slot = chain->root, chain->patches = chain->weight = 0;
        if ((status = load_base(encoder, slot, *base_slot, &base)) != OK)
            return status;
        try_patches(encoder, base);
        chain->patches++;
        chain->weight += weight_of(encoder, encoder->best_form, encoder->best_size);
    }
    size_t to_beat = root_to_beat(encoder, starts_chain);
    if (to_beat && consider_dense(encoder, NULL, to_beat))
        to_beat = encoder->best_size - encoder->best_size / 8;
    if (is_root(encoder->best_form))
        *chain = (Chain){.root = *base_slot = slot, .is_narrow = is_narrow};
    if (to_beat && slot && encoder->addition->frame_planes > 1 &&
        !may_be_wide(&encoder->coded->shape))
        status = try_colour(encoder, slot, to_beat, chain);
    if (encoder->best_form == COLOUR)
        *base_slot = slot - 1;
    return status;
}

/* False if there is no room for it. */
static bool write_best(const Encoder *encoder, Addition *addition, size_t distance) {
    bool is_raw = encoder->best_form == AS_IT_IS && !encoder->levels;
    size_t head_bytes = is_raw ? 0 : HEAD_BYTES, size = head_bytes + encoder->best_size;
    if (size > addition->room - addition->used)
        return false;
    uint8_t *out = addition->out + addition->used;
    size_t head = encoder->best_form | encoder->levels << LEVELS_SHIFT | distance << 8;
    memcpy(out, &head, head_bytes);
    memcpy(out + head_bytes, encoder->best_form == AS_IT_IS ? encoder->plane : encoder->best,
           encoder->best_size);
    Entry entry = {
        .offset = (uint32_t)(addition->offset + addition->used),
        .size = (uint32_t)size | (uint32_t)(is_raw ? RAW : DELTA) << ENCODING_SHIFT,
    };
    size_t position = (size_t)addition->positions[addition->encoded];
    memcpy(entry.digest, addition->digests + position * DIGEST_BYTES, DIGEST_BYTES);
    memcpy(addition->entries + addition->encoded * sizeof entry, &entry, sizeof entry);
    addition->ids[position] =
        encoder->shard->first_id + (int64_t)(encoder->shard->count + addition->encoded);
    addition->used += size;
    return true;
}

static Status encode_all(Encoder *encoder, Addition *addition) {
    for (; addition->encoded < addition->count; addition->encoded++) {
        size_t slot = encoder->shard->count + addition->encoded, base_slot;
        Status status = encode_plane(encoder, slot, &base_slot);
        if (status != OK || !write_best(encoder, addition, slot - base_slot))
            return status;
    }
    return OK;
}

Status encode_planes(Decoder *decoder, const Shard *shard, Addition *addition) {
    size_t padded = decoder->whole.padded_bytes, capacity = encoded_capacity(decoder->whole.groups);
    size_t row_bytes = decoder->whole.shape.row_bytes;
    uint8_t *memory = malloc(2 * row_bytes + 3 * padded + 2 * capacity);
    Chain *chains = malloc((addition->count + 1) * sizeof *chains);
    Status status = NO_MEMORY;
    addition->encoded = addition->used = 0;
    if (memory && chains) {
        Encoder encoder = {
            .decoder = decoder, .shard = shard, .addition = addition, .chains = chains};
        encoder.plane = (uint8_t *)memset(memory, 0, row_bytes) + row_bytes;
        encoder.difference = (uint8_t *)memset(encoder.plane + padded, 0, row_bytes) + row_bytes;
        encoder.base = encoder.difference + padded;
        encoder.best = encoder.base + padded;
        encoder.trial = encoder.best + capacity;
        status = encode_all(&encoder, addition);
    }
    free(memory);
    free(chains);
    return status;
}
