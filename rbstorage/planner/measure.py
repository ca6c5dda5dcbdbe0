"""Measuring how much example rows share, and how well their frames compress."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.schema import Batch, is_next_of, next_key, show_keys
from rbstorage.geometry import planes_per_frame, planes_per_row, sharing_all
from rbstorage.options import Options
from rbstorage.planner.planes import PlaneCounter
from rbstorage.planner.profile import (
    KindProfile,
    Profile,
    as_stacks,
    assume_kind,
    columns_of,
    manifest_for,
    trial_codec,
    with_all,
)
from rbstorage.planner.sources import RolloutLength, examples_of
from rbstorage.space.sharing import is_spoiled_stack, spoiled_stack_advice

_USUAL_ROLLOUT = RolloutLength(fewest_rows=500, most_rows=8000, seconds=15)
_FEWEST_ROWS_WANTED = 64
_STEPS_COMPARED = 16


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
    width, first = math.prod(examples.env_shape), next(examples.pieces, {})
    manifest = manifest_for(examples.fields, examples.env_shape, options, first)
    meters = [_Meter(manifest, options, width)]
    if options.find_images and not options.shares_all:
        shared = sharing_all(options)
        other = manifest_for(examples.fields, examples.env_shape, shared, first)
        if other.columns != manifest.columns:
            meters.append(_Meter(other, shared, width))
    if first and any(meter.counters for meter in meters):
        for piece in itertools.chain([first], examples.pieces):
            for meter in meters:
                meter.add(piece)
    profile, *others = (meter.profile(examples.origin) for meter in meters)
    return replace(profile, alternatives=(*profile.alternatives, *map(with_all, others)))


class _Meter:
    """The measurement for one choice of which keys are frames."""

    def __init__(self, manifest: Manifest, options: Options, width: int) -> None:
        self._manifest, self._options, self._width = manifest, options, width
        self.counters = [
            PlaneCounter(kind, columns_of(manifest, at), trial_codec(options), width)
            for at, kind in enumerate(manifest.kinds)
        ]
        self._steps = 0
        # The latest piece, unless that is very short, and its steps.
        self._latest: Batch = {}
        self._latest_steps = 0

    def add(self, piece: Batch) -> None:
        count = len(next(iter(piece.values())).values)
        for place in range(count):
            for counter in self.counters:
                counter.add(piece, place, self._steps)
            self._steps += 1
        if count >= min(_STEPS_COMPARED, self._latest_steps):
            self._latest, self._latest_steps = piece, count

    def profile(self, origin: str) -> Profile:
        manifest, rows = self._manifest, self._steps * self._width
        kinds, assumed, unmeasured = [], [], []
        advice: list[str] = []
        measured = [f"keys and shapes, from {origin}"]
        for number, counter in enumerate(self.counters):
            kind = counter.profile(self._steps, self._width, manifest.max_rows)
            if kind is None:
                kind, notes = assume_kind(manifest, number, self._options)
                assumed += notes
                unmeasured.append(number)
            elif manifest.kinds[number].plane_bytes:
                measured += self._findings(number, kind)
                assumed += _assumptions(kind)
                advice += self._sharing_advice(number, kind)
            kinds.append(kind)
        if any(kind.ratio is not None for kind in kinds):
            assumed.append(
                "later frames are like these (the peak allows for some worse compression)"
            )
        notes_and_rows = (tuple(measured), tuple(assumed), rows, tuple(advice))
        profile = Profile(manifest, tuple(kinds), self._width, *notes_and_rows)
        return replace(profile, alternatives=tuple(as_stacks(profile, self._options, unmeasured)))

    def _findings(self, number: int, kind: KindProfile) -> Iterator[str]:
        columns = columns_of(self._manifest, number)
        names = show_keys([column.field.key for column in columns], 2)
        per_frame = planes_per_frame(columns[0].layout)
        new, held = sum(kind.new_planes.values()), planes_per_row(columns, number)
        yield (
            f"in {self._steps * self._width:,} steps, each added {new / per_frame:.2f} new frames "
            f"to the {held / per_frame:g} that a row holds in {names}"
        )
        if kind.growth > 1:
            yield (
                f"their bytes a step were still rising, by {kind.growth - 1:.0%} as the steps "
                "doubled; the figures allow for that to go on"
            )

    def _sharing_advice(self, number: int, kind: KindProfile) -> Iterator[str]:
        columns = {column.field.key: column for column in columns_of(self._manifest, number)}
        for key, column in columns.items():
            twin = columns.get(next_key(key, columns))
            twin = twin if twin and twin.row_shape == column.row_shape else None
            if is_next_of(key, columns):
                continue
            before, after = self._planes(column), self._planes(twin or column)
            if twin is None:
                before, after = before[:-1], after[1:]
            both = [column, twin] if twin else [column]
            new_planes = sum(kind.new_planes[each.number] for each in both)
            if is_spoiled_stack(before, after, new_planes, after_is_next=twin is not None):
                colours = planes_per_frame(column.layout)
                frames = planes_per_row(both, number) / colours
                yield spoiled_stack_advice([key], new_planes / colours, frames)

    def _planes(self, column: Column) -> np.ndarray:
        """Of the first environment's latest steps."""
        values = self._latest[column.field.key].values[-_STEPS_COMPARED:]
        values = values.reshape(len(values), -1, *column.field.shape)[:, 0]
        arranged = (
            column.layout.arrange(values, len(column.field.shape)) if column.layout else values
        )
        return arranged.reshape(len(values), column.row_shape[0], -1)


def _assumptions(kind: KindProfile) -> Iterator[str]:
    if kind.distinct_share < 0.995:
        yield (
            "frames recur more in a longer run, which makes the full buffer "
            f"{1 - kind.distinct_share:.0%} smaller (the peak and the verdict do not rely on "
            "this); shuffled rows look the same but need more, so give rows in their own order"
        )
