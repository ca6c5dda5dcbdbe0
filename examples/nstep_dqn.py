"""DQN with n-step returns on Atari, in one file, in the style of CleanRL.

python examples/nstep_dqn.py --steps 1000000

Each row has the stack at its first step, and the stack n steps later. The buffer still stores each
frame once.
"""

import argparse
import collections
import copy

import ale_py
import gymnasium as gym
import numpy as np
import torch
from torch import nn

import rbstorage

GAMMA, N_STEPS, BATCH_SIZE = 0.99, 3, 32
STEPS_PER_UPDATE, STEPS_PER_TARGET = 4, 1_000


def make_env(name: str) -> gym.Env:
    gym.register_envs(ale_py)
    env = gym.wrappers.AtariPreprocessing(gym.make(name, frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def make_network(actions: int) -> nn.Module:
    convolutions = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
    layers = [layer for sizes in convolutions for layer in (nn.Conv2d(*sizes), nn.ReLU())]
    head = [nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, actions)]
    return nn.Sequential(*layers, *head)


def td_loss(network: nn.Module, target: nn.Module, sample: dict[str, np.ndarray]) -> torch.Tensor:
    batch = {name: torch.from_numpy(values) for name, values in sample.items()}
    with torch.no_grad():
        later = target(batch["next_obs"] / 255).max(dim=1).values
    chosen = network(batch["obs"] / 255).gather(1, batch["action"][:, None])[:, 0]
    return nn.functional.smooth_l1_loss(chosen, batch["return"] + batch["discount"] * later)


def main(argv: list[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="ALE/Pong-v5")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--learning-starts", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args(argv)

    torch.manual_seed(arguments.seed)
    env, rng = make_env(arguments.env), np.random.default_rng(arguments.seed)
    network = make_network(env.action_space.n)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=1e-4)
    buffer = rbstorage.ArrayBuffer(1_000_000, seed=arguments.seed)

    # The latest steps, whose returns still lack some rewards.
    pending: collections.deque = collections.deque()
    obs, losses = env.reset(seed=arguments.seed)[0], []
    for step in range(arguments.steps):
        if rng.random() < max(1 - 10 * step / arguments.steps, 0.01):
            action = int(rng.integers(env.action_space.n))
        else:
            with torch.no_grad():
                action = int(network(torch.from_numpy(obs)[None] / 255).argmax())
        next_obs, reward, terminated, truncated, _ = env.step(action)

        pending.append((obs, action, np.sign(reward)))
        while len(pending) == N_STEPS or (pending and (terminated or truncated)):
            n_step_return = sum(GAMMA**age * each[2] for age, each in enumerate(pending))
            discount = 0 if terminated else GAMMA ** len(pending)
            first_obs, first_action, _ = pending.popleft()
            row = {"obs": first_obs, "action": first_action, "next_obs": next_obs}
            buffer.add(
                row | {"return": np.float32(n_step_return), "discount": np.float32(discount)}
            )
        obs = env.reset()[0] if terminated or truncated else next_obs

        if step >= arguments.learning_starts and step % STEPS_PER_UPDATE == 0:
            loss = td_loss(network, target, buffer.sample(BATCH_SIZE))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if step % STEPS_PER_TARGET == 0:
            target.load_state_dict(network.state_dict())
    print(f"{len(buffer)} rows in {buffer.stats().planes} frames")
    buffer.close()
    return losses


if __name__ == "__main__":
    main()
