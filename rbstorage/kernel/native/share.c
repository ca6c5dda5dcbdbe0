/* The first two steps of a commit: from a write's frames and texts to the ids of stored planes. */
#include "commit.h"
#include "distinct.h"

static Reason search_in(const Ring *ring, Shared *shared, Search *search) {
    size_t planes = search->rows * search->row_planes;
    if (!reserve(&shared->which, planes * sizeof(int64_t)) ||
        !reserve(&shared->likes, planes * sizeof(int64_t)))
        return OUT_OF_MEMORY;
    search->which = shared->which.data, search->likes = shared->likes.data;
    if (find_distinct(ring->pool->loops, search) != OK)
        return OUT_OF_MEMORY;
    shared->found = search->found;
    return DONE;
}

static Reason share_frames(const Ring *ring, Shared *shared, Search *search, Host *host) {
    search->out = &shared->planes;
    Reason reason = search_in(ring, shared, search);
    if (reason || !reserve(&shared->digests, shared->found * DIGEST_BYTES))
        return OUT_OF_MEMORY;
    /* Of our own copies, so they match even if another process was changing the batch. */
    return host_digests(host, shared->planes.data, search->plane_bytes, shared->found,
                        shared->digests.data)
               ? DONE
               : HOST_FAILED;
}

/* Texts differ in length, so it is their digests that are searched for the distinct ones. */
static Reason share_texts(const Ring *ring, Shared *shared, Search *search, Host *host) {
    size_t rows = search->rows, columns = search->array_count, count = rows * columns;
    if (!reserve(&shared->planes, count * (2 * sizeof(void *) + sizeof(Input) + DIGEST_BYTES)) ||
        !reserve(&shared->texts, count * sizeof(Input)))
        return OUT_OF_MEMORY;
    void **objects = shared->planes.data, **of_column = objects + count;
    Input *texts = (Input *)(of_column + count);
    uint8_t *digests = (uint8_t *)(texts + count);
    for (size_t column = 0; column < columns; column++) {
        const Array *array = &search->arrays[column];
        if (is_given(array))
            read_plane(ring->pool->loops, array, array->data, (uint8_t *)of_column);
        for (size_t row = 0; row < rows; row++)
            objects[row * columns + column] = is_given(array) ? of_column[row] : NULL;
    }
    if (!host_texts(host, objects, count, texts, digests))
        return HOST_FAILED;
    Array all = {.data = digests,
                 .item_bytes = 1,
                 .planes = count,
                 .plane_bytes = DIGEST_BYTES,
                 .channels = 1};
    Search of_digests = *search;
    of_digests.arrays = &all, of_digests.array_count = 1;
    of_digests.plane_bytes = DIGEST_BYTES, of_digests.out = &shared->digests;
    Reason reason = search_in(ring, shared, &of_digests);
    for (size_t at = 0; !reason && at < count; at++)
        if (of_digests.which[at] >= 0)
            ((Input *)shared->texts.data)[of_digests.which[at]] = texts[at];
    return reason;
}

static Reason share_kind(const Ring *ring, Progress *progress, const Write *write, size_t kind,
                         Host *host) {
    const KindColumns *own = &ring->of_kind[kind];
    Shared *shared = &progress->shared[kind];
    if (!reserve(&progress->arrays, own->count * sizeof(Array)))
        return OUT_OF_MEMORY;
    Array *arrays = progress->arrays.data;
    shared->is_used = shared->is_looked_up = shared->was_looked_up = false;
    shared->new_count = shared->uncounted = 0;
    for (size_t at = 0; at < own->count; at++) {
        arrays[at] = write->values[own->numbers[at]];
        shared->is_used |= is_given(&arrays[at]) && write->count;
        arrays[at].planes =
            write->count * ring->columns[own->numbers[at]].row_bytes / sizeof(int64_t);
    }
    if (!shared->is_used)
        return DONE;
    Search search = {
        .arrays = arrays,
        .array_count = own->count,
        .lags = own->lags,
        .rows = write->count,
        .row_planes = own->row_planes,
        .plane_bytes = ring->pool->kinds[kind].shape.plane_bytes,
    };
    Reason reason = host_check_values(host);
    if (reason ||
        (reason = (search.plane_bytes ? share_frames : share_texts)(ring, shared, &search, host)))
        return reason;
    if (!reserve(&shared->ids, shared->found * sizeof(int64_t)) ||
        !reserve(&shared->missing, shared->found * sizeof(int64_t)))
        return OUT_OF_MEMORY;
    shared->new_planes = (NewPlanes){
        .kind = kind,
        .planes = shared->planes.data,
        .texts = shared->texts.data,
        .digests = shared->digests.data,
        .likes = shared->likes.data,
        .ids = shared->ids.data,
        .plane_count = shared->found,
        .id_count = shared->found,
    };
    return DONE;
}

Reason share_planes(const Ring *ring, Progress *progress, const Write *write, Host *host) {
    Reason reason = DONE;
    for (size_t kind = 0; kind < MAX_KINDS; kind++)
        progress->shared[kind].is_used = false;
    for (size_t kind = 0; kind < ring->pool->kind_count && !reason; kind++)
        reason = share_kind(ring, progress, write, kind, host);
    return reason;
}

/* Compaction and the forecast keep time by these counts. */
static void count_piece(const Pool *pool, Shared *shared, const Piece *piece) {
    size_t plane_bytes = pool->kinds[shared->new_planes.kind].shape.plane_bytes;
    size_t counted = at_most(piece->count, shared->uncounted);
    size_t stored_bytes = piece->size * counted / piece->count + counted * sizeof(Entry);
    Totals *totals = pool->header.growth_now;
    *pool->header.maintenance_grown_bytes +=
        (int64_t)(piece->count * (plane_bytes + sizeof(Entry)));
    totals->planes += (int64_t)counted;
    totals->stored_bytes += (int64_t)stored_bytes;
    totals->raw_bytes +=
        (int64_t)(plane_bytes ? counted * (plane_bytes + sizeof(Entry)) : stored_bytes);
    shared->uncounted -= counted;
}

Reason place_planes(const Pool *pool, Progress *progress) {
    for (; progress->kind < pool->kind_count; progress->kind++) {
        Shared *shared = &progress->shared[progress->kind];
        NewPlanes *planes = &shared->new_planes;
        if (!shared->is_used)
            continue;
        if (!shared->is_looked_up)
            find_stored(pool, planes, shared->found, shared->missing.data);
        if (!shared->was_looked_up)
            shared->new_count = shared->uncounted = planes->count;
        shared->is_looked_up = shared->was_looked_up = true;
        while (planes->done < planes->count) {
            Reason reason = append_piece(pool, planes, &progress->piece, progress->tier);
            progress->amount = progress->piece.amount;
            if (reason)
                return reason;
            count_piece(pool, shared, &progress->piece);
        }
    }
    return DONE;
}

double placed_share(const Progress *progress) {
    size_t placed = 0, all = 0;
    for (const Shared *each = progress->shared; each < progress->shared + MAX_KINDS; each++)
        if (each->is_used)
            placed += each->new_count - each->uncounted, all += each->new_count;
    return all ? (double)placed / (double)all : 0;
}

void ids_of(const Ring *ring, const Progress *progress, size_t number, size_t rows, int64_t *ids) {
    const Column *column = &ring->columns[number];
    const KindColumns *own = &ring->of_kind[column->kind];
    const Shared *shared = &progress->shared[column->kind];
    const int64_t *which = shared->which.data, *stored = shared->ids.data;
    size_t first = 0, count = column->row_bytes / sizeof *ids;
    for (const int64_t *each = own->numbers; (size_t)*each != number; each++)
        first += ring->columns[*each].row_bytes / sizeof *ids;
    for (size_t row = 0; row < rows; row++, first += own->row_planes)
        for (size_t at = first; at < first + count; at++)
            *ids++ = which[at] < 0 ? 0 : stored[which[at]];
}
