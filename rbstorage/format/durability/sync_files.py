"""The two small files that help `resume` when the state and the manifest cannot be trusted.

Those two change with every write, so after a power cut they may be of different ages. The *schema
file* is a manifest without shards. It changes seldom, and only by a rename. The *digests file* has
the `stored_digest` of sealed shards. It is only a hint, and a wrong entry costs time.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xxhash

from rbstorage.format.manifest import Manifest
from rbstorage.format.paths import SCHEMA_FILE
from rbstorage.format.versions import dump_manifest, load_manifest
from rbstorage.system.directory import Directory

MAX_DIGESTS_BYTES = 2**24
_DIGEST_BYTES = 8
_ENTRY_WORDS = 3


def schema_of(manifest: Manifest) -> Manifest:
    """What stays the same while rows are written."""
    columns = (replace(each, digest=None) if each.digest else each for each in manifest.all_columns)
    return replace(manifest.with_columns(columns), shards=(), next_serial=1, fingerprint="")


def pack_schema(manifest: Manifest) -> bytes:
    text = dump_manifest(schema_of(manifest))
    return xxhash.xxh3_64_digest(text) + text


def unpack_schema(content: bytes) -> Manifest:
    """Every fault is a ValueError."""
    text = content[_DIGEST_BYTES:]
    if xxhash.xxh3_64_digest(text) != content[:_DIGEST_BYTES]:
        raise ValueError("its checksum does not match")
    return load_manifest(text)


def fingerprint_of(directory: Directory) -> str:
    """It differs in any copy of the store, even one that was copied back. "" for no schema file."""
    status = directory.status(SCHEMA_FILE)
    return f"{status.st_dev}:{status.st_ino}:{status.st_ctime_ns}" if status else ""


def pack_digests(digests: Mapping[tuple[int, int], int]) -> bytes:
    """`digests` are by a shard's serial and size."""
    return np.array([(*shard, digest) for shard, digest in digests.items()], "<u8").tobytes()


def unpack_digests(content: bytes) -> dict[tuple[int, int], int]:
    count = len(content) // (_ENTRY_WORDS * _DIGEST_BYTES)
    entries = np.frombuffer(content, "<u8", count * _ENTRY_WORDS).reshape(count, _ENTRY_WORDS)
    return {(serial, size): digest for serial, size, digest in entries.tolist()}
