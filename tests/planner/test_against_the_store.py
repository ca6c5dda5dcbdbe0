"""Plans against what a real storage then does."""

import warnings

import pytest
import torch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.data import LazyMemmapStorage, TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage, StorageFullError, StorageWarning, plan
from rbstorage.demo.envs import make_env
from tests import oracle
from tests.planner import envs
from tests.volumes import du

BATCH = 100
SHAPE = (3, 32, 32)


def turn(directory, rows, max_size, laps=3, **options):
    """`du` with the ring just full, and its most after any write."""
    sizes = []
    with SafeMemmapStorage(max_size, scratch_dir=directory, **options) as storage:
        rb = TensorDictReplayBuffer(storage=storage)
        for start in range(0, laps * max_size, BATCH):
            rb.extend(rows(start, start + BATCH))
            sizes.append(du(directory))
    return sizes[max_size // BATCH - 1], max(sizes)


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
@pytest.mark.parametrize(("compression", "error"), [("none", 0.05), ("zstd", 0.25)])
def test_stored_and_peak_bytes(tmp_path, backend, compression, error):
    options = {"backend": backend, "compression": compression}
    other_steps = oracle.steps(10_000, 10_200, SHAPE)
    planned = plan(other_steps, 1000, tmp_path, frames_per_batch=BATCH, **options)
    full, peak = turn(tmp_path, lambda a, b: oracle.steps(a, b, SHAPE), 1000, **options)
    assert planned.stored_bytes == pytest.approx(full, rel=error)
    assert peak <= planned.peak_bytes


@pytest.mark.slow
def test_real_pong(tmp_path):
    env = make_env("ALE/Pong-v5")
    env.set_seed(0)
    planned = plan(env, 1000, rollout_steps=1000)
    collector = Collector(env, frames_per_batch=1000)
    rows = next(iter(collector))
    collector.shutdown()
    raw, compressed = (
        turn(tmp_path / name, lambda a, b: rows[a:b], 1000, laps=1, compression=name)[0]
        for name in ("none", "zstd")
    )
    assert planned.deduplicated_bytes == pytest.approx(raw, rel=0.05)
    assert planned.compressed_bytes == pytest.approx(compressed, rel=0.25)


@pytest.mark.parametrize(("batch_size", "ndim"), [((), 1), ((2,), 1), ((2,), 2)])
def test_an_env_is_planned_with_the_keys_that_a_collector_stores(tmp_path, batch_size, ndim):
    env = envs.make_env(batch_size)
    planned = plan(env, 64, ndim=ndim)
    stock = LazyMemmapStorage(64, scratch_dir=tmp_path, ndim=ndim)
    rows = next(iter(Collector(env, frames_per_batch=64)))
    TensorDictReplayBuffer(storage=stock).extend(rows.reshape(-1) if ndim == 1 else rows)
    stored = {
        key if isinstance(key, tuple) else (key,): leaf.numel() * leaf.element_size()
        for key, leaf in stock._storage.items(True, True)
    }
    assert {key.key: key.stock_bytes for key in planned.keys} == stored
    assert planned.stock_bytes == sum(stored.values())


def test_frames_that_recur_lower_stored_bytes_but_not_the_peak():
    def rows(choices):
        numbers = torch.randint(1, choices, (2000,), dtype=torch.int32)
        pixels = numbers[:, None, None].expand(-1, 16, 16)
        return TensorDict({"pixels": pixels}, [2000])

    fresh, recurring = (plan(rows(n), 64_000, compression="none") for n in (2**31 - 1, 20_000))
    assert fresh.stored_bytes > 64_000 * 1024
    # No ring can hold more than the 20,000 frames that exist, and an estimate must not be less.
    assert 20_000 * 1024 < recurring.stored_bytes < 0.9 * fresh.stored_bytes
    assert recurring.peak_bytes > 0.93 * fresh.peak_bytes


def fill(directory, max_size, steps, **options):
    with SafeMemmapStorage(
        max_size, scratch_dir=directory, auto_cleanup=True, **options
    ) as storage:
        rb = TensorDictReplayBuffer(storage=storage)
        for start in range(0, steps, BATCH):
            rb.extend(oracle.steps(start, start + BATCH, noise=True))
        return storage.stats()


def test_the_largest_size_turns_in_silence_and_a_far_larger_one_is_refused(tmp_path):
    options = {"disk_budget": "1.5MB", "ram_budget": 0}
    example = oracle.steps(0, 100, noise=True)
    size = plan(example, 10, tmp_path, frames_per_batch=BATCH, **options).max_steps
    with warnings.catch_warnings():
        warnings.simplefilter("error", StorageWarning)
        assert fill(tmp_path / "fits", size, 3 * size, **options).rows == size
    assert not plan(example, 4 * size, tmp_path, **options).fits
    with pytest.warns(StorageWarning, match="first write"), pytest.raises(StorageFullError):
        fill(tmp_path / "too large", 4 * size, 4 * size, **options)


def test_the_step_at_which_the_disk_runs_out(tmp_path):
    options = {"disk_budget": "2MB", "ram_budget": "20MB"}
    planned = plan(oracle.steps(0, 100, noise=True), 3000, tmp_path, **options)
    assert (planned.verdict, planned.ram_full_at_step) == ("ram", None)
    step = planned.disk_full_at_step
    with pytest.warns(StorageWarning, match="RAM"):
        before = fill(tmp_path / "before", 3000, int(0.8 * step) - BATCH, **options)
        after = fill(tmp_path / "after", 3000, int(1.1 * step), **options)
    assert (before.ram_shards > 0, after.ram_shards > 0) == (False, True)


@pytest.mark.parametrize(("compression", "compressed"), [("auto", True), ("none", False)])
def test_the_plan_compresses_when_the_storage_does(tmp_path, compression, compressed):
    planned = plan(oracle.steps(0, 200), 5000, tmp_path, compression=compression)
    with SafeMemmapStorage(5000, scratch_dir=tmp_path, compression=compression) as storage:
        rb = TensorDictReplayBuffer(storage=storage)
        for start in range(0, 600, BATCH):
            rb.extend(oracle.steps(start, start + BATCH))
        assert planned.compressed == storage.stats().compressed == compressed
