"""Showing a store's cuts to the samplers and transforms of torchrl that read episodes."""

from typing import Any

from rbstorage.adapter.compat import buffers, samplers
from rbstorage.adapter.compat.buffers import EpisodeReader
from rbstorage.boundaries import mark_cuts


def readers_of(rb: Any) -> list[EpisodeReader]:
    """Return those of every buffer on the storage of `rb`."""
    others = (each for each in buffers.buffers_of(rb.storage) if each is not rb)
    return [reader for each in (rb, *others) for reader in buffers.episode_readers(each)]


def end_cut_episodes(rb: Any, truncate: bool | None) -> None:
    """As `mark_cuts`, for every buffer on the storage of `rb`."""
    storage = rb.storage
    if not len(storage):
        return
    # A consuming buffer replaces any rows, so a missing write number is no loss.
    mark_cuts(storage._store, readers_of(rb), truncate, has_gaps=not buffers.is_consuming(rb))
    for each in buffers.buffers_of(storage):
        samplers.forget_cached_episodes(each)
        if truncate is not False:
            samplers.end_stream(each.sampler)
