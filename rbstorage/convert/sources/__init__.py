"""Telling a source's format from its files, and opening it."""

import contextlib
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from rbstorage.convert.memmap_layout import METADATA
from rbstorage.convert.source import ConvertError, Source, require, stamp_of
from rbstorage.convert.sources.hdf5 import is_hdf5
from rbstorage.convert.sources.memmap import open_memmap, open_stock
from rbstorage.convert.sources.minari import Minari, minari_folder
from rbstorage.convert.sources.robomimic import Robomimic
from rbstorage.convert.sources.store import StoreSource
from rbstorage.convert.zarr_layout import require_zarr
from rbstorage.format.paths import PRIVATE_DIR, STOCK_METADATA, ZARR_METADATA
from rbstorage.snapshot import Contents, contents_of, stores_below
from rbstorage.system import atomic_dir, paths

_ZARR_MARKS = (ZARR_METADATA, ".zgroup", ".zarray")


def open_sources(
    source_paths: Sequence[Path],
    length: int | None,
    size: tuple[int, int] | None,
    files: contextlib.ExitStack,
) -> list[Source]:
    """Return the sources, which can be read until `files` closes.

    `length` is for the one source whose files may not say which rows it has. `size` is the height
    and width that video is scaled to.
    """
    takers: list[Path] = []

    def take_length(path: Path) -> int | None:
        takers.append(path)
        if length is not None and len(takers) > 1:
            raise ConvertError(
                f"--rows may be meant for {takers[0]} or for {path}. Convert that source alone, "
                "and then merge."
            )
        return length

    opened = [
        _open_source(path, functools.partial(take_length, path), size, files)
        for path in source_paths
    ]
    if length is not None and not takers:
        raise ConvertError(
            "--rows gives the length of a stock scratch_dir, but every source records its own. "
            "Leave it out."
        )
    return opened


def _stamped(path: Path, open_it: Callable[[], Source]) -> Source:
    stamp = stamp_of(path)
    source = open_it()
    source.stamp = stamp
    return source


def _open_source(
    path: Path,
    take_length: Callable[[], int | None],
    size: tuple[int, int] | None,
    files: contextlib.ExitStack,
) -> Source:
    path = atomic_dir.whereabouts(path)
    if not paths.is_present(path):
        raise ConvertError(f"{path} does not exist.")
    if os.path.isdir(path):
        for folder in (path, path / "storage"):
            if os.path.isfile(folder / STOCK_METADATA):
                return _stamped(path, functools.partial(open_stock, path, folder, take_length))
            if os.path.isfile(file := folder / "checkpoint.h5"):
                raise ConvertError(
                    f"{file} was saved with H5StorageCheckpointer. Load it with rb.loads into a "
                    "buffer that has the same checkpointer, and save its rows with "
                    "rb[:].memmap(path, copy_existing=True)."
                )
        # A store of the zarr backend is a Zarr group too, and a key may have its folder's name.
        if any(not _is_other_format(root / PRIVATE_DIR) for root in stores_below(path)):
            return StoreSource(path)
        if os.path.isfile(path / "meta/info.json") and not _is_zarr(path):
            require("pyarrow", "lerobot", path)
            from rbstorage.convert.sources.lerobot import LeRobot

            return _stamped(path, lambda: LeRobot(path, size, files))
        if os.path.isfile(path / METADATA) and not _is_zarr(path):
            return _stamped(path, lambda: open_memmap(path, take_length()))
        if not _is_zarr(path) and (data := minari_folder(path)):
            return _stamped(path, lambda: Minari(path, data, files))
    if _is_zarr(path) or (os.path.isfile(path) and path.suffix == ".zip"):
        require_zarr()
        from rbstorage.convert.sources.zarr_group import open_zarr

        return _stamped(path, lambda: open_zarr(path, files))
    if os.path.isfile(path) and is_hdf5(path):
        return _stamped(path, lambda: Robomimic(path, files))
    if os.path.isdir(path) and contents_of(path) is not Contents.OTHER:
        return StoreSource(path)  # It has lost its rows, and the error says so.
    raise ConvertError(
        f"{path} is no checkpoint, scratch_dir, TensorDict.memmap directory or Zarr group, nor a "
        "robomimic file, a Minari folder with data/metadata.json or a LeRobot folder with "
        "meta/info.json."
    )


def _is_zarr(path: Path) -> bool:
    return any(os.path.isfile(path / name) for name in _ZARR_MARKS)


def _is_other_format(path: Path) -> bool:
    return _is_zarr(path) or os.path.isfile(path / METADATA)
