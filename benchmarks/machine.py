"""Disk and memory as the kernel counts them, and control of the page cache for our own files."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import os
import platform
import re
import tempfile
import threading
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

import psutil

from rbstorage.units import format_size

_BLOCK_BYTES = 512
_POLL_SECONDS = 0.005
_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


@contextlib.contextmanager
def scratch(parent: Path) -> Iterator[Path]:
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=parent) as directory:
        yield Path(directory).resolve()
    gc.collect()  # A removed file keeps its blocks for as long as some buffer maps it.


def du(*directories: Path) -> int:
    """Allocated bytes, as `du` counts them: directories too, and hard links once."""
    blocks = {}
    for directory in directories:
        for parent, _, names in os.walk(directory):
            for name in (".", *names):
                with contextlib.suppress(FileNotFoundError):
                    status = os.lstat(os.path.join(parent, name))
                    blocks[status.st_ino] = status.st_blocks
    return sum(blocks.values()) * _BLOCK_BYTES


def private_bytes() -> int:
    """This process's resident memory, less the page cache, which the kernel can take back."""
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"^Rss(?:Anon|Shmem):\s*(\d+)", status, re.MULTILINE)))


def settled_private_bytes() -> int:
    """`private_bytes`, once what was freed has gone back to the kernel."""
    gc.collect()
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)
    return private_bytes()


class Peak:
    """The largest reading: one every few milliseconds inside the block, and one at each `look`."""

    def __init__(self, read: Callable[[], int]) -> None:
        self.value = 0
        self._read = read
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll)

    def look(self) -> None:
        with self._lock:
            self.value = max(self.value, self._read())

    def _poll(self) -> None:
        while not self._stop.wait(_POLL_SECONDS):
            self.look()

    def __enter__(self) -> Peak:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._thread.join()


def _descriptors(directory: Path) -> Iterator[int]:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            yield file.fileno()


def flush(directory: Path) -> None:
    for descriptor in _descriptors(directory):
        os.fsync(descriptor)


def evict(directory: Path) -> None:
    """Drop the files of `directory` from the page cache."""
    # fadvise passes over pages that are dirty or mapped.
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_, path = line.split(maxsplit=5)
        if permissions.endswith("s") and path.startswith(f"{directory}/"):
            start, stop = (int(address, 16) for address in addresses.split("-"))
            if _libc.madvise(start, stop - start, mmap.MADV_DONTNEED):
                raise OSError(ctypes.get_errno(), f"Cannot unmap the pages of {path}.")
    for descriptor in _descriptors(directory):
        os.fsync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read_from_disk() -> int:
    return psutil.Process().io_counters().read_bytes


def describe(directory: Path) -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    mounts = psutil.disk_partitions(all=True)
    above = (mount for mount in mounts if directory.resolve().is_relative_to(mount.mountpoint))
    file_system = max(above, key=lambda mount: len(mount.mountpoint)).fstype
    return (
        f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()}), "
        f"{format_size(psutil.virtual_memory().total)} of RAM and {file_system}, with Python "
        f"{platform.python_version()}, torch {version('torch')} and torchrl {version('torchrl')}"
    )
