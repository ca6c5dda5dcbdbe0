#include "checksums.h"

enum { WORD_BYTES = 8, STRIPE_WORDS = 512, MOST_ROWS_AT_A_TIME = 256 };
static const uint64_t GOLDEN = 0x9E3779B97F4A7C15;

static uint64_t keys[STRIPE_WORDS];
/* What so many words of zeros add up to. It is subtracted, so that they count for nothing. */
static uint64_t zero_sums[STRIPE_WORDS + 1];

static uint64_t mix(uint64_t word) {
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9;
    word = (word ^ word >> 27) * 0x94D049BB133111EB;
    return word ^ word >> 31;
}

void fill_checksum_keys(void) {
    for (size_t at = 0; at < STRIPE_WORDS; at++) {
        keys[at] = mix((at + 1) * GOLDEN);
        zero_sums[at + 1] = zero_sums[at] + keyed_term(0, keys[at]);
    }
}

/* The start of the plane's digest. An id that no shard holds stands for itself. */
static uint64_t word_for(const Shards *shards, const Shard **latest, int64_t id) {
    if (!*latest || !holds(*latest, id))
        *latest = shard_with(shards, id);
    uint64_t word = (uint64_t)id;
    if (*latest && (*latest)->table)
        memcpy(&word, (*latest)->table + (size_t)(id - (*latest)->first_id) * sizeof(Entry),
               sizeof word);
    return word;
}

static void add_digests(const Shards *shards, const Stripes *stripes, uint64_t *sums) {
    const Shard *latest = NULL;
    for (size_t row = 0; row < stripes->count; row++) {
        uint64_t sum = 0;
        for (size_t at = 0; at < stripes->size / WORD_BYTES; at++) {
            int64_t id;
            memcpy(&id, stripes->data + row * stripes->stride + at * WORD_BYTES, sizeof id);
            sum += keyed_term(word_for(shards, &latest, id), keys[at]);
        }
        sums[row] += (sum - stripes->zero_sum) * stripes->factor;
    }
}

static void add_column(const Loops *loops, const Summand *column, size_t first_row, size_t position,
                       size_t count, uint64_t *sums) {
    size_t size = column->row_bytes;
    uint8_t *first = column->data + (column->is_by_position ? position : first_row) * size;
    if (column->shards && column->source)
        memcpy(first, column->source + position * size, count * size);
    Stripes stripes = {.stride = column->row_bytes, .count = count, .keys = keys};
    for (size_t at = 0; at < column->row_bytes; at += sizeof keys) {
        stripes.data = first + at, stripes.size = at_most(column->row_bytes - at, sizeof keys);
        stripes.source = column->source ? column->source + position * column->row_bytes + at : NULL;
        stripes.zero_sum = zero_sums[divide_up(stripes.size, WORD_BYTES)];
        stripes.factor = mix(column->seed + at / sizeof keys) | 1;
        if (column->shards)
            add_digests(column->shards, &stripes, sums);
        else
            loops->add_stripes(&stripes, sums);
    }
}

void checksum_rows(const Loops *loops, const Checksumming *job) {
    uint64_t sums[MOST_ROWS_AT_A_TIME];
    const int64_t *rows = job->rows;
    for (size_t done = 0, run; done < job->count; done += run) {
        size_t first = (size_t)rows[done], most = at_most(job->count - done, MOST_ROWS_AT_A_TIME);
        for (run = 1; run < most && (size_t)rows[done + run] == first + run; run++)
            ;
        memset(sums, 0, run * sizeof *sums);
        for (size_t at = 0; at < job->column_count; at++)
            add_column(loops, &job->columns[at], first, done, run, sums);
        for (size_t at = 0; at < run; at++) {
            RowRecord *record = &job->records[(job->are_records_by_position ? done : first) + at];
            uint64_t number = job->first_number ? job->first_number + done + at : record->number;
            *record = (RowRecord){number, mix(sums[at] + number * GOLDEN)};
        }
    }
}
