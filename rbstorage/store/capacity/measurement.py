"""What the stored rows show, beyond the counts of `Growth`. Each function looks at only a few."""

from typing import Protocol

import numpy as np

from rbstorage import trial
from rbstorage.format.ids import ZERO_ID
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.schema import Key, is_next_of, next_key
from rbstorage.format.shards.codecs import WORTHWHILE_RATIO, trial_ratio
from rbstorage.format.shards.record import ENTRY, SIZE_MASK, ShardRecord
from rbstorage.format.state import Tally
from rbstorage.geometry import likely_depth, planes_per_frame, planes_per_row
from rbstorage.pool import Pool, RowDecoder
from rbstorage.space.forecast import Rate
from rbstorage.space.sharing import is_spoiled_stack, spoiled_stack_advice

_TRIAL_PLANES, _TRIAL_BYTES = 96, 2**23
_ROWS_SAMPLED = 32
_LAST_PLANES = 8
_FEWEST_TRIAL_ROWS = 256


class WrittenRows(Protocol):
    tally: Tally
    # By column number.
    arrays: list[np.ndarray]


def totals_of(pool: Pool) -> Rate:
    """The planes and bytes in all the shards."""
    total, kinds = Rate(), pool.catalog.manifest.kinds
    for record in map(pool.catalog.as_sealed, pool.catalog.manifest.shards):
        stored_bytes = record.size - record.data_offset
        raw_bytes = record.planes * kinds[record.kind].plane_bytes or stored_bytes
        entries = record.planes * ENTRY.itemsize
        total = total.plus(Rate(record.planes, raw_bytes + entries, stored_bytes + entries))
    return total


def _latest_planes(pool: Pool, kind: int) -> tuple[list[np.ndarray], int]:
    """Some of a kind's latest planes, and the bytes in which they are stored."""
    records = map(pool.catalog.as_sealed, pool.catalog.manifest.shards)
    own: list[ShardRecord] = [each for each in records if each.kind == kind and each.planes]
    plane_bytes = pool.catalog.manifest.kinds[kind].plane_bytes
    if not own or not plane_bytes:
        return [], 0
    count = max(min(_TRIAL_PLANES, _TRIAL_BYTES // plane_bytes), 1)
    latest = sorted(own, key=lambda record: record.serial)[-2:]
    record = latest[-1] if latest[-1].planes >= min(count, latest[0].planes) else latest[0]
    shard, slots = pool.reader.shards[record.serial], np.arange(record.planes)[-count:]
    sizes = shard.table["size"][slots] & SIZE_MASK
    return list(shard.planes(slots)), int(sizes.sum()) // shard.unit_planes


def last_stored_share(pool: Pool) -> float:
    """The share of their raw bytes that the very last planes take.

    It shows a change of the data within one write. The smallest of them counts, so that a key frame
    or one noisy camera does not look like such a change.
    """
    raw_bytes = stored_bytes = 0
    records = list(map(pool.catalog.as_sealed, pool.catalog.manifest.shards))
    for number, kind in enumerate(pool.catalog.manifest.kinds):
        own = [each for each in records if each.kind == number and each.planes]
        if not own or not kind.plane_bytes:
            continue
        sizes = []
        # The very latest may be a copy that compaction made.
        for record in sorted(own, key=lambda record: record.serial)[-2:]:
            shard = pool.reader.shards[record.serial]
            last = shard.table["size"][: record.planes][-_LAST_PLANES:] & SIZE_MASK
            if len(last) == _LAST_PLANES:
                sizes.append(int(last.min()) // shard.unit_planes)
        planes = sum(record.planes for record in own)
        raw_bytes += planes * kind.plane_bytes
        stored_bytes += planes * max(sizes, default=0)
    return stored_bytes / raw_bytes if raw_bytes else 0.0


def growth_in_final_form(pool: Pool) -> float:
    """How much larger the latest planes get when the zarr backend rewrites them as chunks."""
    before = after = 0.0
    for number, kind in enumerate(pool.catalog.manifest.kinds):
        if kind.chunk_zstd:
            planes, stored_bytes = _latest_planes(pool, number)
            chunk_bytes = trial_ratio(planes, kind, "zstd") * len(planes) * kind.plane_bytes
            before += stored_bytes + len(planes) * ENTRY.itemsize
            after += chunk_bytes + len(planes) * ENTRY.itemsize
    return after / before if before else 1.0


def compression_pays(pool: Pool) -> bool:
    return any(
        trial_ratio(_latest_planes(pool, number)[0], kind, "zstd") < WORTHWHILE_RATIO
        for number, kind in enumerate(pool.catalog.manifest.kinds)
    )


def _latest_rows(manifest: Manifest, tally: Tally, count: int) -> np.ndarray:
    """In the order that a round-robin writer wrote them."""
    end = (tally.last_step + 1) * manifest.width if tally.last_step >= 0 else tally.length
    return np.arange(end - min(count, tally.length), end) % max(tally.length, 1)


def _with_twins(manifest: Manifest) -> list[tuple[Column, Column | None]]:
    """Each image column that is not another's "next", with its own "next" if it has one."""
    images = {column.field.key: column for column in manifest.columns if column.layout}
    pairs = []
    for key, column in images.items():
        twin = images.get(next_key(key, images))
        if not is_next_of(key, images):
            pairs.append((column, twin if twin and twin.row_shape == column.row_shape else None))
    return pairs


def raw_bytes_between(manifest: Manifest, rows: WrittenRows) -> tuple[float, float] | None:
    """What a row would add if rows came in the best order, and if it shared with no other."""
    chosen = _latest_rows(manifest, rows.tally, _ROWS_SAMPLED)
    if not len(chosen) or not (pairs := _with_twins(manifest)):
        return None
    fewest = most = 0.0
    for column, twin in pairs:
        plane_bytes = manifest.kinds[column.kind or 0].plane_bytes + ENTRY.itemsize
        before, after = (
            rows.arrays[each.number][chosen].tolist() for each in (column, twin or column)
        )
        for old, new in zip(before, after, strict=True):
            own, later = {*old} - {ZERO_ID}, {*new} - {ZERO_ID}
            most += len(own | later) * plane_bytes
            fewest += (len(later - own) if twin else len(own) / likely_depth(column)) * plane_bytes
    return fewest / len(chosen), most / len(chosen)


def sharing_advice(pool: Pool, rows: WrittenRows, batch_rows: int) -> str | None:
    """A warning, if a transform has spoiled the sharing of some stacks."""
    manifest = pool.catalog.manifest
    # Each environment's previous step is among them.
    recent = _latest_rows(manifest, rows.tally, 2 * max(batch_rows, _ROWS_SAMPLED))
    for column, twin in _with_twins(manifest):
        columns = [column, twin] if twin else [column]
        ids = np.hstack([rows.arrays[each.number][recent] for each in columns])
        half = len(recent) // 2
        new_planes = len(np.setdiff1d(ids[half:], ids[:half])) / max(len(recent) - half, 1)
        if not half or column.layout is None or new_planes <= 1:
            continue
        count = min(max(_TRIAL_BYTES // column.field.row_bytes, 1), _ROWS_SAMPLED // 2, half)
        later = recent[-count:]
        earlier = later if twin else (later - manifest.width) % rows.tally.length
        before, after = (
            _planes(pool, rows, column, earlier),
            _planes(pool, rows, twin or column, later),
        )
        if is_spoiled_stack(before, after, new_planes, after_is_next=twin is not None):
            colours = planes_per_frame(column.layout)
            frames = planes_per_row(columns, column.kind or 0) / colours
            return spoiled_stack_advice([column.field.key], new_planes / colours, frames)
    return None


def _planes(pool: Pool, rows: WrittenRows, column: Column, chosen: np.ndarray) -> np.ndarray:
    (values,) = RowDecoder([column]).prepare([rows.arrays[column.number][chosen]], pool.reader)()
    arranged = column.layout.arrange(values, len(column.field.shape)) if column.layout else values
    return arranged.reshape(len(chosen), column.row_shape[0], -1)


def latest_dense_rows(
    manifest: Manifest, rows: WrittenRows, batch_rows: int
) -> dict[Key, np.ndarray]:
    """For a trial: two writes' worth, so that each environment has two steps among them."""
    dense = [column for column in manifest.columns if column.kind is None and column.row_bytes]
    most_rows = trial.MOST_BYTES // max(sum(column.row_bytes for column in dense), 1) + 1
    count = min(max(2 * batch_rows, _FEWEST_TRIAL_ROWS), most_rows)
    chosen = _latest_rows(manifest, rows.tally, count)
    return {column.field.key: rows.arrays[column.number][chosen] for column in dense}
