#include "commit.h"

#include <stdatomic.h>

#include "os.h"

/* As in store/rows/hidden.py and journal.py. */
enum { PARTLY, BY_WRITER, BY_PATCH };
enum { NOWHERE, ON_DISK, IN_RAM };
enum { SHORT_DIGEST_BYTES = 8, CHECKSUMS_NUMBER = -1 };

/* docs/internals/format.md specifies the state and the redo record. */
typedef struct {
    char magic[8];
    uint64_t version, manifest_slot, manifest_digest, clean;
    uint32_t in_doubt, has_views;
    Tally tally;
    Fills fills;
} State;

typedef struct {
    State state;
    uint8_t digest[SHORT_DIGEST_BYTES];
} StateFile;

typedef struct {
    uint8_t digest[SHORT_DIGEST_BYTES];
    uint64_t body_bytes;
    State state;
    uint64_t row_count, column_count, written;
} RecordHead;

/* What follows from a write's rows and keys. */
typedef struct {
    /* The rows lie from `low` up to, but not including, `high`. A *run* is all of those, in order.
     */
    int64_t low, high;
    bool is_run, overwrites;
    size_t given_columns, record_bytes;
    uint8_t written;
    Tally after;
} Effect;

/* Keep stores from moving across this point. A kill may fall between any two, and other processes
 * read the length and the revision without the lock. On x86 it binds only the compiler. */
static void in_order(void) { atomic_thread_fence(memory_order_acq_rel); }

/* True only the first time, so that Python deals with each reason once for each write. */
static bool asks(Progress *progress, Reason reason) {
    bool is_first = !(progress->asked >> reason & 1);
    progress->asked |= 1u << reason;
    return is_first;
}

/* The owners of the header leave deadlines and countdowns there, so that no write has to ask. */
static bool is_ready(const Ring *ring, const Write *write) {
    const Header *header = &ring->pool->header;
    double silence = wall_seconds() - *header->lease_confirmed_at;
    FileStatus lock;
    if (*header->lock_dirty || *header->lock_closed ||
        *header->catalog_generation != ring->generation ||
        *header->catalog_files_epoch != ring->files_epoch)
        return false;
    if (*header->maintenance_rows_until_due <= (int64_t)write->count ||
        (*header->maintenance_may_have_garbage &&
         *header->maintenance_grown_bytes > *header->maintenance_due_bytes))
        return false;
    return silence >= 0 && silence < ring->lease_seconds &&
           !rbstorage_system_calls.status(ring->lock_fd, &lock) &&
           lock.size == *header->lease_lock_bytes && lock.links == 1;
}

static void count_down(const Header *header, const Write *write) {
    *header->maintenance_rows_until_due -= (int64_t)write->count;
    if (!*header->maintenance_may_have_garbage)
        *header->maintenance_grown_bytes = 0;
}

static bool is_forecast_due(const Header *header, const Write *write) {
    const Totals *now = header->growth_now;
    return write->is_whole && write->count &&
           (now->rows + (int64_t)write->count >= *header->growth_due_rows ||
            now->stored_bytes > *header->growth_due_bytes);
}

/* The written prefix: rows past a gap stay hidden until the gap is filled. -1 without memory. */
static int64_t length_after(const Ring *ring, const Write *write, const Effect *effect) {
    const Tally *now = ring->pool->header.table_tally;
    int64_t length = now->length;
    if (!write->is_whole || effect->high <= length)
        return length;
    if (effect->is_run && effect->low <= length) {
        for (length = effect->high; length < now->high && ring->hidden[length] == BY_WRITER;)
            length++;
        return length;
    }
    uint8_t *is_written = calloc((size_t)(effect->after.high - length) + 1, 1);
    if (!is_written)
        return -1;
    for (int64_t row = length; row < now->high; row++)
        is_written[row - length] = ring->hidden[row] == BY_WRITER;
    for (size_t at = 0; at < write->count; at++)
        if (write->rows[at] >= length)
            is_written[write->rows[at] - length] = 1;
    length += (int64_t)strlen((char *)is_written);
    free(is_written);
    return length;
}

static Effect effect_of(const Ring *ring, const Write *write) {
    const Tally *now = ring->pool->header.table_tally;
    Effect effect = {.low = write->count ? write->rows[0] : 0, .is_run = true, .after = *now};
    for (size_t at = 0; at < write->count; at++) {
        int64_t row = write->rows[at];
        effect.is_run &= row == write->rows[0] + (int64_t)at;
        effect.low = row < effect.low ? row : effect.low;
        effect.high = row >= effect.high ? row + 1 : effect.high;
    }
    effect.overwrites = write->count && effect.low < now->high;
    size_t row_bytes = sizeof(int64_t) + sizeof(RowRecord);
    for (size_t number = 0; number < ring->column_count; number++)
        if (is_given(&write->values[number]))
            effect.given_columns++, row_bytes += ring->columns[number].row_bytes;
    effect.record_bytes = sizeof(RecordHead) + (effect.given_columns + 1) * sizeof(int64_t) +
                          write->count * row_bytes;
    bool is_complete = effect.given_columns == ring->column_count;
    effect.written = write->is_whole ? BY_WRITER : is_complete ? BY_PATCH : PARTLY;

    Tally *after = &effect.after;
    after->columns = (int64_t)ring->column_count, after->commits++;
    after->high = effect.high > now->high ? effect.high : now->high;
    after->length = length_after(ring, write, &effect);
    if (write->moves_cursor && write->count)
        after->last_step = write->rows[write->count - 1] / (int64_t)ring->width;
    if (write->is_whole)
        after->rows_written += (int64_t)write->given_rows;
    return effect;
}

/* The length of the run of rows that starts at position `first`. */
static size_t run_at(const Write *write, size_t first) {
    size_t stop = first + 1;
    while (stop < write->count && write->rows[stop] == write->rows[stop - 1] + 1)
        stop++;
    return stop - first;
}

/* Whether the write changes a column. It changes that of the checksums, which is the last. */
static bool changes(const Ring *ring, const Write *write, size_t number) {
    return number == ring->column_count || is_given(&write->values[number]);
}

static bool are_writable(const Ring *ring, const Write *write) {
    for (size_t number = 0; number <= ring->column_count; number++) {
        const Column *column = &ring->columns[number];
        if (!column->copies_on_write || !column->row_bytes || !changes(ring, write, number))
            continue;
        for (size_t at = 0, run; at < write->count; at += run) {
            run = run_at(write, at);
            if (!can_write(column->data + (size_t)write->rows[at] * column->row_bytes,
                           run * column->row_bytes))
                return false;
        }
    }
    return true;
}

static void put_rows(const Column *column, const Write *write, const uint8_t *values) {
    size_t size = column->row_bytes;
    for (size_t at = 0, run; size && at < write->count; at += run) {
        run = run_at(write, at);
        uint8_t *to = column->data + (size_t)write->rows[at] * size;
        if (column->copies_on_write)
            copy_by_page(to, values + at * size, run * size);
        else
            memcpy(to, values + at * size, run * size);
    }
}

/* Returns the end of what it has filled. */
static uint8_t *get_rows(const Column *column, const Write *write, uint8_t *values) {
    size_t size = column->row_bytes;
    for (size_t at = 0, run; size && at < write->count; at += run) {
        run = run_at(write, at);
        memcpy(values + at * size, column->data + (size_t)write->rows[at] * size, run * size);
    }
    return values + write->count * size;
}

static size_t in_words(size_t size) { return divide_up(size, sizeof(int64_t)) * sizeof(int64_t); }

static bool needs_flattening(const Column *column, const Array *values) {
    return is_given(values) && column->row_bytes &&
           (column->kind != NO_KIND || values->channels != 1);
}

/* A summand for each column, whose `source` has the write's stored rows end to end. */
static Summand *summands_of(const Ring *ring, Progress *progress, const Write *write) {
    size_t size = 0;
    for (size_t number = 0; number < ring->column_count; number++)
        if (needs_flattening(&ring->columns[number], &write->values[number]))
            size += in_words(write->count * ring->columns[number].row_bytes);
    if (!reserve(&progress->flat, size) ||
        !reserve(&progress->summands, ring->column_count * sizeof(Summand)))
        return NULL;
    Summand *summands = progress->summands.data;
    uint8_t *flat = progress->flat.data;
    for (size_t number = 0; number < ring->column_count; number++) {
        const Column *column = &ring->columns[number];
        const Array *values = &write->values[number];
        summands[number] = (Summand){
            .data = column->data,
            .source = values->data,
            .row_bytes = column->row_bytes,
            .seed = column->seed,
            .shards = column->kind == NO_KIND ? NULL : ring->pool->kinds[column->kind].shards,
        };
        if (!write->count || !needs_flattening(column, values))
            continue;
        if (column->kind == NO_KIND)
            read_plane(ring->pool->loops, values, values->data, flat);
        else
            ids_of(ring, progress, number, write->count, (int64_t *)flat);
        summands[number].source = flat;
        flat += in_words(write->count * column->row_bytes);
    }
    return summands;
}

static bool keep_replaced(const Ring *ring, const Write *write, const Effect *effect, Host *host) {
    const Header *header = &ring->pool->header;
    Replaced head = {*header->table_tally, ring->generation, *header->maintenance_round_stamp};
    size_t size = sizeof head, columns = effect->overwrites ? ring->column_count + 1 : 0;
    for (size_t number = 0; number < columns; number++)
        size += write->count * ring->columns[number].row_bytes;
    uint8_t *kept = host_keep(host, size);
    if (!kept)
        return false;
    kept = (uint8_t *)memcpy(kept, &head, sizeof head) + sizeof head;
    for (size_t number = 0; number < columns; number++)
        kept = get_rows(&ring->columns[number], write, kept);
    return true;
}

static State state_after(const Ring *ring, const Effect *effect) {
    const Header *header = &ring->pool->header;
    State state = {
        .version = ring->version,
        .manifest_slot = *header->catalog_slot,
        .manifest_digest = *header->catalog_digest,
        .tally = effect->after,
        .fills = *header->catalog_fills,
    };
    memcpy(state.magic, "RBSTATE\n", sizeof state.magic);
    return state;
}

/* Whole rows get the latest write numbers. A patch, for which it is 0, keeps those they have. */
static uint64_t first_number(const Write *write, const Effect *effect) {
    return write->is_whole ? (uint64_t)effect->after.rows_written - write->count + 1 : 0;
}

/* The columns are later filled from the record, since the caller's values may change meanwhile.
 * Each summand that has a source is left pointing at its part of the record. */
static RecordHead *make_record(const Ring *ring, Progress *progress, const Write *write,
                               const Effect *effect, Summand *summands) {
    if (!reserve(&progress->record, effect->record_bytes))
        return NULL;
    RecordHead *head = progress->record.data;
    *head = (RecordHead){
        .body_bytes = effect->record_bytes - offsetof(RecordHead, state),
        .state = state_after(ring, effect),
        .row_count = write->count,
        .column_count = effect->given_columns + 1,
        .written = effect->written,
    };
    int64_t *numbers = (int64_t *)(head + 1), *rows = numbers + head->column_count;
    memcpy(rows, write->rows, write->count * sizeof *rows);
    uint8_t *records = (uint8_t *)(rows + write->count);
    uint8_t *values = get_rows(&ring->columns[ring->column_count], write, records);
    *numbers++ = CHECKSUMS_NUMBER;
    for (size_t number = 0; number < ring->column_count; number++)
        if (is_given(&write->values[number])) {
            *numbers++ = (int64_t)number;
            summands[number].data = values, summands[number].is_by_position = true;
            values += write->count * summands[number].row_bytes;
        }
    Checksumming job = {summands,     ring->column_count,          write->rows,
                        write->count, first_number(write, effect), (RowRecord *)records,
                        true};
    checksum_rows(ring->pool->loops, &job);
    return head;
}

static int write_at_start(Host *host, int fd, const void *bytes, size_t size) {
    host_pause(host);
    int error = write_all(fd, bytes, size, 0);
    host_resume(host);
    return error;
}

static Reason replace_rows(const Ring *ring, Progress *progress, const Write *write,
                           const Effect *effect, Summand *summands, Host *host) {
    RecordHead *head = make_record(ring, progress, write, effect, summands);
    if (!head)
        return OUT_OF_MEMORY;
    if (!host_short_digest(host, &head->state, head->body_bytes, head->digest))
        return HOST_FAILED;
    int fd = progress->records_in_ram ? ring->ram_redo_fd : ring->redo_fd;
    if ((progress->amount = write_at_start(host, fd, head, effect->record_bytes)))
        return RECORD_FAILED;
    *ring->pool->header.journal_place = progress->records_in_ram ? IN_RAM : ON_DISK;
    in_order();
    for (size_t number = 0; number < ring->column_count; number++)
        if (is_given(&write->values[number]))
            put_rows(&ring->columns[number], write, summands[number].data);
    const int64_t *records = (int64_t *)(head + 1) + head->column_count + write->count;
    put_rows(&ring->columns[ring->column_count], write, (const uint8_t *)records);
    return DONE;
}

static void add_rows(const Ring *ring, const Write *write, const Effect *effect,
                     Summand *summands) {
    ring->pool->header.table_tally->high = effect->after.high;
    in_order();
    for (size_t number = 0; number < ring->column_count; number++)
        if (ring->columns[number].copies_on_write && summands[number].source) {
            put_rows(&ring->columns[number], write, summands[number].source);
            summands[number].source = NULL;
        }
    RowRecord *records = (RowRecord *)ring->columns[ring->column_count].data;
    Checksumming job = {summands,     ring->column_count,          write->rows,
                        write->count, first_number(write, effect), records,
                        false};
    checksum_rows(ring->pool->loops, &job);
}

static void show_rows(const Ring *ring, const Write *write, const Effect *effect) {
    const Header *header = &ring->pool->header;
    if (effect->written && effect->after.high > effect->after.length)
        for (size_t at = 0; at < write->count; at++)
            if (write->rows[at] >= effect->after.length)
                ring->hidden[write->rows[at]] = effect->written;
    in_order();
    *header->table_tally = effect->after;
    in_order();
    ++*header->table_revision;
    if (write->is_whole) {
        header->growth_now->rows += (int64_t)write->count;
        if ((int64_t)write->count > *header->growth_largest_batch)
            *header->growth_largest_batch = (int64_t)write->count;
    }
}

static bool is_persisted(const Ring *ring) {
    const Header *header = &ring->pool->header;
    return ring->state_fd >= 0 && !*header->catalog_is_behind &&
           *header->catalog_written_generation == ring->generation;
}

/* What Python must see to before any row changes. */
static Reason check_before_landing(const Ring *ring, Progress *progress, const Write *write,
                                   const Effect *effect) {
    progress->amount = effect->after.length;
    if (write->is_whole && effect->after.length < effect->high && asks(progress, GAP))
        return GAP;
    if (!are_writable(ring, write) && asks(progress, UNWRITABLE))
        return UNWRITABLE;
    if (!is_persisted(ring) && asks(progress, NEED_STATE))
        return NEED_STATE;
    /* The record's space is taken while the ring still fills, when the disk has the most room. */
    int64_t size = progress->amount = (int64_t)effect->record_bytes;
    bool lacks_space = size > *ring->pool->header.journal_file_bytes;
    bool needs_journal = effect->overwrites ? lacks_space || ring->redo_fd < 0
                                            : lacks_space && size <= ring->most_kept_record_bytes;
    return needs_journal && asks(progress, NEED_JOURNAL) ? NEED_JOURNAL : DONE;
}

static Reason land(const Ring *ring, Progress *progress, const Write *write, Host *host) {
    const Header *header = &ring->pool->header;
    Effect effect = effect_of(ring, write);
    Reason reason = effect.after.length < 0 ? OUT_OF_MEMORY : DONE;
    *header->maintenance_may_have_garbage |= effect.overwrites;
    if (reason || (reason = check_before_landing(ring, progress, write, &effect)))
        return reason;
    StateFile file = {.state = state_after(ring, &effect)};
    if (!host_short_digest(host, &file.state, sizeof file.state, file.digest) ||
        (write->is_undoable && !keep_replaced(ring, write, &effect, host)))
        return HOST_FAILED;
    if ((reason = host_check_values(host)))
        return reason;
    Summand *summands = summands_of(ring, progress, write);
    if (!summands)
        return OUT_OF_MEMORY;
    if (!effect.overwrites)
        add_rows(ring, write, &effect, summands);
    else if ((reason = replace_rows(ring, progress, write, &effect, summands, host)))
        return reason;
    show_rows(ring, write, &effect);
    progress->has_landed = true;

    bool can_write_state = is_persisted(ring) && !*header->journal_in_doubt;
    *header->catalog_is_behind = true;
    if (!can_write_state || write_at_start(host, ring->state_fd, &file, sizeof file))
        return LANDED;
    *header->catalog_is_behind = false;
    if (effect.overwrites && *header->journal_file_bytes > ring->most_kept_record_bytes)
        return LANDED;
    *header->journal_place = NOWHERE;
    return DONE;
}

static Reason go_on(const Ring *ring, Progress *progress, const Write *write, Host *host) {
    const Header *header = &ring->pool->header;
    Reason reason;
    if (!progress->is_shared && (reason = share_planes(ring, progress, write, host)))
        return reason;
    progress->is_shared = true;
    host_pause(host);
    reason = place_planes(ring->pool, progress);
    host_resume(host);
    if (reason)
        return reason;
    if (progress->tier != *header->maintenance_spilled && asks(progress, TIER_CHANGED))
        return TIER_CHANGED;
    if (is_forecast_due(header, write) && asks(progress, FORECAST_DUE))
        return FORECAST_DUE;
    return land(ring, progress, write, host);
}

static void place_afresh(const Ring *ring, Progress *progress, int tier) {
    progress->tier = tier, progress->kind = 0, progress->piece.first_id = 0;
    for (size_t kind = 0; kind < ring->pool->kind_count; kind++)
        progress->shared[kind].is_looked_up = false;
}

Reason commit(const Ring *ring, Progress *progress, const Write *write, Step step, Host *host) {
    const Header *header = &ring->pool->header;
    progress->has_landed = false;
    if (step == TRY && !is_ready(ring, write))
        return NOT_READY;
    if (step == TRY)
        count_down(header, write);
    if (step == TRY || step == BEGIN) {
        progress->is_shared = progress->records_in_ram = false, progress->asked = 0;
        place_afresh(ring, progress, *header->maintenance_spilled);
    }
    if (step == PLACE_ON_DISK || step == PLACE_IN_RAM)
        place_afresh(ring, progress, step == PLACE_IN_RAM);
    progress->records_in_ram |= step == RECORD_IN_RAM;
    /* If this process is killed now, the next holder of the lock runs recovery. */
    bool was_dirty = *header->lock_dirty;
    *header->lock_dirty = true;
    in_order();
    Reason reason = go_on(ring, progress, write, host);
    in_order();
    *header->lock_dirty = was_dirty;
    return reason;
}

void trim(Progress *progress, size_t most_bytes) {
    for (Shared *each = progress->shared; each < progress->shared + MAX_KINDS; each++) {
        Buffer *of_kind[] = {&each->planes, &each->texts, &each->digests, &each->which,
                             &each->likes,  &each->ids,   &each->missing};
        for (size_t at = 0; at < sizeof of_kind / sizeof *of_kind; at++)
            keep_within(of_kind[at], &most_bytes);
    }
    Buffer *own[] = {&progress->piece.bytes, &progress->piece.entries, &progress->arrays,
                     &progress->flat,        &progress->record,        &progress->summands};
    for (size_t at = 0; at < sizeof own / sizeof *own; at++)
        keep_within(own[at], &most_bytes);
}
