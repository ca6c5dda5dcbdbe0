"""Sending a batch from a `DataLoader`'s worker to the main process.

torch would move each tensor into a new shared file. Filling new pages takes longer than decoding
the frames did, and handing a file over is slow even for a mask. So the small tensors go by value,
and the others in one file in RAM, which the worker uses again once the batch has been dropped.

With the file goes the writing end of a pipe, which stays open for as long as any process has a
tensor of the batch. The worker touches the file again only after it has seen that pipe close.
"""

import os
from collections import deque
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from rbstorage.adapter.tree import to_array, to_tensor
from rbstorage.adapter.tree.tensors import DTYPE_NAMES
from rbstorage.format.manifest import as_bytes
from rbstorage.format.schema import CARRIERS
from rbstorage.system import io, mmap
from rbstorage.units import round_up

_MOST_BYTES_BY_VALUE = 2**15
_MOST_FILES_KEPT = 8


class WorkersBatch(dict):
    """It arrives in the main process as a plain dict."""


class _SentTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    # Its bytes, or their place in the file.
    content: bytearray | slice


class _SharedFile:
    def __init__(self, size: int) -> None:
        self._file = io.OpenFile(io.memory_file, "batch")
        io.reserve(self._file.fd, size)
        self.mapped = mmap.map_range(self._file.fd, 0, size, writable=True)

    def lend(self) -> tuple[Any, Any]:
        """Return handles of the file and of a new pipe, for another process."""
        reader, writer = os.pipe()
        self._pipe = io.OpenFile(int, reader)
        os.set_blocking(reader, False)
        with io.OpenFile(int, writer):
            return DupFd(self._file.fd), DupFd(writer)

    def is_given_back(self) -> bool:
        try:
            return not os.read(self._pipe.fd, 1)
        except BlockingIOError:
            return False


# Oldest first. Only a worker has any.
_lent: deque[_SharedFile] = deque(maxlen=_MOST_FILES_KEPT)


def _free_file(size: int) -> _SharedFile:
    """Return one of at least `size` bytes, which is no longer in `_lent`."""
    for _ in range(len(_lent)):
        file = _lent.popleft()
        if not file.is_given_back():
            _lent.append(file)
        elif len(file.mapped) >= size:
            return file
    return _SharedFile(size)


def _map_values(convert: Callable[[Any], Any], batch: dict[Any, Any]) -> dict[Any, Any]:
    return {
        name: _map_values(convert, value) if type(value) is dict else convert(value)
        for name, value in batch.items()
    }


def _is_plain_tensor(value: Any) -> bool:
    """A collate function may have added anything to the batch. torch sends that in its own way."""
    return (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.dtype in DTYPE_NAMES
        and value.layout is torch.strided
        and not (value.is_nested or value.requires_grad)
        and value.is_contiguous()
        and value.numel() > 0
    )


def _send(batch: WorkersBatch) -> tuple[Any, ...]:
    large: list[tuple[slice, np.ndarray]] = []

    def pack(value: Any) -> Any:
        if not _is_plain_tensor(value):
            return value
        data, described = as_bytes(to_array(value)), (DTYPE_NAMES[value.dtype], tuple(value.shape))
        if len(data) <= _MOST_BYTES_BY_VALUE:
            return _SentTensor(*described, bytearray(data.data))
        start = round_up(large[-1][0].stop, mmap.PAGE_BYTES) if large else 0
        large.append((slice(start, start + len(data)), data))
        return _SentTensor(*described, large[-1][0])

    packed = _map_values(pack, batch)
    if not large:
        return _receive, (packed, 0)
    file = _free_file(size := large[-1][0].stop)
    for place, data in large:
        file.mapped[place] = data
    handles = file.lend()
    _lent.append(file)
    return _receive, (packed, size, *handles)


def _receive(packed: dict[Any, Any], size: int, file: Any = None, pipe: Any = None) -> Any:
    if size:
        with io.OpenFile(file.detach) as fd:
            mapped = mmap.map_private(fd, size, keeps_alive=io.OpenFile(pipe.detach))

    def unpack(value: Any) -> Any:
        if not isinstance(value, _SentTensor):
            return value
        data = mapped[value.content] if isinstance(value.content, slice) else value.content
        return to_tensor(np.ndarray(value.shape, CARRIERS[value.dtype], data), value.dtype)

    return _map_values(unpack, packed)


ForkingPickler.register(WorkersBatch, _send)
