"""The torchrun example with every row checked. Runs in the sandbox, once for each rank."""

import os
import re
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from examples.torchrun_ranks import train
from rbstorage import SafeMemmapStorage, StorageWarning
from rbstorage.units import parse_size
from tests.setups.world import PixelEnv, check_rows, frames_per_step, transitions

VOLUME = Path(os.environ["VOLUME"])


def train_in_a_common_directory(rank):
    common = VOLUME / "replay"
    with SafeMemmapStorage(400, scratch_dir=common) as storage:
        for batch in train(PixelEnv(rank + 1), storage, steps=400):
            check_rows(batch)
            assert (batch["worker"] == rank + 1).all()
        assert len(storage) == 400
        assert frames_per_step(storage) <= 1.1
        assert Path(storage.scratch_dir) == common / f"rank-{rank}"
        dist.barrier()
        assert sorted(path.name for path in common.iterdir()) == ["rank-0", "rank-1"]

        # One rank's cleanup must not touch the other's rows.
        dist.barrier()
        if rank == 0:
            storage.cleanup()
        dist.barrier()
        if rank == 1:
            assert any(Path(storage.scratch_dir).iterdir())
            check_rows(storage.get(torch.arange(400)))
            storage.cleanup()
    dist.barrier()


def start_a_buffer(name, max_size, **options):
    """Write until preflight has spoken, and return what it said."""
    options |= {"compression": "none", "min_free": 0, "auto_cleanup": True, "preflight": "warn"}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with SafeMemmapStorage(max_size, scratch_dir=VOLUME / name, **options) as storage:
            for steps in torch.arange(2000).split(100):
                storage.set(steps, transitions(1, steps))
    return " ".join(str(each.message) for each in caught if each.category is StorageWarning)


def ram_on_offer(name):
    warning = start_a_buffer(name, 100_000)
    return parse_size(re.search(r"RAM fallback (.+?):", warning)[1], "fallback")


def plan_on_a_share_of_the_node(rank):
    most_of_the_volume = 30_000
    assert "would be full" in start_a_buffer("shared", most_of_the_volume, ram_budget=0)
    dist.barrier()
    if rank == 0:
        share = ram_on_offer("shared")
        with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE="1"):
            assert start_a_buffer("alone", most_of_the_volume, ram_budget=0) == ""
            # Roughly, since free memory changes between the two.
            assert share / ram_on_offer("alone") == pytest.approx(0.5, abs=0.2)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train_in_a_common_directory(dist.get_rank())
    plan_on_a_share_of_the_node(dist.get_rank())
    print(f"passed rank {dist.get_rank()}")
    dist.barrier()
    dist.destroy_process_group()
