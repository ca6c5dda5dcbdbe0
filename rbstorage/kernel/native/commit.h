/* One write to a live store, from its values to the tally. It changes all its rows or none.
 *
 * 1. Share: copy out the distinct planes, and take their digests.
 * 2. Place: look each digest up, and append the new planes. No row refers to them yet.
 * 3. If the write replaces rows, write a redo record of it. From then on, whoever finds it cut
 *    off finishes it from the record.
 * 4. Copy values, ids and checksums into the columns. Rows that replace nothing need no record,
 *    because nobody reads them until the length covers them.
 * 5. Assign the tally: the write has *landed*. Then bring the state file up to date, which makes
 *    the record obsolete.
 *
 * Whatever is rare is left to Python: `commit` returns the reason, Python deals with it and calls
 * again, and the write goes on where it stopped. No row has changed by then, except after LANDED.
 * The caller holds the store's lock throughout.
 *
 * Another thread may move the values in memory, as torch does when a queue sends a tensor. So they
 * are read only after `host_check_values`, and before other threads next get to run. */
#ifndef RBSTORAGE_COMMIT_H
#define RBSTORAGE_COMMIT_H

#include "append.h"
#include "array.h"
#include "checksums.h"

enum { NO_KIND = -1 };

/* The rows of one key: its values or, if it has a `kind`, the ids of its planes. */
typedef struct {
    uint8_t *data;
    size_t row_bytes;
    uint64_t seed;
    int kind;
    /* Whether rewriting it may need new disk space. */
    bool copies_on_write;
} Column;

/* The columns of one kind. Their planes, in this order, make up a row's planes of that kind. */
typedef struct {
    const int64_t *numbers, *lags;
    size_t count, row_planes;
    int plane_ndim;
} KindColumns;

/* A store as one process sees it, while its manifest has `generation`. */
typedef struct {
    const Pool *pool;
    /* One more follows those of the keys: the write numbers and checksums. */
    const Column *columns;
    KindColumns of_kind[MAX_KINDS];
    size_t column_count, max_rows, width;
    /* How each row past the length was written. store/rows/hidden.py explains it. */
    uint8_t *hidden;
    int64_t generation, files_epoch, most_kept_record_bytes;
    uint64_t version;
    double lease_seconds;
    /* The first two are -1 until this process has opened them. */
    int state_fd, redo_fd, ram_redo_fd, lock_fd;
} Ring;

/* `Write` in store/write.py explains these. A column that the write lacks has no `item_bytes`. */
typedef struct {
    const int64_t *rows;
    const Array *values;
    size_t count, given_rows;
    bool is_whole, moves_cursor, is_undoable;
} Write;

/* What only Python can do. Each returns false or NULL if it fails. */
typedef struct Host Host;
bool host_digests(Host *host, const uint8_t *planes, size_t size, size_t count, uint8_t *digests);
bool host_short_digest(Host *host, const void *bytes, size_t size, uint8_t *digest);
/* The bytes and the digest of each of `count` objects. An empty text gets a digest of zeros. */
bool host_texts(Host *host, void *const *objects, size_t count, Input *texts, uint8_t *digests);
/* Memory that the host keeps with the write, for a `Replaced`. */
uint8_t *host_keep(Host *host, size_t size);
/* DONE if the values are still where the write says, and otherwise MOVED or HOST_FAILED. */
Reason host_check_values(Host *host);
/* The host's other threads may run between these two, and while it takes a digest. */
void host_pause(Host *host);
void host_resume(Host *host);

/* What it takes to undo a write. If it replaced rows, those follow, a column at a time. */
typedef struct {
    Tally tally;
    int64_t generation;
    uint64_t round_stamp;
} Replaced;

/* A write's planes of one kind. `which` is as in `Search`. */
typedef struct {
    Buffer planes, texts, digests, which, likes, ids, missing;
    size_t found;
    NewPlanes new_planes;
    bool is_used, is_looked_up, was_looked_up;
    /* However many attempts it takes, the forecast counts a plane once. */
    size_t new_count, uncounted;
} Shared;

/* How far a write has got. Each process has one for each store, and keeps its memory. */
typedef struct {
    Shared shared[MAX_KINDS];
    Piece piece;
    Buffer arrays, flat, record, summands;
    bool is_shared, has_landed, records_in_ram;
    size_t kind;
    int tier;
    /* A bit for each reason that Python has dealt with already. */
    uint32_t asked;
    int64_t amount;
} Progress;

/* `ring.py` explains them. */
typedef enum { TRY, BEGIN, GO_ON, PLACE_ON_DISK, PLACE_IN_RAM, RECORD_IN_RAM } Step;

/* The caller has checked the rows, and the sizes of the values. */
Reason commit(const Ring *ring, Progress *progress, const Write *write, Step step, Host *host);

/* The share of the write's rows that the planes which have found room stand for. */
double placed_share(const Progress *progress);
/* Free buffers, so that it keeps at most `most_bytes` in all. */
void trim(Progress *progress, size_t most_bytes);

/* Steps 1 and 2, in share.c. */
Reason share_planes(const Ring *ring, Progress *progress, const Write *write, Host *host);
Reason place_planes(const Pool *pool, Progress *progress);
/* The ids of a column's planes, row by row, once they are placed. */
void ids_of(const Ring *ring, const Progress *progress, size_t number, size_t rows, int64_t *ids);

static inline bool is_given(const Array *values) { return values->item_bytes; }

#endif
