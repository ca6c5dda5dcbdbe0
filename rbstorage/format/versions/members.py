"""The members that the manifests of all versions have, to and from their records.

The fields of these structs are the names in the file.
"""

import json
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from rbstorage.format.ids import MAX_SLOTS
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.planes import Layout, PlaneKind
from rbstorage.format.schema import MAX_AXES, MAX_ROWS, Field
from rbstorage.format.shards.record import HEADER_BYTES, ShardRecord
from rbstorage.format.versions.validation import validate

_S = TypeVar("_S", bound=Struct)
Number = Annotated[int, Meta(ge=0, le=2**62)]
Rows = Annotated[int, Meta(ge=0, le=2 * MAX_ROWS)]
_Slots = Annotated[int, Meta(ge=1, le=MAX_SLOTS)]
_Shape = Annotated[
    tuple[Annotated[int, Meta(ge=0, le=MAX_ROWS)], ...], Meta(max_length=MAX_AXES + 1)
]


class _Kind(Struct):
    dtype: str
    shape: _Shape
    slots: _Slots
    chunk_planes: Annotated[int, Meta(ge=0, le=2**10)]
    chunk_zstd: bool


class _Field(Struct):
    key: tuple[str, ...]
    dtype: str
    shape: _Shape
    containers: tuple[str, ...]


class _Layout(Struct):
    view: _Shape
    order: _Shape
    plane_ndim: Number


class _Column(Struct, kw_only=True):
    number: Number
    field: _Field
    layout: _Layout | None = None
    kind: Number | None = None
    rows: Rows
    is_zarr: bool
    ram_offset: Number | None = None
    digest: str | None = None


class ShardMembers(Struct, kw_only=True):
    serial: Number
    kind: Number
    slots: _Slots
    table_offset: Annotated[int, Meta(ge=HEADER_BYTES, le=2**23)]
    planes: Number
    size: Annotated[int, Meta(ge=0, le=2**32)]
    sealed: bool
    is_zarr: bool
    ram_offset: Number | None = None


class _Head(Struct):
    format: Literal["rbstorage"]
    version: int
    identity: str
    backend: Literal["memmap", "zarr"]
    role: Literal["store", "temporary", "loading", "checkpoint"]
    boot_id: str
    shape: _Shape
    next_serial: Annotated[int, Meta(ge=1, le=2**38)]


class Members(_Head):
    """All but the shards."""

    kinds: list[_Kind]
    columns: list[_Column]


def convert(document: Any, struct: type[_S]) -> _S:
    try:
        return msgspec.convert(document, struct)
    except msgspec.ValidationError as error:
        raise ValueError(f"it has an impossible member: {error}") from None


def manifest_of(read: Members, shards: list[ShardRecord], **later: Any) -> Manifest:
    """`later` are the fields that later versions add."""
    kinds = (PlaneKind(k.dtype, k.shape, k.slots, k.chunk_planes, k.chunk_zstd) for k in read.kinds)
    manifest = Manifest(
        read.identity,
        read.backend,
        read.role,
        read.boot_id,
        read.shape,
        tuple(kinds),
        tuple(map(_load_column, read.columns)),
        tuple(shards),
        read.next_serial,
        read.version,
        **later,
    )
    validate(manifest)
    return manifest


def _load_column(read: _Column) -> Column:
    field, layout = read.field, read.layout
    return Column(
        read.number,
        Field(field.key, field.dtype, field.shape, field.containers),
        Layout(layout.view, layout.order, layout.plane_ndim) if layout else None,
        read.kind,
        read.rows,
        read.is_zarr,
        read.ram_offset,
        read.digest,
    )


def load_shard(read: ShardMembers, codec: str) -> ShardRecord:
    return ShardRecord(
        read.serial,
        read.kind,
        read.slots,
        codec,
        read.table_offset,
        read.planes,
        read.size,
        read.sealed,
        read.is_zarr,
        read.ram_offset,
    )


def dump_with(
    manifest: Manifest, dump_shard: Callable[[ShardRecord], Struct], later: Struct
) -> bytes:
    """`later` has the members that later versions add."""
    head = _Head(
        "rbstorage",
        manifest.version,
        manifest.identity,
        manifest.backend,  # type: ignore[arg-type]
        manifest.role,  # type: ignore[arg-type]
        manifest.boot_id,
        manifest.shape,
        manifest.next_serial,
    )
    return (
        f'{_encode(head)[:-1]},{_encode(later)[1:-1]},"kinds":{_list(manifest.kinds, _dump_kind)},'
        f'"columns":{_list(manifest.columns, _dump_column)},'
        f'"shards":{_list(manifest.shards, dump_shard)}}}'
    ).encode()


# msgspec's own encoder refuses lone surrogates, which a key may have.
_encode = json.JSONEncoder(default=msgspec.structs.asdict, separators=(",", ":")).encode


def _list(records: Iterable[Any], dump_record: Callable[[Any], Struct]) -> str:
    texts = []
    for record in records:
        # A record is frozen and goes through many manifests, so its text is kept on it.
        kept = vars(record)
        if "_text" not in kept:
            kept["_text"] = _encode(dump_record(record))
        texts.append(kept["_text"])
    return f"[{','.join(texts)}]"


def _dump_kind(kind: PlaneKind) -> _Kind:
    return _Kind(kind.dtype, kind.shape, kind.slots, kind.chunk_planes, kind.chunk_zstd)


def _dump_column(column: Column) -> _Column:
    field, layout = column.field, column.layout
    return _Column(
        number=column.number,
        field=_Field(field.key, field.dtype, field.shape, field.containers),
        layout=_Layout(layout.view, layout.order, layout.plane_ndim) if layout else None,
        kind=column.kind,
        rows=column.rows,
        is_zarr=column.is_zarr,
        ram_offset=column.ram_offset,
        digest=column.digest,
    )


def shard_members(record: ShardRecord) -> dict[str, Any]:
    return {
        "serial": record.serial,
        "kind": record.kind,
        "slots": record.slots,
        "table_offset": record.table_offset,
        "planes": record.planes,
        "size": record.size,
        "sealed": record.sealed,
        "is_zarr": record.is_zarr,
        "ram_offset": record.ram_offset,
    }
