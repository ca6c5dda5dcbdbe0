"""`ShardedReplayBuffer`."""

import atexit
import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import threading
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import ray
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import PrioritizedSampler
from torchrl.data.replay_buffers import Sampler

from rbstorage.adapter import SafeMemmapStorage
from rbstorage.adapter.compat.buffers import episode_keys
from rbstorage.adapter.compat.samplers import check_capacity
from rbstorage.adapter.compat.sharding import check_priorities
from rbstorage.checkpoints import SavesItself
from rbstorage.distributed import placement
from rbstorage.distributed.actor import Config
from rbstorage.distributed.recovery import Found, ShardRecovery
from rbstorage.distributed.remote_config import RemoteConfig
from rbstorage.distributed.sampling import Indices, ShardSampler
from rbstorage.distributed.shard import ShardBuffer, results_of
from rbstorage.distributed.supervisor import Supervisor
from rbstorage.distributed.writing import Router, ShardWriter
from rbstorage.format.schema import MAX_ROWS
from rbstorage.options import parse_options, parse_whole_number
from rbstorage.snapshot import Stats
from rbstorage.system import paths
from rbstorage.threads import Prefetcher

_MOST_SHARDS = 2**12


class ShardedReplayBuffer(SavesItself):
    """One buffer of tensordicts over several Ray actors, which are spread over the nodes.

    Each actor is a *shard*: a replay buffer on a `SafeMemmapStorage`, with its share of the rows.
    One that dies is started again, and gets its rows back.

    Args:
        shard_count: the number of shards.
        max_size: the rows of all shards together. Each gets an equal share, rounded up.
        scratch_dir: a path on each node. Shard N keeps its files in the folder `shard-N` there.
        sampler: makes the sampler of one shard, when called without arguments. None is uniform.
        batch_size: that of `sample()`.
        prefetch: how many such batches to fetch ahead, in the background.
        priority_key: as for `TensorDictReplayBuffer`.
        remote_config: Ray's options for each actor, such as `num_cpus`, `resources`,
            `accelerator_type`, `label_selector` and `runtime_env`.
        timeout: the most seconds that a call waits for a shard.
        **storage_options: as for `SafeMemmapStorage`. Budgets are for each shard.

    Attributes:
        shards: a `RayReplayBuffer` for each shard, which a collector can write to.
        beta: None at first. Set it to replace the `beta` of prioritized samplers.

    Raises:
        TypeError, ValueError: for an argument that is unknown, or has a wrong value.
        RuntimeError: if a shard cannot start, as when its directory cannot be made.
        TimeoutError: if one has not started within `timeout`.

    Examples:
        >>> ray.init()  # doctest: +SKIP
        >>> with ShardedReplayBuffer(4, 1_000_000, "/scratch/replay") as rb:  # doctest: +SKIP
        ...     for _ in RayCollector([make_env] * 4, replay_buffer=rb, **collector_options):
        ...         train(rb.sample(256))
    """

    # With `client` and `clients`, this is what torchrl's `RayCollector` looks for.
    service_backend = "ray"

    def __init__(
        self,
        shard_count: int,
        max_size: int,
        scratch_dir: paths.StrPath,
        *,
        sampler: Callable[[], Sampler] | None = None,
        batch_size: int | None = None,
        prefetch: int | None = None,
        priority_key: str = "td_error",
        remote_config: Mapping[str, Any] | None = None,
        timeout: float = 300.0,
        **storage_options: Any,
    ) -> None:
        count = parse_whole_number("shard_count", shard_count, 1, _MOST_SHARDS)
        shard_rows = -(-parse_whole_number("max_size", max_size, 1, count * MAX_ROWS) // count)
        directory = _on_every_node("scratch_dir", scratch_dir)
        self._ndim = _check_storage_options(shard_rows, directory, storage_options)
        example = _make_sampler(sampler, shard_rows)
        self._is_prioritized = isinstance(example, PrioritizedSampler)
        self.batch_size = None if batch_size is None else _batch_size(batch_size)
        depth = parse_whole_number("prefetch", prefetch or 0, 0, 2**10)
        if depth and self.batch_size is None:
            raise ValueError("prefetch needs a batch_size.")
        timeout, actor_options = _timeout(timeout), RemoteConfig(remote_config or {})
        self.priority_key, self.max_size = priority_key, count * shard_rows
        self.beta: float | None = None

        if not ray.is_initialized():
            ray.init()
        run = uuid.uuid4().bytes
        config = Config(run, count, shard_rows, directory, storage_options, sampler, priority_key)
        self._recovery = recovery = ShardRecovery(config)
        self._supervisor = supervisor = Supervisor(config, actor_options, timeout, recovery)
        self._prefetcher = Prefetcher(depth)
        # Also at exit, and before Ray's own handler ends the actors.
        self._close = weakref.finalize(self, _close, self._prefetcher, supervisor)
        atexit.register(self._close)
        self.shards: tuple[ShardBuffer, ...] = supervisor.shards
        self._directory, self._next_clients = directory, itertools.cycle(self.shards)
        indices = Indices(shard_rows, self._ndim)
        self._sampler = ShardSampler(supervisor, recovery, indices, timeout)
        router = Router(count, shard_rows, episode_keys(example), lambda: supervisor.serving)
        self._writer = ShardWriter(self.shards, indices, router)

    def client(self) -> ShardBuffer:
        """Return a new handle on the next shard in turn, for one collector to write to."""
        return next(self._next_clients).client()

    def clients(self, num_clients: int) -> list[ShardBuffer]:
        return [self.client() for _ in range(num_clients)]

    def extend(self, data: TensorDictBase, **options: Any) -> torch.Tensor:
        """Write rows from this process. Each episode, or each environment, stays in one shard.

        Each shard takes its part whole or not at all, but if one raises, others may have theirs.
        If the next call has the same rows, it writes only the parts that are missing.

        Returns:
            The rows' indices, for `update_priority`.

        Raises:
            StorageFullError: if a shard has no room. It names the node.
            ValueError: if the rows have no key by which a slice sampler can keep them apart from
                those before them in their shard.
            TimeoutError: if a shard stays away for longer than `timeout`.
        """
        if not isinstance(data, TensorDictBase) or data.ndim < self._ndim:
            given = (
                f"the batch size {tuple(data.shape)}" if isinstance(data, TensorDictBase) else ""
            )
            raise ValueError(
                f"extend takes a tensordict with {self._ndim} or more batch dimensions, not "
                f"{given or 'a ' + type(data).__name__}."
            )
        self._supervisor.check_open()
        # Both may raise, so they come before any shard has its part.
        self._supervisor.give_warnings()
        if self._is_prioritized and self.priority_key in data.keys(include_nested=True):
            check_priorities(data[self.priority_key])
        return self._writer.extend(data, options)

    def add(self, data: TensorDictBase) -> torch.Tensor:
        """As `extend`, for one time step."""
        index = self.extend(data.unsqueeze(self._ndim - 1))
        return index[0] if self._ndim == 1 else index

    def sample(self, batch_size: int | None = None) -> TensorDict:
        """Sample from all shards at once, as one buffer with the same rows would.

        Returns:
            A batch with the key "index", and with a prioritized sampler "priority_weight".

        Raises:
            RuntimeError: if there is nothing to sample.
            TimeoutError: if every shard that has rows stays away for longer than `timeout`.
        """
        if batch_size is None and self.batch_size is None:
            raise ValueError("Give a batch_size, either to sample or to the constructor.")
        size = _batch_size(self.batch_size if batch_size is None else batch_size)
        self._supervisor.check_open()

        def make_call() -> Callable[[], TensorDict]:
            return functools.partial(self._sampler.sample, size, _new_seed(), self.beta)

        try:
            return self._prefetcher.next(make_call) if size == self.batch_size else make_call()()
        finally:
            self._supervisor.give_warnings()

    def __iter__(self) -> Iterator[TensorDict]:
        while True:
            yield self.sample()

    def update_priority(self, index: Any, priority: Any) -> None:
        """Set the priorities of rows, by the indices that `sample` or `extend` gave.

        Raises:
            ValueError: if a priority is negative or not finite, or the two numbers differ.
        """
        self._supervisor.check_open()
        index = torch.stack(index, -1) if isinstance(index, tuple) else torch.as_tensor(index)
        is_list = index.ndim <= 2
        index, priority = index.cpu().reshape(-1, self._ndim), torch.as_tensor(priority).detach()
        if priority.numel() not in (1, len(index)):
            raise ValueError(
                f"There are {len(index):,} indices, but {priority.numel():,} priorities."
            )
        if is_list and self._ndim > 1 and priority.ndim >= self._ndim:
            priority = priority.transpose(0, self._ndim - 1)  # To the order of `extend`'s indices.
        data = {"index": index, self.priority_key: priority.cpu().flatten().expand(len(index))}
        self._update_priorities(TensorDict(data, [len(index)]), from_sample=False)

    def update_tensordict_priority(self, data: TensorDictBase) -> None:
        """Set the priorities of a sample's rows to what it has under `priority_key`."""
        self._supervisor.check_open()
        if self._is_prioritized:
            data = data.select("index", self.priority_key).detach().cpu()
            self._update_priorities(data if data.ndim else data[None], from_sample=True)

    def _update_priorities(self, data: TensorDict, *, from_sample: bool) -> None:
        if self._is_prioritized and len(data):
            check_priorities(data[self.priority_key])
            self._sampler.update_priorities(data, from_sample=from_sample)
        self._supervisor.give_warnings()

    def __len__(self) -> int:
        """The rows that can be sampled now, which leaves out those of a shard that is away."""
        rows = self._sampler.count_rows()
        self._supervisor.give_warnings()
        return rows

    @property
    def write_count(self) -> int:
        return sum(self._ask_all("_getattr", "write_count"))

    def _call(self, method: str, arguments: Mapping[int, tuple]) -> Iterator[tuple[int, Any]]:
        """It waits for shards that are away. If some fail, the others still finish."""
        self._supervisor.check_open()
        calls = {n: self.shards[n].submit(method, *each) for n, each in arguments.items()}
        yield from results_of(calls)
        self._supervisor.give_warnings()

    def _for_all(self, *arguments: Any) -> dict[int, tuple]:
        return dict.fromkeys(range(len(self.shards)), arguments)

    def _ask_all(self, method: str, *arguments: Any) -> list[Any]:
        return [answer for _, answer in self._call(method, self._for_all(*arguments))]

    def stats(self) -> Stats:
        """The sums of the shards' `SafeMemmapStorage.stats`."""
        each = [dataclasses.asdict(stats) for stats in self._ask_all("storage_stats")]
        totals: dict[str, Any] = {name: sum(one[name] for one in each) for name in each[0]}
        return Stats(**totals | {"compressed": totals["compressed"] > 0})

    def save(self, path: paths.StrPath) -> None:
        """Have each shard write a checkpoint, as `rbstorage.save` does, to `path/shard-N`.

        Collectors may be writing meanwhile. For a checkpoint to outlast a node, `path` must be on
        a file system that the other nodes see.

        Raises:
            StorageFullError: if a shard's checkpoint has no room. The other shards are saved.
        """
        checkpoint = _on_every_node("path", path)
        if checkpoint == self._directory:
            raise ValueError(f"{checkpoint} is the scratch_dir. Save to another path.")
        self._prefetcher.drop()  # It would take the saving shards for lost.
        self._recovery.note_saving(checkpoint)
        for number, part in self._call("save_to", self._for_all(checkpoint)):
            self._recovery.note_saved(number, part)

    def resume(
        self, checkpoint: paths.StrPath | None = None, *, truncate: bool | None = None
    ) -> int:
        """Get back an earlier run's rows: each shard does as `rbstorage.resume` does.

        Call it before the first write. One line on stderr says where the rows came from.

        Returns:
            The number of rows.

        Raises:
            ValueError: if the earlier run had more shards, or shards of another size, or if a
                `shard-N` folder is another run's.
            RuntimeError: if this buffer has been written to, or has resumed already.
        """
        if truncate not in (None, True, False):
            raise ValueError(f"truncate must be True, False or None, not {truncate!r}.")
        path = None if checkpoint is None else _on_every_node("checkpoint", checkpoint)
        numbers = self._recovery.still_to_resume(reports := self._ask_all("report"))
        has_rows = any(report.rows for report in reports)
        surveys = self._ask_all("checkpoints_in", path) if path else []
        saved = Found(path, placement.newest_of_each(surveys))
        origin, stale = self._recovery.choose_run(self._supervisor.earlier_stores, saved, has_rows)
        arguments = {number: (origin, path, number in stale, truncate) for number in numbers}
        self._prefetcher.drop()
        for number, (report, part) in self._call("resume_from", arguments):
            self._recovery.note_resumed(number, part, report)
            self._supervisor.forward(number, report.warnings)
        self._writer.find_unfinished_episodes()
        return self._recovery.tell_of_resume()

    def close(self) -> None:
        """Close every shard's storage, and end the actors. A second call does nothing."""
        self._close()
        self._supervisor.give_warnings()

    def __enter__(self) -> "ShardedReplayBuffer":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(
            "A ShardedReplayBuffer stays in the process that made it. Give other processes one of "
            "rb.shards to write to."
        )

    def __repr__(self) -> str:
        return (
            f"ShardedReplayBuffer(shard_count={len(self.shards)}, max_size={self.max_size:_}, "
            f"scratch_dir={self._directory!r})"
        )


def _close(prefetcher: Prefetcher, supervisor: Supervisor) -> None:
    prefetcher.stop()
    if prefetcher.is_this_thread or supervisor.is_this_thread:
        # The garbage collector has interrupted that thread, which may hold the supervisor's lock.
        threading.Thread(target=supervisor.close, name="rbstorage-close").start()
    else:
        supervisor.close()


def _new_seed() -> int:
    """From torch's generator, so that `torch.manual_seed` makes samples repeat."""
    return int(torch.randint(2**62, (), device="cpu"))


def _batch_size(value: Any) -> int:
    return parse_whole_number("batch_size", value, 1, MAX_ROWS)


def _timeout(value: Any) -> float:
    with contextlib.suppress(TypeError, ValueError):
        if 0 < (seconds := float(value)) < math.inf:
            return seconds
    raise ValueError(f"timeout must be a number of seconds above 0, not {value!r}.")


def _on_every_node(name: str, path: Any) -> str:
    """Nodes have other working directories than this process, and perhaps other homes."""
    text = paths.as_text(path)
    if not text or "://" in text:
        raise ValueError(f"{name} must be a path on a mounted file system, not {path!r}.")
    return text if text.startswith("~") else str(paths.absolute(text))


def _check_storage_options(rows: int, directory: str, options: dict[str, Any]) -> int:
    """Here, where the error is quick and plain. Returns `ndim`."""
    if unknown := options.keys() - inspect.signature(SafeMemmapStorage).parameters.keys():
        raise TypeError(
            f"Neither ShardedReplayBuffer nor SafeMemmapStorage has an argument {min(unknown)!r}."
        )
    known = inspect.signature(parse_options).parameters
    ours = {name: value for name, value in options.items() if name in known}
    return parse_options(rows, scratch_dir=directory, **ours).ndim


def _make_sampler(sampler: Any, rows: int) -> Sampler | None:
    """One like each shard's, to check it and read its settings."""
    made = sampler() if callable(sampler) else sampler
    if made is not None and not isinstance(made, Sampler):
        raise TypeError(f"sampler must make a torchrl sampler, not a {type(made).__name__}.")
    check_capacity(made, rows)
    return made
