"""Synthetic frame stacks, and the dense reference that every backend is compared with."""

import sys

import numpy as np
import pytest
import torch
import torchrl
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

ON_TORCHRL_0_13 = torchrl.__version__.startswith("0.13")
HAS_ZARR_PYTHON = sys.version_info >= (3, 11)
NO_ZARR_PYTHON = "zarr-python 3 needs Python 3.11"
needs_zarr_python = pytest.mark.skipif(not HAS_ZARR_PYTHON, reason=NO_ZARR_PYTHON)


def skip_on_torchrl_0_13(fault):
    """For what fails there inside torchrl, with any storage."""
    return pytest.mark.skipif(ON_TORCHRL_0_13, reason=f"torchrl 0.13 {fault}")


# Every backend, codec and tier. A disk budget of zero sends columns and shards to RAM.
CONFIGS = {
    "raw": {"compression": "none"},
    "zstd": {"compression": "zstd"},
    "delta": {"compression": "delta"},
    "zarr-raw": {"backend": "zarr", "compression": "none"},
    "zarr-zstd": {"backend": "zarr", "compression": "zstd"},
    "ram-raw": {"compression": "none", "disk_budget": 0},
    "ram-zstd": {"compression": "zstd", "disk_budget": 0},
    "ram-delta": {"compression": "delta", "disk_budget": 0},
    "ram-zarr": {"backend": "zarr", "disk_budget": 0},
}


def frame(number, shape=(32, 32), *, noise=False):
    """A uint8 image whose planes differ from those of any other number."""
    generator = np.random.default_rng(number)
    image = generator.integers(0, 256, shape, np.uint8)
    if not noise:
        image[..., 2:, :] = np.arange(shape[-1])
    return torch.from_numpy(image)


def steps(start, stop, shape=(32, 32), *, stack=4, noise=False):
    """Consecutive transitions, whose "pixels" are `(stack, *shape)`."""
    count = stop - start
    frames = torch.stack([frame(n, shape, noise=noise) for n in range(start, stop + stack)])
    stacks = frames.unfold(0, stack, 1).movedim(-1, 1).contiguous()
    numbers = torch.arange(start, stop)
    after = {
        "pixels": stacks[1:].clone(),
        "reward": numbers[:, None] / 8,
        "done": torch.zeros(count, 1, dtype=torch.bool),
        "truncated": torch.zeros(count, 1, dtype=torch.bool),
        "terminated": torch.zeros(count, 1, dtype=torch.bool),
    }
    return TensorDict({"pixels": stacks[:-1], "step": numbers, "next": after}, [count])


def reference(max_size, ndim=1, **buffer_options):
    return TensorDictReplayBuffer(storage=LazyTensorStorage(max_size, ndim=ndim), **buffer_options)


def bits(tensor):
    return tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def assert_same(actual, expected):
    """Byte for byte, so NaN equals NaN and 0.0 differs from -0.0."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.equal(bits(actual), bits(expected))
        return
    assert actual.batch_size == expected.batch_size
    assert set(actual.keys(True, True)) == set(expected.keys(True, True))
    for key, value in expected.items(True, True):
        try:
            assert_same(actual[key], value)
        except AssertionError as error:
            raise AssertionError(f"{key} differs") from error


def assert_same_rows(rb, expected):
    """Two buffers hold the same rows."""
    assert len(rb) == len(expected)
    if len(expected):
        index = torch.arange(expected.storage.shape[0] if expected.storage.ndim > 1 else len(rb))
        assert_same(rb.storage[index], expected.storage[index])
