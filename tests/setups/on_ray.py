"""The Ray example on one machine, with every row checked. Runs only in the sandbox."""

import os
from functools import partial
from pathlib import Path

import pytest
import ray
import torch

import rbstorage
from examples.ray_shards import main
from rbstorage.distributed import ShardedReplayBuffer
from tests.setups.cluster import stay_on_this_network
from tests.setups.world import PixelEnv, check_rows

DIRECTORY = Path(os.environ["VOLUME"], "replay")

if __name__ == "__main__":
    stay_on_this_network()
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 * 2**20)
    main(DIRECTORY, partial(PixelEnv, 1))
    for number in range(2):
        rows = rbstorage.open(DIRECTORY / f"shard-{number}")[:].clone()
        check_rows(rows)
        assert torch.equal(rows["step"], torch.arange(500))
    with pytest.raises(RuntimeError, match=r"Shard 0 on .* could not start: .*Error.*shard-0"):
        ShardedReplayBuffer(1, 10, __file__)
    ray.shutdown()
    print("passed")
