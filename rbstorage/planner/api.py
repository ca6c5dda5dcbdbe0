"""`rbstorage.plan`."""

import inspect
import numbers
from collections.abc import Sequence
from typing import Any

from rbstorage.options import parse_options
from rbstorage.planner.profile import Observation, from_shapes
from rbstorage.planner.result import Plan
from rbstorage.planner.sizing import find_place, make_plan
from rbstorage.system.paths import StrPath
from rbstorage.units import parse_count, parse_size

_OPTIONS_THAT_TAKE_NO_SPACE = ("device", "compilable", "shared_init")
# They come along with `**config.storage`.
_HYDRA_FIELDS = ("_target_", "_partial_")


def _is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    value = parse_count(value, name) if isinstance(value, str) else value
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < 1 or value % 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(float(value))


def plan(
    source: Any,
    max_size: int,
    scratch_dir: StrPath | None = None,
    *,
    policy: Any = None,
    rollout_steps: int | None = None,
    frames_per_batch: int | None = None,
    runs: int | None = None,
    disk: int | float | str | None = None,
    ram: int | float | str | None = None,
    **options: Any,
) -> Plan:
    """Work out whether a `SafeMemmapStorage` will fit. Nothing is written.

    Args:
        source: a torchrl environment, which is reset and stepped; rows in the order that they
            were collected, as `extend` takes them; a spec; or the shape of a uint8 observation.
        max_size, scratch_dir, options: as for `SafeMemmapStorage`.
        policy: acts in the environment. None is a random policy.
        rollout_steps: the steps to measure. None is up to 8,000, or 15 s once there are 500.
        frames_per_batch: rows in the largest write. None is 1,000, or a quarter of `max_size`.
        runs: how many such storages share the machine. None is torchrun's ranks on this node, or 1.
        disk, ram: the free disk and the memory of another machine, in bytes or as "100GB".

    Returns:
        A frozen `Plan`, which prints as a table. Its `fits` is the answer.

    Raises:
        TypeError: for a source of another type, or an option that the storage does not have.
        ValueError: for an option's value that the storage would refuse.

    Examples:
        >>> import rbstorage
        >>> plan = rbstorage.plan((4, 3, 84, 84), 1_000_000, disk="100GB", ram="48GB")
        >>> plan.fits, plan.verdict
        (True, 'disk')
    """
    options = {name: each for name, each in options.items() if name not in _HYDRA_FIELDS}
    known = [*inspect.signature(parse_options).parameters, *_OPTIONS_THAT_TAKE_NO_SPACE]
    for name in options.keys() - known:
        raise TypeError(f"plan() got an unexpected keyword argument {name!r}")
    others = {name: options.pop(name) for name in _OPTIONS_THAT_TAKE_NO_SPACE if name in options}
    if "device" in others:
        others["device"] = str(others["device"])
    parsed = parse_options(max_size, scratch_dir=scratch_dir, **options)
    rollout_steps = _count("rollout_steps", rollout_steps)
    frames_per_batch = _count("frames_per_batch", frames_per_batch)
    place = find_place(
        parsed,
        _count("runs", runs),
        None if disk is None else parse_size(disk, "disk"),
        None if ram is None else parse_size(ram, "ram"),
    )
    is_shape = isinstance(source, Sequence) and all(map(_is_integer, source))
    if is_shape and policy is None:
        profile = from_shapes([Observation(None, tuple(map(int, source)), "uint8")], parsed)
    else:
        from rbstorage.planner.measure import measure  # This is what loads torch.

        profile = measure(source, parsed, policy, rollout_steps)
    return make_plan(profile, parsed, place, frames_per_batch, **others)
