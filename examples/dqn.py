"""DQN on Atari pixels. Stop or kill it at any moment, and the same command carries on.

python examples/dqn.py runs/pong --steps 100000
"""

import argparse
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl import envs
from torchrl.collectors import Collector
from torchrl.data import TensorDictReplayBuffer
from torchrl.modules import ConvNet, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

import rbstorage

BATCH_SIZE = 32
STEPS_PER_UPDATE = 4


def make_env(name: str) -> envs.EnvBase:
    transforms = envs.Compose(
        envs.PermuteTransform([-1, -3, -2], in_keys=["pixels"]),
        envs.Resize(84, 84),
        envs.GrayScale(),
        envs.CatFrames(4, dim=-3, in_keys=["pixels"]),
        envs.InitTracker(),
    )
    return envs.TransformedEnv(envs.GymEnv(name, categorical_action_encoding=True), transforms)


class QNetwork(nn.Module):
    def __init__(self, action_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            ConvNet(4, num_cells=[16, 32], kernel_sizes=[8, 4], strides=[4, 2]),
            nn.Linear(32 * 9 * 9, 256),
            nn.ReLU(),
            nn.Linear(256, action_count),
        )

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.layers(pixels / 255)  # The buffer keeps uint8, a quarter of float32.


class Agent:
    def __init__(self, env: envs.EnvBase, seed: int) -> None:
        torch.manual_seed(seed)
        env.set_seed(seed)
        self.env, self.steps = env, 0
        actor = QValueActor(QNetwork(env.action_spec.n), in_keys=["pixels"], spec=env.action_spec)
        self.explore = EGreedyModule(env.action_spec, annealing_num_steps=100_000)
        self.policy = TensorDictSequential(actor, self.explore)
        self.loss = DQNLoss(actor, action_space=env.action_spec, loss_function="smooth_l1")
        self.loss.make_value_estimator()  # Else it is made late, and a saved state would not load.
        self.target = SoftUpdate(self.loss, tau=0.005)
        self.optimizer = torch.optim.Adam(self.loss.parameters(), lr=1e-4)
        self.parts = {"loss": self.loss, "explore": self.explore, "optimizer": self.optimizer}

    def train(self, buffer: TensorDictReplayBuffer, total_steps: int) -> Iterator[float]:
        """Yield the loss of each update, until `total_steps` have been collected."""
        collector = Collector(self.env, self.policy, frames_per_batch=STEPS_PER_UPDATE)
        batches = iter(collector)
        while self.steps < total_steps:
            buffer.extend(next(batches))
            self.steps += STEPS_PER_UPDATE
            self.explore.step(STEPS_PER_UPDATE)
            loss = self.loss(buffer.sample(BATCH_SIZE))["loss"]
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.target.step()
            yield loss.item()
        collector.shutdown()

    def save(self, path: Path) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(state | {"steps": self.steps}, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)

    def load(self, path: Path) -> None:
        state = torch.load(path)
        self.steps = state["steps"]
        for name, part in self.parts.items():
            part.load_state_dict(state[name])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--env", default="ALE/Pong-v5")
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--max-size", type=int, default=1_000_000)
    parser.add_argument("--save-every", type=int, default=2_000, help="steps")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(argv)
    scratch_dir, checkpoint = args.run_dir / "buffer", args.run_dir / "checkpoint"
    weights = args.run_dir / "agent.pt"

    env = make_env(args.env)
    if not weights.exists():
        print(rbstorage.plan(env, args.max_size, scratch_dir, frames_per_batch=STEPS_PER_UPDATE))
    agent = Agent(env, args.seed)
    if weights.exists():
        agent.load(weights)

    # A scheduler sends SIGTERM before it kills a job. The loop then saves, between two writes.
    is_stopping = threading.Event()
    handler = signal.signal(signal.SIGTERM, lambda *_: is_stopping.set())

    with rbstorage.SafeMemmapStorage(args.max_size, scratch_dir=scratch_dir) as storage:
        buffer = TensorDictReplayBuffer(storage=storage)
        rbstorage.resume(buffer, checkpoint)
        print(f"Starting at step {agent.steps:,} with {len(buffer):,} rows", flush=True)

        saved_at = agent.steps
        for loss in agent.train(buffer, args.steps):
            must_stop = is_stopping.is_set()
            if must_stop or agent.steps >= min(saved_at + args.save_every, args.steps):
                rbstorage.save(buffer, checkpoint)
                agent.save(weights)
                saved_at = agent.steps
                print(f"step {agent.steps:,}  loss {loss:.5f}  {storage.stats().as_dict()}")
            if must_stop:
                break
    signal.signal(signal.SIGTERM, handler)


if __name__ == "__main__":
    main()
