"""What the live forecast counts, and for how long it keeps looking."""

import re
import resource

import psutil
import pytest

from rbstorage.system import memory
from rbstorage.system.memory import Memory
from tests.buffers import exit_code, fork
from tests.runs import FRAME_BYTES, ON_DISK, Run, cases, compressible, needs_small_pages, noise
from tests.volumes import MB


def number(pattern, message):
    return int(re.search(pattern, message)[1].replace(",", ""))


def noisier(start, stop):
    return (compressible if start < 1500 else noise)(start, stop)


@pytest.mark.parametrize("config", cases(["zstd"], thorough=ON_DISK))
@pytest.mark.parametrize("source", [noise, compressible, noisier])
@needs_small_pages
def test_ram_lasts_as_many_steps_as_the_warning_says(source, config, tmp_path):
    is_small = source is compressible and config != "raw"
    budgets = ("3MB", "1MB") if is_small else ("10MB", "4MB")
    options = dict(zip(["disk_budget", "ram_budget"], budgets, strict=True), **ON_DISK[config])
    with Run(10_000, tmp_path, source, preflight="off", **options) as run:
        while not run.warnings:
            run.write(50)
        warned_at, said = run.step, number(r"about ([\d,]+) more steps", run.warnings[0])
        run.write_until_refused(10_000)
        assert said == pytest.approx(run.step - warned_at, rel=0.25)


def test_rows_that_a_write_replaces_are_not_counted_beside_it(tmp_path):
    with Run(420, tmp_path, compression="none") as run:
        for _ in range(10):
            run.write(100, batch=100)
            need = run.storage._store._space.outlook.need()
            assert need.frame_bytes == pytest.approx(420 * FRAME_BYTES, rel=0.06)


def shuffled(start, stop):
    return noise(5 * start, 5 * stop)[::5]


@pytest.mark.parametrize(
    ("first", "later", "budget"), [(compressible, noise, "3MB"), (noise, shuffled, "9MB")]
)
@needs_small_pages
def test_a_ring_that_has_turned_in_silence_is_still_watched(first, later, budget, tmp_path):
    with Run(1000, tmp_path, first, disk_budget=budget, ram_budget=0) as run:
        run.write(3000)
        assert run.warnings == []
        run.source = later
        assert "There is no room" in run.write_until_refused(1000)
        (warning,) = run.warnings
        assert warning.startswith("1,000 steps need about")


def test_the_digest_index_must_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "probe_memory", lambda: Memory(8 * MB, MB))
    with Run(200_000, tmp_path, keeps=2000, preflight="warn") as run:
        run.write(1500, batch=250)
        (warning,) = run.warnings
        assert "of RAM for the frame index, but 1.0 MB of memory is available" in warning


def test_the_ring_must_fit_in_the_address_space(tmp_path):
    def start_and_limit(run):
        run.write(500, batch=100)
        size = psutil.Process().memory_info().vms - run.storage.stats().disk_bytes + 95 * MB
        resource.setrlimit(resource.RLIMIT_AS, (size, limits[1]))

    def script():
        with Run(100_000, tmp_path / "large", keeps=500) as run:
            start_and_limit(run)
            message = run.write_until_refused(1000, batch=100)
        assert "ulimit -v leaves" in message and "a higher ulimit -v" in message
        resource.setrlimit(resource.RLIMIT_AS, limits)
        size = number(r"max_size=([\d_]+)", message)
        with Run(size, tmp_path / "advised", keeps=500) as run:
            start_and_limit(run)
            run.write(3 * size, batch=100)

    limits = resource.getrlimit(resource.RLIMIT_AS)
    assert exit_code(fork(script)) == 0
