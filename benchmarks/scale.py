"""How much each suite does."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from benchmarks.dqn_recipe import VECNORM
from benchmarks.recordings import FLOAT_PONG
from benchmarks.video import VIDEO

OTHER_GAMES = ("breakout", "seaquest", "spaceinvaders", "mspacman", "qbert")
MAIN_RECORDINGS = ("pong", "cartpole", "walker")


@dataclasses.dataclass(frozen=True)
class Scale:
    steps: dict[str, int]  # by recording; suites skip the recordings that are left out
    speed_rows: int  # of the peers' rings
    large_rows: int  # of the default's ring, which should not fit in the processor's cache
    large_video_rows: int
    stall_rows: int
    readers_scene: str
    turn_seconds: float  # for which a process samples in one round
    memory_rows: int
    noise_rows: int
    save_rows: int
    plan_steps: int | None  # None leaves the length of the rollout to the planner
    rounds: int
    env_count: int
    ring_steps: int  # of `env_count` rows each
    syncs: int
    restart_scene: str
    restart_rows: int
    camera_frames: int  # of colour and depth; 0 leaves dm_control's cameras out

    def lengths(self, names: Iterable[str]) -> dict[str, int]:
        return {name: self.steps[name] for name in names if name in self.steps}


FULL = Scale(
    steps={"pong": 30_000, "cartpole": 12_000, "walker": 9_000, FLOAT_PONG: 20_000, VIDEO: 2_000}
    | dict.fromkeys(OTHER_GAMES, 20_000)
    | {VECNORM: 15_000},
    speed_rows=8_000,
    large_rows=100_000,
    large_video_rows=20_000,
    stall_rows=1_000_000,
    readers_scene="walker",
    turn_seconds=0.5,
    memory_rows=4_000,
    noise_rows=4_000,
    save_rows=100_000,
    plan_steps=None,
    rounds=25,
    env_count=8_192,
    ring_steps=8,
    syncs=3,
    restart_scene="cartpole",
    restart_rows=1_000_000,
    camera_frames=500,
)
QUICK = Scale(
    steps={"pong": 3_000, "cartpole": 1_000, "walker": 1_000, FLOAT_PONG: 1_000, VIDEO: 500}
    | dict.fromkeys(OTHER_GAMES, 1_000)
    | {VECNORM: 1_500},
    speed_rows=1_000,
    large_rows=4_000,
    large_video_rows=1_000,
    stall_rows=20_000,
    readers_scene="walker",
    turn_seconds=0.2,
    memory_rows=500,
    noise_rows=500,
    save_rows=3_000,
    plan_steps=100,
    rounds=3,
    env_count=512,
    ring_steps=4,
    syncs=1,
    restart_scene="cartpole",
    restart_rows=20_000,
    camera_frames=100,
)
