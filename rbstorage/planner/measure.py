"""Measuring how much example rows share, and how well their frames compress."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rbstorage.format.manifest import Column
from rbstorage.format.planes import PlaneKind
from rbstorage.format.schema import Batch, show_keys
from rbstorage.format.shards.codecs import CODECS, trial_ratio
from rbstorage.geometry import planes_per_frame, planes_per_row
from rbstorage.kernel import digests_of, find_distinct, find_distinct_texts
from rbstorage.options import Options
from rbstorage.planner.profile import (
    KindProfile,
    Profile,
    assume_kind,
    columns_of,
    manifest_for,
    trial_codec,
)
from rbstorage.planner.sources import RolloutLength, examples_of

_USUAL_ROLLOUT = RolloutLength(fewest_rows=500, most_rows=8000, seconds=15)
_FEWEST_ROWS_WANTED = 64
_FEWEST_ROWS_TO_MEASURE = 16
# In fewer rows, one still episode passes for a trend.
_FEWEST_ROWS_FOR_A_TREND = 2000
_MOST_KEPT_BYTES = 2**27
_MOST_TRIALS = 32


class _PlaneCounter:
    """The distinct planes of one kind, and the first and last time step that has each."""

    def __init__(self, kind: PlaneKind, columns: list[Column], codec: str) -> None:
        self._kind, self._columns, self._codec = kind, columns, codec
        self._first: dict[bytes, int] = {}
        self._last: dict[bytes, int] = {}
        self._seen_in: dict[int, set[bytes]] = {column.number: set() for column in columns}
        self._kept: list[bytes] = []
        self._kept_bytes = 0

    def add(self, batch: Batch, place: int, step: int) -> None:
        for column in self._columns:
            values = batch[column.field.key].values[place : place + 1]
            for plane in self._distinct_planes(column, values):
                digest = digests_of([plane])
                self._seen_in[column.number].add(digest)
                self._last[digest] = step
                if digest not in self._first:
                    self._first[digest] = step
                    if self._kept_bytes < _MOST_KEPT_BYTES:
                        self._kept.append(bytes(plane))
                        self._kept_bytes += len(plane)

    def _distinct_planes(self, column: Column, values: np.ndarray) -> Any:
        if column.layout is None:
            return find_distinct_texts([values], values.size).planes
        plane, lags = (len(self._kind.shape), self._kind.plane_bytes), np.zeros(1, np.int64)
        arranged = column.layout.arrange(values, len(column.field.shape))
        return find_distinct([arranged], values.nbytes // plane[1], plane, lags).planes

    def profile(self, steps: int, width: int, max_rows: int) -> KindProfile | None:
        """None if the examples cannot tell: they are too few, or placeholders that never change."""
        # The first step brings whole stacks, which a ring pays for only once.
        later = {digest for digest, step in self._first.items() if step}
        rows = (steps - 1) * width
        if rows < _FEWEST_ROWS_TO_MEASURE or (not later and self._kind.plane_bytes):
            return None
        new_planes = {}
        for number, digests in self._seen_in.items():
            new_planes[number] = len(later & digests) / rows
            later -= digests
        if not self._kind.plane_bytes:
            return KindProfile(new_planes, self._kept_bytes / max(len(self._kept), 1))
        share = 1.0
        if _FEWEST_ROWS_FOR_A_TREND <= steps * width < max_rows:
            share = self._share_after_doubling(steps) ** math.log2(max_rows / rows)
        return KindProfile(new_planes, self._kind.plane_bytes, self._ratio(width), share)

    def _share_after_doubling(self, steps: int) -> float:
        """Frames recur more in a longer run. This says how much, to scale up to a full ring.

        It is the planes of the whole rollout over those of its two halves taken apart: what is
        left of the new planes a step when the length doubles. Each further doubling is taken to
        leave the same share.
        """
        first = np.fromiter(self._first.values(), np.int64)
        last = np.fromiter(self._last.values(), np.int64)
        at_start, middle = np.count_nonzero(first == 0), steps // 2
        halves = np.count_nonzero(first < middle) + np.count_nonzero(last >= middle) - 2 * at_start
        return float(np.clip((len(first) - at_start) / max(int(halves), 1), 0.5, 1))

    def _ratio(self, width: int) -> float:
        """Each trial is a shard's worth, or two if it takes its reference from the one before."""
        planes, kind = self._kept, self._kind
        span = min(kind.slots * (2 if CODECS[self._codec].has_reference else 1), len(planes))
        starts = np.linspace(0, len(planes) - span, min(-(-len(planes) // span), _MOST_TRIALS))
        own = [column for column in self._columns if column.field.key[:1] != ("next",)]
        colours = planes_per_frame(self._columns[0].layout)
        lag = width * max(len(own), 1) * colours
        trials = (planes[at : at + span] for at in starts.astype(int))
        ratios = [trial_ratio(each, kind, self._codec, lag, colours) for each in trials]
        return min(float(np.mean(ratios)), 1)


def _length(source: Any, max_size: int, rollout_steps: int | None) -> RolloutLength:
    """More rows than the ring holds would show sharing that it never sees."""
    most_rows = max(max_size, _FEWEST_ROWS_WANTED)
    if rollout_steps is not None:
        return RolloutLength(1, min(rollout_steps, most_rows))
    if not hasattr(source, "rollout"):
        return RolloutLength(1, most_rows)
    usual = _USUAL_ROLLOUT
    return RolloutLength(usual.fewest_rows, min(usual.most_rows, most_rows), usual.seconds)


def measure(
    source: Any,
    options: Options,
    policy: Any = None,
    rollout_steps: int | None = None,
    report: Callable[[float], None] = lambda share: None,
) -> Profile:
    """`report` is told what share of a rollout is done."""
    length = _length(source, options.max_size, rollout_steps)
    examples = examples_of(source, options.ndim, length, policy, report)
    manifest = manifest_for(examples.fields, examples.env_shape, options)
    counters = [
        _PlaneCounter(kind, columns_of(manifest, at), trial_codec(options))
        for at, kind in enumerate(manifest.kinds)
    ]
    steps, width = 0, math.prod(examples.env_shape)
    for piece in examples.pieces if counters else ():
        for place in range(len(next(iter(piece.values())).values)):
            for counter in counters:
                counter.add(piece, place, steps)
            steps += 1

    kinds, assumed = [], []
    measured = [f"keys and shapes, from {examples.origin}"]
    for number, counter in enumerate(counters):
        kind = counter.profile(steps, width, manifest.max_rows)
        if kind is None:
            kind, notes = assume_kind(manifest, number, options)
            assumed += notes
        elif manifest.kinds[number].plane_bytes:
            columns = columns_of(manifest, number)
            names = show_keys([column.field.key for column in columns], 2)
            per_frame = planes_per_frame(columns[0].layout)
            new, held = sum(kind.new_planes.values()), planes_per_row(columns, number)
            measured.append(
                f"in {steps * width:,} steps, each added {new / per_frame:.2f} new frames to the "
                f"{held / per_frame:g} that a row holds in {names}"
            )
            if kind.distinct_share < 0.995:
                assumed.append(
                    "frames recur more in a longer run, which makes the full buffer "
                    f"{1 - kind.distinct_share:.0%} smaller (the peak and the verdict do not rely "
                    "on this)"
                )
        kinds.append(kind)
    if any(kind.ratio is not None for kind in kinds):
        assumed.append("later frames are like these (the peak allows for some worse compression)")
    return Profile(manifest, tuple(kinds), width, tuple(measured), tuple(assumed))
