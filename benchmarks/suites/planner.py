"""`rbstorage.plan` against `du` of a real fill and two more laps."""

from __future__ import annotations

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from tensordict import TensorDict
from torchrl.envs import EnvBase

import rbstorage
from benchmarks import dqn_recipe, machine, video
from benchmarks.contenders import DEFAULT, OPTIONS, STOCK, Contender, line_up, write_to_all
from benchmarks.dqn_recipe import VECNORM
from benchmarks.recordings import ENV_NAMES, SEED, Recording, record
from benchmarks.replay import BATCH_ROWS
from benchmarks.report import Report, Table, Target
from benchmarks.scale import MAIN_RECORDINGS, Scale
from benchmarks.timing import one_torch_thread
from rbstorage.demo.envs import make_env
from rbstorage.units import format_size

_LAPS = 3
_LARGEST_ERROR_PERCENT = {DEFAULT: 20, "raw": 5, "zstd": 25}
_SMALLEST_SAVING = 100


def run(scale: Scale, directory: Path) -> Report:
    header = ["Buffer", "Rows", "`stored_bytes`", "`du`, just full", "`peak_bytes`", "`du`, peak"]
    report = Report([Table(f"Plans against {_LAPS} laps of the ring", header, [])])
    for name, steps in scale.lengths([*MAIN_RECORDINGS, video.VIDEO, VECNORM]).items():
        capacity = max(steps // _LAPS // BATCH_ROWS, 1) * BATCH_ROWS
        measure = {video.VIDEO: _video, VECNORM: _recipe}.get(name, _recorded)
        with one_torch_thread():  # Environments step more slowly with more.
            measure(_Case(name, capacity, scale, directory, report))
    return report


class _Case:
    """One scene's ring, and the report that its results go to."""

    def __init__(
        self, name: str, capacity: int, scale: Scale, directory: Path, report: Report
    ) -> None:
        self.name, self.capacity, self.directory, self.report = name, capacity, directory, report
        self._plan_steps = scale.plan_steps

    def compare(
        self, contender: str, source: EnvBase | TensorDict, batches: Iterable[TensorDict]
    ) -> None:
        """Plan from `source`, then write `batches` and report how far the plan was off."""
        if isinstance(source, EnvBase):
            # Another seed, or the planner would see the very frames that are then stored.
            source.set_seed(SEED + 1)
            torch.manual_seed(SEED + 1)
        plan = rbstorage.plan(
            source,
            self.capacity,
            self.directory,
            rollout_steps=self._plan_steps,
            frames_per_batch=BATCH_ROWS,
            **OPTIONS[contender],
        )
        full_bytes, peak_bytes = self._turn(contender, batches)
        sizes = (plan.stored_bytes, full_bytes, plan.peak_bytes, peak_bytes)
        self.report.tables[0].rows.append(
            [f"{self.name}, {contender}", f"{self.capacity:,}", *map(format_size, sizes)]
        )
        error, bound = abs(plan.stored_bytes / full_bytes - 1), _LARGEST_ERROR_PERCENT[contender]
        peak_share = peak_bytes / plan.peak_bytes
        self.report.targets += [
            Target(
                f"{contender}: error of `stored_bytes`, %", 100 * error, "at most", bound, self.name
            ),
            Target(f"{contender}: peak over `peak_bytes`", peak_share, "at most", 1, self.name),
        ]

    def laps(self, recording: Recording) -> Iterator[TensorDict]:
        for start in range(0, _LAPS * self.capacity, BATCH_ROWS):
            yield recording.rows(start, start + BATCH_ROWS)

    def _turn(self, contender: str, batches: Iterable[TensorDict]) -> tuple[int, int]:
        """Bytes on disk with the ring just full, and the most at any moment."""
        with line_up([contender], self.capacity, TensorDict(), self.directory) as contenders:
            on_disk = functools.partial(_du, contenders[contender])
            with machine.Peak(on_disk) as peak:
                for count, rows in enumerate(batches, start=1):
                    write_to_all(contenders, rows)
                    peak.look()
                    if count * BATCH_ROWS == self.capacity:
                        full_bytes = on_disk()
        return full_bytes, peak.value


def _du(contender: Contender) -> int:
    assert contender.directory is not None
    return machine.du(contender.directory)


def _recorded(case: _Case) -> None:
    recording = record(case.name, _LAPS * case.capacity)
    with contextlib.closing(make_env(ENV_NAMES[case.name])) as env:
        for contender in _LARGEST_ERROR_PERCENT:
            case.compare(contender, env, case.laps(recording))


def _video(case: _Case) -> None:
    """There is no environment, so the planner gets rows: other crops than are then stored."""
    if not video.is_installed():
        print("The video is left out. It needs: pip install av scikit-video", file=sys.stderr)
        return
    recording = video.film((_LAPS + 1) * case.capacity)
    case.compare(
        DEFAULT, recording.rows(_LAPS * case.capacity, len(recording)), case.laps(recording)
    )


def _recipe(case: _Case) -> None:
    """The plan for the recipe as it is, and the size of the corrected recipe over stock."""
    with (
        contextlib.closing(dqn_recipe.make_env()) as env,
        line_up([STOCK, DEFAULT], case.capacity, TensorDict(), case.directory) as buffers,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*shares few frames", rbstorage.StorageWarning)

        def originals() -> Iterator[TensorDict]:
            """The first lap also fills `buffers`, so that the game is played only once."""
            for count, (original, corrected) in enumerate(
                dqn_recipe.batches(_LAPS * case.capacity)
            ):
                if count * BATCH_ROWS < case.capacity:
                    buffers[STOCK].writer(original)()
                    buffers[DEFAULT].writer(corrected)()
                yield original

        case.compare(DEFAULT, env, originals())
        stock_bytes, our_bytes = _du(buffers[STOCK]), _du(buffers[DEFAULT])
    saving = stock_bytes / our_bytes
    case.report.targets.append(
        Target("corrected DQN recipe: times smaller", saving, "at least", _SMALLEST_SAVING, VECNORM)
    )
    case.report.notes.append(
        f"{case.capacity:,} steps of the DQN recipe take {format_size(stock_bytes)} in {STOCK}, "
        f"and {format_size(our_bytes)} in the default once the recipe is corrected."
    )
