"""The room on a volume, and the kind of file system that holds it."""

import contextlib
import errno
import os
import re
import resource
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import platformdirs

_MOUNTINFO = Path("/proc/self/mountinfo")
_MOST_MIN_FREE_BYTES = 2 * 10**9
_UNSIZED_BYTES = 2**60

_IN_RAM = frozenset({"tmpfs", "ramfs", "devtmpfs", "hugetlbfs", "rootfs"})
_RAM_DEVICE = re.compile(r"/dev/z?ram\d+")
# An overlay hides what it writes to, which may be btrfs or ZFS.
_COPY_ON_WRITE = frozenset({"btrfs", "zfs", "bcachefs", "f2fs", "nilfs2", "apfs", "overlay"})
# Matched without the "fuse." of a file system in user space.
_NETWORK = frozenset(
    {"nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "afs", "webdav", "9p", "virtiofs"}
    | {"lustre", "gpfs", "beegfs", "ceph", "ceph-fuse", "glusterfs", "panfs", "wekafs"}
    | {"sshfs", "s3fs", "gcsfuse", "rclone", "juicefs"}
)


@dataclass(frozen=True)
class Disk:
    """A volume as an unprivileged user finds it. Project quotas show here; user quotas do not."""

    total_bytes: int
    free_bytes: int
    free_inodes: int | None  # None: the file system has no fixed number of them
    block_bytes: int
    max_file_bytes: int | None  # None: no RLIMIT_FSIZE


@dataclass(frozen=True)
class FileSystem:
    name: str
    in_ram: bool
    copy_on_write: bool  # overwriting allocated blocks may need new ones
    network: bool

    @property
    def rewrites_in_place(self) -> bool:
        """Whether allocated blocks can always be overwritten. On XFS, `cp` makes them shared."""
        return self.in_ram or self.name in ("ext2", "ext3", "ext4")

    @property
    def counts_links(self) -> bool:
        """Whether `st_nlink` can be believed."""
        return not self.network and not self.name.startswith("fuse")


@dataclass(frozen=True)
class Mount:
    """A line of mountinfo: directory `root` of a file system, seen at `point`."""

    device: str
    root: PurePosixPath
    point: PurePosixPath
    kind: str
    source: str
    options: tuple[str, ...]


def probe_disk(path: Path | int) -> Disk:
    """The volume that holds a path or a descriptor, or would hold the path once created."""
    stat = os.statvfs(path if isinstance(path, int) else _nearest_existing(path))
    block_bytes = stat.f_frsize or stat.f_bsize
    total_bytes, free_bytes = stat.f_blocks * block_bytes, max(stat.f_bavail, 0) * block_bytes
    if total_bytes == 0:
        # ramfs, tmpfs with size=0 and some FUSE mounts state no size: they are not full.
        total_bytes = free_bytes = _UNSIZED_BYTES
    free_inodes = stat.f_favail if stat.f_files > 0 else None
    return Disk(total_bytes, free_bytes, free_inodes, block_bytes, max_file_bytes())


def file_system(path: Path) -> FileSystem:
    """The file system that holds `path`; one that cannot be identified is a plain local disk."""
    real = Path(os.path.realpath(_nearest_existing(path)))
    number = real.stat().st_dev
    device = f"{os.major(number)}:{os.minor(number)}"
    mounts = read_mounts(_MOUNTINFO) or _mounts_without_proc()
    above = [mount for mount in reversed(mounts) if real.is_relative_to(mount.point)]
    if not above:
        return FileSystem("unknown", in_ram=False, copy_on_write=False, network=False)
    # The device tells a visible mount from a covered one. A btrfs subvolume matches none, and
    # then the deepest and latest mount wins.
    mount = max(above, key=lambda mount: (mount.device == device, len(mount.point.parts)))
    return FileSystem(
        mount.kind,
        in_ram=mount.kind in _IN_RAM or _RAM_DEVICE.fullmatch(mount.source) is not None,
        copy_on_write=mount.kind in _COPY_ON_WRITE,
        network=mount.kind.removeprefix("fuse.") in _NETWORK,
    )


def default_min_free(total_bytes: int) -> int:
    """Bytes left for others: 2% of the volume, and at most 2 GB."""
    return min(total_bytes // 50, _MOST_MIN_FREE_BYTES)


def temporary_root() -> Path:
    """Where a store with no `scratch_dir` goes: on a real disk if one is at hand."""
    temporary, *others = temporary_roots()
    if file_system(temporary).in_ram:
        for cache in others:
            if os.access(_nearest_existing(cache), os.W_OK) and not file_system(cache).in_ram:
                return cache
    return temporary


def temporary_roots() -> list[Path]:
    """Every directory that `temporary_root` may choose, whether or not it exists."""
    roots = [Path(tempfile.gettempdir())]
    cache = platformdirs.user_cache_path("rbstorage")
    # "~" stays as it is for a user who has no home.
    if cache.is_absolute() and cache not in roots:
        roots.append(cache)
    return roots


def read_mounts(mountinfo: Path) -> list[Mount]:
    """The mounts in a file of the format of /proc/self/mountinfo; none if it is unreadable."""
    try:
        text = os.fsdecode(mountinfo.read_bytes())
    except OSError:
        return []
    mounts = []
    for line in text.split("\n"):
        # A varying number of optional fields ends at the dash, and the source may be empty.
        before, _, after = line.partition(" - ")
        with contextlib.suppress(ValueError):
            _, _, device, root, point, *_ = map(_unescape, before.split(" "))
            kind, source, options, *_ = map(_unescape, after.split(" "))
            paths = PurePosixPath(root), PurePosixPath(point)
            mounts.append(Mount(device, *paths, kind, source, tuple(options.split(","))))
    return mounts


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _mounts_without_proc() -> list[Mount]:
    import psutil

    try:
        partitions = psutil.disk_partitions(all=True)
    except OSError:
        return []
    return [
        Mount("", PurePosixPath("/"), PurePosixPath(part.mountpoint), part.fstype, part.device, ())
        for part in partitions
    ]


def _nearest_existing(path: Path) -> Path:
    path = Path(path).absolute()
    while True:
        try:
            path.stat()
        except OSError as error:
            # An error such as ESTALE or EIO must not be answered with the volume above.
            absent = error.errno in (errno.ENOENT, errno.ENOTDIR, errno.EACCES)
            if not absent or path == path.parent:
                raise
            path = path.parent
        else:
            return path


def max_file_bytes() -> int | None:
    soft, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return None if soft == resource.RLIM_INFINITY else soft
