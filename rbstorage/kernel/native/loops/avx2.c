/* The loops with AVX2. They use byte shuffles and not pdep, which is very slow before AMD's Zen 3.
 */
#include "loops.h"

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#include "x86.h"

#define LOOP static inline __attribute__((target("avx2,popcnt")))
#define VECTOR_BYTES 32
#include "shared.h"
#include "shuffles.h"
#include "wide.h"

/* By the number of channels, and a part of the interleaved pixels that fills a vector: the shuffle
 * that takes one channel out of it, the one that puts it in, and the first pixel that it has. */
static uint8_t from_pixels[MOST_CHANNELS + 1][MOST_CHANNELS][16];
static uint8_t to_pixels[MOST_CHANNELS + 1][MOST_CHANNELS][32];
static uint8_t first_pixel[MOST_CHANNELS + 1][MOST_CHANNELS];

/* By `item_bytes / 4` and the width. AVX2 cannot shift each 16-bit item by its own count, so there
 * `first` goes to the item's high byte, and `shifts` has factors. */
static _Alignas(32) Unpacking unpackings[2][33];

LOOP void fill_unpackings(void) {
    for (size_t width = 0; width <= 32; width++)
        unpackings[1][width] = unpacking_for(width, 4);
    for (size_t width = 0; width <= 16; width++) {
        Unpacking *each = &unpackings[0][width];
        *each = unpacking_for(width, 2);
        for (size_t at = 0; at < BLOCK_BYTES; at += 2) {
            uint16_t factor = 256 >> each->shifts[at];
            each->first[at + 1] = each->first[at], each->first[at] = ZERO_BYTE;
            memcpy(each->shifts + at, &factor, sizeof factor);
        }
    }
}

LOOP void fill_channel_tables(void) {
    memset(from_pixels, ZERO_BYTE, sizeof from_pixels);
    memset(to_pixels, ZERO_BYTE, sizeof to_pixels);
    for (size_t channels = 2; channels <= MOST_CHANNELS; channels++)
        for (uint8_t pixel = 0; pixel < 32; pixel++) {
            size_t at = pixel * channels, first = divide_up(at / 32 * 32, channels);
            if (pixel < 16)
                from_pixels[channels][at / 16][pixel] = at % 16;
            to_pixels[channels][at / 32][at % 32] = (uint8_t)(pixel - first);
            first_pixel[channels][at / 32] = (uint8_t)first;
        }
}

LOOP __m128i load(const uint8_t *bytes) { return _mm_loadu_si128((const __m128i *)bytes); }

LOOP __m256i load_two(const uint8_t *low, const uint8_t *high) {
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load(low)), load(high), 1);
}

/* One shuffle from two of 8 bytes, the second of which reads from `offset` on. */
LOOP __m128i join_shuffles(const uint8_t *low, const uint8_t *high, uint64_t offset) {
    uint64_t moved = load_word(high) + offset * 0x0101010101010101;
    return _mm_set_epi64x((long long)moved, (long long)load_word(low));
}

LOOP unsigned differing_bytes(const uint8_t *group, const uint8_t *base) {
    return 0xFFFF ^ (unsigned)_mm_movemask_epi8(_mm_cmpeq_epi8(load(group), load(base)));
}

LOOP void write_masked(const uint8_t *group, unsigned mask, uint8_t *out) {
    __m128i shuffle = join_shuffles(to_front[mask & 255], to_front[mask >> 8], 8);
    __m128i halves = _mm_shuffle_epi8(load(group), shuffle);
    _mm_storel_epi64((__m128i *)out, halves);
    out += __builtin_popcount(mask & 255);
    _mm_storel_epi64((__m128i *)out, _mm_unpackhi_epi64(halves, halves));
}

LOOP void read_masked(Input input, unsigned mask, uint8_t *group) {
    if (input.end - input.at < GROUP_BYTES) {
        read_masked_bytewise(input, mask, group);
        return;
    }
    uint64_t in_low_half = (uint64_t)__builtin_popcount(mask & 255);
    __m128i shuffle = join_shuffles(to_places[mask & 255], to_places[mask >> 8], in_low_half);
    __m128i changed = _mm_shuffle_epi8(load(input.at), shuffle);
    _mm_storeu_si128((__m128i *)group, _mm_blendv_epi8(changed, load(group), shuffle));
}

LOOP __m256i swap_bits(__m256i words, int distance, long long mask) {
    __m256i moved = _mm256_xor_si256(words, _mm256_srli_epi64(words, distance));
    moved = _mm256_and_si256(moved, _mm256_set1_epi64x(mask));
    return _mm256_xor_si256(_mm256_xor_si256(words, moved), _mm256_slli_epi64(moved, distance));
}

/* `transpose_bits`, on four words. */
LOOP __m256i transpose_four(__m256i words) {
    words = swap_bits(words, 7, 0x00AA00AA00AA00AA);
    words = swap_bits(words, 14, 0x0000CCCC0000CCCC);
    return swap_bits(words, 28, 0x00000000F0F0F0F0);
}

/* Write each half of the group's difference from the base, at the fewest bits a byte that it needs.
 * Returns those two widths, four bits each. */
LOOP unsigned pack_group(const uint8_t *group, const uint8_t *base, uint8_t *out) {
    __m128i zero = _mm_setzero_si128(), difference = _mm_sub_epi8(load(group), load(base));
    __m128i doubled = _mm_add_epi8(difference, difference);
    __m128i folded = _mm_xor_si128(doubled, _mm_cmpgt_epi8(zero, difference));
    __m128i bits = _mm256_castsi256_si128(transpose_four(_mm256_castsi128_si256(folded)));
    unsigned used = 0xFFFF ^ (unsigned)_mm_movemask_epi8(_mm_cmpeq_epi8(bits, zero));
    unsigned widths = widths_for(used);
    _mm_storeu_si128((__m128i *)out, _mm_shuffle_epi8(bits, load(together[widths])));
    return widths;
}

LOOP size_t encode_packed(const uint8_t *plane, const uint8_t *base, size_t groups, uint8_t *out) {
    size_t size = groups;
    for (size_t group = 0; group < groups; group++) {
        size_t at = group * GROUP_BYTES;
        unsigned widths = pack_group(plane + at, base + at, out + size);
        out[group] = (uint8_t)widths;
        size += packed_bytes(widths);
    }
    return size;
}

LOOP bool decode_packed(Input input, size_t groups, uint8_t *plane) {
    const uint8_t *widths = input.at;
    if ((size_t)(input.end - input.at) < groups)
        return false;
    input.at += groups;
    const __m256i one = _mm256_set1_epi8(1), low_seven = _mm256_set1_epi8(127);
    size_t group = 0;
    /* Two groups at a time, for as long as whole vectors can be loaded from the input. */
    for (; group + 2 <= groups && input.end - input.at >= 2 * GROUP_BYTES; group += 2) {
        prefetch_input(input);
        unsigned first = widths[group], second = widths[group + 1];
        size_t first_size = sizes[first], size = first_size + sizes[second];
        if (size > 2 * GROUP_BYTES)
            return false;
        __m256i bits = load_two(input.at, input.at + first_size);
        input.at += size;
        bits = _mm256_shuffle_epi8(bits, load_two(apart[first], apart[second]));
        __m256i folded = transpose_four(bits);
        __m256i halved = _mm256_and_si256(_mm256_srli_epi16(folded, 1), low_seven);
        __m256i sign = _mm256_cmpeq_epi8(_mm256_and_si256(folded, one), one);
        __m256i *out = (__m256i *)(plane + group * GROUP_BYTES);
        __m256i sum = _mm256_add_epi8(_mm256_loadu_si256(out), _mm256_xor_si256(halved, sign));
        _mm256_storeu_si256(out, sum);
    }
    return unpack_from(group, widths, input, groups, plane);
}

SIZED Vector unpack_codes(Block block, size_t item_bytes) {
    const Unpacking *way = &unpackings[item_bytes / 4][block.width];
    __m256i bits = load_two(block.bits, block.bits + block.width * 2 / item_bytes);
    __m256i first = _mm256_shuffle_epi8(bits, (__m256i)vector_at(way->first));
    __m256i rest = _mm256_shuffle_epi8(bits, (__m256i)vector_at(way->rest));
    __m256i shifts = (__m256i)vector_at(way->shifts);
    Vector codes =
        item_bytes == 2
            ? (Vector)(_mm256_mulhi_epu16(first, shifts) | _mm256_mullo_epi16(rest, shifts))
            : (Vector)((Vector32)first >> (Vector32)shifts | (Vector32)rest
                                                                 << (8 - (Vector32)shifts));
    return codes & vector_at(way->mask);
}

/* Each half gets its last item in every place. */
SIZED __m256i last_of_each_half(Vector items, size_t item_bytes) {
    return _mm256_shuffle_epi8((__m256i)items,
                               _mm256_set1_epi32(item_bytes == 2 ? 0x0F0E0F0E : 0x0F0E0D0C));
}

SIZED Vector running_sums(Vector items, size_t item_bytes) {
    if (item_bytes == 2)
        items = plus(items, (Vector)_mm256_slli_si256((__m256i)items, 2), item_bytes);
    items = plus(items, (Vector)_mm256_slli_si256((__m256i)items, 4), item_bytes);
    items = plus(items, (Vector)_mm256_slli_si256((__m256i)items, 8), item_bytes);
    __m256i sums = last_of_each_half(items, item_bytes);
    return plus(items, (Vector)_mm256_permute2x128_si256(sums, sums, 0x08), item_bytes);
}

/* `last` is added at the very end, so that the next block waits for three instructions only. */
SIZED Vector unpack_block(Block block, Vector last, uint8_t *out, size_t item_bytes) {
    Vector differences = unfolded(unpack_codes(block, item_bytes), item_bytes);
    Vector if_from_left = (Vector)_mm256_set1_epi64x((long long)*block.left_mask);
    Vector values = (Vector)_mm256_blendv_epi8((__m256i)differences,
                                               (__m256i)running_sums(differences, item_bytes),
                                               (__m256i)if_from_left);
    values = plus(values, vector_at(block.added), item_bytes);
    Vector corner = repeated(load_item(block.added - item_bytes, item_bytes), item_bytes);
    Vector carried = minus(last, corner, item_bytes) & if_from_left;
    *(Vector *)out = plus(values, carried, item_bytes);
    last = (Vector)_mm256_permute4x64_epi64(last_of_each_half(values, item_bytes), 0xFF);
    return plus(last, carried, item_bytes);
}

/* Both take 32 pixels at a time, and leave the last ones, where a vector would overrun. */
LOOP void extract(uint8_t *plane, const uint8_t *pixels, size_t size, size_t channels) {
    size_t at = 0;
    for (; at + 32 < size; at += 32, pixels += 32 * channels) {
        __m256i bytes = _mm256_setzero_si256();
        for (size_t part = 0; part < channels; part++) {
            __m256i both = load_two(pixels + 16 * part, pixels + 16 * (channels + part));
            __m256i shuffle = _mm256_broadcastsi128_si256(load(from_pixels[channels][part]));
            bytes = _mm256_or_si256(bytes, _mm256_shuffle_epi8(both, shuffle));
        }
        _mm256_storeu_si256((__m256i *)(plane + at), bytes);
    }
    extract_bytewise(plane + at, pixels, size - at, channels);
}

LOOP void insert(uint8_t *pixels, const uint8_t *plane, size_t size, size_t channels) {
    size_t at = 0;
    for (; at + 48 <= size; at += 32)
        for (size_t part = 0; part < channels; part++, pixels += 32) {
            __m256i bytes =
                _mm256_broadcastsi128_si256(load(plane + at + first_pixel[channels][part]));
            __m256i shuffle = _mm256_loadu_si256((const __m256i *)to_pixels[channels][part]);
            __m256i others = _mm256_loadu_si256((const __m256i *)pixels);
            bytes = _mm256_blendv_epi8(_mm256_shuffle_epi8(bytes, shuffle), others, shuffle);
            _mm256_storeu_si256((__m256i *)pixels, bytes);
        }
    insert_bytewise(pixels, plane + at, size - at, channels);
}

/* Each half of the vectors is a square of 16 bytes by 16. Four perfect shuffles transpose it. */
LOOP void transpose_bytes(__m256i rows[16]) {
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        __m256i mixed[16];
#pragma GCC unroll 8
        for (int at = 0; at < 8; at++) {
            mixed[2 * at] = _mm256_unpacklo_epi8(rows[at], rows[at + 8]);
            mixed[2 * at + 1] = _mm256_unpackhi_epi8(rows[at], rows[at + 8]);
        }
#pragma GCC unroll 16
        for (int at = 0; at < 16; at++)
            rows[at] = mixed[at];
    }
}

/* Each pixel is written as 16 bytes, and the next one overwrites those that are too many. */
LOOP void interleave(uint8_t *pixels, const uint8_t *planes, size_t stride, size_t size,
                     size_t channels) {
    size_t at = 0;
    for (; channels > 4 && at + 32 <= size; at += 32) {
        __m256i rows[16];
#pragma GCC unroll 16
        for (size_t row = 0; row < 16; row++)
            rows[row] = _mm256_loadu_si256(
                (const __m256i *)(planes + at_most(row, channels - 1) * stride + at));
        transpose_bytes(rows);
#pragma GCC unroll 16
        for (size_t row = 0; row < 16; row++, pixels += channels)
            _mm_storeu_si128((__m128i *)pixels, _mm256_castsi256_si128(rows[row]));
#pragma GCC unroll 16
        for (size_t row = 0; row < 16; row++, pixels += channels)
            _mm_storeu_si128((__m128i *)pixels, _mm256_extracti128_si256(rows[row], 1));
    }
    interleave_plainly(pixels, planes + at, stride, size - at, channels);
}

/* Whole cache lines go straight to memory, which saves reading them first. */
LOOP void stream(uint8_t *out, const uint8_t *plane, size_t size) {
    size_t at = -(uintptr_t)out % 64;
    at = at < size ? at : size;
    memcpy(out, plane, at);
    for (; at + 64 <= size; at += 64)
        for (size_t half = at; half < at + 64; half += 32)
            _mm256_stream_si256((__m256i *)(out + half),
                                _mm256_loadu_si256((const __m256i *)(plane + half)));
    memcpy(out + at, plane + at, size - at);
}

LOOP void finish_streaming(void) { _mm_sfence(); }

LOOP __m256i widened(__m128i low) {
    return _mm256_inserti128_si256(_mm256_setzero_si256(), low, 0);
}

LOOP __m256i keyed_terms(__m256i words, __m256i keys) {
    __m256i keyed = _mm256_xor_si256(words, keys);
    return _mm256_add_epi64(_mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32)), words);
}

/* A copy waits for memory, so the sums take almost no time beside it. */
LOOP void add_long_rows(Stripes stripes, bool copies, uint64_t *restrict sums) {
    size_t whole = stripes.size / 32 * 32, end = stripes.size / 16 * 16;
    for (size_t row = 0; row < stripes.count; row++) {
        uint8_t *data = stripes.data + row * stripes.stride;
        const uint8_t *from = copies ? stripes.source + row * stripes.stride : data;
        __m256i sum = _mm256_setzero_si256();
        for (size_t at = 0; at < whole; at += 32) {
            __m256i words = _mm256_loadu_si256((const void *)(from + at));
            if (copies)
                _mm256_storeu_si256((void *)(data + at), words);
            __m256i keys = _mm256_loadu_si256((const void *)(stripes.keys + at / 8));
            sum = _mm256_add_epi64(sum, keyed_terms(words, keys));
        }
        if (whole < end) {
            __m128i words = _mm_loadu_si128((const void *)(from + whole));
            if (copies)
                _mm_storeu_si128((void *)(data + whole), words);
            __m128i keys = _mm_loadu_si128((const void *)(stripes.keys + whole / 8));
            sum = _mm256_add_epi64(sum, keyed_terms(widened(words), widened(keys)));
        }
        __m128i pair = _mm_add_epi64(_mm256_castsi256_si128(sum), _mm256_extracti128_si256(sum, 1));
        uint64_t total = (uint64_t)_mm_cvtsi128_si64(pair) + (uint64_t)_mm_extract_epi64(pair, 1);
        total += end < stripes.size ? sum_from(&stripes, row, end) : 0;
        sums[row] += (total - stripes.zero_sum) * stripes.factor;
    }
}

LOOP void add_stripes(const Stripes *stripes, uint64_t *restrict sums) {
    if (add_if_short(stripes, sums))
        return;
    if (stripes->source)
        add_long_rows(*stripes, true, sums);
    else
        add_long_rows(*stripes, false, sums);
}

const Loops *avx2_loops(void) {
    static const Loops loops = {
        .name = "avx2",
        .encode_sparse = encode_sparse,
        .encode_packed = encode_packed,
        .encode_wide = encode_wide,
        .decode_sparse = decode_sparse,
        .decode_packed = decode_packed,
        .decode_wide = decode_wide,
        .add_rows = add_rows,
        .fingerprint = fingerprint,
        .extract = extract,
        .insert = insert,
        .interleave = interleave,
        .stream = stream,
        .finish_streaming = finish_streaming,
        .add_stripes = add_stripes,
    };
    static bool has_tables;
    if (!has_tables && !can_run(AVX_REGISTERS, bit_AVX2, 0))
        return NULL;
    if (!has_tables)
        fill_shuffles(), fill_unpackings(), fill_channel_tables();
    has_tables = true;
    return &loops;
}
#else
const Loops *avx2_loops(void) { return NULL; }
#endif
