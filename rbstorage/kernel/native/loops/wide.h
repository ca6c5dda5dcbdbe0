/* The loops for the wide body, which predicts whole values of 2 or 4 bytes, a *block* at a time.
 *
 * A version includes this file after shared.h, and then defines `unpack_block`. */

/* A block's head has its width in the low six bits. These flags are in the top two, and say what
 * its values are predicted from. With neither, that is the base. */
enum { FROM_ABOVE = 1, FROM_LEFT = 2, PREDICTORS = 4, WIDTH_BITS = 6, WIDTH_MASK = 63 };

typedef uint8_t Vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef uint16_t Vector16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t Vector32 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t Vector64 __attribute__((vector_size(VECTOR_BYTES)));
enum { BLOCK_VECTORS = BLOCK_BYTES / VECTOR_BYTES };

/* Its callers pass a constant `item_bytes`, so each size gets a loop of its own. */
#define SIZED LOOP __attribute__((always_inline))

typedef struct {
    /* At least BLOCK_BYTES can be read here. */
    const uint8_t *bits;
    size_t width;
    /* All ones if it is predicted from the left, and else 0. */
    const uintptr_t *left_mask;
    /* What is added to the values: the block above, the base's, or zeros. The value before it can
     * be read too. */
    const uint8_t *added;
} Block;

/* Write the block's values. Every item of `last` is the value before them, and every item of the
 * result is the last of them. */
SIZED Vector unpack_block(Block block, Vector last, uint8_t *out, size_t item_bytes);

/* How vectors unpack a block. Each half of it is loaded from the byte in which it starts. A code is
 * then its `first` byte, shifted down by `shifts`, with the `rest` of its bytes above that. */
typedef struct {
    uint8_t first[BLOCK_BYTES], rest[BLOCK_BYTES], shifts[BLOCK_BYTES], mask[BLOCK_BYTES];
} Unpacking;

LOOP Unpacking unpacking_for(size_t width, size_t item_bytes) {
    Unpacking made = {0};
    memset(made.first, ZERO_BYTE, BLOCK_BYTES);
    for (size_t at = 0; at < BLOCK_BYTES; at += item_bytes) {
        size_t bit =
            at / item_bytes * width - (at < BLOCK_BYTES / 2 ? 0 : width * 2 / item_bytes * 8);
        uint64_t mask = ((uint64_t)1 << width) - 1;
        made.first[at] = (uint8_t)(bit / 8), made.shifts[at] = bit % 8;
        for (size_t byte = 0; byte < item_bytes; byte++)
            made.rest[at + byte] = (uint8_t)(bit / 8 + 1 + byte);
        memcpy(made.mask + at, &mask, item_bytes);
    }
    return made;
}

/* A block of zeros, with zeros before it. */
LOOP const uint8_t *zero_block(void) {
    static const uint8_t zeros[2 * BLOCK_BYTES];
    return zeros + BLOCK_BYTES;
}

LOOP const uint8_t *block_above(const uint8_t *plane, size_t at, size_t row_bytes) {
    return at > row_bytes ? plane + at - row_bytes : zero_block();
}

LOOP Vector vector_at(const uint8_t *bytes) { return *(const Vector *)bytes; }

SIZED Vector repeated(uint64_t item, size_t item_bytes) {
    return item_bytes == 2 ? (Vector)((Vector16){0} + (uint16_t)item)
                           : (Vector)((Vector32){0} + (uint32_t)item);
}

SIZED Vector plus(Vector left, Vector right, size_t item_bytes) {
    return item_bytes == 2 ? (Vector)((Vector16)left + (Vector16)right)
                           : (Vector)((Vector32)left + (Vector32)right);
}

SIZED Vector minus(Vector left, Vector right, size_t item_bytes) {
    return item_bytes == 2 ? (Vector)((Vector16)left - (Vector16)right)
                           : (Vector)((Vector32)left - (Vector32)right);
}

/* The differences 0, -1, 1, -2 and so on get the codes 0, 1, 2, 3. */
SIZED Vector folded(Vector difference, size_t item_bytes) {
    Vector16 shorts = (Vector16)difference;
    Vector32 words = (Vector32)difference;
    return item_bytes == 2 ? (Vector)(shorts << 1 ^ -(shorts >> 15))
                           : (Vector)(words << 1 ^ -(words >> 31));
}

SIZED Vector unfolded(Vector codes, size_t item_bytes) {
    Vector16 shorts = (Vector16)codes;
    Vector32 words = (Vector32)codes;
    return item_bytes == 2 ? (Vector)(shorts >> 1 ^ -(shorts & 1))
                           : (Vector)(words >> 1 ^ -(words & 1));
}

/* The bits that the largest of a block's codes takes. */
SIZED unsigned width_of(const Vector codes[BLOCK_VECTORS], size_t item_bytes) {
    Vector64 all = (Vector64)(codes[0] | codes[BLOCK_VECTORS - 1]);
    uint64_t bits = 0;
    for (size_t at = 0; at < VECTOR_BYTES / 8; at++)
        bits |= all[at];
    bits = (uint32_t)(bits | bits >> 32);
    bits = item_bytes == 2 ? (uint16_t)(bits | bits >> 16) : bits;
    return 63 - (unsigned)__builtin_clzll(2 * bits + 1);
}

/* Write the codes end to end, and perhaps rubbish after them. Neighbours are joined in pairs, until
 * each half of the block is one number. Returns the bytes that they take. */
SIZED size_t pack_block(const Vector codes[BLOCK_VECTORS], unsigned width, uint8_t *out,
                        size_t item_bytes) {
    unsigned size = width * 4 / (unsigned)item_bytes;
    uint64_t quarters[4];
    for (size_t at = 0; at < BLOCK_VECTORS; at++) {
        Vector32 words = (Vector32)codes[at];
        Vector64 longs =
            (Vector64)(item_bytes == 2 ? (words & 0xFFFF) | words >> 16 << width : words);
        longs = (longs & UINT32_MAX) | longs >> 32 << size;
        memcpy(quarters + at * VECTOR_BYTES / 8, &longs, sizeof longs);
    }
    __uint128_t low = quarters[0] | (__uint128_t)quarters[1] << 2 * size;
    __uint128_t high = quarters[2] | (__uint128_t)quarters[3] << 2 * size;
    if (size % 2) /* The halves share a byte. */
        high = high << 4 | low >> size / 2 * 8;
    memcpy(out, &low, sizeof low), memcpy(out + size / 2, &high, sizeof high);
    return size;
}

SIZED size_t encode_blocks(const uint8_t *plane, const uint8_t *base, PlaneShape shape,
                           uint8_t *out, size_t item_bytes) {
    size_t blocks = divide_up(shape.plane_bytes, BLOCK_BYTES), size = blocks;
    for (size_t block = 0, start = 0; block < blocks; block++, start += BLOCK_BYTES) {
        const uint8_t *own = plane + start, *above = block_above(plane, start, shape.row_bytes);
        const uint8_t *earlier = base ? base + start : zero_block();
        Vector codes[PREDICTORS][BLOCK_VECTORS];
        for (size_t part = 0, at = 0; part < BLOCK_VECTORS; part++, at += VECTOR_BYTES) {
            Vector values = vector_at(own + at), left = vector_at(own + at - item_bytes);
            Vector down = minus(values, vector_at(above + at), item_bytes);
            Vector left_down = minus(left, vector_at(above + at - item_bytes), item_bytes);
            codes[0][part] = folded(minus(values, vector_at(earlier + at), item_bytes), item_bytes);
            codes[FROM_ABOVE][part] = folded(down, item_bytes);
            codes[FROM_LEFT][part] = folded(minus(values, left, item_bytes), item_bytes);
            codes[FROM_ABOVE | FROM_LEFT][part] =
                folded(minus(down, left_down, item_bytes), item_bytes);
        }
        /* The narrowest, and the first of those. */
        size_t best = SIZE_MAX;
        for (size_t each = 0; each < PREDICTORS; each++)
            best = at_most(best, width_of(codes[each], item_bytes) * PREDICTORS + each);
        unsigned width = (unsigned)best / PREDICTORS, predictor = best % PREDICTORS;
        out[block] = (uint8_t)(width | predictor << WIDTH_BITS);
        size += pack_block(codes[predictor], width, out + size, item_bytes);
    }
    return size;
}

LOOP size_t encode_wide(const uint8_t *plane, const uint8_t *base, const PlaneShape *shape,
                        uint8_t *out) {
    return shape->item_bytes == 2 ? encode_blocks(plane, base, *shape, out, 2)
                                  : encode_blocks(plane, base, *shape, out, 4);
}

/* The block that a predictor adds is at `address + (start & start_mask)`. A table of these takes
 * the place of a branch, since in a noisy image the predictor cannot be foreseen. */
typedef struct {
    uintptr_t address, start_mask, left_mask;
} Predictor;

SIZED bool decode_blocks(Input input, PlaneShape shape, bool has_base, uint8_t *plane,
                         size_t item_bytes) {
    size_t blocks = divide_up(shape.plane_bytes, BLOCK_BYTES), start = 0;
    if ((size_t)(input.end - input.at) < blocks)
        return false;
    const uint8_t *heads = input.at;
    uintptr_t zeros = (uintptr_t)zero_block(), above = (uintptr_t)plane - shape.row_bytes;
    Predictor predictors[] = {{zeros, 0, 0}, {zeros, 0, 0}, {zeros, 0, -1}, {zeros, 0, -1}};
    if (has_base)
        predictors[0] = (Predictor){(uintptr_t)plane, -1, 0};
    uint8_t tail[2 * BLOCK_BYTES] = {0};
    Vector last = {0};
    input.at += blocks;
    /* First the blocks that have no row above, and then the others. */
    for (size_t stop = at_most(shape.row_bytes + 1, shape.plane_bytes); start < shape.plane_bytes;
         stop = shape.plane_bytes) {
        for (; start < stop; start += BLOCK_BYTES) {
            size_t head = heads[start / BLOCK_BYTES], width = head & WIDTH_MASK;
            if (has_base && !head) {
                last = repeated(load_item(plane + start + BLOCK_BYTES - item_bytes, item_bytes),
                                item_bytes);
                continue;
            }
            size_t left = (size_t)(input.end - input.at), size = width * 4 / item_bytes;
            if (__builtin_expect(left < BLOCK_BYTES || size > BLOCK_BYTES, false)) {
                if (size > at_most(left, BLOCK_BYTES))
                    return false;
                if ((uintptr_t)input.at - (uintptr_t)tail >= sizeof tail)
                    input = (Input){memcpy(tail, input.at, left), tail + left};
            }
            prefetch_input(input);
            const Predictor *own = &predictors[head >> WIDTH_BITS];
            Block block = {input.at, width, &own->left_mask,
                           (const uint8_t *)(own->address + (start & own->start_mask))};
            last = unpack_block(block, last, plane + start, item_bytes);
            input.at += size;
        }
        predictors[FROM_ABOVE] = (Predictor){above, -1, 0};
        predictors[FROM_ABOVE | FROM_LEFT] = (Predictor){above, -1, -1};
    }
    return input.at == input.end;
}

LOOP bool decode_wide(Input input, const PlaneShape *shape, bool has_base, uint8_t *plane) {
    if (has_base)
        return shape->item_bytes == 2 ? decode_blocks(input, *shape, true, plane, 2)
                                      : decode_blocks(input, *shape, true, plane, 4);
    return shape->item_bytes == 2 ? decode_blocks(input, *shape, false, plane, 2)
                                  : decode_blocks(input, *shape, false, plane, 4);
}
