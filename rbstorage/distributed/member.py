"""The trainer's record of one shard: its current actor, and whether that can be called.

A shard *serves* from when its actor first answers until a call to it fails or gets no answer in
time. The actor is asked for a report, over and over. An answer lets the shard serve again, and news
of the actor's death makes it due for another.

Ray can restart an actor by itself, but only with its first arguments and its first choice of node.
A new one needs the latest checkpoint, and must stay on the node that now has its directory.
"""

import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, GetTimeoutError, RayError

from rbstorage.distributed.actor import (
    CHECKPOINT,
    DIRECTORY,
    ActorRestart,
    Config,
    Report,
    ShardActor,
)
from rbstorage.distributed.placement import Node
from rbstorage.distributed.remote_config import RemoteConfig
from rbstorage.distributed.shard import NAMESPACE, Address, ShardStatus, cause_of, result_of
from rbstorage.errors import printable

_LONGEST_PAUSE_SECONDS = 30
_WHY_SLOW = "Other work may hold the resources of remote_config, or the timeout may be too short."


class Launcher:
    """Starts the actors of one buffer."""

    def __init__(self, config: Config, remote_config: RemoteConfig) -> None:
        self._config, self._actor_class = config, ray.remote(ShardActor)
        self._options = remote_config.options | {"namespace": NAMESPACE, "max_restarts": 0}
        self._actor_class.options(**self._options)  # Ray checks their values here.

    def launch(self, address: Address, node: Node, restart: ActorRestart | None) -> Any:
        options = self._options | {"name": address.name, "scheduling_strategy": node.strategy}
        arguments = (self._config, address.number, node, restart)
        return self._actor_class.options(**options).remote(*arguments)


class Member:
    """Only its methods change it, and callers hold the supervisor's lock."""

    def __init__(
        self, address: Address, node: Node, launcher: Launcher, warn: Callable[[str], None]
    ) -> None:
        self._address, self._launcher, self._warn = address, launcher, warn
        self.number, self.node = address.number, node
        # Where it last served, and the name of that disk.
        self.home, self.volume = node, ""
        self.actor: Any = None
        self.is_serving, self.status = False, ShardStatus()
        # The report that has been asked for.
        self._pending: Any = None
        # Until `actor` first answers.
        self.is_starting, self._start_deadline = True, 0.0
        self._restart: ActorRestart | None = None
        self._failed_starts, self._next_start = 0, 0.0
        self._has_had_rows = False
        self._forwarded: set[str] = set()

    def __str__(self) -> str:
        return f"Shard {self.number} on {self.node.name}"

    @property
    def is_due(self) -> bool:
        return self.actor is None and time.monotonic() >= self._next_start

    def start(self, node: Node, restart: ActorRestart | None) -> None:
        self.actor = self._launcher.launch(self._address, node, restart)
        self.node, self._restart, self._forwarded = node, restart, set()
        self.is_starting, self._start_deadline = True, time.monotonic() + self._address.timeout
        self._pending = self.actor.report.remote()

    def wait_for_start(self) -> None:
        try:
            report = result_of(self._pending, max(self._start_deadline - time.monotonic(), 0))
        except GetTimeoutError:
            seconds = self._address.timeout
            raise TimeoutError(f"{self} has not started in {seconds:g} s. {_WHY_SLOW}") from None
        except RayError as error:
            raise RuntimeError(f"{self} could not start: {cause_of(error)}") from error
        self._pending = None
        self._note_answer(report)

    def check(self) -> None:
        """Take the report if it has come, and ask for the next. It never waits for the actor."""
        if self._pending is None:
            self._pending = self.actor.report.remote()
        elif ray.wait([self._pending], timeout=0)[0]:
            pending, self._pending = self._pending, None
            try:
                self._note_answer(result_of(pending))
            except ActorUnavailableError as error:
                self.suspend("cannot be reached", error)
            except RayError as error:
                self._note_death(error)
        elif self.is_starting and time.monotonic() > self._start_deadline:
            self._start_deadline = float("inf")
            self._warn(f"{self} has not started again in {self._address.timeout:g} s. {_WHY_SLOW}")

    def _note_answer(self, report: Report) -> None:
        if self.is_starting:
            self.home, self.volume, self._failed_starts = self.node, report.volume, 0
            if self._restart is not None:
                self._tell_of_return(self._restart, report)
        elif not self.is_serving:
            _say(f"{self} answers again.")
        self.is_starting, self.is_serving, self.status.failure = False, True, None
        self._has_had_rows |= report.rows > 0
        self.forward(report.warnings)

    def _tell_of_return(self, restart: ActorRestart, report: Report) -> None:
        back = f"{self} is back with {report.rows:,} rows from its {report.source}"
        checkpoint = restart.checkpoint and restart.checkpoint.parent
        if report.source == DIRECTORY:
            _say(f"{back}.")
        elif report.source == CHECKPOINT:
            self._warn(f"{back} in {checkpoint}. Its later rows are lost.")
        elif self._has_had_rows or restart.has_moved:
            saved = f"its part of {checkpoint}" if checkpoint else "a checkpoint"
            self._warn(f"{self} is back empty: it found no rows in its directory, nor {saved}.")
        else:
            _say(f"{self} is back. It has no rows yet.")

    def forward(self, warnings: Iterable[str]) -> None:
        """Give each of the actor's own warnings once."""
        for message in warnings:
            if message not in self._forwarded:
                self._forwarded.add(message)
                self._warn(f"{self}: {message}")

    def _note_death(self, error: RayError) -> None:
        self.suspend("has died", error)
        ray.kill(self.actor)
        self.actor = None
        if self.is_starting:
            self._failed_starts += 1
            pause = min(2**self._failed_starts - 2, _LONGEST_PAUSE_SECONDS)
            self._next_start = time.monotonic() + pause
            # The first may only have met a node that was not yet known to be gone.
            if self._failed_starts == 2:
                self._warn(f"{self} cannot start, and will be tried again: {cause_of(error)}")

    def note_failure(self, failure: Exception) -> None:
        self.status.failure = failure

    def suspend(self, why: str, failure: Exception | None) -> None:
        if failure is not None:
            self.note_failure(failure)
        if self.is_serving:
            self.is_serving, self._pending = False, None
            self._warn(
                f"{self} {why}. Until it is back, samples come from the other shards, and writes "
                "to it wait."
            )


def _say(sentence: str) -> None:
    print(printable(f"rbstorage: {sentence}"), file=sys.stderr, flush=True)
