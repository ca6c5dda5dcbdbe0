"""Budgets are hard limits, and a full ring turns for ever inside them."""

import gc
import os
import re
import resource
import sys
from pathlib import Path

import pytest
import torch

import rbstorage
from tests.runs import ON_DISK, Run, cases, compressible, episodes, needs_small_pages, noise, states
from tests.volumes import MB, du

ROWS, SIDE, BATCH = 1000, 84, 100


def atari_sized(start, stop):
    return episodes(start, stop, side=SIDE)


def live_frame_bytes(run):
    numbers = run.expected.storage[:]["pixels"][:, :, 0, :8].reshape(-1, 8)
    return len(numbers.contiguous().view(torch.int64).unique()) * SIDE * SIDE


@pytest.mark.slow
@pytest.mark.parametrize("config", cases(["zarr-zstd"], thorough=ON_DISK))
def test_ten_laps_in_a_budget_of_135_percent_of_the_live_frames(config, tmp_path):
    with Run(ROWS, tmp_path / "free", atari_sized) as run:
        run.write(ROWS, ROWS)
        budget = int(1.35 * live_frame_bytes(run))
    options = {"disk_budget": budget, "ram_budget": 0, **ON_DISK[config]}
    with Run(ROWS, tmp_path / "rb", atari_sized, **options) as run:
        peak = 0
        while run.step < 11 * ROWS:
            run.write(BATCH, BATCH)
            peak = max(peak, du(tmp_path / "rb"))
        assert peak <= budget
        run.check()
        assert run.ram_bytes == 0


def footprint(root):
    gc.collect()
    mappings = Path("/proc/self/maps").read_text()
    return len(os.listdir("/proc/self/fd")), mappings.count(str(root)), sys.getallocatedblocks()


@pytest.fixture
def few_descriptors():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    gc.collect()  # Earlier tests may have left storages open.
    in_use = len(os.listdir("/proc/self/fd"))
    resource.setrlimit(resource.RLIMIT_NOFILE, (in_use + 200, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.slow
@pytest.mark.parametrize("config", cases(["raw"], thorough=ON_DISK))
def test_twelve_laps_with_recurring_screens_stay_flat(config, tmp_path, few_descriptors):
    with Run(ROWS, tmp_path, atari_sized, **ON_DISK[config]) as run:
        run.write(ROWS, BATCH)
        footprints, peak = [], 0
        for lap in range(12):
            for _ in range(ROWS // BATCH):
                run.write(BATCH, BATCH)
                run.rb.sample()
                peak = max(peak, du(tmp_path) / live_frame_bytes(run))
            if lap in (2, 11):
                footprints.append(footprint(tmp_path))
        run.check()
    (descriptors, mappings, heap_blocks), late = footprints
    assert peak <= 1.35
    assert late[0] == descriptors
    assert late[1] <= mappings * 1.1
    assert late[2] <= heap_blocks + 500


@pytest.mark.parametrize("config", ON_DISK)
@needs_small_pages
def test_both_budgets_hold_until_the_write_is_refused(config, tmp_path):
    options = {"disk_budget": "1.5MB", "ram_budget": 1e6, "preflight": "off", **ON_DISK[config]}
    with Run(1000, tmp_path, **options) as run:
        with pytest.raises(rbstorage.StorageFullError) as refusal:
            while True:
                run.write(25)
                assert du(tmp_path) <= 1.5 * MB and run.ram_bytes <= MB
        assert "(disk_budget is 1.5 MB)" in str(refusal.value)
        assert "(ram_budget is 1.0 MB)" in str(refusal.value)
        assert MB < du(tmp_path) <= 1.5 * MB and 0.6 * MB < run.ram_bytes <= MB
        run.check()


@pytest.mark.parametrize("config", cases(["raw"], thorough=ON_DISK))
@needs_small_pages
def test_a_ring_that_straddles_disk_and_ram_warns_no_more_as_it_turns(config, tmp_path):
    with Run(400, tmp_path, disk_budget="1.4MB", ram_budget="2MB", **ON_DISK[config]) as run:
        for _ in range(30):
            run.write(50)
            assert du(tmp_path) <= 1.4 * MB and run.ram_bytes <= 2 * MB
        run.check()
        forecast, event = run.warnings
        assert "will move to RAM" in forecast and "enough for the full buffer" in event


@pytest.mark.parametrize("config", cases(["zstd"], thorough=ON_DISK))
@pytest.mark.parametrize("source", [noise, compressible])
@needs_small_pages
def test_the_max_size_that_a_refusal_suggests_does_turn(config, source, tmp_path):
    options = {"disk_budget": "1.5MB", "ram_budget": 0, **ON_DISK[config]}
    with Run(8000, tmp_path, source, keeps=2000, **options) as run:
        size = int(re.search(r"max_size=([\d_]+)", run.write_until_refused(2000))[1])
    with Run(size, tmp_path, source, **options) as run:
        run.write(2 * size + 100)
        run.check()


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
def test_only_the_columns_that_do_not_fit_go_to_ram(backend, tmp_path):
    with Run(2000, tmp_path, states, disk_budget="1.5MB", backend=backend) as run:
        run.write(5000, batch=500)
        run.check()
        assert MB < du(tmp_path) <= 1.5 * MB and MB < run.ram_bytes < 1.1 * MB
        (warning,) = run.warnings
        assert "(disk_budget is 1.5 MB), so 1.0 MB go to RAM" in warning
