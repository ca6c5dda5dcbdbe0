/* The checksums of rows. docs/internals/format.md defines them,
 * and ../planes.py has the arguments. */
#ifndef RBSTORAGE_CHECKSUMS_H
#define RBSTORAGE_CHECKSUMS_H

#include "shard.h"

/* Rows end to end. With `shards`, they hold ids, and each counts as its plane's digest. With
 * a `source`, the rows that are asked for are first copied from it, where they lie in that order.
 */
typedef struct {
    uint8_t *data;
    const uint8_t *source;
    size_t row_bytes;
    uint64_t seed;
    const Shards *shards;
    /* `data` has only the rows that are asked for, in that order. */
    bool is_by_position;
} Summand;

typedef struct {
    uint64_t number, checksum;
} RowRecord;

/* Once, before `checksum_rows`. */
void fill_checksum_keys(void);

/* Given a `first_number`, the rows are numbered from it. Otherwise they keep their numbers. */
typedef struct {
    const Summand *columns;
    size_t column_count;
    const int64_t *rows;
    size_t count;
    uint64_t first_number;
    RowRecord *records;
    bool are_records_by_position;
} Checksumming;

void checksum_rows(const Loops *loops, const Checksumming *job);

#endif
