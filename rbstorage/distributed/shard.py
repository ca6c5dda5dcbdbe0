"""The handle on one shard that collectors write to. It outlasts the shard's actors.

It finds the current actor by its name. A call whose actor dies is sent again to the next one, and
the actor's `WriteLog` sees to it that a write still lands only once.
"""

import contextlib
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from rbstorage.adapter.compat.sharding import ActorHandleBuffer
from rbstorage.distributed import batches
from rbstorage.snapshot import Stats

NAMESPACE = "rbstorage"
PAUSE_SECONDS = 0.1


class Address(NamedTuple):
    name: str
    number: int
    timeout: float


def result_of(reference: Any, timeout: float | None = None) -> Any:
    """An error in the actor is raised as it is, with Ray's account of it as its cause."""
    try:
        return ray.get(reference, timeout=timeout)
    except RayTaskError as error:
        raise error.cause from error


class Shard(ActorHandleBuffer):
    """A `RayReplayBuffer` on one shard, with the shard's own indices. It can be pickled."""

    def __init__(self, address: Address) -> None:
        self._address, self._found, self.is_closed = address, None, False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._address,)

    def __repr__(self) -> str:
        return f"Shard({self._address.number})"

    def _find_actor(self) -> Any:
        """None between one actor's death and the next one's start."""
        if self.is_closed:
            raise RuntimeError("This ShardedReplayBuffer is closed.")
        if not ray.is_initialized():  # Any call to Ray would start it.
            raise RuntimeError(f"Ray is not running in this process, so {self} cannot be reached.")
        if self._found is None:
            with contextlib.suppress(ValueError):
                self._found = ray.get_actor(self._address.name, NAMESPACE)
        return self._found

    def _current_actor(self) -> Any:
        """torchrl's own methods try only once, so they must not get an actor that has died."""
        self._found, deadline = None, time.monotonic() + self._address.timeout
        while (actor := self._find_actor()) is None:
            self._pause(deadline)
        return actor

    def _pause(self, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise self._timeout_error()
        time.sleep(PAUSE_SECONDS)

    def _timeout_error(self) -> TimeoutError:
        return TimeoutError(
            f"Shard {self._address.number} has not answered in {self._address.timeout:g} s. Its "
            "node may be stuck, or the buffer closed. The call may yet take effect. If the shard "
            "only needs more time, give the buffer a larger timeout."
        )

    def submit(self, method: str, *args: Any) -> "Call":
        return Call(self, method, args)

    def submit_write(self, method: str, data: Any, options: dict[str, Any], token: bytes) -> "Call":
        return self.submit("write_once", token, method, batches.pack(data), options)

    def extend(self, data: Any, **options: Any) -> Any:
        return self.submit_write("extend", data, options, uuid.uuid4().bytes).result()

    def add(self, data: Any) -> Any:
        return self.submit_write("add", data, {}, uuid.uuid4().bytes).result()

    def __len__(self) -> int:
        return int(self.submit("__len__").result())

    @property
    def write_count(self) -> int:
        """Collectors ask for it at every step of their random start."""
        return int(self.submit("_getattr", "write_count").result())

    @property
    def node_id(self) -> str:
        """That of the Ray node which has the shard now."""
        return str(self.submit("node_id").result())

    def storage_stats(self) -> Stats:
        """As `SafeMemmapStorage.stats`."""
        return self.submit("storage_stats").result()

    def client(self) -> "Shard":
        return self

    def close(self) -> None:
        raise RuntimeError("Close the ShardedReplayBuffer, and not one of its shards.")


class Call:
    """A call that is under way."""

    def __init__(self, shard: Shard, method: str, args: tuple[Any, ...]) -> None:
        self._shard, self._method, self._args = shard, method, args
        self._deadline = time.monotonic() + shard._address.timeout
        self._send()

    def _send(self) -> None:
        actor = self._shard._find_actor()
        self._reference: Any = None
        if actor is not None:
            self._reference = getattr(actor, self._method).remote(*self._args)

    def result(self) -> Any:
        while True:
            try:
                if self._reference is not None:
                    return result_of(self._reference, max(self._deadline - time.monotonic(), 0))
            except GetTimeoutError:
                raise self._shard._timeout_error() from None
            except RayError:
                self._shard._found = None
            self._shard._pause(self._deadline)
            self._send()


def results_of(calls: Mapping[int, Call]) -> Iterator[tuple[int, Any]]:
    """Each call that succeeds, by its shard. Once all have ended, it raises the first error."""
    errors = []
    for number, call in calls.items():
        try:
            result = call.result()
        except Exception as error:
            errors.append(error)
        else:
            yield number, result
    if errors:
        raise errors[0]
