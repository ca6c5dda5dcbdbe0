"""The manifest of version 1, which is only read."""

from typing import Any

from rbstorage.format.manifest import Manifest
from rbstorage.format.shards.record import NO_CODEC
from rbstorage.format.versions import members


class _ShardV1(members.ShardMembers, kw_only=True):
    compressed: bool


class _DocumentV1(members.Members):
    shards: list[_ShardV1]


def load(document: Any) -> Manifest:
    read = members.convert(document, _DocumentV1)
    codecs = ("zstd" if shard.compressed else NO_CODEC for shard in read.shards)
    return members.manifest_of(read, list(map(members.load_shard, read.shards, codecs)))
