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
} Finder;

static uint8_t *copy_at(const Search *search, size_t position) {
    return (uint8_t *)search->out->data + position * search->plane_bytes;
}

static bool equals(const Search *search, int64_t position, const uint8_t *plane) {
    return !memcmp(copy_at(search, (size_t)position), plane, search->plane_bytes);
}

/* The position of the plane that was just copied, which stays there if it is new. */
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
    if (!array->item_bytes)
        return -1;
    uint8_t *at = plane_at(array, plane), *copy = copy_at(finder->search, finder->search->found);
    if (array->channels == 1 && guess >= 0 && equals(finder->search, guess, at))
        return guess;
    read_plane(finder->loops, array, at, copy);
    if (array->channels != 1 && guess >= 0 && equals(finder->search, guess, copy))
        return guess;
    return position_of_copy(finder, copy);
}

/* Take in plane `index` of the batch, which is at `place` in its row. False without memory. */
static bool place_plane(Finder *finder, const Array *array, size_t plane, size_t index,
                        size_t place) {
    Search *search = finder->search;
    size_t distance = finder->distances[place], found = search->found;
    int64_t guess = distance ? search->which[index - distance] : -1;
    if (!reserve(search->out, (found + 1) * search->plane_bytes))
        return false;
    int64_t position = search->which[index] = position_of(finder, array, plane, guess);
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

static bool take_all(Finder *finder) {
    const Search *search = finder->search;
    for (size_t row = 0, index = 0; row < search->rows; row++)
        for (size_t number = 0, place = 0; number < search->array_count; number++) {
            const Array *array = &search->arrays[number];
            size_t count = array->planes / search->rows;
            for (size_t plane = row * count; plane < (row + 1) * count; plane++)
                if (!place_plane(finder, array, plane, index++, place++))
                    return false;
        }
    return true;
}

Status find_distinct(const Loops *loops, Search *search) {
    size_t planes = search->rows * search->row_planes, bucket_count = 4;
    while (bucket_count < planes + planes / 2 + 1)
        bucket_count *= 2;
    Finder finder = {.loops = loops, .search = search, .bucket_mask = bucket_count - 1};
    finder.buckets =
        calloc(1, bucket_count * sizeof(Bucket) + (planes + search->row_planes) * sizeof(size_t));
    if (!finder.buckets)
        return NO_MEMORY;
    finder.last_seen = (size_t *)(finder.buckets + bucket_count);
    finder.distances = finder.last_seen + planes;
    search->found = 0;
    bool is_done = take_all(&finder);
    free(finder.buckets);
    return is_done ? OK : NO_MEMORY;
}
