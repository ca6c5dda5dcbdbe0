"""The manifest of version 2. It is version 1's, but a shard names its codec."""

from typing import Any, Literal

from rbstorage.format.manifest import Manifest
from rbstorage.format.shards.record import ShardRecord
from rbstorage.format.versions import v1


class _Shard(v1.ShardMembers, kw_only=True):
    codec: Literal["none", "zstd", "delta"]


class _Document(v1.Members):
    shards: list[_Shard]


def load(document: Any) -> Manifest:
    read = v1.convert(document, _Document)
    return v1.manifest_of(read, [v1.load_shard(shard, shard.codec) for shard in read.shards])


def dump(manifest: Manifest) -> bytes:
    return v1.dump_with(manifest, _dump_shard)


def _dump_shard(record: ShardRecord) -> _Shard:
    return _Shard(codec=record.codec, **v1.shard_members(record))  # type: ignore[arg-type]
