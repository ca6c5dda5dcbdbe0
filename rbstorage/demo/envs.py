"""Real pixel environments by name, for the demo, the planner and the benchmarks."""

from __future__ import annotations

import difflib
import importlib
import importlib.util
import os
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Bounded, Composite
from torchrl.envs import (
    CatFrames,
    Compose,
    DMControlEnv,
    EnvBase,
    ExcludeTransform,
    FrameSkipTransform,
    GymWrapper,
    Transform,
    TransformedEnv,
    UnsqueezeTransform,
)

_DM_CONTROL_PREFIX = "dm_control:"


def make_env(name: str, *, size: int = 84, stack: int = 4) -> EnvBase:
    """Build an environment whose only observation is a uint8 frame stack under "pixels".

    Atari ids ("ALE/Pong-v5") are grey, `(stack, size, size)`. Other Gymnasium ids and
    "dm_control:DOMAIN-TASK" are RGB, `(stack, 3, size, size)`.
    """
    for label, value in (("size", size), ("stack", stack)):
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise ValueError(f"{label} must be a whole number of at least 1, got {value!r}.")
    if name.startswith(_DM_CONTROL_PREFIX):
        return _make_dm_control(name.removeprefix(_DM_CONTROL_PREFIX), size, stack)
    return _make_gymnasium(name, size, stack)


def _make_gymnasium(name: str, size: int, stack: int) -> EnvBase:
    gymnasium = _require("gymnasium", name, extra="demo")
    if name.startswith("ALE/") or importlib.util.find_spec("ale_py"):
        ale_py = _require("ale_py", name, extra="demo")  # importing it registers the games
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    if name not in gymnasium.registry:
        raise _unknown(name, gymnasium.registry)

    entry_point = str(gymnasium.registry[name].entry_point)
    is_atari = "ale_py" in entry_point
    if "mujoco" in entry_point:
        _choose_renderer()
    try:
        if is_atari:
            env = gymnasium.make(name, obs_type="grayscale", disable_env_checker=True)
        else:
            env = gymnasium.make(name, render_mode="rgb_array", disable_env_checker=True)
            env = gymnasium.wrappers.AddRenderObservation(env)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise ImportError(f"{name} needs another package; install it with pip. {error}") from error

    frame_shape = (1, size, size) if is_atari else (1, 3, size, size)
    frame_space = gymnasium.spaces.Box(0, 255, frame_shape, np.uint8)
    env = gymnasium.wrappers.TransformObservation(
        env,
        lambda image: {"pixels": _resize(image, size).reshape(frame_shape)},
        gymnasium.spaces.Dict(pixels=frame_space),
    )
    base = GymWrapper(env, categorical_action_encoding=True)
    return TransformedEnv(base, CatFrames(stack, dim=-len(frame_shape), in_keys=["pixels"]))


def _resize(image: np.ndarray, size: int) -> np.ndarray:
    """Resize `(H, W)` or `(H, W, C)` to `(C, size, size)` with the filter of torchrl's Resize."""
    # torchrl's transform goes through float32; torch's uint8 kernel is several times quicker.
    batch = torch.from_numpy(np.ascontiguousarray(np.atleast_3d(image))).permute(2, 0, 1)[None]
    resized = torch.nn.functional.interpolate(batch, (size, size), mode="bilinear", antialias=True)
    return resized[0].contiguous().numpy()


def _make_dm_control(domain_task: str, size: int, stack: int) -> EnvBase:
    name = _DM_CONTROL_PREFIX + domain_task
    suite = _import_suite(name)
    domain, _, task = domain_task.partition("-")
    if (domain, task) not in suite.ALL_TASKS:
        raise _unknown(name, (f"{_DM_CONTROL_PREFIX}{d}-{t}" for d, t in suite.ALL_TASKS))

    base = DMControlEnv(domain, task)
    _free_before_exit(base.physics)
    limits = base.physics.model.vis.global_
    limits.offwidth = max(limits.offwidth, size)
    limits.offheight = max(limits.offheight, size)
    transforms = Compose(
        FrameSkipTransform(2),
        ExcludeTransform(*base.observation_spec.keys()),
        _Render(base.physics, size),
        UnsqueezeTransform(-4, in_keys=["pixels"]),
        CatFrames(stack, dim=-4, in_keys=["pixels"]),
    )
    return TransformedEnv(base, transforms)


def _free_before_exit(physics: Any) -> None:
    """Free the GL context while its thread still runs: `atexit` is too late, and prints errors."""
    reference, maker = weakref.ref(physics), os.getpid()

    def free() -> None:
        # A forked child has no such thread, and would wait for it for ever.
        if os.getpid() == maker and (alive := reference()) is not None:
            alive.free()

    threading._register_atexit(free)  # type: ignore[attr-defined]


class _Render(Transform):
    """Draws once a step; `from_pixels=True` would also draw the frames that are skipped."""

    def __init__(self, physics: Any, size: int) -> None:
        super().__init__(in_keys=[], out_keys=["pixels"])
        self._physics = physics
        self._size = size

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        image = self._physics.render(self._size, self._size, camera_id=0)
        return next_tensordict.set("pixels", torch.from_numpy(image.transpose(2, 0, 1).copy()))

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._call(tensordict_reset)

    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        observation_spec["pixels"] = Bounded(0, 255, (3, self._size, self._size), dtype=torch.uint8)
        return observation_spec


def _choose_renderer() -> str:
    # Mesa and triton each bring an LLVM, and loading triton second is a segmentation fault.
    # torch loads it late and unasked (an optimizer is enough), so it goes first.
    if importlib.util.find_spec("triton"):
        importlib.import_module("triton")
    return os.environ.setdefault("MUJOCO_GL", "osmesa")


def _import_suite(name: str) -> Any:
    _require("dm_control", name, extra="dm-control")
    renderer = _choose_renderer()
    try:
        return importlib.import_module("dm_control.suite")
    except (ImportError, AttributeError, OSError, RuntimeError) as error:
        # PyOpenGL reports a missing system library as any of these.
        raise ImportError(
            f"{name} cannot be drawn with MUJOCO_GL={renderer} ({error}). Install OSMesa "
            "(apt install libosmesa6) and use MUJOCO_GL=osmesa, or MUJOCO_GL=egl with a GPU."
        ) from error


def _require(module: str, name: str, *, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{name} needs {module}: pip install 'rbstorage[{extra}]'") from error


def _unknown(name: str, known: Iterable[str]) -> ValueError:
    similar = difflib.get_close_matches(name, list(known))
    hint = f" Similar names: {', '.join(similar)}." if similar else ""
    return ValueError(
        f"Unknown environment {name!r}.{hint} Give a Gymnasium id such as ALE/Pong-v5, "
        "or dm_control:DOMAIN-TASK such as dm_control:cartpole-swingup."
    )
