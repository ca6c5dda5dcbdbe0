"""A replay buffer's private parts: its members, transforms and hooks, and what reads episodes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensordict.utils import unravel_key
from torchrl.data import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RoundRobinWriter,
    SliceSampler,
    TensorDictMaxValueWriter,
)

from rbstorage.boundaries import NEXT_DONE, SAMPLER_ID_KEYS, end_flags, says_terminated
from rbstorage.errors import damage_error
from rbstorage.format.manifest import Column
from rbstorage.format.paths import BUFFER_METADATA
from rbstorage.format.schema import INDEX_KEY, Key
from rbstorage.system import paths

# Room for the small files of a sampler and a writer.
_FIXED_BYTES = 2**16
_PRIORITY_FILES = (
    "sampler/sampler_metadata.json",
    "sampler/sumtree.memmap",
    "sampler/mintree.memmap",
)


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


def parts_of(rb: Any) -> list[Any]:
    """The buffer, its sampler and its writer, and the members of those two in an ensemble."""
    sampler, writer = rb._sampler, rb._writer
    members = [*getattr(sampler, "_samplers", ()), *getattr(writer, "_writers", ())]
    return [rb, sampler, writer, *members]


def has_transforms(rb: Any) -> bool:
    return bool(len(rb._transform or ()))


def is_consuming(rb: Any) -> bool:
    """Whether sampled rows are freed for the next writes."""
    return hasattr(rb, "_is_consuming") and bool(rb._is_consuming())


def has_ranking_writer(storage: Any) -> bool:
    return any(isinstance(rb._writer, TensorDictMaxValueWriter) for rb in buffers_of(storage))


class EpisodeReader:
    """A sampler, sample unit, transform or buffer of torchrl's, as a `ReadsEpisodes`."""

    def __init__(self, part: Any, flag_attribute: str) -> None:
        self._part, self._flag_attribute = part, flag_attribute
        self.name, is_sampler = type(part).__name__, isinstance(part, SliceSampler)
        self.id_keys = (
            episode_keys(part)[0] if is_sampler else as_keys([getattr(part, "traj_key", None)])
        )
        self.prefers_ids = is_sampler and bool(part._fetch_traj)
        self.is_fragmented = bool(getattr(part, "fragmented", False))

    @property
    def flag_keys(self) -> list[Key]:
        keys = getattr(self._part, "end_keys", None)
        return as_keys(keys or [getattr(self._part, self._flag_attribute, NEXT_DONE)])

    def read_truncation_too(self, columns: Sequence[Column]) -> None:
        """If it reads only flags that may mean "terminated", have it read one that a cut sets."""
        keys = self.flag_keys
        if not keys or not all(says_terminated(key) or key == ("done",) for key in keys):
            return
        marked = (column.field.key for column in end_flags(columns))
        beside = [key for key in marked if key[:-1] == keys[0][:-1]]
        beside.sort(key=lambda key: key[-1] != "done")
        if beside and hasattr(self._part, "end_keys"):
            self._part.end_keys = tuple(map(unravel_key, (*keys, beside[0])))
        elif beside and beside[0][-1] == "done":
            setattr(self._part, self._flag_attribute, unravel_key(beside[0]))


def episode_readers(rb: Any) -> list[EpisodeReader]:
    unit, readers = getattr(rb, "_sample_unit", None), []
    if isinstance(rb._sampler, SliceSampler):
        readers.append(EpisodeReader(rb._sampler, "end_key"))
    if unit is not None and type(unit).__name__ != "Transition":
        readers.append(EpisodeReader(unit, "done_key"))
    if hasattr(rb, "her_ratio"):
        readers.append(EpisodeReader(rb, "end_key"))
    joining = (
        each for each in rb._transform or () if type(each).__name__ == "NextStateReconstructor"
    )
    return [*readers, *(EpisodeReader(each, "done_key") for each in joining)]


def episode_keys(sampler: Any) -> tuple[list[Key], list[Key]]:
    """The keys of trajectory ids, of which the first that is present counts, and of end flags."""
    ids: list[Any] = [*SAMPLER_ID_KEYS]
    flags: list[Any] = [NEXT_DONE]
    if isinstance(sampler, SliceSampler):
        ids = ids if sampler.traj_key is None else [sampler.traj_key]
        flags = getattr(sampler, "end_keys", None) or [sampler.end_key]
    return as_keys(ids), as_keys(flags)


def as_keys(keys: list[Any]) -> list[Key]:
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


def check_saved_parts(rb: Any, path: Path) -> None:
    """Say what is wrong with the checkpoint at `path`, where torchrl would only fail to read it."""
    names = [BUFFER_METADATA]
    if type(rb._writer).loads in (RoundRobinWriter.loads, TensorDictMaxValueWriter.loads):
        names.append("writer/metadata.json")
    if type(rb._sampler) in (PrioritizedSampler, PrioritizedSliceSampler):
        # With none of them, it was saved with another sampler.
        names += _PRIORITY_FILES if any(os.path.exists(path / n) for n in _PRIORITY_FILES) else ()
    for name in names:
        if not paths.file_bytes(path / name):
            raise damage_error(
                f"{path / name} is missing or empty.",
                "Nothing was changed. Use another checkpoint, or load the rows alone with "
                f"rb.storage.loads({str(path / 'storage')!r}).",
            )
    is_ranking = type(rb._writer) is TensorDictMaxValueWriter
    if is_ranking and "rank_key" not in paths.read_text(path / "writer" / "metadata.json"):
        raise ValueError(
            f"{path} was saved with another writer, so it has no ranks for a "
            "TensorDictMaxValueWriter. Nothing was changed. Read it with rbstorage.open, and "
            "extend this buffer with its rows."
        )


def index_column(columns: Sequence[Column]) -> Column | None:
    """torchrl's writers keep each row's place in its "index" key."""
    named = (column for column in columns if column.field.key == INDEX_KEY)
    return next((c for c in named if c.kind is None and c.field.dtype == "int64"), None)
