"""Rows for the planner to look at, from an environment, a spec or example data."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection
from torchrl.data import Composite, ReplayBuffer, TensorSpec
from torchrl.envs import EnvBase

from rbstorage.adapter import Flattener, lead_shape
from rbstorage.boundaries import COLLECTOR_IDS
from rbstorage.format.schema import INDEX_KEY, Batch, Field, Leaf

_PIECE_BYTES = 2**25
_MOST_STEPS_IN_A_PIECE = 50
# Frames compress too well against their own episode, so even a short rollout must have two.
_RESET_AT_STEP = 250
# What a TensorDictReplayBuffer and a collector add to each row.
_INDEX = Field(INDEX_KEY, "int64", (), ("tensordict",))
_TRAJECTORY_IDS = Field(COLLECTOR_IDS, "int64", (), ("tensordict", "tensordict"))


@dataclass(frozen=True)
class RolloutLength:
    """Stop at `most_rows`, or after `seconds` if there are `fewest_rows` by then."""

    fewest_rows: int
    most_rows: int
    seconds: float = math.inf

    def share_done(self, rows: int, seconds: float) -> float:
        by_time = min(seconds / self.seconds, rows / self.fewest_rows)
        return min(max(rows / self.most_rows, by_time), 1.0)


@dataclass(frozen=True)
class Examples:
    """Each of `pieces` has values of shape `(time, *env_shape, *field.shape)`."""

    origin: str
    fields: list[Field]
    env_shape: tuple[int, ...]
    pieces: Iterator[Batch]


def examples_of(
    source: Any, ndim: int, length: RolloutLength, policy: Any, report: Callable[[float], None]
) -> Examples:
    """`report` is told what share of a rollout is done."""
    if isinstance(source, EnvBase):
        return _from_env(source, ndim, length, policy, report)
    if policy is not None:
        raise TypeError(f"policy= needs an environment to act in, not a {type(source).__name__}.")
    if isinstance(source, TensorSpec):
        return _from_spec(source, ndim)
    is_data = isinstance(source, torch.Tensor | np.ndarray | Mapping | list | tuple)
    if not (is_data or is_tensor_collection(source)):
        raise TypeError(
            "The source must be a torchrl environment, a spec, example data or a shape, not a "
            f"{type(source).__name__}. {_remedy(source)}"
        )
    return _from_data(source, ndim, length.most_rows)


def _remedy(source: Any) -> str:
    if isinstance(source, str):
        return f"Make the environment first, or run: rbstorage plan --steps N --env {source}"
    if isinstance(source, ReplayBuffer):
        return "Give some of its rows, such as rb[torch.arange(1000)]."
    if callable(source):
        return "Call it first."
    return "Wrap a Gymnasium environment in torchrl.envs.GymWrapper."


def _flat(data: Any, lead: tuple[int, ...], ndim: int) -> Batch:
    return Flattener({}, ndim, is_patch=False).flatten(data, lead, as_items=True)


def _time_first(batch: Batch, time_axis: int) -> Batch:
    return {
        key: Leaf(field, np.moveaxis(values, time_axis, 0))
        for key, (field, values) in batch.items()
    }


def _fields(batch: Batch, *added: Field) -> list[Field]:
    fields = [leaf.field for leaf in batch.values()]
    return fields + [field for field in (*added, _INDEX) if field.key not in batch]


def _check_ndim(env_shape: tuple[int, ...], ndim: int) -> None:
    if ndim not in (1, len(env_shape) + 1):
        raise ValueError(
            f"ndim={ndim} does not suit environments of batch shape {env_shape}. Use "
            f"ndim={len(env_shape) + 1}."
        )


def _from_env(
    env: EnvBase, ndim: int, length: RolloutLength, policy: Any, report: Callable[[float], None]
) -> Examples:
    env_shape = tuple(env.batch_size)
    _check_ndim(env_shape, ndim)
    width, started = math.prod(env_shape), time.monotonic()

    def roll(steps: int, state: Any) -> tuple[Batch, Any]:
        with torch.no_grad():
            data = env.rollout(
                steps, policy, auto_reset=False, tensordict=state, break_when_any_done=False
            )
        batch = _flat(data, tuple(data.shape), ndim)
        return _time_first(batch, len(env_shape)), env.step_mdp(data[..., -1].clone())

    def pieces(batch: Batch, state: Any) -> Iterator[Batch]:
        yield batch
        step_bytes = sum(leaf.values.nbytes for leaf in batch.values()) // 2
        most_steps = min(max(_PIECE_BYTES // step_bytes, 1), _MOST_STEPS_IN_A_PIECE)
        rows = 2 * width
        while (share := length.share_done(rows, time.monotonic() - started)) < 1:
            report(share)
            steps = min(most_steps, -(-(length.most_rows - rows) // width))
            is_due = rows // width < _RESET_AT_STEP <= rows // width + steps
            batch, state = roll(steps, state)
            state = env.reset() if is_due else state
            rows += steps * width
            yield batch

    first, state = roll(2, env.reset())
    origin = "a rollout with " + ("a random policy" if policy is None else "your policy")
    return Examples(origin, _fields(first, _TRAJECTORY_IDS), env_shape, pieces(first, state))


def _from_spec(spec: TensorSpec, ndim: int) -> Examples:
    if not isinstance(spec, Composite):
        spec = Composite({"pixels" if spec.ndim >= 2 else "observation": spec})
    env_shape = tuple(spec.shape)
    _check_ndim(env_shape, ndim)
    row = spec.zero()
    if "output_spec" in row.keys():  # noqa: SIM118 (a tensordict iterates over rows)
        inputs, outputs = row["input_spec"], row["output_spec"]
        after = outputs["full_observation_spec"].copy().update(outputs["full_done_spec"])
        row = after.copy().update(inputs["full_action_spec"]).update(inputs["full_state_spec"])
        row["next"] = after.update(outputs["full_reward_spec"])
    elif "next" not in row.keys():  # noqa: SIM118
        row["next"] = row.copy()
    return Examples("a spec", _fields(_flat(row, env_shape, ndim)), env_shape, iter(()))


def _from_data(data: Any, ndim: int, most_rows: int) -> Examples:
    """Rows lie along the axes that `extend` would take them from."""
    is_items = isinstance(data, list) and len(data) > 0
    lead = (len(data), *lead_shape(data[0], ndim - 1)) if is_items else lead_shape(data, ndim)
    is_one_row = not lead and ndim == 1 and is_tensor_collection(data)
    if (len(lead) != ndim or 0 in lead) and not is_one_row:
        raise ValueError(
            f"With ndim={ndim}, example data needs {ndim} batch dimensions and at least one row, "
            f"but its batch shape is {lead}."
        )
    batch = _flat(data, lead, ndim)
    fields = [leaf.field for leaf in batch.values()]
    if is_tensor_collection(data[0] if is_items else data):
        fields = _fields(batch)
    if is_one_row:
        return Examples("example data", fields, (), iter(()))
    time_axis = 0 if is_items else ndim - 1
    env_shape = lead[:time_axis] + lead[time_axis + 1 :]
    batch, width = _time_first(batch, time_axis), math.prod(env_shape)
    steps = min(lead[time_axis], max(-(-most_rows // width), 2))
    stride = max(_PIECE_BYTES // max(width * sum(field.row_bytes for field in fields), 1), 1)
    pieces = (
        {
            key: Leaf(field, values[:steps][at : at + stride])
            for key, (field, values) in batch.items()
        }
        for at in range(0, steps, stride)
    )
    return Examples("example data", fields, env_shape, pieces)
