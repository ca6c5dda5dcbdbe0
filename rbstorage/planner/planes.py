"""Counting the distinct planes of one kind in example rows, and trying the codec on them."""

import math
from typing import Any

import numpy as np

from rbstorage.format.manifest import Column
from rbstorage.format.planes import PlaneKind
from rbstorage.format.schema import Batch, is_next
from rbstorage.format.shards.codecs import CODECS, trial_ratio
from rbstorage.geometry import planes_per_frame
from rbstorage.kernel import digests_of, find_distinct
from rbstorage.planner.profile import KindProfile
from rbstorage.trial import FEWEST_ROWS_TO_MEASURE

# In fewer rows, one still episode passes for a trend.
_FEWEST_ROWS_FOR_A_TREND = 2000
_MOST_KEPT_BYTES = 2**27
_MOST_TRIALS = 32
_PLANES_IN_A_RUN = 128
# Bytes a step that grow this much in each of two doublings are still rising.
_RISING = 1.1


class PlaneCounter:
    """The distinct planes of one kind, and the first and last time step that has each."""

    def __init__(self, kind: PlaneKind, columns: list[Column], codec: str, width: int) -> None:
        self._kind, self._columns, self._codec = kind, columns, codec
        own = [column for column in columns if not is_next(column.field.key)]
        self._colours = planes_per_frame(columns[0].layout)
        self._least_lag = width * max(len(own), 1) * self._colours
        self._first: dict[bytes, int] = {}
        self._last: dict[bytes, int] = {}
        self._seen_in: dict[int, set[bytes]] = {column.number: set() for column in columns}
        self._kept: list[bytes] = []
        self._kept_bytes = self._kept_steps = self._steps = self._first_step_planes = 0
        # All the planes are also tried in short runs, each noted by its last step and its ratio.
        self._run: list[bytes] = []
        self._runs: list[tuple[int, float]] = []

    def add(self, batch: Batch, place: int, step: int) -> None:
        for column in self._columns:
            values = batch[column.field.key].values[place : place + 1]
            for plane in self._distinct_planes(column, values):
                digest = digests_of([plane])
                self._seen_in[column.number].add(digest)
                self._last[digest] = step
                if digest not in self._first:
                    self._first[digest] = step
                    self._keep(bytes(plane))
        self._steps = step + 1
        if not step:
            self._first_step_planes = len(self._first)
        if self._kept_bytes < _MOST_KEPT_BYTES:
            self._kept_steps = self._steps
        if step and len(self._run) >= _PLANES_IN_A_RUN:
            self._runs.append((step, self._trial(self._run)))
            self._run = []

    def _keep(self, plane: bytes) -> None:
        if self._kept_bytes < _MOST_KEPT_BYTES:
            self._kept.append(plane)
            self._kept_bytes += len(plane)
        if self._kind.plane_bytes and len(self._run) < _PLANES_IN_A_RUN:
            self._run.append(plane)

    def _trial(self, planes: list[bytes]) -> float:
        """The store codes a plane against the one in its place a step earlier."""
        per_step = (len(self._first) - self._first_step_planes) / max(self._steps - 1, 1)
        lag = self._least_lag * max(round(per_step / self._least_lag), 1)
        return trial_ratio(planes, self._kind, self._codec, lag, self._colours)

    def _rise(self, steps: int) -> tuple[float, float] | None:
        """If the ratio rose in each of the last doublings: the latest, and the growth in each."""
        ends, ratios = np.array(self._runs).reshape(-1, 2).T
        spans = [ratios[(ends > steps >> at + 1) & (ends <= steps >> at)] for at in range(3)]
        if not all(map(len, spans)):
            return None
        last, middle, first = (float(span.mean()) for span in spans)
        if min(last / middle, middle / first) < _RISING:
            return None
        growth = last / middle
        # The last span's mean belongs to its middle, which is not yet the end.
        return min(last * math.sqrt(growth), 1), growth

    def _distinct_planes(self, column: Column, values: np.ndarray) -> Any:
        if column.layout is None:
            return list(dict.fromkeys(filter(None, values.flat)))
        plane, lags = (len(self._kind.shape), self._kind.plane_bytes), np.zeros(1, np.int64)
        arranged = column.layout.arrange(values, len(column.field.shape))
        return find_distinct([arranged], values.nbytes // plane[1], plane, lags).planes

    def profile(self, steps: int, width: int, max_rows: int) -> KindProfile | None:
        """None if the examples cannot tell: they are too few, or placeholders that never change."""
        # The first step brings whole stacks, which a ring pays for only once.
        later = {digest for digest, step in self._first.items() if step}
        rows = (steps - 1) * width
        if rows < FEWEST_ROWS_TO_MEASURE or (not later and self._kind.plane_bytes):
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
        first_planes = len(self._first) - steps * width * sum(new_planes.values())
        ratio, growth = self._rise(steps) or (self._ratio(), 1.0)
        plane_bytes = self._kind.plane_bytes
        return KindProfile(new_planes, plane_bytes, ratio, share, max(first_planes, 0), growth)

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

    def _ratio(self) -> float:
        """Each trial is a shard's worth, or two if it takes its reference from the one before."""
        planes, kind = self._kept, self._kind
        span = min(kind.slots * (2 if CODECS[self._codec].has_reference else 1), len(planes))
        starts = np.linspace(0, len(planes) - span, min(-(-len(planes) // span), _MOST_TRIALS))
        ratios = [self._trial(planes[at : at + span]) for at in starts.astype(int)]
        return min(float(np.mean(ratios)) * self._later_over_kept(), 1)

    def _later_over_kept(self) -> float:
        """How much worse the planes compress that came too late to be kept. At least 1."""
        ends, ratios = np.array(self._runs).reshape(-1, 2).T
        kept = ratios[ends <= self._kept_steps]
        later = ratios[ends > max(self._kept_steps, self._steps // 2)]
        return max(float(later.mean() / kept.mean()), 1) if len(kept) and len(later) else 1
