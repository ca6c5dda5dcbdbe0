"""A replay buffer's private parts: its members, locks, transforms and hooks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torchrl.data import RoundRobinWriter, SliceSampler, TensorDictMaxValueWriter

from rbstorage.format.schema import Key

# Room for the small files of a sampler and a writer.
_FIXED_BYTES = 2**16


def buffers_of(storage: Any) -> list[Any]:
    """The buffers that were built on `storage`. One that got it by `set_storage` is missing."""
    return [each for each in storage._attached_entities if hasattr(each, "_writer")]


def is_local_buffer(rb: Any) -> bool:
    """False for anything else, such as a buffer that lives in a Ray actor."""
    return hasattr(rb, "_replay_lock")


def member_storages(storage: Any) -> Sequence[Any]:
    """The storages of an ensemble, or else the one itself."""
    return getattr(storage, "_storages", [storage])


def member_buffers(rb: Any) -> Sequence[Any]:
    return getattr(rb, "_rbs", None) or ()


def has_transforms(rb: Any) -> bool:
    return bool(len(rb._transform or ()))


def is_consuming(rb: Any) -> bool:
    """Whether sampled rows are freed for the next writes."""
    return hasattr(rb, "_is_consuming") and bool(rb._is_consuming())


def is_resumable(storage: Any) -> bool:
    """Whether its writers need no state beyond what the store has."""
    attached = buffers_of(storage)
    return bool(attached) and all(isinstance(rb._writer, RoundRobinWriter) for rb in attached)


def has_ranking_writer(storage: Any) -> bool:
    return any(isinstance(rb._writer, TensorDictMaxValueWriter) for rb in buffers_of(storage))


def reads_trajectories(rb: Any) -> bool:
    """Whether a sample has rows that follow one another."""
    unit = getattr(rb, "_sample_unit", None)
    is_one_row = unit is None or type(unit).__name__ == "Transition"
    return isinstance(rb._sampler, SliceSampler) or not is_one_row


def episode_keys(sampler: Any) -> tuple[list[Key], list[Key]]:
    """The keys of trajectory ids, of which the first that is present counts, and of end flags."""
    ids: list[Any] = [("collector", "traj_ids"), "episode"]
    flags: list[Any] = [("next", "done")]
    if isinstance(sampler, SliceSampler):
        ids = ids if sampler.traj_key is None else [sampler.traj_key]
        flags = getattr(sampler, "end_keys", None) or [sampler.end_key]
    return _as_tuples(ids), _as_tuples(flags)


def _as_tuples(keys: list[Any]) -> list[Key]:
    return [(key,) if isinstance(key, str) else tuple(key) for key in keys if key is not None]


def save_hooks(checkpointer: Any) -> Sequence[Any]:
    return checkpointer._save_hooks


def load_hooks(checkpointer: Any) -> Sequence[Any]:
    return checkpointer._load_hooks


def sampler_and_writer_bytes(rb: Any) -> int:
    """The disk that `rb.dumps` takes beside the storage.

    It must be checked beforehand: torchrl writes through mappings, where a full disk is SIGBUS.
    """
    size = 0
    for buffer in member_buffers(rb) or (rb,):
        sampler, writer, rows = buffer._sampler, buffer._writer, len(buffer._storage)
        # Two trees of float64, a list of rows, pairs of a rank and a row, and generations.
        size += _FIXED_BYTES + 16 * getattr(sampler, "_max_capacity", 0)
        size += 8 * rows * hasattr(sampler, "_sample_list")
        size += 16 * rows * hasattr(writer, "_current_top_values")
        size += getattr(getattr(writer, "_generation", None), "nbytes", 0)
    return size


@contextlib.contextmanager
def locked(rb: Any) -> Iterator[None]:
    """Keep other threads out of the buffer, and other processes too if it is shared."""
    with rb._replay_lock, rb._write_lock:
        yield


@contextlib.contextmanager
def paused_for_saving(rb: Any) -> Iterator[None]:
    """Hold the buffer and its members still, so that `rb.dumps` sees all parts at one moment."""
    with contextlib.ExitStack() as held:
        # Prefetch threads need the locks, so they must finish first.
        if hasattr(rb, "_capture_prefetch_state"):
            held.enter_context(rb._capture_prefetch_state(clone_queue=False))
        for buffer in (rb, *member_buffers(rb)):
            held.enter_context(buffer._replay_lock)
            held.enter_context(buffer._write_lock)
            if getattr(buffer._sampler, "_max_priority", (0,))[0] is None:
                # torchrl cannot save "no priority yet", which acts as a highest priority of 1.
                buffer._sampler._max_priority = (1.0, 0)
                held.callback(setattr, buffer._sampler, "_max_priority", None)
        yield
