"""The buffers that are compared, each behind the same two calls.

`writer` and `sampler` prepare a call in the buffer's own input format, so that only the call is
timed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import logging
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zstandard
from tensordict import TensorDict
from torchrl.data import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    TensorDictReplayBuffer,
)

import rbstorage
from benchmarks.machine import scratch
from benchmarks.replay import BATCH_ROWS, Replay
from benchmarks.timing import Call

STOCK, TENSOR, LIST = "LazyMemmapStorage", "LazyTensorStorage", "CompressedListStorage"
CPPRB, SB3 = "cpprb", "Stable-Baselines3"
DEFAULT = "default"
OPTIONS: dict[str, dict[str, Any]] = {
    DEFAULT: {},
    "raw": {"compression": "none"},
    "zstd": {"compression": "zstd"},
    "zarr": {"backend": "zarr", "compression": "zstd"},
}
OURS = tuple(OPTIONS)
PEER_MODULES = {CPPRB: "cpprb", SB3: "stable_baselines3"}

logging.getLogger("torchrl").setLevel(logging.WARNING)  # It announces every storage.


class Contender:
    directory: Path | None = None

    def writer(self, rows: TensorDict) -> Call:
        raise NotImplementedError

    def sampler(self, batch_size: int) -> Call:
        raise NotImplementedError

    def close(self) -> None:
        """Release what garbage collection would not."""


class TorchRL(Contender):
    def __init__(self, storage: Any, directory: Path | None = None) -> None:
        self.storage, self.directory = storage, directory
        self.buffer = TensorDictReplayBuffer(storage=storage)

    def writer(self, rows: TensorDict) -> Call:
        # extend adds an "index" key to its input, which the next contender would then store.
        return functools.partial(self.buffer.extend, rows.copy())

    def sampler(self, batch_size: int) -> Call:
        return functools.partial(self.buffer.sample, batch_size)


class Safe(TorchRL):
    def __init__(self, capacity: int, directory: Path, **options: Any) -> None:
        storage = rbstorage.SafeMemmapStorage(capacity, scratch_dir=directory, **options)
        super().__init__(storage, directory)

    def close(self) -> None:
        self.storage.close()


class CompressedList(TorchRL):
    """Given zstd, since its default before Python 3.14 is the much slower zlib."""

    def __init__(self, capacity: int) -> None:
        compress = zstandard.ZstdCompressor().compress
        decompress = zstandard.ZstdDecompressor().decompress

        def encode(tensor: torch.Tensor) -> torch.Tensor:
            return torch.frombuffer(
                bytearray(compress(tensor.numpy().tobytes())), dtype=torch.uint8
            )

        def decode(encoded: torch.Tensor, metadata: dict[str, Any]) -> torch.Tensor:
            data = bytearray(decompress(encoded.numpy()))
            return torch.frombuffer(data, dtype=metadata["dtype"]).reshape(metadata["shape"])

        super().__init__(
            CompressedListStorage(capacity, compression_fn=encode, decompression_fn=decode)
        )

    def writer(self, rows: TensorDict) -> Call:
        return super().writer(rows.flatten_keys())  # It leaves nested keys uncompressed.


class Cpprb(Contender):
    def __init__(self, capacity: int, example: TensorDict) -> None:
        import cpprb

        fields = {
            key: {"shape": value.shape[1:] or 1, "dtype": value.dtype}
            for key, value in self._fields(example).items()
            if key != "next_obs"
        }
        self.buffer = cpprb.ReplayBuffer(capacity, fields, next_of="obs", stack_compress="obs")

    @staticmethod
    def _fields(rows: TensorDict) -> dict[str, np.ndarray]:
        # It wants the stack axis last but lays it out first, so this view is its quickest input.
        return {
            "obs": np.moveaxis(rows["pixels"].numpy(), 1, -1),
            "next_obs": np.moveaxis(rows["next", "pixels"].numpy(), 1, -1),
            "act": rows["action"].numpy(),
            "rew": rows["next", "reward"].numpy(),
            "done": rows["next", "done"].numpy(),
        }

    def writer(self, rows: TensorDict) -> Call:
        ends = rows["next", "done"].flatten().nonzero().flatten() + 1
        edges = sorted({0, *ends.tolist(), len(rows)})
        episodes = [self._fields(part) for part in rows.split(np.diff(edges).tolist())]

        def write() -> None:
            for fields in episodes:
                self.buffer.add(**fields)
                if fields["done"][-1, 0]:
                    self.buffer.on_episode_end()

        return write

    def sampler(self, batch_size: int) -> Call:
        return functools.partial(self.buffer.sample, batch_size)


class StableBaselines(Contender):
    def __init__(self, capacity: int, example: TensorDict) -> None:
        from gymnasium.spaces import Box
        from stable_baselines3.common.buffers import ReplayBuffer

        self.buffer = ReplayBuffer(
            capacity,
            Box(0, 255, tuple(example["pixels"].shape[1:]), np.uint8),
            Box(-np.inf, np.inf, (example["action"][0].numel(),)),
            device="cpu",
            optimize_memory_usage=True,
            handle_timeout_termination=False,
        )

    def writer(self, rows: TensorDict) -> Call:
        keys = ("pixels", ("next", "pixels"), "action", ("next", "reward"), ("next", "done"))
        steps = list(zip(*(rows[key].unsqueeze(1).numpy() for key in keys), strict=True))

        def write() -> None:
            for step in steps:  # It has no call that takes several steps.
                self.buffer.add(*step, infos=[{}])

        return write

    def sampler(self, batch_size: int) -> Call:
        return functools.partial(self.buffer.sample, batch_size)


def missing_peers() -> list[str]:
    return [name for name, module in PEER_MODULES.items() if not importlib.util.find_spec(module)]


def everyone() -> list[str]:
    missing = missing_peers()
    return [name for name in (*OURS, STOCK, TENSOR, LIST, CPPRB, SB3) if name not in missing]


def _build(name: str, capacity: int, example: TensorDict, directory: Path) -> Contender:
    if name in OPTIONS:
        return Safe(capacity, directory, **OPTIONS[name])
    if name == STOCK:
        return TorchRL(LazyMemmapStorage(capacity, scratch_dir=directory), directory)
    if name == TENSOR:
        return TorchRL(LazyTensorStorage(capacity))
    if name == LIST:
        return CompressedList(capacity)
    return {CPPRB: Cpprb, SB3: StableBaselines}[name](capacity, example)


@contextlib.contextmanager
def line_up(
    names: Iterable[str], capacity: int, example: TensorDict, parent: Path
) -> Iterator[dict[str, Contender]]:
    """Empty buffers by name. They and their files are gone when the block ends."""
    contenders: dict[str, Contender] = {}
    with scratch(parent) as directory:
        try:
            for name in names:
                contenders[name] = _build(name, capacity, example, directory / name)
            yield contenders
        finally:
            while contenders:
                contenders.popitem()[1].close()


def writers(contenders: Mapping[str, Contender], rows: TensorDict) -> dict[str, Call]:
    return {name: contender.writer(rows) for name, contender in contenders.items()}


def samplers(contenders: Mapping[str, Contender], batch_size: int) -> dict[str, Call]:
    return {name: contender.sampler(batch_size) for name, contender in contenders.items()}


def write_to_all(contenders: Mapping[str, Contender], rows: TensorDict) -> None:
    for write in writers(contenders, rows).values():
        write()


def fill(contender: Contender, replay: Replay, row_count: int) -> None:
    for start in range(0, row_count, BATCH_ROWS):
        contender.writer(replay.take(min(BATCH_ROWS, row_count - start)))()
