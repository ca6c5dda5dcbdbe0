"""One replay buffer over two Ray actors, with a Pong collector for each.

    python examples/ray_shards.py /scratch/replay

On a cluster, the same script puts the two shards on different nodes. Run it again, and it goes on
with the rows that it has.
"""

import sys

import ray
from torchrl.collectors.distributed import RayCollector
from torchrl.envs import CatFrames, Compose, GymEnv, PermuteTransform, Resize, TransformedEnv

from rbstorage.distributed import ShardedReplayBuffer


def make_pong():
    transforms = Compose(
        PermuteTransform([-1, -3, -2], in_keys=["pixels"]),
        Resize(84, 84),
        CatFrames(4, dim=-3, in_keys=["pixels"]),
    )
    return TransformedEnv(GymEnv("ALE/Pong-v5"), transforms)


def main(scratch_dir, make_env=make_pong):
    with ShardedReplayBuffer(2, 100_000, scratch_dir, batch_size=128) as rb:
        rb.resume()
        collector = RayCollector(
            [make_env] * 2,
            replay_buffer=rb,
            frames_per_batch=200,
            total_frames=1000,
            remote_configs={"num_cpus": 0},  # Reserving no CPU lets it run on a laptop.
            sync=True,
            weight_sync_schemes={},  # A random policy has no weights to send.
        )
        for _ in collector:
            print(f"{len(rb)} rows; sampled {tuple(rb.sample()['pixels'].shape)}")
        collector.shutdown()
        print(f"{rb.stats().saving:.0f} times smaller than dense arrays")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    ray.init(include_dashboard=False)
    main(sys.argv[1])
