"""Keeping an actor running for every shard, and calling those that serve.

A thread checks each `Member` twice a second, and restarts those that are due. `_lock` guards the
members, and is never held during a wait for an actor.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from rbstorage.distributed import placement
from rbstorage.distributed.actor import Config, Sharing
from rbstorage.distributed.member import Launcher, Member
from rbstorage.distributed.recovery import Found, ShardRecovery
from rbstorage.distributed.remote_config import RemoteConfig
from rbstorage.distributed.shard import ACTOR_IS_AWAY, Address, ShardBuffer, cause_of, result_of
from rbstorage.errors import warn
from rbstorage.threads import Periodic

_CHECK_SECONDS = 0.5


class Supervisor:
    def __init__(
        self, config: Config, remote_config: RemoteConfig, timeout: float, recovery: ShardRecovery
    ) -> None:
        self._timeout, self._recovery, self._lock = timeout, recovery, threading.Lock()
        self._job, self._is_closed = _current_job(), False
        self._warnings: collections.deque[str] = collections.deque()
        self._own_errors: set[str] = set()
        self._remote_config, launcher = remote_config, Launcher(config, remote_config)

        capacity = placement.capacities(remote_config)
        homes = placement.find_homes(list(capacity), config.scratch_dir, remote_config, timeout)
        nodes = placement.spread(
            config.shard_count, capacity, {number: home.nodes for number, home in homes.items()}
        )
        self.earlier_stores = Found(config.scratch_dir, {n: h.history for n, h in homes.items()})
        addresses = [Address(f"{config.run.hex()}-{n}", n, timeout) for n in range(len(nodes))]
        self._members = [
            Member(address, node, launcher, self._warnings.append)
            for address, node in zip(addresses, nodes, strict=True)
        ]
        self.shards = tuple(
            map(ShardBuffer, addresses, (member.status for member in self._members))
        )
        self._start_all()
        self._watcher = Periodic("rbstorage-supervisor", _CHECK_SECONDS, self._check_all)

    def _start_all(self) -> None:
        try:
            for member in self._members:
                member.start(member.node, None)
            for member in self._members:
                member.wait_for_start()
            ray.get(self._divide_machines(), timeout=self._timeout)
        except BaseException:
            self._close_actors()
            raise

    def _sharing(self) -> list[Sharing]:
        on_node = collections.Counter(member.node for member in self._members)
        on_disk = collections.Counter(member.volume for member in self._members)
        return [Sharing(on_node[member.node], on_disk[member.volume]) for member in self._members]

    def _divide_machines(self) -> list[Any]:
        pairs = zip(self._members, self._sharing(), strict=True)
        return [m.actor.divide.remote(sharing) for m, sharing in pairs if m.actor is not None]

    def _check_all(self) -> None:
        for member in self._members:
            with self._lock:
                if not self.is_open:
                    return
                try:
                    self._check(member)
                except Exception as error:  # The thread must go on, for the other shards too.
                    member.note_failure(error)
                    message = f"{member} could not be checked, and will be again: {cause_of(error)}"
                    if message not in self._own_errors:
                        self._own_errors.add(message)
                        self._warnings.append(message)

    def _check(self, member: Member) -> None:
        if member.is_due:
            self._restart(member)
        elif member.actor is not None:
            was_starting = member.is_starting
            member.check()
            if was_starting and not member.is_starting:
                self._divide_machines()

    def _restart(self, member: Member) -> None:
        """While no node has room for it, it stays due."""
        capacity = placement.capacities(self._remote_config)
        others = [each.node for each in self._members if each is not member]
        choice = [member.home] if member.home in capacity else list(capacity)
        if (node := placement.least_used(choice, capacity, others)) is None:
            raise RuntimeError("No living node has the resources and labels to start it.")
        sharing = self._sharing()[member.number]._replace(on_node=others.count(node) + 1)
        restart = self._recovery.restart_of(member.number, node != member.home, sharing)
        with contextlib.suppress(ValueError):  # The dead actor may still have the name.
            member.start(node, restart)

    @property
    def is_open(self) -> bool:
        return not self._is_closed and _current_job() == self._job

    @property
    def is_this_thread(self) -> bool:
        return self._watcher.is_this_thread

    def check_open(self) -> None:
        """Any call to Ray after `ray.shutdown` would start it again."""
        if self._is_closed:
            raise RuntimeError("This ShardedReplayBuffer is closed.")
        if not self.is_open:
            raise RuntimeError(
                "Ray was shut down, which ended the shards. Make a new buffer, and resume it."
            )

    @property
    def serving(self) -> list[int]:
        return [member.number for member in self._members if member.is_serving]

    @property
    def failure(self) -> Exception | None:
        """Why one of the shards that are away is so, if that is known."""
        return next(filter(None, (member.status.failure for member in self._members)), None)

    def ask(self, method: str, arguments: Mapping[int, tuple], patience: float) -> dict[int, Any]:
        """Call some shards at once. Returns the answers that came within `patience` seconds."""
        with self._lock:
            self.check_open()
            asked = [(m, m.actor) for m in self._members if m.is_serving and m.number in arguments]
        calls = [getattr(actor, method).remote(*arguments[m.number]) for m, actor in asked]
        deadline, answers = time.monotonic() + patience, {}
        for (member, actor), call in zip(asked, calls, strict=True):
            try:
                answers[member.number] = result_of(call, max(deadline - time.monotonic(), 0))
            except (GetTimeoutError, *ACTOR_IS_AWAY) as error:
                is_silent = isinstance(error, GetTimeoutError)
                why = f"has not answered in {patience:g} s" if is_silent else "has died"
                with self._lock:
                    if member.actor is actor and not self._is_closed:
                        member.suspend(why, None if is_silent else error)
        return answers

    def forward(self, number: int, warnings: Iterable[str]) -> None:
        """Pass a shard's warnings on now, ahead of its next report."""
        with self._lock:
            self._members[number].forward(warnings)

    def give_warnings(self) -> None:
        """In the user's own thread, where a filter may turn them into errors."""
        with contextlib.suppress(IndexError):
            while True:
                warn(self._warnings.popleft())

    def close(self) -> None:
        with self._lock:
            was_open, self._is_closed = self.is_open, True
        self._watcher.stop()
        for member in self._members:
            member.status.is_closed = True
        if was_open:
            self._close_actors()

    def _close_actors(self) -> None:
        """One that is still starting may never answer. Its store can be resumed as it is."""
        alive = [member for member in self._members if member.actor is not None]
        calls = [(m, m.actor.close_storage.remote()) for m in alive if not m.is_starting]
        deadline = time.monotonic() + self._timeout
        for member, call in calls:
            try:
                member.forward(ray.get(call, timeout=max(deadline - time.monotonic(), 0)))
            except RayError as error:
                member.forward([f"It could not be closed, but can be resumed: {cause_of(error)}"])
        for member in alive:
            ray.kill(member.actor)


def _current_job() -> tuple[str, str] | None:
    """None unless Ray is running. It differs after a shutdown and a new start."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()
