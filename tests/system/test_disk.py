"""Fake mount tables have the format that proc(5) gives for mountinfo."""

import errno
import os
import resource
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import platformdirs
import psutil
import pytest

from rbstorage.system import disk
from rbstorage.system.disk import (
    Disk,
    FileSystem,
    default_min_free,
    file_system,
    probe_disk,
    temporary_root,
    temporary_roots,
)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Adds a line to a fake mount table whose root is ext4."""
    table = tmp_path / "mountinfo"
    table.write_text("1 1 999:0 / / rw - ext4 /dev/sda1 rw\n")
    monkeypatch.setattr(disk, "_MOUNTINFO", table)

    def add(point, kind, source="none", device="999:1"):
        point.mkdir(parents=True, exist_ok=True)
        escaped = "".join(f"\\{ord(c):03o}" if c in " \t\n\\" else c for c in str(point))
        with table.open("ab") as file:
            line = f"2 1 {device} / {escaped} rw shared:4 master:2 - {kind} {source} rw\n"
            file.write(os.fsencode(line))
        return point

    return add


def fake_statvfs(monkeypatch, **changes):
    fields = dict(f_bsize=2**20, f_frsize=4096, f_blocks=1000, f_bfree=500, f_bavail=450)
    fields |= dict(f_files=100, f_ffree=30, f_favail=20) | changes
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(**fields))


def test_free_space_leaves_out_what_is_reserved_for_root(tmp_path, monkeypatch):
    fake_statvfs(monkeypatch)
    monkeypatch.setattr(resource, "getrlimit", lambda which: (resource.RLIM_INFINITY,) * 2)
    assert probe_disk(tmp_path) == Disk(1000 * 4096, 450 * 4096, 20, 4096, None)


@pytest.mark.parametrize(("inodes", "expected"), [(0, None), (100, 0)])
def test_no_inode_count_differs_from_no_inodes_left(tmp_path, monkeypatch, inodes, expected):
    fake_statvfs(monkeypatch, f_files=inodes, f_favail=0)
    assert probe_disk(tmp_path).free_inodes == expected


def test_a_volume_that_states_no_size_is_not_full(tmp_path, monkeypatch):
    fake_statvfs(monkeypatch, f_bavail=0)
    assert probe_disk(tmp_path).free_bytes == 0
    fake_statvfs(monkeypatch, f_blocks=0, f_bavail=0)
    assert probe_disk(tmp_path).free_bytes > 10**15


def test_the_soft_file_size_limit_is_reported(tmp_path):
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**9, hard))
    try:
        assert probe_disk(tmp_path).max_file_bytes == 10**9
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_a_missing_directory_is_probed_but_not_created(tmp_path):
    assert probe_disk(tmp_path / "a/b").total_bytes == shutil.disk_usage(tmp_path).total
    assert file_system(tmp_path / "a/b") == file_system(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_stale_mount_is_not_mistaken_for_the_volume_above(tmp_path, monkeypatch):
    real_stat = Path.stat

    def stat(path, **options):
        if path.name == "stale":
            raise OSError(errno.ESTALE, "Stale file handle")
        return real_stat(path, **options)

    monkeypatch.setattr(Path, "stat", stat)
    with pytest.raises(OSError, match="Stale"):
        probe_disk(tmp_path / "stale")


@pytest.mark.parametrize(
    ("kind", "source", "in_ram", "copy_on_write", "network"),
    [
        ("xfs", "/dev/sdb", False, False, False),
        ("tmpfs", "", True, False, False),
        ("ext4", "/dev/zram0", True, False, False),
        ("btrfs", "/dev/sdb", False, True, False),
        ("overlay", "overlay", False, True, False),
        ("nfs4", "server:/export", False, False, True),
        ("fuse.sshfs", "server:", False, False, True),
    ],
)
def test_file_systems_are_classified(tmp_path, mount, kind, source, in_ram, copy_on_write, network):
    point = mount(tmp_path / "volume", kind, source)
    assert file_system(point / "run") == FileSystem(kind, in_ram, copy_on_write, network)


@pytest.mark.parametrize("name", ["a b", "a - b", "a\tb", "a\nb", "a\\040b", "a\rb", "données"])
def test_any_mount_point_name_is_understood(tmp_path, mount, name):
    assert file_system(mount(tmp_path / name, "tmpfs")).in_ram


def test_a_longer_name_is_not_inside_the_mount(tmp_path, mount):
    mount(tmp_path / "data", "tmpfs")
    (tmp_path / "data2").mkdir()
    assert file_system(tmp_path / "data2").name == "ext4"


def test_a_link_leads_to_the_file_system_of_its_target(tmp_path, mount):
    (tmp_path / "link").symlink_to(mount(tmp_path / "shm", "tmpfs"))
    assert file_system(tmp_path / "link/run").in_ram


def test_the_last_mount_on_a_point_wins(tmp_path, mount):
    mount(tmp_path / "home", "autofs")
    assert file_system(mount(tmp_path / "home", "nfs")).name == "nfs"


def test_a_mount_covered_from_above_is_ignored(tmp_path, mount):
    number = tmp_path.stat().st_dev
    covered = mount(tmp_path / "a/b", "tmpfs")
    mount(tmp_path / "a", "xfs", device=f"{os.major(number)}:{os.minor(number)}")
    assert file_system(covered).name == "xfs"


@pytest.mark.parametrize(
    ("partitions", "expected"),
    [
        (
            [SimpleNamespace(device="/dev/disk3s1", mountpoint="/", fstype="apfs")],
            FileSystem("apfs", False, True, False),
        ),
        ([], FileSystem("unknown", False, False, False)),
    ],
)
def test_without_proc_psutil_lists_the_mounts(tmp_path, monkeypatch, partitions, expected):
    monkeypatch.setattr(disk, "_MOUNTINFO", tmp_path / "missing")
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    assert file_system(tmp_path) == expected


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs Linux")
def test_the_real_mount_table_is_understood():
    assert file_system(Path("/proc/self")).name == "proc"


@pytest.mark.parametrize(
    ("total", "expected"), [(64 * 10**6, 1_280_000), (10**11, 2 * 10**9), (10**13, 2 * 10**9)]
)
def test_min_free_scales_down_on_a_small_volume(total, expected):
    assert default_min_free(total) == expected


@pytest.mark.parametrize(
    ("tmp_kind", "cache_kind", "chosen"),
    [("xfs", "xfs", "tmp"), ("tmpfs", "xfs", "cache/rbstorage"), ("tmpfs", "tmpfs", "tmp")],
)
def test_temporary_stores_avoid_ram(tmp_path, mount, monkeypatch, tmp_kind, cache_kind, chosen):
    monkeypatch.setattr(tempfile, "tempdir", str(mount(tmp_path / "tmp", tmp_kind)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(mount(tmp_path / "cache", cache_kind)))
    assert temporary_root() == tmp_path / chosen
    assert temporary_roots() == [tmp_path / "tmp", tmp_path / "cache/rbstorage"]
    assert not (tmp_path / "cache/rbstorage").exists()


def test_a_read_only_cache_directory_is_not_chosen(tmp_path, mount, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(mount(tmp_path / "tmp", "tmpfs")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    assert temporary_root() == tmp_path / "tmp"


def test_a_relative_cache_directory_gives_way_to_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert all(root.is_absolute() for root in temporary_roots())
    if not platformdirs.user_cache_path().is_absolute():
        pytest.skip("this platformdirs takes a relative path as it is, so there is no cache")
    assert temporary_roots()[1].is_relative_to(tmp_path)
