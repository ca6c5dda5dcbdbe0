"""Telling a source's format from its files, and opening it."""

from pathlib import Path

from rbstorage.convert.memmap_layout import METADATA
from rbstorage.convert.source import ConvertError, Source
from rbstorage.convert.sources.memmap import open_memmap, open_stock
from rbstorage.convert.sources.store import StoreSource
from rbstorage.convert.zarr_layout import require_zarr
from rbstorage.format.paths import PRIVATE_DIR, STOCK_METADATA, ZARR_METADATA
from rbstorage.snapshot import Contents, contents_of, stores_below
from rbstorage.system import atomic_dir, paths

_ZARR_MARKS = (ZARR_METADATA, ".zgroup", ".zarray")


def open_source(path: Path) -> Source:
    path = atomic_dir.whereabouts(path)
    if not paths.is_present(path):
        raise ConvertError(f"{path} does not exist.")
    if paths.is_directory(path):
        for folder in (path, path / "storage"):
            if paths.is_file(folder / STOCK_METADATA):
                return open_stock(path, folder)
            if paths.is_file(file := folder / "checkpoint.h5"):
                raise ConvertError(
                    f"{file} was saved with H5StorageCheckpointer. Load it with rb.loads into a "
                    "buffer that has the same checkpointer, and save its rows with "
                    "rb[:].memmap(path)."
                )
        # A store of the zarr backend is a Zarr group too, and a key may have its folder's name.
        if any(not _is_other_format(root / PRIVATE_DIR) for root in stores_below(path)):
            return StoreSource(path)
        if paths.is_file(path / METADATA):
            return open_memmap(path)
    if _is_zarr(path) or (paths.is_file(path) and path.suffix == ".zip"):
        require_zarr()
        from rbstorage.convert.sources.zarr_group import open_zarr

        return open_zarr(path)
    if paths.is_directory(path) and contents_of(path) is not Contents.OTHER:
        return StoreSource(path)  # It has lost its rows, and the error says so.
    raise ConvertError(
        f"{path} is no checkpoint, scratch_dir, TensorDict.memmap directory or Zarr group."
    )


def _is_zarr(path: Path) -> bool:
    return any(paths.is_file(path / name) for name in _ZARR_MARKS)


def _is_other_format(path: Path) -> bool:
    return _is_zarr(path) or paths.is_file(path / METADATA)
