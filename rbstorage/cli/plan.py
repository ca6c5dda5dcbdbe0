"""`rbstorage plan`."""

import contextlib
import functools
import importlib
import os
import runpy
import sys
from dataclasses import dataclass
from typing import Any

from rbstorage.cli import output, values
from rbstorage.cli.output import BAD_NEWS, FINE, UsageError
from rbstorage.format.backends import BACKENDS
from rbstorage.options import COMPRESSIONS, Options, parse_options
from rbstorage.planner.profile import Observation, Profile, from_shapes
from rbstorage.planner.result import show
from rbstorage.planner.sizing import find_place, make_plan
from rbstorage.system import paths
from rbstorage.units import parse_shape

_LARGEST_SIDE, _DEEPEST_STACK = 4096, 256


@dataclass(frozen=True)
class PlanRequest:
    """The options, as they were typed."""

    steps: str
    shapes: tuple[str, ...]
    dtype: str | None
    env: str | None
    size: str | None
    stack: str | None
    rollout_steps: str | None
    frames_per_batch: str | None
    directory: str | None
    backend: str
    compression: str
    frames: str
    runs: str | None
    disk: str | None
    ram: str | None
    as_json: bool

    def refuse(self, names: tuple[str, ...], reason: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise UsageError(f"--{name.replace('_', '-')} {reason}.")


def _observation(text: str, dtype: str) -> Observation:
    """From `[KEY=]SHAPE[:DTYPE]`."""
    name, has_name, rest = text.rpartition("=")
    shape, has_dtype, own_dtype = rest.partition(":")
    if has_name and not name.strip():
        raise UsageError(
            f'--shape={text!r} has no key before its "=". Give one, as in rgb=84,84,3.'
        )
    return Observation(
        name.strip() if has_name else None,
        parse_shape(shape, "--shape"),
        values.dtype(own_dtype, "--shape's dtype") if has_dtype else dtype,
    )


def _from_shapes(request: PlanRequest, options: Options) -> Profile:
    request.refuse(("size", "rollout_steps"), "goes with --env, not with --shape")
    dtype = values.dtype("uint8" if request.dtype is None else request.dtype, "--dtype")
    stack = values.optional_count(request.stack, "--stack")
    with values.as_usage_errors():
        profile = from_shapes(
            [_observation(each, dtype) for each in request.shapes], options, stack
        )
    if not profile.kinds:
        request.refuse(
            ("stack",), "needs the shape of images, with two adjacent axes of 16 or more"
        )
    return profile


def _users_factory(name: str) -> Any:
    """What MODULE:FUNCTION or FILE.py:FUNCTION names."""
    module, _, path = name.rpartition(":")
    is_file = module.endswith(".py")
    module = str(paths.expanded(module)) if is_file else module
    sys.path.insert(0, os.path.dirname(module) if is_file else os.getcwd())
    found = runpy.run_path(module) if is_file else vars(importlib.import_module(module))
    first, *rest = path.removesuffix("()").split(".")
    if first not in found:
        raise ValueError(f"{module} has no {first!r}.")
    return functools.reduce(getattr, rest, found[first])


def _frame_options(request: PlanRequest) -> dict[str, int]:
    given = {}
    for name, text, most in (
        ("size", request.size, _LARGEST_SIDE),
        ("stack", request.stack, _DEEPEST_STACK),
    ):
        if text is not None:
            given[name] = values.count(text, f"--{name}")
            if given[name] > most:
                raise UsageError(f"--{name} must be at most {most:,}, not {given[name]:,}.")
    return given


def _from_env(name: str, request: PlanRequest, options: Options) -> Profile:
    request.refuse(("dtype",), "goes with --shape, not with --env")
    is_users = ":" in name and not name.startswith("dm_control:")
    if is_users:
        request.refuse(("size", "stack"), f"cannot change what {name} makes")
    frame_options = _frame_options(request)
    rollout_steps = values.optional_count(request.rollout_steps, "--rollout-steps")
    with (
        output.stdout_to_stderr(),
        output.progress(f"Measuring {name}") as report_share,
        contextlib.ExitStack() as opened,
    ):
        try:
            factory = _users_factory(name) if is_users else None
            from rbstorage.demo.envs import make_env
            from rbstorage.planner.measure import measure

            env: Any = factory if is_users else make_env(name, **frame_options)
            if callable(env) and not hasattr(env, "rollout"):
                env = env()
            if hasattr(env, "rollout"):
                opened.callback(env.close, raise_if_closed=False)
            return measure(env, options, None, rollout_steps, report_share)
        except SystemExit as error:
            raise UsageError(
                f"--env {name} exited with {error.code!r}. Keep a script's own work under "
                'if __name__ == "__main__".'
            ) from None
        except Exception as error:  # The environment is someone else's code.
            kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
            raise UsageError(f"--env {name}: {kind}{error}") from None


def run(request: PlanRequest) -> int:
    with values.as_usage_errors():
        options = parse_options(
            values.count(request.steps, "--steps"),
            scratch_dir=request.directory,
            backend=values.choice(request.backend, "--backend", tuple(BACKENDS)),
            compression=values.choice(request.compression, "--compression", COMPRESSIONS),
            frames=values.choice(request.frames, "--frames", ("auto", "all")),
        )
    batch_rows = values.optional_count(request.frames_per_batch, "--frames-per-batch")
    place = find_place(
        options,
        values.optional_count(request.runs, "--runs"),
        values.optional_size(request.disk, "--disk"),
        values.optional_size(request.ram, "--ram"),
    )
    if request.shapes and request.env is None:
        profile = _from_shapes(request, options)
    elif request.env is not None and not request.shapes:
        profile = _from_env(request.env.strip(), request, options)
    else:
        raise UsageError("Give either --shape, such as 4,3,84,84, or --env, such as ALE/Pong-v5.")
    plan = make_plan(profile, options, place, batch_rows)
    if request.as_json:
        output.print_json(plan.as_dict())
    else:
        show(plan, output.make_console())
    return FINE if plan.fits else BAD_NEWS
