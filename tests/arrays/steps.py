"""Steps as a numpy user has them, and comparing nested dicts of arrays."""

import functools

import numpy as np

from tests.oracle import frame


@functools.cache
def _frame(number):
    return frame(number).numpy()


def steps(start, stop, n_envs=None, episode=7):
    """Time comes first. "number" counts the steps, and each environment has frames of its own."""
    numbers = np.arange(start, stop)[:, None] + 1000 * np.arange(n_envs or 1)
    numbers = numbers if n_envs else numbers[:, 0]
    frames = np.array([_frame(int(n)) for n in (numbers[..., None] + np.arange(5)).flat], np.uint8)
    frames = frames.reshape(*numbers.shape, 5, 32, 32)
    return {
        "obs": {"pixels": frames[..., :4, :, :], "state": np.stack([numbers, -numbers], -1) / 8},
        "next_obs": {"pixels": frames[..., 1:, :, :]},
        "number": numbers,
        "reward": (numbers / 4).astype(np.float32),
        "done": numbers % episode == episode - 1,
    }


def mapped(function, *trees):
    if isinstance(trees[0], dict):
        return {name: mapped(function, *(tree[name] for tree in trees)) for name in trees[0]}
    return function(*trees)


def at(tree, index):
    return mapped(lambda array: array[index], tree)


def step(number, n_envs=None):
    return at(steps(number, number + 1, n_envs), 0)


def assert_same(actual, expected):
    """Byte for byte."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_same(actual[name], expected[name])
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
