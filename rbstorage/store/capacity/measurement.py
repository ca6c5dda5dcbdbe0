"""What the stored planes show: how many a row adds, and how well they compress."""

from collections.abc import Mapping, Sequence

import numpy as np

from rbstorage.format.ids import ZERO_ID
from rbstorage.format.schema import Key
from rbstorage.format.shards.codecs import CODECS, WORTHWHILE_RATIO, trial_ratio
from rbstorage.format.shards.record import ENTRY, HEADER_BYTES, ShardRecord
from rbstorage.pool import Pool

_PLANES_TO_TRUST_SHARDS = 2048
_TRIAL_RUNS = 16
_TRIAL_RUN_PLANES = 12
_TRIAL_BYTES = 2**24
_ROWS_SAMPLED = 128


def planes_that_slide_in(ids: Mapping[Key, np.ndarray], rows: int) -> float | None:
    """The planes a row's "next" stacks add to its own, if each key is such a sliding stack."""
    own = [key for key in ids if key[:1] != ("next",)]
    if not rows or not own or any(("next", *key) not in ids for key in own):
        return None
    chosen = np.linspace(0, rows - 1, min(rows, _ROWS_SAMPLED)).astype(np.int64)
    before = np.hstack([ids[key][chosen] for key in own]).tolist()
    after = np.hstack([ids[key][chosen] for key in ids if key not in own]).tolist()
    pairs = [
        ({*old} - {ZERO_ID}, {*new} - {ZERO_ID}) for old, new in zip(before, after, strict=True)
    ]
    if sum(not old.isdisjoint(new) for old, new in pairs) <= len(pairs) / 2:
        return None
    return sum(len(new - old) for old, new in pairs) / len(pairs)


def _shards_of(pool: Pool, kind: int) -> list[ShardRecord]:
    records = map(pool.catalog.as_sealed, pool.catalog.manifest.shards)
    return [record for record in records if record.kind == kind and record.planes]


def _mean_stored_bytes(records: Sequence[ShardRecord]) -> float:
    data_bytes = sum(each.size - HEADER_BYTES - each.slots * ENTRY.itemsize for each in records)
    return data_bytes / max(sum(record.planes for record in records), 1)


def raw_plane_bytes(pool: Pool, kind: int) -> float:
    return pool.catalog.manifest.kinds[kind].plane_bytes or _mean_stored_bytes(
        _shards_of(pool, kind)
    )


def compression_pays(pool: Pool) -> bool:
    kinds = range(len(pool.catalog.manifest.kinds))
    return any(compression_ratio(pool, kind) < WORTHWHILE_RATIO for kind in kinds)


def compression_ratio(pool: Pool, number: int) -> float:
    """Compressed over raw bytes: as shards show it, or else by a trial on stored planes."""
    kind, records = pool.catalog.manifest.kinds[number], _shards_of(pool, number)
    if not kind.plane_bytes or not records:
        return 1.0
    final = [each for each in records if each.compressed and each.has_final_form(kind)]
    # A zstd shard is only typical once it has a good reference.
    is_typical = final and not CODECS[final[-1].codec].has_reference
    if is_typical or sum(record.planes for record in final) >= _PLANES_TO_TRUST_SHARDS:
        return _mean_stored_bytes(final) / kind.plane_bytes
    # Runs of neighbours, as a chunk holds them, from all over the store.
    edges = np.cumsum([0, *(record.planes for record in records)])
    run = min(_TRIAL_RUN_PLANES, max(_TRIAL_BYTES // 2 // kind.plane_bytes, 1))
    run = kind.unit_planes if kind.has_fixed_slots else run
    runs = min(max(_TRIAL_BYTES // (run * kind.plane_bytes), 2), _TRIAL_RUNS)
    starts = np.linspace(0, max(edges[-1] - run, 0), runs).astype(np.int64)
    chosen = np.unique(starts[:, None] + np.arange(run))
    planes: list[np.ndarray] = []
    for record, start, stop in zip(records, edges, edges[1:], strict=False):
        slots = chosen[(chosen >= start) & (chosen < stop)] - start
        if len(slots):
            planes.extend(pool.reader.shards[record.serial].planes(slots))
    return min(trial_ratio(planes, kind, "zstd"), 1.0)
