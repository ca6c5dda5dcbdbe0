"""The manifest of version 2: version 1's, with row checksums, and a codec for each shard."""

from typing import Any, Literal

from msgspec import Struct, structs

from rbstorage.format.history import History
from rbstorage.format.manifest import Manifest, checksums_column
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.versions import v1


class _ShardV2(v1.ShardMembers, kw_only=True):
    codec: Literal["none", "zstd", "delta"]


class _Checksums(Struct):
    rows: v1.Rows
    ram_offset: v1.Number | None = None
    digest: str | None = None


class _History(Struct, frozen=True):
    origin: str = ""
    started: v1.Number = 0
    times_emptied: v1.Number = 0
    restarts: tuple[v1.Number, ...] = ()


class _Added(Struct):
    fingerprint: str = ""
    history: _History = _History()
    checksums: _Checksums | None = None


class _DocumentV2(v1.Members):
    shards: list[_ShardV2]


def load(document: Any) -> Manifest:
    read, added = v1.convert(document, _DocumentV2), v1.convert(document, _Added)
    shards, each = [v1.load_shard(shard, shard.codec) for shard in read.shards], added.checksums
    checksums = checksums_column(each.rows, each.ram_offset, each.digest) if each else None
    history = History(*structs.astuple(added.history))
    return v1.manifest_of(
        read, shards, checksums=checksums, fingerprint=added.fingerprint, history=history
    )


def dump(manifest: Manifest) -> bytes:
    each = manifest.checksums
    checksums = _Checksums(each.rows, each.ram_offset, each.digest) if each else None
    added = _Added(manifest.fingerprint, _History(**vars(manifest.history)), checksums)
    return v1.dump_with(manifest, _dump_shard, added)


def _dump_shard(record: ShardRecord) -> _ShardV2:
    return _ShardV2(codec=record.codec, **v1.shard_members(record))  # type: ignore[arg-type]
