"""Thousands of environments a step, as GPU simulators give them."""

import ctypes
import gc
import sys

import psutil
import pytest
import torch
from torchrl.collectors import Collector
from torchrl.data import TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage
from tests.setups.world import PixelEnv, Policy, check_rows, frames_per_step, transitions

pytestmark = pytest.mark.slow


def workers(count):
    return torch.arange(1, count + 1)


@pytest.mark.parametrize(
    ("envs", "pixels", "ndim"), [(8192, True, 1), (4096, True, 2), (8192, False, 1)]
)
def test_a_batched_env_fills_the_ring(tmp_path, envs, pixels, ndim):
    steps, steps_per_batch = 12, ndim
    collector = Collector(
        PixelEnv(workers(envs), pixels),
        Policy(),
        frames_per_batch=envs * steps_per_batch,
        total_frames=envs * steps,
    )
    with SafeMemmapStorage(envs * steps, scratch_dir=tmp_path, ndim=ndim) as storage:
        buffer = TensorDictReplayBuffer(storage=storage, batch_size=1024)
        for batch in collector:
            buffer.extend(batch.reshape(-1) if ndim == 1 else batch)
            check_rows(buffer.sample(), pixels=pixels)
        collector.shutdown()

        assert len(buffer) == envs * steps
        assert frames_per_step(storage) <= (1.1 if pixels else 0)


def python_calls(function, *arguments):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return events.count("call") + events.count("c_call")


@pytest.mark.parametrize(("pixels", "codec"), [(True, "none"), (True, "delta"), (False, "none")])
def test_a_batch_costs_no_call_for_each_row(tmp_path, pixels, codec):
    envs = 4096
    with SafeMemmapStorage(envs * 100, scratch_dir=tmp_path, compression=codec) as storage:
        buffer = TensorDictReplayBuffer(storage=storage)
        buffer.extend(transitions(workers(envs), 0, pixels=pixels))
        buffer.sample(8)

        assert python_calls(buffer.extend, transitions(workers(envs), 1, pixels=pixels)) < envs
        assert python_calls(buffer.sample, envs) < envs


def footprint(directory):
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    process = psutil.Process()
    memory = process.memory_info()
    mappings = sum(str(directory) in mapping.path for mapping in process.memory_maps(False))
    return memory.rss - memory.shared, process.num_fds(), mappings


@pytest.mark.parametrize(("pixels", "laps"), [(True, 8), (False, 60)])
def test_nothing_creeps_as_the_ring_turns(tmp_path, pixels, laps):
    envs, steps = 4096, 4
    with SafeMemmapStorage(envs * steps, scratch_dir=tmp_path) as storage:
        buffer = TensorDictReplayBuffer(storage=storage, batch_size=1024)

        def turn(first_lap, last_lap):
            for step in range(first_lap * steps, last_lap * steps):
                buffer.extend(transitions(workers(envs), step, pixels=pixels))
                check_rows(buffer.sample(), pixels=pixels)
            return *footprint(tmp_path), storage.stats().disk_bytes

        heap, descriptors, mappings, disk = turn(0, 3)
        later_heap, later_descriptors, later_mappings, later_disk = turn(3, laps)

        # Keeping each step's new frames would add 80 MB, and its state-only rows 50 MB.
        assert later_heap < heap + 16e6
        assert later_descriptors <= descriptors + 2
        assert later_mappings <= 1.3 * mappings
        assert later_disk <= 1.3 * disk
