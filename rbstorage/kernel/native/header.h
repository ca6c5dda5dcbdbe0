/* The fields of a store's header that a commit uses. store/control.py defines and explains them.
 *
 * Python gives the place of each by its name, so the two languages share no layout but that of the
 * structures here, whose sizes are checked. */
#ifndef RBSTORAGE_HEADER_H
#define RBSTORAGE_HEADER_H

#include <stdbool.h>
#include <stdint.h>

enum { MAX_KINDS = 32, DISK = 0, RAM = 1 };

typedef struct {
    int64_t columns, length, high, last_step, rows_written, commits;
} Tally;

/* For each kind, the planes in its open shard, shifted by 32 bits, and their bytes. */
typedef struct {
    uint64_t of_kind[MAX_KINDS];
} Fills;

typedef struct {
    int64_t of_tier[2];
} Credits;

typedef struct {
    int64_t rows, planes, raw_bytes, stored_bytes;
} Totals;

#define HEADER_FIELDS(FIELD)                                                                       \
    FIELD(bool, lock, dirty)                                                                       \
    FIELD(bool, lock, closed)                                                                      \
    FIELD(int64_t, lease, lock_bytes)                                                              \
    FIELD(double, lease, confirmed_at)                                                             \
    FIELD(int64_t, catalog, generation)                                                            \
    FIELD(int64_t, catalog, written_generation)                                                    \
    FIELD(int64_t, catalog, files_epoch)                                                           \
    FIELD(int64_t, catalog, leaving)                                                               \
    FIELD(Fills, catalog, fills)                                                                   \
    FIELD(uint64_t, catalog, slot)                                                                 \
    FIELD(uint64_t, catalog, digest)                                                               \
    FIELD(bool, catalog, is_behind)                                                                \
    FIELD(Tally, table, tally)                                                                     \
    FIELD(int64_t, table, revision)                                                                \
    FIELD(int64_t, journal, place)                                                                 \
    FIELD(int64_t, journal, file_bytes)                                                            \
    FIELD(bool, journal, in_doubt)                                                                 \
    FIELD(Credits, budget, credits)                                                                \
    FIELD(double, budget, credits_expire)                                                          \
    FIELD(int64_t, reservation, planned_bytes)                                                     \
    FIELD(bool, maintenance, spilled)                                                              \
    FIELD(bool, maintenance, may_have_garbage)                                                     \
    FIELD(int64_t, maintenance, grown_bytes)                                                       \
    FIELD(int64_t, maintenance, due_bytes)                                                         \
    FIELD(int64_t, maintenance, rows_until_due)                                                    \
    FIELD(uint64_t, maintenance, round_stamp)                                                      \
    FIELD(Totals, growth, now)                                                                     \
    FIELD(int64_t, growth, due_rows)                                                               \
    FIELD(int64_t, growth, due_bytes)                                                              \
    FIELD(int64_t, growth, largest_batch)

/* `lock_dirty` points to the field `dirty` of the part `lock`, and so on. */
typedef struct {
#define POINTER(type, part, name) type *part##_##name;
    HEADER_FIELDS(POINTER)
#undef POINTER
} Header;

#endif
