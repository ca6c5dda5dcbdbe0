"""The manifest of version 2: version 1's, with row checksums, and a codec for each shard."""

from typing import Any, Literal

from msgspec import Struct, structs

from rbstorage.format.history import History
from rbstorage.format.manifest import Manifest, checksums_column
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.versions import members


class _ShardV2(members.ShardMembers, kw_only=True):
    codec: Literal["none", "zstd", "delta"]


class _Checksums(Struct):
    rows: members.Rows
    ram_offset: members.Number | None = None
    digest: str | None = None


class _History(Struct, frozen=True):
    origin: str = ""
    started: members.Number = 0
    times_emptied: members.Number = 0
    restarts: tuple[members.Number, ...] = ()


class _Added(Struct):
    fingerprint: str = ""
    history: _History = _History()
    checksums: _Checksums | None = None


class _DocumentV2(members.Members):
    shards: list[_ShardV2]


def load(document: Any) -> Manifest:
    read, added = members.convert(document, _DocumentV2), members.convert(document, _Added)
    shards, each = (
        [members.load_shard(shard, shard.codec) for shard in read.shards],
        added.checksums,
    )
    checksums = checksums_column(each.rows, each.ram_offset, each.digest) if each else None
    history = History(*structs.astuple(added.history))
    return members.manifest_of(
        read, shards, checksums=checksums, fingerprint=added.fingerprint, history=history
    )


def dump(manifest: Manifest) -> bytes:
    each = manifest.checksums
    checksums = _Checksums(each.rows, each.ram_offset, each.digest) if each else None
    added = _Added(manifest.fingerprint, _History(**vars(manifest.history)), checksums)
    return members.dump_with(manifest, _dump_shard, added)


def _dump_shard(record: ShardRecord) -> _ShardV2:
    return _ShardV2(codec=record.codec, **members.shard_members(record))  # type: ignore[arg-type]
