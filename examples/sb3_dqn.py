"""DQN on Atari with Stable-Baselines3. Stop or kill it, and the same command carries on.

python examples/sb3_dqn.py runs/pong --steps 1000000
"""

import argparse
from pathlib import Path

import ale_py
import gymnasium as gym
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

import rbstorage.sb3

STEPS_BETWEEN_SAVES = 10_000


def main(argv: list[str] | None = None) -> DQN:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--env", default="PongNoFrameskip-v4")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--learning-starts", type=int, default=20_000)
    arguments = parser.parse_args(argv)

    gym.register_envs(ale_py)
    env = VecFrameStack(make_atari_env(arguments.env), n_stack=4)
    saved, draft = arguments.directory / "model.zip", arguments.directory / "draft.zip"
    if saved.exists():
        model = DQN.load(saved, env)
    else:
        model = DQN(
            "CnnPolicy",
            env,
            buffer_size=1_000_000,
            learning_starts=arguments.learning_starts,
            target_update_interval=1_000,
            replay_buffer_class=rbstorage.sb3.ReplayBuffer,
            replay_buffer_kwargs={"scratch_dir": arguments.directory / "buffer"},
        )
    rows = rbstorage.resume(model.replay_buffer)
    print(f"Starting at step {model.num_timesteps} with {rows} rows")

    while (left := arguments.steps - model.num_timesteps) > 0:
        model.learn(min(left, STEPS_BETWEEN_SAVES), reset_num_timesteps=False)
        model.save(draft)
        draft.replace(saved)  # A kill leaves one whole model or the other.
        stats = model.replay_buffer.stats()
        print(f"Step {model.num_timesteps}: {stats.rows} rows, {stats.saving:.0f} times smaller")
    model.replay_buffer.close()
    return model


if __name__ == "__main__":
    main()
