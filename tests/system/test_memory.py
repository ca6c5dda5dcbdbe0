"""Fake trees follow the kernel's admin-guide/cgroup-v2.rst and cgroup-v1/memory.rst."""

import os
import shutil
from types import SimpleNamespace

import psutil
import pytest

from rbstorage.system.memory import Memory, probe_memory

GIB = 2**30
V1_UNLIMITED = 2**63 - 4096
V1_DIR, V2_DIR = "sys/fs/cgroup/memory", "sys/fs/cgroup"
V1_MOUNT = f"31 20 0:27 / /{V1_DIR} rw shared:9 - cgroup cgroup rw,memory"
V2_MOUNT = f"30 20 0:26 / /{V2_DIR} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
HOST = Memory(64 * GIB, 50 * GIB)


def write(directory, files):
    directory.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (directory / name).write_text(f"{value}\n")


def machine(root, cgroup, mounts):
    sizes = {"MemTotal": 64, "MemFree": 1, "MemAvailable": 50}
    meminfo = "\n".join(f"{key}:   {gib * 2**20} kB" for key, gib in sizes.items())
    write(root / "proc", {"meminfo": meminfo})
    write(root / "proc/self", {"cgroup": cgroup, "mountinfo": mounts})


def stat_text(stat_gib):
    return "\n".join(f"{key} {gib * GIB}" for key, gib in stat_gib.items())


def v2(directory, limit=None, high=None, used=0, **stat):
    """Amounts are in GiB, here and in `v1`."""
    limits = {"memory.max": limit, "memory.high": high}
    write(directory, {name: "max" if gib is None else gib * GIB for name, gib in limits.items()})
    write(directory, {"memory.current": used * GIB, "memory.stat": stat_text(stat)})


def v1(directory, limit=None, used=0, **stat):
    write(directory, {"memory.limit_in_bytes": V1_UNLIMITED if limit is None else limit * GIB})
    write(directory, {"memory.usage_in_bytes": used * GIB, "memory.stat": stat_text(stat)})


def test_without_cgroups_the_host_decides(tmp_path):
    machine(tmp_path, "", "")
    assert probe_memory(tmp_path) == HOST


@pytest.mark.parametrize(
    ("make", "directory", "cgroup", "mount"),
    [(v1, V1_DIR, "4:memory:/", V1_MOUNT), (v2, V2_DIR, "0::/", V2_MOUNT)],
    ids=["v1", "v2"],
)
@pytest.mark.parametrize(
    ("limit", "used", "expected"),
    [
        (None, 3, HOST),
        (128, 3, HOST),
        (8, 3, Memory(8 * GIB, 5 * GIB)),
        (8, 9, Memory(8 * GIB, 0)),
        (60, 3, Memory(60 * GIB, 50 * GIB)),
    ],
)
def test_a_container_gets_the_tighter_of_its_limit_and_the_host(
    tmp_path, make, directory, cgroup, mount, limit, used, expected
):
    machine(tmp_path, cgroup, mount)
    make(tmp_path / directory, limit=limit, used=used)
    assert probe_memory(tmp_path) == expected


def test_v2_clean_cache_is_available_but_not_shmem_or_unwritten_pages(tmp_path):
    machine(tmp_path, "0::/", V2_MOUNT)
    cache = dict(file=30, shmem=16, inactive_file=10, active_file=4, file_dirty=2, file_writeback=1)
    v2(tmp_path / V2_DIR, limit=32, used=32, anon=2, **cache)
    assert probe_memory(tmp_path).available_bytes == 11 * GIB


def test_v1_counts_the_clean_cache_of_descendants_too(tmp_path):
    machine(tmp_path, "4:memory:/", V1_MOUNT)
    own = dict(cache=2, inactive_file=1, active_file=1, dirty=0)
    total = dict(total_cache=30, total_shmem=16, total_inactive_file=10, total_active_file=4)
    v1(tmp_path / V1_DIR, limit=32, used=32, **own, **total, total_dirty=2, total_writeback=1)
    assert probe_memory(tmp_path).available_bytes == 11 * GIB


def test_memory_high_is_a_limit(tmp_path):
    machine(tmp_path, "0::/", V2_MOUNT)
    v2(tmp_path / V2_DIR, limit=16, high=12, used=2)
    assert probe_memory(tmp_path) == Memory(12 * GIB, 10 * GIB)


def test_slurm_limits_the_job_and_not_the_task(tmp_path):
    machine(tmp_path, "0::/slurmstepd.scope/job_7/step_0/user/task_0", V2_MOUNT)
    job = tmp_path / V2_DIR / "slurmstepd.scope/job_7"
    v2(job, limit=48, used=40)
    v2(job / "step_0", used=1)
    # A level where the memory controller is not enabled has none of its files.
    (job / "step_0/user/task_0").mkdir(parents=True)
    assert probe_memory(tmp_path) == Memory(48 * GIB, 8 * GIB)


def test_a_sibling_can_use_up_the_parents_room(tmp_path):
    machine(tmp_path, "0::/pod/app:1", V2_MOUNT)
    v2(tmp_path / V2_DIR / "pod", limit=16, used=15)
    v2(tmp_path / V2_DIR / "pod/app:1", limit=8, used=1)
    assert probe_memory(tmp_path) == Memory(8 * GIB, GIB)


def test_a_container_without_a_cgroup_namespace_mounts_a_subtree(tmp_path):
    machine(tmp_path, "4:memory:/docker/abc/job", V1_MOUNT.replace(" / ", " /docker/abc "))
    v1(tmp_path / V1_DIR, limit=8, used=2)
    v1(tmp_path / V1_DIR / "job", limit=4, used=1)
    assert probe_memory(tmp_path) == Memory(4 * GIB, 3 * GIB)


def test_v1_reveals_the_limit_of_an_ancestor_outside_the_container(tmp_path):
    machine(tmp_path, "4:memory:/", V1_MOUNT)
    v1(tmp_path / V1_DIR, used=1, hierarchical_memory_limit=4)
    assert probe_memory(tmp_path) == Memory(4 * GIB, 3 * GIB)


def test_a_hybrid_machine_is_limited_where_the_memory_controller_is(tmp_path):
    unified = V2_MOUNT.replace(V2_DIR, f"{V2_DIR}/unified")
    machine(tmp_path, "5:cpu:/other\n4:blkio,memory:/job\n0::/other", f"{unified}\n{V1_MOUNT}")
    (tmp_path / V2_DIR / "unified/other").mkdir(parents=True)
    v1(tmp_path / V1_DIR / "job", limit=8, used=2)
    v1(tmp_path / V1_DIR / "other", limit=1)
    assert probe_memory(tmp_path) == Memory(8 * GIB, 6 * GIB)


@pytest.mark.parametrize(("path", "mount_root"), [("/../ours", "/"), ("/ours", "/theirs")])
def test_the_limit_of_an_unrelated_cgroup_is_ignored(tmp_path, path, mount_root):
    machine(tmp_path, f"0::{path}", V2_MOUNT.replace(" / ", f" {mount_root} "))
    v2(tmp_path / V2_DIR, limit=1)
    assert probe_memory(tmp_path) == HOST


def test_each_probe_sees_the_present_numbers(tmp_path):
    machine(tmp_path, "0::/job", V2_MOUNT)
    job = tmp_path / V2_DIR / "job"
    v2(job)
    assert probe_memory(tmp_path) == HOST
    v2(job, limit=8, used=7)
    assert probe_memory(tmp_path) == Memory(8 * GIB, GIB)
    shutil.rmtree(job)
    assert probe_memory(tmp_path) == HOST


def test_cgroups_are_found_once_in_each_process(tmp_path, monkeypatch):
    v2(tmp_path / V2_DIR / "parent", limit=8)
    v2(tmp_path / V2_DIR / "child", limit=2)
    machine(tmp_path, "0::/parent", V2_MOUNT)
    assert probe_memory(tmp_path).limit_bytes == 8 * GIB
    machine(tmp_path, "0::/child", V2_MOUNT)
    assert probe_memory(tmp_path).limit_bytes == 8 * GIB
    child_pid = os.getpid() + 1
    monkeypatch.setattr(os, "getpid", lambda: child_pid)
    assert probe_memory(tmp_path).limit_bytes == 2 * GIB


def test_without_proc_psutil_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=9, available=4))
    assert probe_memory(tmp_path) == Memory(9, 4)


def test_the_real_machine_is_within_what_psutil_reports():
    memory = probe_memory()
    assert 0 < memory.available_bytes <= memory.limit_bytes <= psutil.virtual_memory().total
