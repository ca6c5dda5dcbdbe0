"""The constructor's arguments, checked."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rbstorage.format.backends import BACKENDS
from rbstorage.format.schema import MAX_NDIM, MAX_ROWS, Key
from rbstorage.format.shards.codecs import CODECS
from rbstorage.format.shards.record import NO_CODEC
from rbstorage.kernel import is_compiled
from rbstorage.space.room import Limits
from rbstorage.system import paths
from rbstorage.units import parse_size

COMPRESSIONS = ("auto", *CODECS)


def _whole_number(name: str, value: Any, low: int, high: int) -> int:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, numbers.Integral):
        raise ValueError(f"{name} must be a whole number, not {value!r}.")
    if not low <= int(number) <= high:
        raise ValueError(f"{name} must be from {low:,} to {high:,}, not {int(number):,}.")
    return int(number)


@dataclass(frozen=True)
class FrameStack:
    """Names the axis of a key that holds a stack of frames, for `SafeMemmapStorage(frames=...)`.

    Stacks of images are found without it. Use it for others, such as stacked state vectors.

    Args:
        n: the frames in a stack, as in `CatFrames(N=n)`.
        dim: the axis along which they lie end to end, as in `CatFrames(dim=dim)`. It counts from
            the end, so it is negative.

    Raises:
        ValueError: if `n` is not a positive whole number, or `dim` not a negative one.

    Examples:
        >>> from rbstorage import FrameStack, SafeMemmapStorage
        >>> storage = SafeMemmapStorage(1000, frames={"state": FrameStack(n=4, dim=-1)})
        >>> storage.close()
    """

    n: int
    dim: int = -1

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", _whole_number("FrameStack's n", self.n, 1, 2**16))
        object.__setattr__(self, "dim", _whole_number("FrameStack's dim", self.dim, -32, -1))


@dataclass(frozen=True)
class Options:
    max_size: int
    scratch_dir: Path | None
    ndim: int
    existsok: bool
    auto_cleanup: bool
    backend: str
    compression: str
    find_images: bool
    stacks: Mapping[Key, FrameStack]
    limits: Limits
    preflight: str
    preallocate: bool
    # Released pickles lack these.
    sync_every: float | None = 60.0
    shares_all: bool = False

    @property
    def is_temporary(self) -> bool:
        return self.scratch_dir is None and self.auto_cleanup

    @property
    def codec(self) -> str:
        """That of new frames. Without the compiled kernel, delta would be slower than zstd."""
        if self.compression != "auto":
            return self.compression
        codecs = BACKENDS[self.backend].codecs
        return next(each for each in codecs if is_compiled() or not CODECS[each].has_bases)

    @property
    def compresses(self) -> bool:
        return self.codec != NO_CODEC

    @property
    def may_compress(self) -> bool:
        """Whether a trial of compression says anything about this store's frames."""
        return self.compresses or not BACKENDS[self.backend].has_fixed_codec


def parse_options(
    max_size: Any,
    *,
    scratch_dir: Any = None,
    ndim: Any = 1,
    existsok: Any = False,
    auto_cleanup: Any = None,
    backend: Any = "memmap",
    compression: Any = "auto",
    frames: Any = "auto",
    disk_budget: Any = None,
    ram_budget: Any = None,
    min_free: Any = None,
    preflight: Any = "raise",
    preallocate: Any = False,
    sync_every: Any = 60.0,
) -> Options:
    if auto_cleanup is None:
        auto_cleanup = scratch_dir is None
    sizes = {"disk_budget": disk_budget, "ram_budget": ram_budget, "min_free": min_free}
    budgets = {name: parse_size(size, name) for name, size in sizes.items() if size is not None}
    backend = _choice("backend", backend, tuple(BACKENDS))
    compression = _choice("compression", compression, COMPRESSIONS)
    if compression not in ("auto", *BACKENDS[backend].codecs):
        raise ValueError(
            f'backend="{backend}" keeps to codecs that other tools can read, so it cannot use '
            f'compression="{compression}". Leave compression out, or use backend="memmap".'
        )
    return Options(
        max_size=_whole_number("max_size", max_size, 1, MAX_ROWS),
        scratch_dir=_directory(scratch_dir),
        ndim=_whole_number("ndim", ndim, 1, MAX_NDIM),
        existsok=_flag("existsok", existsok),
        auto_cleanup=_flag("auto_cleanup", auto_cleanup),
        backend=backend,
        compression=compression,
        find_images=frames is not None,
        stacks=_stacks(frames),
        limits=Limits(**budgets),
        preflight=_choice("preflight", preflight, ("raise", "warn", "off")),
        preallocate=_flag("preallocate", preallocate),
        shares_all=isinstance(frames, str) and frames == "all",
        sync_every=_seconds("sync_every", sync_every),
    )


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        *others, last = (f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")
    return value


def _flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _seconds(name: str, value: Any) -> float | None:
    if value is None or value == math.inf:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a number of seconds above 0, or None, not {value!r}.")
    return float(value)


def _directory(value: Any) -> Path | None:
    if value is None:
        return None
    text = paths.as_text(value)
    if not text or "\0" in text:
        raise ValueError(f"scratch_dir must be a path or None, not {value!r}.")
    if "://" in text:
        raise ValueError(f"scratch_dir must be on a mounted file system, not the URL {text!r}.")
    return paths.expanded(text)


def _stacks(frames: Any) -> dict[Key, FrameStack]:
    if frames is None or (isinstance(frames, str) and frames in ("auto", "all")):
        return {}
    example = '{"state": FrameStack(n=4, dim=-1)}'
    if not isinstance(frames, Mapping):
        raise ValueError(
            f'frames must be "auto", "all", None or a dict like {example}, not {frames!r}.'
        )
    stacks = {}
    for name, stack in frames.items():
        key = name if isinstance(name, tuple) else (name,)
        if not isinstance(stack, FrameStack) or not all(isinstance(part, str) for part in key):
            raise ValueError(f"frames must be a dict like {example}, not {{{name!r}: {stack!r}}}.")
        stacks[key] = stack
    return stacks
