"""A `TensorDict.memmap` directory, and a stock checkpoint, which adds a length and a cursor."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.stock import COMPACTED, Position, is_compacted, parsing, read_counts
from rbstorage.convert.memmap_layout import METADATA, env_places, swap_time
from rbstorage.convert.source import ConvertError, Source, Values
from rbstorage.convert.sources import memmap_files
from rbstorage.convert.sources.memmap_files import KeyFile
from rbstorage.format.paths import STOCK_METADATA
from rbstorage.format.schema import Key
from rbstorage.system import paths


class _Files(Source):
    def __init__(self, path: Path, shape: Shape, files: list[KeyFile]) -> None:
        super().__init__(path, shape, (each.field for each in files))
        self._files = {each.field.key: each for each in files}


class _Memmap(_Files):
    """The files hold one environment after another."""

    def read(self, steps: range, keys: Sequence[Key], env: int | None = None) -> Values:
        places = env_places(self.shape)[slice(None) if env is None else slice(env, env + 1)]
        rows = (places[:, None] * self.steps + np.arange(steps.start, steps.stop)).reshape(-1)
        if len(places) == 1:
            return {key: self._files[key].read(rows) for key in keys}
        by_step = np.arange(len(rows)).reshape(len(places), -1).T.reshape(-1)
        return {key: self._files[key].read(rows)[by_step] for key in keys}


class _Stock(_Files):
    """The files are a ring of time steps."""

    oldest_step = 0

    def read(self, steps: range, keys: Sequence[Key], env: int | None = None) -> Values:
        in_ring = (np.arange(steps.start, steps.stop) + self.oldest_step) % self.steps
        rows = self.rows_of(in_ring, env)
        return {key: self._files[key].read(rows) for key in keys}


def open_memmap(path: Path) -> Source:
    lead = memmap_files.batch_size(path)
    if not lead:
        raise ConvertError(
            f"{path} has the batch size [], so it has no rows. Set the tensordict's batch_size "
            "before saving it."
        )
    source = _Memmap(path, swap_time(lead), list(memmap_files.of_tensordict(path, lead)))
    # The files' last row is the last that a stock storage writes, whatever its ndim.
    keys = [key for key, field in source.fields.items() if field.row_bytes]
    last = source.read(range(source.steps - 1, source.steps), keys, source.width - 1)
    if keys and not any(any(values.tobytes()) for values in last.values()):
        source.notes.append(
            f"{path} ends in a row that is all zero. If it is a stock scratch_dir, its unwritten "
            "rows were copied too: convert what rb.dumps wrote instead."
        )
    return source


def open_stock(path: Path, folder: Path) -> Source:
    """`folder` is the storage's part of the checkpoint at `path`."""
    length, position = read_counts(folder)
    if not length:
        raise ConvertError(f"{path} holds no rows.")
    with parsing(folder / STOCK_METADATA) as metadata:
        entries = dict(metadata["metadata"]) if metadata["is_pytree"] else None
        shapes = [tuple(map(int, entry["shape"])) for entry in (entries or {}).values()]
    if entries is None:
        with parsing(folder / METADATA) as keys:
            needs_checkpointer = is_compacted(keys)
        if needs_checkpointer:
            raise ConvertError(f"{path} {COMPACTED}, and save its rows with rb[:].memmap(path).")
        ring = _ring_shape(folder, memmap_files.batch_size(folder), length, position)
        files = list(memmap_files.of_tensordict(folder, ring))
    else:
        ring = _ring_shape(folder, _common_axes(shapes), length, position)
        files = list(memmap_files.of_pytree(folder, entries, ring))
    source = _Stock(path, (length // math.prod(ring[1:]), *ring[1:]), files)
    if source.steps == ring[0]:
        source.oldest_step = position.cursor
        source.is_reordered = position.cursor % source.steps != 0
        if not paths.is_present(folder.parent / "writer"):
            source.notes.append(
                f"{path} is full and was saved without its writer, so its oldest row is not "
                "known. The rows keep the order that they have in the ring."
            )
    return source


def _common_axes(shapes: list[Shape]) -> Shape:
    differ = [len(set(sides)) > 1 for sides in zip(*shapes, strict=False)]
    return shapes[0][: [*differ, True].index(True)] if shapes else ()


def _ring_shape(folder: Path, batch: Shape, length: int, position: Position) -> Shape:
    """The checkpoint does not record `ndim`. But `length` counts rows, and the writer steps."""
    by_steps: dict[int, Shape] = {}
    for ndim in range(1, len(batch) + 1):
        width = math.prod(batch[1:ndim])
        if width and length % width == 0 and 0 < length // width <= batch[0]:
            by_steps.setdefault(length // width, batch[:ndim])
    if not by_steps:
        raise ConvertError(
            f"{folder / STOCK_METADATA} counts {length:,} rows, which arrays of the shape {batch} "
            "cannot hold."
        )
    if len(by_steps) == 1:
        return next(iter(by_steps.values()))
    written = min(position.write_count, batch[0])
    # After `empty()`, the write count may include rows that are gone.
    if written in by_steps and position.write_count % batch[0] == position.cursor:
        return by_steps[written]
    possible = by_steps.keys() & {position.cursor, batch[0]}
    if position.cursor and len(possible) == 1:
        return by_steps[possible.pop()]
    raise ConvertError(
        f"{folder} does not show which ndim its {length:,} rows of the shape {batch} were saved "
        "with. Load it into a SafeMemmapStorage, and convert a checkpoint of that."
    )
