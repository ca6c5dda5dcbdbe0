/* The loops with AVX-512, for processors from Ice Lake and Zen 4 on.
 *
 * These have one instruction that transposes bits, and others that move the bytes of a mask. */
#include "loops.h"

#if defined(__x86_64__) && (__GNUC__ >= 9 || __clang_major__ >= 8)
#include <immintrin.h>

#include "x86.h"

#define LOOP                                                                                       \
    static inline                                                                                  \
        __attribute__((target("avx512bw,avx512cd,avx512vl,avx512vbmi,avx512vbmi2,gfni,popcnt")))
#define VECTOR_BYTES 64
#include "shared.h"

enum { GROUPS_AT_A_TIME = 4 };

/* Operands of gf2p8affine, which multiplies 8 x 8 matrices of bits. By a word's bytes, IDENTITY
 * gives the transposed word with each byte's bits reversed. From such a byte, UNFOLD makes bit `i`
 * of bits `i + 1` and 0 of the code, and IDENTITY just turns the bits round again. */
#define IDENTITY ((long long)0x8040201008040201)
#define UNFOLD ((long long)0xC0A0908884828180)

LOOP __m128i load(const uint8_t *bytes) { return _mm_loadu_si128((const __m128i *)bytes); }

LOOP unsigned differing_bytes(const uint8_t *group, const uint8_t *base) {
    return _mm_cmpneq_epi8_mask(load(group), load(base));
}

LOOP void write_masked(const uint8_t *group, unsigned mask, uint8_t *out) {
    _mm_storeu_si128((__m128i *)out, _mm_maskz_compress_epi8((__mmask16)mask, load(group)));
}

LOOP void read_masked(Input input, unsigned mask, uint8_t *group) {
    __m128i bytes = _mm_maskz_expandloadu_epi8((__mmask16)mask, input.at);
    _mm_mask_storeu_epi8(group, (__mmask16)mask, bytes);
}

/* Write the bits of up to four groups at `*out`, and move it past them. Returns their widths. */
LOOP uint32_t pack_four(const uint8_t *plane, const uint8_t *base, __mmask64 in_plane,
                        uint8_t **out) {
    __m512i zero = _mm512_setzero_si512(), identity = _mm512_set1_epi64(IDENTITY);
    __m512i differences = _mm512_sub_epi8(_mm512_maskz_loadu_epi8(in_plane, plane),
                                          _mm512_maskz_loadu_epi8(in_plane, base));
    __m512i signs = _mm512_movm_epi8(_mm512_movepi8_mask(differences));
    __m512i codes = _mm512_xor_si512(_mm512_add_epi8(differences, differences), signs);
    __m512i rows = _mm512_gf2p8affine_epi64_epi8(_mm512_gf2p8affine_epi64_epi8(identity, codes, 0),
                                                 identity, 0);
    /* A half's width is its bytes up to the last that is not zero. */
    __m512i unused = _mm512_srli_epi64(_mm512_lzcnt_epi64(rows), 3);
    __m512i used = _mm512_srlv_epi64(_mm512_set1_epi8(-1), _mm512_slli_epi64(unused, 3));
    __mmask64 stored = _mm512_cmpneq_epi8_mask(used, zero);
    _mm512_storeu_si512(*out, _mm512_maskz_compress_epi8(stored, rows));
    *out += __builtin_popcountll(stored);
    __m128i widths = _mm512_cvtepi64_epi8(_mm512_sub_epi64(_mm512_set1_epi64(8), unused));
    __m128i pairs = _mm_maddubs_epi16(widths, _mm_set1_epi16(16 << 8 | 1));
    return (uint32_t)_mm_cvtsi128_si32(_mm_packus_epi16(pairs, pairs));
}

LOOP size_t encode_packed(const uint8_t *plane, const uint8_t *base, size_t groups, uint8_t *out) {
    uint8_t *bits = out + groups;
    size_t group = 0, left = groups % GROUPS_AT_A_TIME;
    for (; group < groups - left; group += GROUPS_AT_A_TIME) {
        uint32_t four =
            pack_four(plane + group * GROUP_BYTES, base + group * GROUP_BYTES, ~0ULL, &bits);
        memcpy(out + group, &four, sizeof four);
    }
    __mmask64 in_plane = (1ULL << left * GROUP_BYTES) - 1;
    uint32_t last =
        pack_four(plane + group * GROUP_BYTES, base + group * GROUP_BYTES, in_plane, &bits);
    memcpy(out + group, &last, left);
    return (size_t)(bits - out);
}

/* Add the differences of up to four groups to the bytes `in_plane` of `out`. */
LOOP bool unpack_four(Input *input, uint32_t widths, __mmask64 in_plane, uint8_t *out) {
    const long long each = 0x0101010101010101;
    const __m512i shifts = _mm512_set_epi64(28 * each, 24 * each, 20 * each, 16 * each, 12 * each,
                                            8 * each, 4 * each, 0);
    /* Each byte gets the width of its half, which says whether its row of bits is stored. */
    __m512i width = _mm512_multishift_epi64_epi8(shifts, _mm512_set1_epi32((int)widths));
    width = _mm512_and_si512(width, _mm512_set1_epi8(15));
    __mmask64 stored = _mm512_cmpgt_epu8_mask(width, _mm512_set1_epi64(0x0706050403020100));
    uint32_t above_eight = widths & ((widths & 0x77777777) + 0x77777777) & 0x88888888;
    if (above_eight || input->end - input->at < __builtin_popcountll(stored))
        return false;
    __m512i rows = _mm512_maskz_expandloadu_epi8(stored, input->at);
    input->at += __builtin_popcountll(stored);
    __m512i codes = _mm512_gf2p8affine_epi64_epi8(_mm512_set1_epi64(IDENTITY), rows, 0);
    __m512i differences = _mm512_gf2p8affine_epi64_epi8(codes, _mm512_set1_epi64(UNFOLD), 0);
    __m512i base = _mm512_maskz_loadu_epi8(in_plane, out);
    _mm512_mask_storeu_epi8(out, in_plane, _mm512_add_epi8(base, differences));
    return true;
}

LOOP bool decode_packed(Input input, size_t groups, uint8_t *plane) {
    const uint8_t *widths = input.at;
    if ((size_t)(input.end - input.at) < groups)
        return false;
    input.at += groups;
    size_t group = 0, left = groups % GROUPS_AT_A_TIME;
    uint32_t four;
    for (; group < groups - left; group += GROUPS_AT_A_TIME) {
        memcpy(&four, widths + group, sizeof four);
        prefetch_input(input);
        if (!unpack_four(&input, four, ~0ULL, plane + group * GROUP_BYTES))
            return false;
    }
    uint32_t last = 0;
    memcpy(&last, widths + group, left);
    __mmask64 in_plane = (1ULL << left * GROUP_BYTES) - 1;
    return unpack_four(&input, last, in_plane, plane + group * GROUP_BYTES) &&
           input.at == input.end;
}

const Loops *avx512_loops(void) {
    static Loops loops;
    if (!loops.name && avx2_loops() &&
        can_run(AVX512_REGISTERS, bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512VL,
                bit_AVX512VBMI | bit_AVX512VBMI2 | bit_GFNI)) {
        loops = *avx2_loops();
        loops.name = "avx512";
        loops.encode_sparse = encode_sparse, loops.decode_sparse = decode_sparse;
        loops.encode_packed = encode_packed, loops.decode_packed = decode_packed;
        loops.add_rows = add_rows, loops.fingerprint = fingerprint;
    }
    return loops.name ? &loops : NULL;
}
#else
const Loops *avx512_loops(void) { return NULL; }
#endif
