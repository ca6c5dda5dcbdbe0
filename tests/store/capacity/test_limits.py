"""Quotas, ulimits, memory limits and systems with no memfd."""

import contextlib
import functools
import resource

import pytest

from rbstorage import StorageFullError
from rbstorage.system import io, memory
from tests.injection import Quota, inject
from tests.runs import FRAME_BYTES, ON_DISK, Run, cases, needs_small_pages, states
from tests.volumes import MB, free_bytes, volume


@pytest.mark.parametrize("config", cases(["zstd", "zarr-raw"], thorough=ON_DISK))
@pytest.mark.parametrize("short", [False, True], ids=["EDQUOT", "short-write"])
def test_a_quota_that_statvfs_does_not_show(config, short, tmp_path, monkeypatch):
    quota = Quota(tmp_path, short=short)
    inject(monkeypatch, quota)
    with Run(200, tmp_path, **ON_DISK[config]) as run:
        run.write(150)
        quota.exceeded = True
        run.write(300)
        assert run.ram_bytes > 200 * FRAME_BYTES
        run.check()
        quota.exceeded = False
        run.write(50)
        assert run.ram_bytes == 0
        run.check()
        (warning,) = run.warnings
        assert "quota exceeded" in warning


def test_columns_over_a_quota_go_to_ram(tmp_path, monkeypatch):
    quota = Quota(tmp_path)
    inject(monkeypatch, quota)
    quota.exceeded = True
    with Run(200, tmp_path, states) as run:
        run.write(300)
        run.check()
        assert "(a write failed: Disk quota exceeded), so 210 kB go to RAM" in run.warnings[0]


@contextlib.contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("config", ["raw", "zarr-raw"])
@pytest.mark.parametrize("preallocate", [False, True])
def test_shards_stay_under_the_file_size_limit(config, preallocate, tmp_path):
    with Run(50_000, tmp_path, keeps=2000, preallocate=preallocate, **ON_DISK[config]) as run:
        with file_size_limit(2 * MB):
            run.write(1000, batch=250)
        run.check()
        assert (run.ram_bytes, run.warnings) == (0, [])


def test_a_column_over_the_file_size_limit_names_it(tmp_path):
    with Run(10_000, tmp_path, states) as run:
        with file_size_limit(2 * MB):
            message = run.write_until_refused(50)
        assert "ulimit -f allows files of 2.0 MB" in message
        run.write(50)
        run.check()


class Cgroup:
    """A fake v2 cgroup whose usage is `others` and whatever `counted()` returns."""

    def __init__(self, root, limit, monkeypatch):
        self.others, self.counted = 0, lambda: 0
        self._root, self._directory = root, root / "sys/fs/cgroup"
        self._directory.mkdir(parents=True)
        (root / "proc/self").mkdir(parents=True)
        (root / "proc/self/cgroup").write_text("0::/\n")
        (root / "proc/self/mountinfo").write_text("1 0 0:1 / /sys/fs/cgroup rw - cgroup2 none rw\n")
        (self._directory / "memory.max").write_text(f"{limit}\n")
        monkeypatch.setattr(
            memory, "probe_memory", functools.partial(self._probe, memory.probe_memory)
        )

    def _probe(self, probe):
        (self._directory / "memory.current").write_text(f"{self.others + self.counted()}\n")
        return probe(self._root)


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    return Cgroup(tmp_path / "machine", 8 * MB, monkeypatch)


@needs_small_pages
def test_the_default_ram_budget_is_half_the_cgroup(cgroup, tmp_path):
    with Run(2000, tmp_path / "rb", disk_budget="1MB", preflight="off") as run:
        cgroup.counted = run.storage._store._pool.tiers.arena_bytes
        assert "the default ram_budget is 4.0 MB" in run.write_until_refused(2000)
        assert 3 * MB < run.ram_bytes <= 4 * MB
        run.check()


def test_the_fallback_stops_early_when_the_trainer_grows(cgroup, tmp_path):
    with Run(2000, tmp_path / "rb", disk_budget="1MB", ram_budget="1GB", preflight="off") as run:
        cgroup.counted = run.storage._store._pool.tiers.arena_bytes
        cgroup.others = 4 * MB
        assert "of memory is available" in run.write_until_refused(2000)
        # A quarter of so small a limit is left as a margin.
        assert MB < run.ram_bytes <= 2 * MB
        cgroup.others = 0
        run.write(500)
        run.check()


def test_a_directory_in_ram_is_counted_once(cgroup):
    with volume("tmpfs", 64 * MB) as root, Run(2000, root / "rb", preflight="off") as run:
        cgroup.counted = lambda: 64 * MB - free_bytes(root) + arena_bytes()
        arena_bytes = run.storage._store._pool.tiers.arena_bytes
        assert "the volume is in RAM" in run.write_until_refused(2000)
        assert 5 * MB < cgroup.counted() <= 6 * MB
        run.check()


def test_without_memfd_there_is_no_fallback_and_the_error_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(io, "HAS_MEMFD", False)
    with Run(100, tmp_path / "fits") as run:
        run.write(300)
        run.check()
    with Run(1000, tmp_path / "late", disk_budget="1MB", preflight="off") as run:
        assert "the RAM fallback 0 B (this system has none)" in run.write_until_refused(1000)
        run.check()
    with (
        Run(10_000, tmp_path / "early", states, disk_budget="1MB") as run,
        pytest.raises(StorageFullError, match="This system has no RAM fallback"),
    ):
        run.write(1)
