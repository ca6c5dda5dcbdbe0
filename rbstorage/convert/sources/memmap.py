"""A `TensorDict.memmap` directory, and a stock checkpoint, which adds a length and a cursor.

A stock scratch_dir has the same files as any such directory, at the size of the full buffer. Only
its values give it away: an unwritten last row is all zero, and the writer numbers the rows in
"index". A directory with either sign is refused until the user says how many rows it has.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rbstorage.adapter.indexing import Shape
from rbstorage.adapter.stock import COMPACTED, Position, is_compacted, parsing, read_counts
from rbstorage.convert.memmap_layout import METADATA, OUR_FIRST_NAMES, env_places, swap_time
from rbstorage.convert.source import ConvertError, Source, Values
from rbstorage.convert.sources import memmap_files
from rbstorage.convert.sources.memmap_files import KeyFile
from rbstorage.format.paths import STOCK_METADATA
from rbstorage.format.schema import INDEX_KEY, JSON, Key, show_keys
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


def open_memmap(path: Path, length: int | None) -> Source:
    """`length` is the user's word for how many rows are written."""
    lead = memmap_files.batch_size(path)
    if not lead:
        raise ConvertError(
            f"{path} has the batch size [], so it has no rows. Set the tensordict's batch_size "
            "before saving it."
        )
    files = list(memmap_files.of_tensordict(path, lead))
    source = _Memmap(path, swap_time(lead), files)
    with parsing(path / METADATA) as metadata:
        is_ours = list(metadata)[: len(OUR_FIRST_NAMES)] == OUR_FIRST_NAMES
    if is_ours and length not in (None, source.rows):
        raise ConvertError(f"--rows is {length:,}, but {path} has {source.rows:,} rows.")
    if is_ours:
        return source
    ends_in_zeros = _is_zero(files, source.rows - 1)
    filled = _rows_before_zeros(files, lead) if ends_in_zeros else source.rows
    is_numbered = _is_numbered(files, lead, filled)
    if length is None and (ends_in_zeros or is_numbered):
        sign = (
            f"only {filled:,} of its {source.rows:,} rows come before rows that are all zero"
            if ends_in_zeros
            else 'its "index" numbers the rows as a buffer does'
        )
        raise ConvertError(
            f"{path} may be a stock scratch_dir, since {sign}. Such a directory records neither "
            "its length nor its oldest row. Convert what rb.dumps wrote, or give len(rb) with "
            f"--rows. If every row was written, that is --rows {source.rows}."
        )
    if length is not None and is_numbered and length > filled:
        raise ConvertError(
            f'--rows is {length:,}, but the "index" of {path} shows that only {filled:,} rows were '
            "written. Give len(rb), not the max_size."
        )
    # A stock storage that is full would hardly end in zeros, so those are an ordinary tensordict's.
    if length is None or (length == source.rows and ends_in_zeros):
        return source
    return _first_rows(path, lead, length, filled)


def _is_zero(files: list[KeyFile], row: int) -> bool:
    """Whether the row at this place in the files is as it would be had it never been written."""
    tensors = [each for each in files if each.field.row_bytes]
    return bool(tensors) and not any(any(t.read(np.array([row])).tobytes()) for t in tensors)


def _rows_before_zeros(files: list[KeyFile], lead: Shape) -> int:
    """Where the zeros at the end begin. It bisects, since they may be terabytes long."""
    return bisect.bisect_left(range(math.prod(lead)), True, key=lambda row: _is_zero(files, row))


def _is_numbered(files: list[KeyFile], lead: Shape, filled: int) -> bool:
    """Whether the last time step of `filled` rows has its own number in "index"."""
    by_key, width = {each.field.key: each for each in files}, math.prod(lead[1:])
    index, step = by_key.get(INDEX_KEY), filled // width - 1
    # LeRobot's data sets number their own rows under the same name.
    if index is None or index.field.dtype != "int64" or ("episode_index",) in by_key or step < 1:
        return False
    return set(index.read(step * width + np.arange(width)).flat) == {step}


def _first_rows(path: Path, batch: Shape, length: int, filled: int) -> Source:
    """The first `length` rows of a stock scratch_dir, whose first axis is time."""
    rings = _rings_by_steps(batch, length)
    if not rings:
        raise ConvertError(f"--rows is {length:,}, but {path} has the batch size {list(batch)}.")
    # With several axes, the count may suit more than one ndim, and the written rows decide.
    steps = next(iter(rings)) if len(rings) == 1 else -(-filled // math.prod(batch[1:]))
    if steps not in rings:
        raise ConvertError(
            f"--rows is {length:,}, but {path} has values in {steps:,} time steps of the batch "
            f"size {list(batch)}. Give len(rb), which counts the rows of all environments."
        )
    ring = rings[steps]
    source = _Stock(path, (steps, *ring[1:]), list(memmap_files.of_tensordict(path, ring)))
    if steps == ring[0]:
        source.notes.append(_in_ring_order(path))
    if texts := [key for key, field in source.fields.items() if field.dtype == JSON]:
        source.notes.append(
            f"If {path} is a stock scratch_dir, it kept only the first value that was written to "
            f"{show_keys(texts)}, and every row has that one."
        )
    return source


def _in_ring_order(path: Path) -> str:
    return (
        f"The rows of {path} keep their order. If its buffer had overwritten rows, its newest row "
        "is followed by its oldest, and nothing marks the place."
    )


def open_stock(path: Path, folder: Path, take_length: Callable[[], int | None]) -> Source:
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
            raise ConvertError(
                f"{path} {COMPACTED}, and save its rows with "
                "rb[:].memmap(path, copy_existing=True)."
            )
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
            if take_length() != length:
                raise ConvertError(
                    f"{path} is full and was saved without its writer, so its oldest row is not "
                    "known. Convert what rb.dumps wrote. To take every row as it lies, give "
                    f"--rows {length}."
                )
            source.notes.append(_in_ring_order(path))
    return source


def _common_axes(shapes: list[Shape]) -> Shape:
    differ = [len(set(sides)) > 1 for sides in zip(*shapes, strict=False)]
    return shapes[0][: [*differ, True].index(True)] if shapes else ()


def _rings_by_steps(batch: Shape, length: int) -> dict[int, Shape]:
    """The ring's shape for each ndim that suits `length` rows, by the time steps they make."""
    by_steps: dict[int, Shape] = {}
    for ndim in range(1, len(batch) + 1):
        width = math.prod(batch[1:ndim])
        if width and length % width == 0 and 0 < length // width <= batch[0]:
            by_steps.setdefault(length // width, batch[:ndim])
    return by_steps


def _ring_shape(folder: Path, batch: Shape, length: int, position: Position) -> Shape:
    """The checkpoint does not record `ndim`. But `length` counts rows, and the writer steps."""
    by_steps = _rings_by_steps(batch, length)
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
