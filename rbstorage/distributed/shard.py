"""The handle on one shard that collectors write to. It outlasts the shard's actors.

It finds the current actor by its name. A call whose actor dies is sent again to the next one, and
the actor's `WriteLog` sees to it that a write still lands only once. Any other error would only
come again, and is raised at once.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import ray
from ray import exceptions

from rbstorage.adapter.compat.sharding import ActorHandleBuffer
from rbstorage.distributed import batches
from rbstorage.distributed.streams.stream import Stream, Token
from rbstorage.snapshot import Stats

NAMESPACE = "rbstorage"
PAUSE_SECONDS = 0.1
# How Ray tells that an actor, or the node that held its answer, is gone or out of reach.
ACTOR_IS_AWAY = (
    exceptions.RayActorError,
    exceptions.ActorUnschedulableError,
    exceptions.NodeDiedError,
    exceptions.OutOfMemoryError,
    exceptions.WorkerCrashedError,
    exceptions.ObjectLostError,
)


class Address(NamedTuple):
    name: str
    number: int
    timeout: float


@dataclass
class ShardStatus:
    """What the trainer knows of a shard. Handles in other processes never learn of it."""

    is_closed: bool = False
    # Why it does not serve, if Ray has said so.
    failure: Exception | None = None


def result_of(reference: Any, timeout: float | None = None) -> Any:
    """An error in the actor is raised as it is, with Ray's account of it as its cause."""
    try:
        return ray.get(reference, timeout=timeout)
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, exceptions.RayError):  # It must not pass for the actor's death.
            raise RuntimeError(str(error.cause)) from error
        raise error.cause from error


def cause_of(error: Exception) -> str:
    """Ray's message ends with that of the actor's own error."""
    return str(error).strip().rpartition("\n")[2]


def raise_timeout(message: str, failure: Exception | None) -> NoReturn:
    last = "" if failure is None else f" The last error was: {cause_of(failure)}"
    raise TimeoutError(message + last) from failure


class ShardBuffer(ActorHandleBuffer):
    """A `RayReplayBuffer` on one shard, with the shard's own indices. It can be pickled.

    Each copy is a writer of its own, whose rows no slice joins to those of another.
    """

    def __init__(self, address: Address, status: ShardStatus | None = None) -> None:
        self._address, self._status = address, status or ShardStatus()
        self._found, self._stream = None, Stream()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._address,)

    def __repr__(self) -> str:
        return f"Shard({self._address.number})"

    def _find_actor(self) -> Any:
        """None between one actor's death and the next one's start."""
        if self._status.is_closed:
            raise RuntimeError("This ShardedReplayBuffer is closed.")
        if not ray.is_initialized():  # Any call to Ray would start it.
            raise RuntimeError(f"Ray is not running in this process, so {self} cannot be reached.")
        if self._found is None:
            with contextlib.suppress(ValueError):
                self._found = ray.get_actor(self._address.name, NAMESPACE)
        return self._found

    def _actor_handle(self) -> Any:
        return _WaitingHandle(self)

    def submit(self, method: str, *args: Any, **kwargs: Any) -> "Call":
        return Call(self, method, args, kwargs)

    def submit_write(
        self, method: str, data: Any, options: dict[str, Any], token: Token, gaps: Sequence[int]
    ) -> "Call":
        packed = batches.pack(data, copies=True)
        return self.submit("write_once", token, method, packed, options, gaps)

    def extend(self, data: Any, **options: Any) -> Any:
        with self._stream.writing(data) as token:
            return self.submit_write("extend", data, options, token, ()).result()

    def add(self, data: Any) -> Any:
        with self._stream.writing(data) as token:
            return self.submit_write("add", data, {}, token, ()).result()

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

    @property
    def is_alive(self) -> bool:
        """False once the buffer is closed, if this handle is in the trainer's process."""
        return not self._status.is_closed

    def client(self) -> "ShardBuffer":
        """Return another handle on this shard, for another writer."""
        return ShardBuffer(self._address, self._status)

    def close(self) -> None:
        raise RuntimeError("Close the ShardedReplayBuffer, and not one of its shards.")

    def _refuse_change(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "A shard takes no transform, and no other storage, sampler or writer: it would lose "
            "them when its actor restarts. Give the sampler to ShardedReplayBuffer, and transform "
            "rows before extend or after sample."
        )

    append_transform = insert_transform = _refuse_change
    set_storage = set_sampler = set_writer = _refuse_change


class _WaitingHandle:
    """Stands in for Ray's handle in torchrl's own methods, which try once and wait for ever.

    Its `remote` returns only a reference that has its answer already.
    """

    def __init__(self, shard: ShardBuffer) -> None:
        self._shard = shard

    def __getattr__(self, method: str) -> Any:
        def remote(*args: Any, **kwargs: Any) -> Any:
            (call := self._shard.submit(method, *args, **kwargs)).result()
            return call.reference

        return SimpleNamespace(remote=remote)


class Call:
    """A call that is under way."""

    def __init__(
        self, shard: ShardBuffer, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._shard, self._method, self._args, self._kwargs = shard, method, args, kwargs
        self._deadline = time.monotonic() + shard._address.timeout
        self._send()

    def _send(self) -> None:
        actor = self._shard._find_actor()
        self.reference: Any = None
        if actor is not None:
            self.reference = getattr(actor, self._method).remote(*self._args, **self._kwargs)

    def result(self) -> Any:
        shard, failure = self._shard, None
        while True:
            try:
                if self.reference is not None:
                    return result_of(self.reference, max(self._deadline - time.monotonic(), 0))
            except exceptions.GetTimeoutError:
                break
            except ACTOR_IS_AWAY as error:
                shard._found, failure = None, error
            time.sleep(PAUSE_SECONDS)
            if time.monotonic() > self._deadline:
                break
            self._send()
        raise_timeout(
            f"Shard {shard._address.number} has not answered in {shard._address.timeout:g} s. Its "
            "node may be stuck, or the buffer closed. The call may yet take effect. If the shard "
            "only needs more time, give the buffer a larger timeout.",
            shard._status.failure or failure,
        )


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
