#include "digests.h"

#include <stdlib.h>

Status check_planes(const Loops *loops, const PlaneCheck *check, const Array *array,
                    const int64_t *ids, size_t *position) {
    uint8_t *flat = NULL;
    if (array->channels != 1 && !(flat = malloc(array->plane_bytes)))
        return NO_MEMORY;
    const Shard *shard = NULL;
    size_t at = 0;
    ids += *position;
    for (; at < array->planes; at++) {
        if ((!shard || !holds(shard, ids[at])) && !(shard = shard_with(check->shards, ids[at])))
            break;
        size_t slot = (size_t)(ids[at] - shard->first_id);
        size_t flag = (size_t)check->first_flags[shard - check->shards->each] + slot;
        if (flag >= check->flag_count)
            break;
        if (check->flags[flag] || !shard->table)
            continue;
        uint8_t *plane = plane_at(array, at);
        if (flat)
            read_plane(loops, array, plane, flat);
        Entry entry = entry_of(shard, slot);
        if (!check->has_digest(check->context, flat ? flat : plane, array->plane_bytes,
                               entry.digest))
            break;
        check->flags[flag] = 1;
    }
    free(flat);
    *position += at;
    return at < array->planes ? DAMAGED : OK;
}
