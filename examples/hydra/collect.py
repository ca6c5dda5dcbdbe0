"""Fill a replay buffer that config.yaml describes. This script never imports rbstorage.

python examples/hydra/collect.py replay_buffer.storage.compression=zstd
"""

import hydra
from omegaconf import DictConfig
from torchrl import envs
from torchrl.collectors import Collector


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config: DictConfig) -> None:
    env = envs.TransformedEnv(
        envs.PendulumEnv(),
        envs.Compose(
            envs.UnsqueezeTransform(-1, in_keys=["th"], out_keys=["history"]),
            envs.CatFrames(4, dim=-1, in_keys=["history"]),
        ),
    )
    rb = hydra.utils.instantiate(config.replay_buffer)
    collector = Collector(env, frames_per_batch=100, total_frames=config.steps)
    with rb.storage as storage:
        for rows in collector:
            rb.extend(rows)
            rb.sample()  # train on this
        print(f"{len(rb):,} rows are in {storage.scratch_dir}")
    collector.shutdown()


if __name__ == "__main__":
    main()
