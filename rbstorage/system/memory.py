"""The memory this process may use: the tightest of the host and of its cgroups."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from rbstorage.system.disk import read_mounts

_NO_LIMIT = 2**63
_INHERITED_LIMIT = "hierarchical_memory_limit"


@dataclass(frozen=True)
class Memory:
    """Swap is never counted. Clean page cache is available; tmpfs and memfd pages are not."""

    limit_bytes: int
    available_bytes: int


@dataclass(frozen=True)
class _Interface:
    """The names that one version of cgroups gives to its files and to the lines of memory.stat."""

    limit_files: tuple[str, ...]
    usage_file: str
    # The reclaim lists, since "file" and "cache" also count shmem, which cannot be dropped.
    cache_keys: tuple[str, ...]
    unwritten_keys: tuple[str, ...]


_V1 = _Interface(
    ("memory.limit_in_bytes",),
    "memory.usage_in_bytes",
    ("total_active_file", "total_inactive_file"),
    ("total_dirty", "total_writeback"),
)
# Passing memory.high kills nothing, but throttles the process to a crawl.
_V2 = _Interface(
    ("memory.max", "memory.high"),
    "memory.current",
    ("active_file", "inactive_file"),
    ("file_dirty", "file_writeback"),
)


@dataclass(frozen=True)
class _Cgroup:
    directory: str
    interface: _Interface
    hidden_limit: bool  # an ancestor outside the container is tighter; only v1 tells


def probe_memory(root: Path = Path("/")) -> Memory:
    """The limit and the room under it, now. `root` is where /proc and /sys are found."""
    host = _host_memory(root)
    levels = [host]
    for cgroup in _find_cgroups(root, os.getpid()):
        limit_bytes = _limit_bytes(cgroup)
        if limit_bytes < host.limit_bytes:
            levels.append(Memory(limit_bytes, max(limit_bytes - _held_bytes(cgroup), 0)))
    return Memory(
        min(level.limit_bytes for level in levels), min(level.available_bytes for level in levels)
    )


def _host_memory(root: Path) -> Memory:
    meminfo = _read(f"{root}/proc/meminfo")
    total_kib, available_kib = _field(meminfo, "MemTotal:"), _field(meminfo, "MemAvailable:")
    if total_kib is not None and available_kib is not None:
        return Memory(total_kib * 1024, available_kib * 1024)
    import psutil

    memory = psutil.virtual_memory()
    return Memory(memory.total, memory.available)


def _limit_bytes(cgroup: _Cgroup) -> int:
    limits = [_number(f"{cgroup.directory}/{name}") for name in cgroup.interface.limit_files]
    if cgroup.hidden_limit:
        limits.append(_field(_read(f"{cgroup.directory}/memory.stat"), _INHERITED_LIMIT))
    return min((limit for limit in limits if limit is not None), default=_NO_LIMIT)


def _held_bytes(cgroup: _Cgroup) -> int:
    """What the cgroup and its descendants use, less what the kernel can drop at once."""
    interface = cgroup.interface
    usage_bytes = _number(f"{cgroup.directory}/{interface.usage_file}") or 0
    stat = _read(f"{cgroup.directory}/memory.stat")
    cache_bytes = sum(_field(stat, key) or 0 for key in interface.cache_keys)
    unwritten_bytes = sum(_field(stat, key) or 0 for key in interface.unwritten_keys)
    return max(usage_bytes - max(cache_bytes - unwritten_bytes, 0), 0)


@functools.lru_cache(maxsize=8)
def _find_cgroups(root: Path, pid: int) -> tuple[_Cgroup, ...]:
    """Our memory cgroup and its visible ancestors. `pid` makes a forked child look again."""
    own = dict(_memberships(root))
    cgroups = []
    for mount in read_mounts(root / "proc/self/mountinfo"):
        if mount.kind == "cgroup2":
            interface = _V2
        elif mount.kind == "cgroup" and "memory" in mount.options:
            interface = _V1
        else:
            continue
        # A container mounts a subtree. ".." marks a cgroup outside this cgroup namespace.
        path = own.get(interface)
        if path is None or not path.is_relative_to(mount.root):
            continue
        inside = path.relative_to(mount.root)
        if ".." in inside.parts:
            continue
        for level in (inside, *inside.parents):
            directory = root / mount.point.relative_to("/") / level
            if (directory / interface.limit_files[0]).exists():
                hidden = interface is _V1 and not level.parts and _inherits_limit(directory)
                cgroups.append(_Cgroup(str(directory), interface, hidden))
    return tuple(cgroups)


def _memberships(root: Path) -> Iterator[tuple[_Interface, PurePosixPath]]:
    for line in _read(f"{root}/proc/self/cgroup").split("\n"):
        hierarchy, _, rest = line.partition(":")
        controllers, _, path = rest.partition(":")
        if hierarchy == "0":
            yield _V2, PurePosixPath(path)
        elif "memory" in controllers.split(","):
            yield _V1, PurePosixPath(path)


def _inherits_limit(directory: Path) -> bool:
    inherited = _field(_read(f"{directory}/memory.stat"), _INHERITED_LIMIT)
    own = _number(f"{directory}/memory.limit_in_bytes")
    return inherited is not None and own is not None and inherited < own


def _field(text: str, key: str) -> int | None:
    """The number on the line that starts with `key`."""
    _, _, rest = f"\n{text}".partition(f"\n{key} ")
    words = rest.split(maxsplit=1)
    return int(words[0]) if words and words[0].isdecimal() else None


def _number(path: str) -> int | None:
    text = _read(path).strip()
    return int(text) if text.isdecimal() else None


def _read(path: str) -> str:
    """The file's text, or none of it: a cgroup can vanish, and a sandbox can hide any file."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall())
    return ""
