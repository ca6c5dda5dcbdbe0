"""The Ray example on one machine, with every row checked. Runs only in the sandbox."""

import os
from functools import partial
from pathlib import Path

import pytest
import ray
import torch
from torchrl.collectors.distributed import RayCollector
from torchrl.data import SliceSampler

import rbstorage
from examples.ray_shards import main
from rbstorage.distributed import ShardedReplayBuffer
from tests.setups.cluster import stay_on_this_network
from tests.setups.world import PixelEnv, check_rows, env_makers

DIRECTORY = Path(os.environ["VOLUME"], "replay")


def two_workers_share_a_shard_that_is_placed_by_its_label():
    config = {"label_selector": {"disk": "in(nvme, ssd)", "spot": "!yes"}}
    config["runtime_env"] = {"env_vars": {"ROLE": "shard"}}
    sampler, folder = partial(SliceSampler, slice_len=4), DIRECTORY.with_name("shared")
    with ShardedReplayBuffer(1, 1000, folder, sampler=sampler, remote_config=config) as rb:
        assert ray.get(rb.shards[0]._rb.__ray_call__.remote(lambda _: os.getenv("ROLE"))) == "shard"
        options = {"remote_configs": {"num_cpus": 0}, "sync": True, "weight_sync_schemes": {}}
        collector = RayCollector(
            env_makers(2), replay_buffer=rb, frames_per_batch=6, total_frames=120, **options
        )
        for _ in collector:
            pass
        collector.shutdown()
        slices = rb.sample(2000).reshape(-1, 4)
        assert (slices["worker"].diff() == 0).all() and (slices["step"].diff() == 1).all()
        assert slices["worker"].unique().tolist() == [1, 2]
    assert len(rbstorage.open(folder / "shard-0")) >= 120


if __name__ == "__main__":
    stay_on_this_network()
    ray.init(
        num_cpus=1, include_dashboard=False, object_store_memory=100 * 2**20, labels={"disk": "ssd"}
    )
    main(DIRECTORY, partial(PixelEnv, 1))
    for number in range(2):
        rows = rbstorage.open(DIRECTORY / f"shard-{number}")[:].clone()
        check_rows(rows)
        assert torch.equal(rows["step"], torch.arange(500))
    with pytest.raises(RuntimeError, match=r"Shard 0 on .* could not start: .*Error.*shard-0"):
        ShardedReplayBuffer(1, 10, __file__)
    with pytest.raises(ValueError, match="for 0 shards"):
        ShardedReplayBuffer(1, 10, DIRECTORY, remote_config={"label_selector": {"disk": "hdd"}})
    two_workers_share_a_shard_that_is_placed_by_its_label()
    ray.shutdown()
    print("passed")
