/* The caller's memory may change meanwhile. So its planes are compared with our copies, never with
 * each other, and a plane that changes can spoil only its own answer. */
#include "distinct.h"

#include <stdlib.h>
#include <string.h>

/* Planes with one fingerprint that are compared before another is taken for distinct. */
enum { MOST_COMPARISONS = 8 };

typedef struct {
    uint64_t fingerprint;
    size_t position_plus_one;
} Bucket;

typedef struct {
    const Loops *loops;
    Search *search;
    Bucket *buckets;
    size_t bucket_mask;
    /* By position, the plane of the batch that had it last. By place in a row, how far back the
     * previous row found an equal plane: rows repeat a pattern, so that is the first guess. */
    size_t *last_seen, *distances;
    uint8_t *spare;
} Finder;

/* Where the next distinct plane is copied to. */
static uint8_t *next_copy(const Finder *finder) {
    const Search *search = finder->search;
    bool has_room = search->found < search->capacity;
    return has_room ? search->out + search->found * search->plane_bytes : finder->spare;
}

static bool equals(const Search *search, int64_t position, const uint8_t *plane) {
    return !memcmp(search->out + (size_t)position * search->plane_bytes, plane,
                   search->plane_bytes);
}

/* The position of the plane at `next_copy`, which stays there if it is new. */
static int64_t position_of_copy(Finder *finder, const uint8_t *plane) {
    Search *search = finder->search;
    uint64_t fingerprint = finder->loops->fingerprint(plane, search->plane_bytes);
    if (!fingerprint && !plane[0] && !memcmp(plane, plane + 1, search->plane_bytes - 1))
        return -1;
    size_t at = fingerprint & finder->bucket_mask, comparisons = 0;
    for (; finder->buckets[at].position_plus_one; at = (at + 1) & finder->bucket_mask) {
        int64_t position = (int64_t)finder->buckets[at].position_plus_one - 1;
        if (finder->buckets[at].fingerprint != fingerprint)
            continue;
        if (equals(search, position, plane))
            return position;
        if (++comparisons == MOST_COMPARISONS)
            break;
    }
    finder->buckets[at] = (Bucket){fingerprint, ++search->found};
    return (int64_t)search->found - 1;
}

static int64_t position_of(Finder *finder, const Array *array, size_t plane, int64_t guess) {
    uint8_t *at = plane_at(array, plane), *copy = next_copy(finder);
    if (array->channels == 1 && guess >= 0 && equals(finder->search, guess, at))
        return guess;
    read_plane(finder->loops, array, at, copy);
    if (array->channels != 1 && guess >= 0 && equals(finder->search, guess, copy))
        return guess;
    return position_of_copy(finder, copy);
}

/* Take in plane `index` of the batch, which is at `place` in its row. False if there is no room. */
static bool take(Finder *finder, const Array *array, size_t plane, size_t index, size_t place) {
    Search *search = finder->search;
    size_t distance = finder->distances[place], found = search->found;
    int64_t guess = distance ? search->which[index - distance] : -1;
    int64_t position = search->which[index] = position_of(finder, array, plane, guess);
    if (search->found > search->capacity)
        return false;
    if (position < 0)
        return true;
    bool is_new = search->found > found;
    size_t lag = (size_t)search->lags[place];
    int64_t like = lag && lag <= index ? search->which[index - lag] : -1;
    if (is_new || (lag <= place && like >= 0 && like < position))
        search->likes[position] = like;
    finder->distances[place] = is_new ? 0 : index - finder->last_seen[position];
    finder->last_seen[position] = index;
    return true;
}

static void take_all(Finder *finder) {
    const Search *search = finder->search;
    for (size_t row = 0, index = 0; row < search->rows; row++)
        for (size_t number = 0, place = 0; number < search->array_count; number++) {
            const Array *array = &search->arrays[number];
            size_t count = array->planes / search->rows;
            for (size_t plane = row * count; plane < (row + 1) * count; plane++)
                if (!take(finder, array, plane, index++, place++))
                    return;
        }
}

Status find_distinct(const Loops *loops, Search *search) {
    size_t bucket_count = 4;
    while (bucket_count < 2 * search->capacity + 2)
        bucket_count *= 2;
    Finder finder = {
        .loops = loops,
        .search = search,
        .buckets = calloc(bucket_count, sizeof(Bucket)),
        .bucket_mask = bucket_count - 1,
        .last_seen = calloc(search->capacity + 1, sizeof(size_t)),
        .distances = calloc(search->row_planes + 1, sizeof(size_t)),
        .spare = malloc(search->plane_bytes),
    };
    bool has_memory = finder.buckets && finder.last_seen && finder.distances && finder.spare;
    search->found = 0;
    if (has_memory)
        take_all(&finder);
    free(finder.buckets);
    free(finder.last_seen);
    free(finder.distances);
    free(finder.spare);
    return has_memory ? OK : NO_MEMORY;
}
