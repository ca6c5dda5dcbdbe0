#include "marks.h"

void mark(const Marking *marking, const int64_t *ids, size_t count) {
    const Marking own = *marking; /* A copy, which the compiler knows that no mark overwrites. */
    IdRange range = {0};
    for (size_t at = 0; at < count && own.range_count; at++) {
        uint64_t id = (uint64_t)ids[at];
        /* Neighbouring ids are usually in one range. */
        if (id - range.first_id >= range.count) {
            const IdRange *low = own.ranges;
            for (size_t left = own.range_count; left > 1; left -= left / 2)
                low += low[left / 2].first_id <= id ? left / 2 : 0;
            range = *low;
        }
        uint64_t slot = id - range.first_id;
        if (slot < range.count && range.first_mark + slot < own.mark_count)
            own.marks[range.first_mark + slot] = 1;
    }
}
