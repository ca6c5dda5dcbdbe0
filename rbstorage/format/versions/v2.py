"""The manifest of version 2: version 1's, with row checksums, and a codec for each shard."""

from typing import Any, Literal

from msgspec import Struct

from rbstorage.format.manifest import Manifest, checksums_column
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.versions import v1


class _Shard(v1.ShardMembers, kw_only=True):
    codec: Literal["none", "zstd", "delta"]


class _Checksums(Struct):
    rows: v1.Rows
    ram_offset: v1.Number | None = None
    digest: str | None = None


class _Added(Struct):
    fingerprint: str = ""
    checksums: _Checksums | None = None


class _Document(v1.Members):
    shards: list[_Shard]


def load(document: Any) -> Manifest:
    read, added = v1.convert(document, _Document), v1.convert(document, _Added)
    shards, each = [v1.load_shard(shard, shard.codec) for shard in read.shards], added.checksums
    checksums = checksums_column(each.rows, each.ram_offset, each.digest) if each else None
    return v1.manifest_of(read, shards, checksums=checksums, fingerprint=added.fingerprint)


def dump(manifest: Manifest) -> bytes:
    each = manifest.checksums
    checksums = _Checksums(each.rows, each.ram_offset, each.digest) if each else None
    return v1.dump_with(manifest, _dump_shard, _Added(manifest.fingerprint, checksums))


def _dump_shard(record: ShardRecord) -> _Shard:
    return _Shard(codec=record.codec, **v1.shard_members(record))  # type: ignore[arg-type]
