"""Which files in a directory are ours. Nothing else is ever removed."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from rbstorage.format import paths
from rbstorage.format.paths import (
    GIVEN_UP_DIR,
    MOVING_DIR,
    PREVIOUS_DIR,
    PRIVATE_DIR,
    SCHEMA_FILE,
    STATE_FILE,
    ZARR_METADATA,
)
from rbstorage.system.directory import Directory

_LONGEST_METADATA_BYTES = 2**22


def _read_json(directory: Directory, name: str) -> Any:
    return json.loads(directory.read(name, 0, _LONGEST_METADATA_BYTES))


def _folders(directory: Directory) -> list[str]:
    names = filter(paths.FOLDER.fullmatch, directory.folders())
    return [name for name in names if name == PRIVATE_DIR or not _is_foreign(directory, name)]


def _is_foreign(directory: Directory, folder: str) -> bool:
    """Whether a folder that is named like one of our zarr arrays is another program's."""
    try:
        array = _read_json(directory, f"{folder}/{ZARR_METADATA}")
    except (OSError, ValueError):
        return False
    with contextlib.suppress(LookupError, TypeError):
        return bool(array["chunk_key_encoding"]["configuration"]["separator"] != ".")
    return True


def _names(directory: Directory, *patterns: re.Pattern[str]) -> Iterator[str]:
    for folder in _folders(directory):
        for name in directory.names_in(folder):
            if any(pattern.fullmatch(name) for pattern in patterns):
                yield name


def is_our_group(directory: Directory) -> bool:
    try:
        return "rbstorage" in _read_json(directory, ZARR_METADATA)["attributes"]
    except (OSError, ValueError, LookupError, TypeError):
        return False


def our_files(directory: Directory) -> list[str]:
    """All but the lock."""
    group = [ZARR_METADATA] if is_our_group(directory) else []
    return [*_names(directory, paths.SHARD_OR_COLUMN, paths.METADATA), *group]


def shard_files(directory: Directory) -> list[str]:
    return list(_names(directory, paths.SHARD))


def has_data(directory: Directory) -> bool:
    return any(_names(directory, paths.SHARD_OR_COLUMN))


def occupied_bytes(directory: Directory) -> int:
    """What `du` would count for our files and folders."""
    names = [*our_files(directory), *_folders(directory)]
    statuses = (directory.status(name, follow_links=False) for name in names)
    return sum(status.st_blocks * 512 for status in statuses if status)


def bytes_freed_by_removal(directory: Directory) -> int:
    """Files that a checkpoint shares do not count."""
    statuses = (directory.status(name, follow_links=False) for name in data_files(directory))
    return sum(status.st_blocks * 512 for status in statuses if status and status.st_nlink == 1)


def sync_store(directory: Directory) -> None:
    """A run may be changing the store meanwhile, and a file that it removes needs no sync."""
    directory.sync_all([*our_files(directory), *_folders(directory), ""])


def data_files(directory: Directory) -> list[str]:
    """Shards and columns."""
    return list(_names(directory, paths.SHARD_OR_COLUMN))


def remove_backend_metadata(directory: Directory) -> None:
    """A zarr reader would take missing shards for zeros, so a changing store has no metadata."""
    if is_our_group(directory):
        directory.remove(ZARR_METADATA)
    for folder in _folders(directory):
        directory.remove(f"{folder}/{ZARR_METADATA}")


def remove_store(directory: Directory) -> None:
    """All but the lock, and any store that was set aside."""
    give_up_previous(directory)
    remove_previous(directory)
    _remove_present_store(directory)


def _remove_present_store(directory: Directory) -> None:
    # What is left without these two files can never be mistaken for a whole store.
    if PRIVATE_DIR in _folders(directory):
        directory.remove(SCHEMA_FILE)
        directory.remove(STATE_FILE)
    for name in our_files(directory):
        directory.remove(name)
    for folder in _folders(directory):
        directory.remove_if_empty(folder)


def set_aside(directory: Directory) -> None:
    """Move the store into a folder, from which `put_back` restores it wherever this is cut off."""
    remove_previous(directory)
    directory.make_folder(MOVING_DIR)
    for name in our_files(directory):
        directory.move(name, f"{MOVING_DIR}/{name.replace('/', '+')}")
    for folder in _folders(directory):
        directory.remove_if_empty(folder)
    directory.move(MOVING_DIR, PREVIOUS_DIR)
    directory.sync_all([PREVIOUS_DIR, PRIVATE_DIR, ""])  # Before new files take the old names.


def has_previous(directory: Directory) -> bool:
    """Whether a store has been set aside, wholly or in part, and may still be put back."""
    return directory.exists(PREVIOUS_DIR) or directory.exists(MOVING_DIR)


def put_back(directory: Directory) -> None:
    """Restore the store that was set aside, if any, in place of what was written since."""
    if directory.exists(PREVIOUS_DIR):
        _remove_present_store(directory)
        directory.move(PREVIOUS_DIR, MOVING_DIR)
    if directory.exists(MOVING_DIR):
        for name in directory.names_in(MOVING_DIR):
            original = name.partition("/")[2].replace("+", "/")
            if "/" in original:
                directory.make_folder(original.partition("/")[0])
            directory.move(name, original)
        directory.remove_if_empty(MOVING_DIR)


def give_up_previous(directory: Directory) -> None:
    """One rename, after which the store that was set aside is never put back."""
    if directory.exists(PREVIOUS_DIR):
        directory.move(PREVIOUS_DIR, GIVEN_UP_DIR)
        with contextlib.suppress(OSError):  # The next sync covers it too.
            directory.sync("")


def take_back_previous(directory: Directory) -> bool:
    """Undo `give_up_previous`, before `remove_previous` has begun. False if there was none."""
    if is_there := directory.exists(GIVEN_UP_DIR):
        directory.move(GIVEN_UP_DIR, PREVIOUS_DIR)
    return is_there


def remove_previous(directory: Directory) -> None:
    for folder in filter(directory.exists, (GIVEN_UP_DIR, MOVING_DIR)):
        for name in directory.names_in(folder):
            directory.remove(name)
        directory.remove_if_empty(folder)
