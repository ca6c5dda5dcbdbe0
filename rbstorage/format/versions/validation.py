"""The rules between the members of a manifest, which hold in every version."""

import math

from rbstorage.format.manifest import MAX_KINDS, Column, Manifest
from rbstorage.format.planes import PlaneKind
from rbstorage.format.schema import (
    CARRIERS,
    JSON,
    MAX_NDIM,
    MAX_ROWS,
    MAX_VALUE_BYTES,
    Field,
    check_fields,
)
from rbstorage.format.shards.record import ShardRecord


def validate(manifest: Manifest) -> None:
    """Raise ValueError unless the parts of `manifest` agree with each other."""
    kinds, columns, shards = manifest.kinds, manifest.columns, manifest.shards
    for kind in kinds:
        _check_kind(kind)
    for number, column in enumerate(columns):
        _require(column.number == number, "number")
        _check_field(column.field)
        _check_column(column, kinds)
    for shard in shards:
        _require(0 < shard.serial < manifest.next_serial and shard.kind < len(kinds), "serial")
        check_shard(shard, kinds[shard.kind])
    _check_shape(manifest.shape)
    _require(0 < len(manifest.shape) <= MAX_NDIM and (manifest.max_rows or not columns), "shape")
    _require(0 < manifest.width <= MAX_ROWS and manifest.max_rows <= 2 * MAX_ROWS, "shape")
    _require(len(kinds) <= MAX_KINDS, "number of kinds")
    _require(_are_distinct([(kind.dtype, kind.shape) for kind in kinds]), "list of kinds")
    is_zarr = manifest.backend == "zarr"
    _require(all(column.is_zarr == is_zarr for column in columns), "backend")
    _require(all(bool(k.chunk_planes) == is_zarr for k in kinds if k.plane_bytes), "backend")
    _require(_are_distinct([shard.serial for shard in shards]), "serial")
    _require(_are_distinct([s.kind for s in shards if not s.sealed]), "number of open shards")
    _require(_are_distinct([column.field.key for column in columns]), "key")
    check_fields([column.field for column in columns])


def _require(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"it has an impossible {what}")


def _are_distinct(items: list) -> bool:
    return len(set(items)) == len(items)


def _check_shape(shape: tuple[int, ...]) -> None:
    _require(math.prod(side for side in shape if side) <= 2**32, "shape")


def _check_kind(kind: PlaneKind) -> None:
    _require(kind.dtype in (*CARRIERS, JSON), "dtype")
    _check_shape(kind.shape)
    _require(kind.dtype == JSON or 0 < kind.plane_bytes <= MAX_VALUE_BYTES, "plane size")
    if kind.chunk_planes:
        _require(kind.chunk_planes * kind.plane_bytes <= MAX_VALUE_BYTES, "chunk size")
        _require(kind.slots % kind.chunk_planes == 0 and kind.dtype != JSON, "chunk_planes")


def _check_field(field: Field) -> None:
    _require(field.dtype in (*CARRIERS, JSON), "dtype")
    _check_shape(field.shape)
    _require(len(field.containers) - len(field.key) in (0, 1), "containers")
    _require(not field.is_empty_container or field.shape == (0,), "empty container")
    _require(field.dtype != JSON or not field.shape, "shape")


def _check_column(column: Column, kinds: tuple[PlaneKind, ...]) -> None:
    field, layout = column.field, column.layout
    if column.kind is None:
        _require(layout is None and field.dtype != JSON, "kind")
        return
    _require(column.kind < len(kinds), "kind")
    kind = kinds[column.kind]
    if layout is None:
        _require(kind.dtype == field.dtype == JSON, "layout")
        return
    _require(sorted(layout.order) == list(range(len(layout.view))), "order")
    _require(1 <= layout.plane_ndim <= len(layout.view), "plane_ndim")
    _require((kind.dtype, kind.shape) == (field.dtype, layout.plane_shape), "layout")
    _require(field.row_bytes and math.prod(layout.view) == math.prod(field.shape), "view")


def check_shard(shard: ShardRecord, kind: PlaneKind) -> None:
    """Raise ValueError unless a manifest may list it."""
    raw_bytes = 0 if shard.compressed else shard.planes * kind.plane_bytes
    _require(shard.data_offset + raw_bytes <= shard.size, "size")
    _require(shard.planes <= shard.slots and shard.sealed == (shard.planes > 0), "planes")
    _require(not shard.compressed or kind.plane_bytes, "compressed")
    if shard.is_zarr:
        is_sound = kind.chunk_planes and shard.sealed and shard.codec == kind.chunk_codec
        _require(is_sound, "zarr shard")
    _require(not kind.chunk_planes or shard.slots <= kind.slots, "slots")
