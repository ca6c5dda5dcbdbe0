"""Small real volumes to run out of, and another process that fills them."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

KINDS = ("tmpfs", "ext4", "xfs", "btrfs")
MB = 10**6

_MKFS_OPTIONS = {"ext4": ["-F", "-b", "4096", "-m", "0"], "xfs": ["-f"], "btrfs": ["-f"]}
# mkfs refuses anything smaller, so the surplus is taken by a file.
_SMALLEST_IMAGE_BYTES = {"ext4": 16 * 2**20, "xfs": 300 * 2**20, "btrfs": 128 * 2**20}


def _run_or_skip(kind, *command):
    if shutil.which(command[0]) is None:
        pytest.skip(f"no {kind} volume: {command[0]} is not installed")
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"no {kind} volume: {done.stderr.strip()}")


def make_image(kind, image, size, inodes=None):
    image.write_bytes(b"")
    os.truncate(image, max(size + size // 4, _SMALLEST_IMAGE_BYTES[kind]))
    options = [*_MKFS_OPTIONS[kind], *(["-N", inodes] if inodes else [])]
    _run_or_skip(kind, f"mkfs.{kind}", "-q", *options, image)
    return image


@contextlib.contextmanager
def mounted(image):
    """The root of the file system in `image`, which is removed afterwards."""
    root = Path(tempfile.mkdtemp(dir=image.parent))
    with open(image, "rb") as file:
        options = "loop,nouuid" if file.read(4) == b"XFSB" else "loop"
    _run_or_skip("loop", "mount", "-o", options, image, root)
    try:
        yield root
    finally:
        subprocess.run(["umount", "--lazy", str(root)], check=True)
        image.unlink()  # A lazy unmount may still write to it.


@contextlib.contextmanager
def volume(kind="tmpfs", size=64 * MB, *, inodes=None, read_only=False):
    """The root of a new file system with about `size` bytes free; skips where it cannot mount.

    `inodes` is for tmpfs and ext4.
    """
    with tempfile.TemporaryDirectory(prefix="volume-") as parent:
        root, image = Path(parent, "mount"), Path(parent, "image")
        root.mkdir()
        if kind == "tmpfs":
            options = f"size={size}" + (f",nr_inodes={inodes}" if inodes else "")
            _run_or_skip(kind, "mount", "-t", "tmpfs", "-o", options, "tmpfs", root)
        else:
            make_image(kind, image, size, inodes)
            _run_or_skip(kind, "mount", "-o", "loop", image, root)
        try:
            if kind != "tmpfs" and free_bytes(root) > size:
                with open(root / "surplus", "wb") as surplus:
                    os.posix_fallocate(surplus.fileno(), 0, free_bytes(root) - size)
                    os.fsync(surplus.fileno())
            if read_only:
                _run_or_skip(kind, "mount", "-o", "remount,ro", root)
            yield root
        finally:
            # Lazily, because a failed test may still map its files.
            subprocess.run(["umount", "--lazy", str(root)], check=True)


def free_bytes(root):
    return shutil.disk_usage(root).free


def fill(root, leave=0):
    """Have another process take all but `leave` bytes of a `volume`."""
    assert os.path.ismount(root) and root.parent.name.startswith("volume-")
    target = ["if=/dev/zero", f"of={root / 'filler'}", "oflag=append", "conv=notrunc,fsync"]
    if leave:
        blocks = max(free_bytes(root) - leave, 0) // 4096
        subprocess.run(["dd", *target, "bs=4096", f"count={blocks}"], capture_output=True)
        return
    for block in ("1M", "4096", "4096"):
        subprocess.run(["dd", *target, f"bs={block}"], capture_output=True)


def free(root):
    """Undo `fill`."""
    os.truncate(root / "filler", 0)
    os.unlink(root / "filler")
    subprocess.run(["sync", "--file-system", str(root)], check=True)


def du(path):
    """Allocated bytes under `path`, as the `du` program counts them."""
    done = subprocess.run(["du", "-s", "-B1", str(path)], capture_output=True, check=True)
    return int(done.stdout.split()[0])


@contextlib.contextmanager
def overlay(root):
    for name in ("upper", "work", "merged"):
        (root / name).mkdir()
    options = f"lowerdir={root}/lower,upperdir={root}/upper,workdir={root}/work,redirect_dir=off"
    command = ["mount", "-t", "overlay", "overlay", "-o", options, root / "merged"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"no overlayfs: {done.stderr.strip()}")
    try:
        yield root / "merged"
    finally:
        subprocess.run(["umount", "--lazy", root / "merged"], check=True)
