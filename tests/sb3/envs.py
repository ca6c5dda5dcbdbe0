"""Small environments whose episodes end both ways: at a goal, and at a time limit."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Walk(gym.Env):
    """A point on a line. `observation` is "state", "pixels", "dict" or "goal"."""

    def __init__(self, observation, *, is_discrete):
        line, image = spaces.Box(-9, 9, (2,), np.float64), spaces.Box(0, 255, (36, 36, 1), np.uint8)
        self.observation_space = {
            "state": line,
            "pixels": image,
            "dict": spaces.Dict(state=line, pixels=image, side=spaces.Discrete(2)),
            "goal": spaces.Dict(observation=line, achieved_goal=line, desired_goal=line),
        }[observation]
        self.action_space = spaces.Discrete(3) if is_discrete else spaces.Box(-1, 1, (1,))
        self._observation = observation

    def _observe(self):
        state, pixels = np.array([self._x, self._time / 9]), np.zeros((36, 36, 1), np.uint8)
        pixels[self._time, : int(18 + 2 * self._x)] = 255
        return {
            "state": state,
            "pixels": pixels,
            "dict": {"state": state, "pixels": pixels, "side": int(self._x > 0)},
            "goal": {"observation": state, "achieved_goal": state, "desired_goal": np.ones(2)},
        }[self._observation]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._x, self._time = self.np_random.uniform(-1, 1), 0
        return self._observe(), {}

    def step(self, action):
        self._x += float(action) - 1 if np.ndim(action) == 0 else float(action[0])
        self._time += 1
        info = {"bonus": self._time / 100}
        return self._observe(), self._x / 3, bool(abs(self._x) > 2), self._time == 6, info

    def compute_reward(self, achieved, desired, infos):
        return -np.abs(achieved - desired).sum(-1) + [info.get("bonus", 0) for info in infos]
