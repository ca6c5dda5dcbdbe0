"""Sending a batch from a `DataLoader`'s worker to the main process.

torch would copy each tensor into a new shared file. Filling new pages takes longer than decoding
the frames did, and handing a file over is slow even for a mask. So the small tensors go by value,
and a worker decodes frames straight into files in RAM, which it uses again and again.

A file travels in a socket, which then stays open for as long as any process has a tensor in that
file. The worker reuses the file only once that socket has closed, and its own tensors are gone.
"""

import os
import socket
import weakref
from collections.abc import Callable
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from rbstorage.adapter.tree import to_array, to_tensor
from rbstorage.adapter.tree.tensors import DTYPE_NAMES
from rbstorage.format.manifest import as_bytes
from rbstorage.format.schema import CARRIERS
from rbstorage.pool import Recycler
from rbstorage.system import io, mmap

_MOST_BYTES_BY_VALUE = 2**16
# Each key of frames takes about five. Past this many, the oldest is left to those that use it.
_MOST_FILES_KEPT = 48


class WorkersBatch(dict):
    """It arrives in the main process as a plain dict."""


class _SharedFile:
    def __init__(self, size: int) -> None:
        self._file = io.OpenFile(io.memory_file, "batch")
        io.reserve(self._file.fd, size)
        self.mapped = mmap.map_range(self._file.fd, 0, size, writable=True)
        self._loan: Callable[[], np.ndarray | None] = lambda: None
        self._sockets: list[io.OpenFile] = []

    def lend(self, size: int) -> np.ndarray:
        """Return its first bytes. Views of that array keep it alive, since its base is no array."""
        array = np.frombuffer(self.mapped.data, np.uint8, size)
        self._loan, self._sockets = weakref.ref(array), []
        return array

    def handle(self) -> Any:
        """Return that of a new socket, from which another process can take the file."""
        near, far = socket.socketpair()
        with near, far:
            socket.send_fds(near, [b"."], [self._file.fd])
            near.setblocking(False)
            self._sockets.append(io.OpenFile(near.detach))
            return DupFd(far.fileno())

    def is_free(self) -> bool:
        try:
            return self._loan() is None and not any(os.read(each.fd, 1) for each in self._sockets)
        except OSError:  # The socket is still open, or was closed with the file left in it.
            return False


class SharedFiles(Recycler):
    """The memory that a worker decodes frames into. Its queue's thread only calls `holding`."""

    def __init__(self) -> None:
        self._files: list[_SharedFile] = []

    def empty(self, size: int) -> np.ndarray:
        if size <= _MOST_BYTES_BY_VALUE:
            return np.empty(size, np.uint8)
        for file in self._files:
            if size <= len(file.mapped) <= 2 * size and file.is_free():
                break
        else:
            file = _SharedFile(size)
        others = [each for each in self._files if each is not file]
        self._files = [*others, file][-_MOST_FILES_KEPT:]
        return file.lend(size)

    def holding(self, tensor: torch.Tensor) -> _SharedFile | None:
        """Return the file that starts with this contiguous tensor, if there is one."""
        return next((f for f in self._files if f.mapped.ctypes.data == tensor.data_ptr()), None)


SHARED_FILES = SharedFiles()


class _SentTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int
    # Its bytes, or the handle of its file.
    content: Any


def _map_values(convert: Callable[[Any], Any], batch: dict[Any, Any]) -> dict[Any, Any]:
    return {
        name: _map_values(convert, value) if type(value) is dict else convert(value)
        for name, value in batch.items()
    }


def _pack(value: Any) -> Any:
    """A collate function may have added anything to the batch. torch sends that in its own way."""
    is_plain = (
        type(value) is torch.Tensor
        and value.is_cpu
        and value.dtype in DTYPE_NAMES
        and value.layout is torch.strided
        and not (value.is_nested or value.requires_grad or value.is_conj() or value.is_neg())
        and value.is_contiguous()
        and value.numel() > 0
    )
    if not is_plain:
        return value
    described = DTYPE_NAMES[value.dtype], tuple(value.shape), value.nbytes
    if value.nbytes <= _MOST_BYTES_BY_VALUE:
        return _SentTensor(*described, bytearray(as_bytes(to_array(value)).data))
    file = SHARED_FILES.holding(value)
    return value if file is None else _SentTensor(*described, file.handle())


def _map(handle: Any, size: int) -> np.ndarray:
    with socket.socket(fileno=handle.detach()) as far:
        if not (fds := socket.recv_fds(far, 1, 1)[1]):
            raise OSError("There are too many open files to take a batch. Raise ulimit -n.")
        with io.OpenFile(int, fds[0]) as fd:
            return mmap.map_private(fd, size, keeps_alive=io.OpenFile(far.detach))


def _unpack(value: Any) -> Any:
    if not isinstance(value, _SentTensor):
        return value
    data = (
        value.content if isinstance(value.content, bytearray) else _map(value.content, value.size)
    )
    return to_tensor(np.ndarray(value.shape, CARRIERS[value.dtype], data), value.dtype)


ForkingPickler.register(
    WorkersBatch, lambda batch: (_map_values, (_unpack, _map_values(_pack, batch)))
)
