"""Starting the shards' actors, and starting them again when they die.

Ray can restart an actor by itself, but only with its first arguments and its first choice of node.
A new one needs the latest checkpoint, and must stay on the node that now has its directory.

A shard *serves* from when its actor first answers until a call to it fails or gets no answer in
time. A thread asks each actor for a report, over and over. An answer lets it serve again, and news
of its death starts another. That thread never waits, and `_lock` keeps callers out while it works.
"""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from rbstorage.distributed import placement
from rbstorage.distributed.actor import (
    CHECKPOINT,
    DIRECTORY,
    Config,
    Report,
    Restart,
    ShardActor,
    Sharing,
)
from rbstorage.distributed.placement import Node
from rbstorage.distributed.shard import NAMESPACE, Address, Shard, result_of
from rbstorage.errors import warn
from rbstorage.threads import Periodic

_CHECK_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30


@dataclass
class _Member:
    """One shard, and its current actor."""

    number: int
    node: Node
    # Where it last served.
    home: Node
    actor: Any = None
    # The report that has been asked for.
    pending: Any = None
    is_serving: bool = False
    # Whether `actor` has yet to answer for the first time.
    is_starting: bool = True
    volume: str = ""
    sharing: Sharing = field(default_factory=Sharing)
    failed_starts: int = 0
    next_start: float = 0


class Supervisor:
    def __init__(self, config: Config, remote_config: Mapping[str, Any], timeout: float) -> None:
        self._config, self._timeout, self._lock = config, timeout, threading.Lock()
        # Reserving no CPU lets any number of shards start on a laptop.
        self._remote_config = {"num_cpus": 0, **remote_config}
        self._actor_class, self._job = ray.remote(ShardActor), _current_job()
        # What a restarted actor is told. The buffer sets the first two, and the sampler the third.
        self.checkpoint: str | None = None
        self.has_resumed = False
        self.highest_priority: float | None = None
        self._warnings: collections.deque[str] = collections.deque()
        self._members: list[_Member] = []
        self._watcher: Periodic | None = None
        self.shards = [
            Shard(Address(self._name(number), number, timeout))
            for number in range(config.shard_count)
        ]
        self.is_closed = False
        try:
            self._start_all()
        except BaseException:
            self.close()
            raise
        self._watcher = Periodic("rbstorage-supervisor", _CHECK_SECONDS, self._check_all)

    def _name(self, number: int) -> str:
        return f"{self._config.run.hex()}-{number}"

    def _start_all(self) -> None:
        config, nodes = self._config, placement.usable_nodes(self._remote_config)
        if not nodes:
            raise ValueError(f"No Ray node has a CPU and the resources of {self._remote_config}.")
        homes = placement.find_stores(nodes, config.scratch_dir, self._timeout)
        self.earlier_shards = sorted(homes)
        for number, node in enumerate(placement.spread(config.shard_count, nodes, homes)):
            self._members.append(member := _Member(number, node, node))
            self._start(member, None)
        for member in self._members:
            try:
                member.volume = result_of(member.pending, self._timeout).volume
            except RayError as error:
                raise RuntimeError(f"{_label(member)} could not start: {_cause(error)}") from error
            member.pending, member.is_starting, member.is_serving = None, False, True
        ray.get(self._divide_machines(), timeout=self._timeout)

    def _start(self, member: _Member, restart: Restart | None) -> None:
        options = {"name": self._name(member.number), "namespace": NAMESPACE, "max_restarts": 0}
        options = self._remote_config | options | {"scheduling_strategy": member.node.strategy}
        arguments = (self._config, member.number, member.node, restart)
        member.actor = self._actor_class.options(**options).remote(*arguments)
        member.pending, member.is_starting = member.actor.report.remote(), True

    def _divide_machines(self) -> list[Any]:
        on_node = collections.Counter(member.node for member in self._members)
        on_disk = collections.Counter(member.volume for member in self._members)
        for member in self._members:
            member.sharing = Sharing(on_node[member.node], on_disk[member.volume])
        return [m.actor.divide.remote(m.sharing) for m in self._members if m.actor is not None]

    def _check_all(self) -> None:
        with self._lock:
            for member in self._members:
                # Any call to Ray after `ray.shutdown` would start it again.
                if not self.is_closed and _current_job() == self._job:
                    self._check(member)

    def _check(self, member: _Member) -> None:
        if member.actor is None:
            self._restart(member)
        elif member.pending is None:
            member.pending = member.actor.report.remote()
        elif ray.wait([member.pending], timeout=0)[0]:
            pending, member.pending = member.pending, None
            try:
                self._note_answer(member, ray.get(pending))
            except ActorUnavailableError:
                self._suspend(member, "cannot be reached")
            except RayError as error:
                self._note_death(member, error)

    def _note_answer(self, member: _Member, report: Report) -> None:
        if member.is_starting:
            member.home, member.volume, member.failed_starts = member.node, report.volume, 0
            self._divide_machines()
            self._tell_of_return(member, report)
        elif not member.is_serving:
            _say(f"{_label(member)} answers again.")
        member.is_starting, member.is_serving = False, True

    def _tell_of_return(self, member: _Member, report: Report) -> None:
        back = f"{_label(member)} is back with {report.rows:,} rows from its {report.source}"
        if report.source == DIRECTORY:
            _say(f"{back}.")
        elif report.source == CHECKPOINT:
            self._warnings.append(f"{back} in {self.checkpoint}. Its later rows are lost.")
        else:
            saved = f"its part of {self.checkpoint}" if self.checkpoint else "a checkpoint"
            self._warnings.append(
                f"{_label(member)} is back empty: it found no rows in its directory, nor {saved}."
            )
        self._warnings += (f"{_label(member)}: {message}" for message in report.warnings)

    def _note_death(self, member: _Member, error: RayError) -> None:
        self._suspend(member, "has died")
        ray.kill(member.actor)
        member.actor = None
        if member.is_starting:
            member.failed_starts += 1
            pause = min(2**member.failed_starts - 2, _LONGEST_PAUSE_SECONDS)
            member.next_start = time.monotonic() + pause
            # The first may only have met a node that was not yet known to be gone.
            if member.failed_starts == 2:
                self._warnings.append(
                    f"{_label(member)} cannot start, and will be tried again: {_cause(error)}"
                )

    def _restart(self, member: _Member) -> None:
        nodes = placement.usable_nodes(self._remote_config)
        if not nodes or time.monotonic() < member.next_start:
            return
        others = (each.node for each in self._members if each is not member)
        member.node = member.home if member.home in nodes else placement.least_used(nodes, others)
        has_moved = member.node != member.home
        restart = Restart(
            self.checkpoint, self.has_resumed, has_moved, member.sharing, self.highest_priority
        )
        with contextlib.suppress(ValueError):  # The dead actor may still have the name.
            self._start(member, restart)

    def _suspend(self, member: _Member, why: str) -> None:
        if member.is_serving:
            member.is_serving, member.pending = False, None
            self._warnings.append(
                f"{_label(member)} {why}. Until it is back, samples come from the other shards, "
                "and writes to it wait."
            )

    @property
    def serving(self) -> list[int]:
        return [member.number for member in self._members if member.is_serving]

    def ask(self, method: str, arguments: Mapping[int, tuple], patience: float) -> dict[int, Any]:
        """Call some shards at once. Returns the answers that came within `patience` seconds."""
        with self._lock:
            if self.is_closed:
                raise RuntimeError("This ShardedReplayBuffer is closed.")
            asked = [(m, m.actor) for m in self._members if m.is_serving and m.number in arguments]
        calls = [getattr(actor, method).remote(*arguments[m.number]) for m, actor in asked]
        deadline, answers = time.monotonic() + patience, {}
        for (member, actor), call in zip(asked, calls, strict=True):
            try:
                answers[member.number] = result_of(call, max(deadline - time.monotonic(), 0))
            except RayError as error:
                is_silent = isinstance(error, TimeoutError)
                why = f"has not answered in {patience:g} s" if is_silent else "has died"
                with self._lock:
                    if member.actor is actor:
                        self._suspend(member, why)
        return answers

    def give_warnings(self) -> None:
        """In the user's own thread, where a filter may turn them into errors."""
        with contextlib.suppress(IndexError):
            while True:
                warn(self._warnings.popleft())

    def close(self) -> None:
        with self._lock:
            was_closed, self.is_closed = self.is_closed, True
        if self._watcher is not None:
            self._watcher.stop()
        for shard in self.shards:
            shard.is_closed = True
        if was_closed or _current_job() != self._job:
            return
        alive = [member for member in self._members if member.actor is not None]
        calls = [member.actor.close_storage.remote() for member in alive]
        deadline = time.monotonic() + self._timeout
        for member, call in zip(alive, calls, strict=True):
            try:
                messages = ray.get(call, timeout=max(deadline - time.monotonic(), 0))
            except RayError as error:
                messages = [f"It could not be closed, but can be resumed: {_cause(error)}"]
            self._warnings += (f"{_label(member)}: {message}" for message in messages)
            ray.kill(member.actor)


def _current_job() -> tuple[str, str] | None:
    """None unless Ray is running. It differs after a shutdown and a new start."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _label(member: _Member) -> str:
    return f"Shard {member.number} on {member.node.name}"


def _cause(error: Exception) -> str:
    """Ray's message ends with that of the actor's own error."""
    return str(error).strip().rpartition("\n")[2]


def _say(sentence: str) -> None:
    print(f"rbstorage: {sentence}", file=sys.stderr, flush=True)
