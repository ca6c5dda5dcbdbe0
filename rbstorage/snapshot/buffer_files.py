"""Checksums for the files that torchrl writes beside the storage, in a buffer's checkpoint.

They are those of the sampler, the writer, the transforms and so on. The list also has the digests
of the storage's state files. If those differ, the storage was saved again without the list, which
then says nothing about the checkpoint.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec
import xxhash

from rbstorage.errors import CorruptStoreError, damage_error, fault_of
from rbstorage.format.paths import (
    BUFFER_DIGESTS_FILE,
    STATE_FILE,
    STOCK_METADATA,
    TORCHRL_ENTRIES,
    UNFINISHED_FILE,
)
from rbstorage.format.shards.shard import PIECE_BYTES
from rbstorage.snapshot.discover import stores_below
from rbstorage.snapshot.sources import Folder, damaged
from rbstorage.system.directory import Directory

_LONGEST_BYTES = 2**24
_STORAGE = "storage"


class _List(msgspec.Struct):
    states: dict[str, str]
    files: dict[str, str]


def _digest(folder: Folder, name: str) -> str:
    digest = xxhash.xxh3_128()
    for offset in range(0, folder.size(name) or 0, PIECE_BYTES):
        digest.update(folder.read(name, offset, PIECE_BYTES))
    return digest.hexdigest()


def _files_below(root: Path, name: str) -> Iterator[str]:
    if os.path.isfile(root / name):
        yield name
    elif os.path.isdir(root / name):
        for inner in sorted(os.listdir(root / name)):
            yield from _files_below(root, f"{name}/{inner}")


def _state_digests(root: Path) -> dict[str, str]:
    stores = stores_below(root / _STORAGE) if os.path.isdir(root / _STORAGE) else ()
    names = [str(store.relative_to(root) / STATE_FILE) for store in stores]
    names += _files_below(root, f"{_STORAGE}/{STOCK_METADATA}")
    return {name: _digest(Folder(Directory(root)), name) for name in names}


def begin_buffer_files(root: Path) -> None:
    """Before `rb.dumps` writes over a checkpoint: leave a sign, in case it is cut off."""
    if os.path.isfile(root / BUFFER_DIGESTS_FILE):
        with contextlib.suppress(OSError):  # The storage then fails too, and says why.
            Directory(root).create(UNFINISHED_FILE, [])


def record_buffer_files(root: Path) -> None:
    """Call it once `rb.dumps` has written `root`."""
    folder, entries = Folder(Directory(root)), sorted(TORCHRL_ENTRIES - {_STORAGE})
    digests = {name: _digest(folder, name) for top in entries for name in _files_below(root, top)}
    text = json.dumps({"states": _state_digests(root), "files": digests}, indent=2)
    folder.directory.create(BUFFER_DIGESTS_FILE, [(0, [text.encode()])])
    folder.directory.remove(UNFINISHED_FILE)


def damaged_buffer_files(root: Path) -> Iterator[tuple[str, CorruptStoreError]]:
    """The name and the error of each. There are none in a checkpoint that has no list."""
    folder = Folder(Directory(root))
    if folder.size(BUFFER_DIGESTS_FILE) is None:
        return
    try:
        document = json.loads(folder.read(BUFFER_DIGESTS_FILE, 0, _LONGEST_BYTES))
        listed = msgspec.convert(document, _List)
    except (ValueError, RecursionError):
        yield BUFFER_DIGESTS_FILE, damaged(folder, BUFFER_DIGESTS_FILE, "it cannot be parsed")
        return
    if listed.states == _state_digests(root):
        present = {name for top in TORCHRL_ENTRIES - {_STORAGE} for name in _files_below(root, top)}
        for name, digest in listed.files.items():
            if name not in present or _digest(folder, name) != digest:
                yield name, damaged(folder, name, "its checksum does not match")
    elif folder.size(UNFINISHED_FILE) is not None:
        reason = "rb.dumps was cut off after it had replaced the rows, but not the other files"
        yield BUFFER_DIGESTS_FILE, damaged(folder, BUFFER_DIGESTS_FILE, reason)


def check_buffer_files(root: Path) -> None:
    for _, error in damaged_buffer_files(root):
        raise damage_error(
            fault_of(error),
            "Nothing was changed. Use another checkpoint. To load the rows alone, call "
            f"rb.storage.loads({str(root / _STORAGE)!r}). If you replaced that file yourself, "
            f"delete {BUFFER_DIGESTS_FILE}.",
        )
