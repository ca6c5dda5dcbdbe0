"""One conversion, from the paths to the finished target."""

import contextlib
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from rbstorage.boundaries import is_end_flag, shows_episodes
from rbstorage.convert.merge import Merged
from rbstorage.convert.source import ConvertError, Progress, Source
from rbstorage.convert.sources import open_sources
from rbstorage.convert.targets import Target, target_class
from rbstorage.errors import StorageFullError
from rbstorage.format.schema import Key, without_next
from rbstorage.system import atomic_dir, disk, io, paths
from rbstorage.units import format_size

Stages = Callable[[str], contextlib.AbstractContextManager[Progress]]
# Given the keys that there are, it returns those that the user means.
FindKeys = Callable[[Collection[Key]], Sequence[Key]]


class Converted(NamedTuple):
    path: Path
    # The time steps, and then the axes of the environments.
    shape: tuple[int, ...]
    notes: list[str]


def convert(
    sources: Sequence[paths.StrPath],
    target: paths.StrPath,
    target_format: str,
    progress: Stages,
    length: int | None = None,
    find_id_keys: FindKeys = lambda keys: (),
    find_keys: FindKeys = list,
    size: tuple[int, int] | None = None,
    announce: Callable[[str], None] = lambda line: None,
) -> Converted:
    """Write the rows of `sources` to `target`, which appears only once it is whole.

    Args:
        sources: the paths to read, in the order in which their rows are written.
        target: a path at which there is nothing yet.
        target_format: "rbstorage", "zarr" or "memmap".
        progress: given the title of a stage, it makes a context with that stage's `Progress`.
        length: how many rows are written, of the one source that is a stock scratch_dir.
        find_id_keys: given the keys of the rows, it returns those that hold trajectory ids
            under other names than the usual ones.
        find_keys: given the keys of a source, it returns those to convert. Ids and end flags are
            converted in any case.
        size: the height and width that video is scaled to.
        announce: it is told the expected size of an imported data set before it is written.

    Raises:
        ConvertError: if a source is foreign or inconsistent, or the target cannot be used.
        CorruptStoreError: if a file of a source is missing, truncated or altered.
        StorageFullError: if the target does not fit.
    """
    path, source_paths = paths.expanded(target), [paths.expanded(each) for each in sources]
    _check_target(path, source_paths)
    make_target = target_class(target_format)
    with contextlib.ExitStack() as files:
        opened = open_sources(source_paths, length, size, files)
        id_keys = find_id_keys(opened[0].fields)
        for each in opened:
            _choose(each, find_keys, id_keys)
        if size and not any(each.videos & each.fields.keys() for each in opened):
            raise ConvertError(
                "--resize scales video, but none of the keys is video. Leave it out."
            )
        for each in opened:
            with progress(f"Checking {each.path.name}") as report:
                each.check(report)
        source = Merged(opened, id_keys, is_export=target_format != "rbstorage")
        is_imported = any(each.is_data_set for each in opened)
        _write(source, make_target(source), path, progress, announce if is_imported else None)
    return Converted(path, source.shape, source.notes)


def _choose(source: Source, find_keys: FindKeys, id_keys: Sequence[Key]) -> None:
    """Keep the user's keys, which may have the source's own names, and what marks episodes."""
    named = find_keys([*source.fields, *source.faults, *source.renamed])
    chosen = {*named, *(source.renamed[key] for key in named if key in source.renamed)}
    named_ids = set(map(without_next, id_keys))
    for key, field in source.fields.items():
        # The flags of an imported data set are all under "next".
        is_flag = is_end_flag(field) and (key[0] == "next" or not source.is_data_set)
        if is_flag or shows_episodes(field) or without_next(key) in named_ids:
            chosen.add(key)
    source.choose(chosen)


def _write(
    source: Source,
    writer: Target,
    path: Path,
    progress: Stages,
    announce: Callable[[str], None] | None,
) -> None:
    needed, free = writer.least_bytes(), disk.probe_disk(path).free_bytes
    if needed > free:
        raise StorageFullError(
            f"{path} needs at least {format_size(needed, beside=free)}, but its disk has "
            f"{format_size(free, beside=needed)} free. Free some space, or write to another disk."
        )
    try:
        with atomic_dir.creating(path) as staging:
            if announce:
                announce(
                    f"{path} will take about {format_size(writer.expected_bytes(staging))}, to "
                    f"judge by a sample. Its disk has {format_size(free)} free."
                )
            with progress("Converting") as report:
                writer.write(staging, report)
            source.check_unchanged()
    except OSError as error:
        if isinstance(error, FileExistsError) and error.filename == str(path):
            raise _taken(path) from None
        if isinstance(error, StorageFullError) or io.is_disk_full(error):
            raise StorageFullError(
                f"{path} does not fit on its disk, which had {format_size(free)} free. Nothing "
                "is left of it. Free some space, or write to another disk."
            ) from None
        raise


def _taken(path: Path) -> ConvertError:
    return ConvertError(f"{path} already exists. Remove it, or choose another target.")


def _check_target(path: Path, sources: list[Path]) -> None:
    if os.path.exists(path) or os.path.islink(path):
        raise _taken(path)
    for source in sources:
        if paths.resolved(path).is_relative_to(paths.resolved(source)):
            raise ConvertError(f"{path} is inside the source {source}. Choose a target outside it.")
