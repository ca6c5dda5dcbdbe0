"""The constructor's arguments, checked.

They may come from YAML, whose readers disagree. A file's `off` is False, but on Hydra's command
line it is text. `1e6` is a float to OmegaConf and text to PyYAML. `None` is text to all of them.
So each option takes every such form that has one meaning, and refuses a form that has two.
"""

import datetime
import math
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from rbstorage.errors import warn
from rbstorage.format.backends import BACKENDS
from rbstorage.format.schema import MAX_NDIM, MAX_ROWS, Key, show_keys
from rbstorage.format.shards.codecs import CODECS
from rbstorage.format.shards.record import NO_CODEC
from rbstorage.space.room import Limits
from rbstorage.system import paths
from rbstorage.units import parse_count, parse_size

COMPRESSIONS = ("auto", *CODECS)
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_QUOTE_IT = "If this came from YAML, put it in quotes."
_STACKS_EXAMPLE = '{"state": FrameStack(n=4, dim=-1)}, or {state: {n: 4, dim: -1}} in YAML'


def parse_whole_number(name: str, value: Any, low: int, high: int) -> int:
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, str):
        is_negative = low < 0 and number.startswith("-")
        number = -parse_count(number[1:], name) if is_negative else parse_count(number, name)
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
        object.__setattr__(self, "n", parse_whole_number("FrameStack's n", self.n, 1, 2**16))
        object.__setattr__(self, "dim", parse_whole_number("FrameStack's dim", self.dim, -32, -1))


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
    # None for a key that is to be stored dense, whatever its shape.
    stacks: Mapping[Key, FrameStack | None]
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
        """That of new frames."""
        if self.compression != "auto":
            return self.compression
        return BACKENDS[self.backend].codecs[0]

    @property
    def compresses(self) -> bool:
        return self.codec != NO_CODEC

    @property
    def may_compress(self) -> bool:
        """Whether a trial of compression says anything about this store's frames."""
        return self.compresses or not BACKENDS[self.backend].has_fixed_codec

    def arguments(self) -> dict[str, Any]:
        """Return the arguments, as plain values, from which `parse_options` makes these again."""
        stacks = {
            key[0] if len(key) == 1 else key: stack and asdict(stack)
            for key, stack in self.stacks.items()
        }
        frames = stacks or ("all" if self.shares_all else "auto")
        return {
            "max_size": self.max_size,
            "scratch_dir": self.scratch_dir and str(self.scratch_dir),
            "ndim": self.ndim,
            "existsok": self.existsok,
            "auto_cleanup": self.auto_cleanup,
            "backend": self.backend,
            "compression": self.compression,
            "frames": frames if self.find_images else None,
            "disk_budget": self.limits.disk_budget,
            "ram_budget": self.limits.ram_budget,
            "min_free": self.limits.min_free,
            "preflight": self.preflight,
            "preallocate": self.preallocate,
            "sync_every": self.sync_every,
        }

    def for_copy(self) -> "Options":
        """Return those of a copy of the store, which has a temporary directory of its own."""
        return replace(self, scratch_dir=None, auto_cleanup=True)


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
    if _is_none(auto_cleanup):
        auto_cleanup = scratch_dir is None
    if _is_none(frames) or _switch(frames) is False:
        frames = None
    limits = Limits(
        disk_budget=_budget("disk_budget", disk_budget),
        ram_budget=_budget("ram_budget", ram_budget),
        min_free=_budget("min_free", min_free),
    )
    backend = _choice("backend", backend, tuple(BACKENDS))
    compression = _choice("compression", compression, COMPRESSIONS, off="none", on="auto")
    if compression not in ("auto", *BACKENDS[backend].codecs):
        raise ValueError(
            f'backend="{backend}" keeps to codecs that other tools can read, so it cannot use '
            f'compression="{compression}". Leave compression out, or use backend="memmap".'
        )
    return Options(
        max_size=parse_whole_number("max_size", max_size, 1, MAX_ROWS),
        scratch_dir=_directory(scratch_dir),
        ndim=parse_whole_number("ndim", ndim, 1, MAX_NDIM),
        existsok=parse_flag("existsok", existsok),
        auto_cleanup=parse_flag("auto_cleanup", auto_cleanup),
        backend=backend,
        compression=compression,
        find_images=frames is not None,
        stacks=_stacks(frames),
        limits=limits,
        preflight=_choice("preflight", preflight, ("raise", "warn", "off"), off="off"),
        preallocate=parse_flag("preallocate", preallocate),
        shares_all=_word(frames) == "all",
        sync_every=_seconds("sync_every", sync_every),
    )


def _word(value: Any) -> str:
    """Text in lower case, and "" for what is no text."""
    return value.strip().lower() if isinstance(value, str) else ""


def _is_none(value: Any) -> bool:
    return value is None or _word(value) in ("none", "null")


def _switch(value: Any) -> bool | None:
    """None for what is neither on nor off."""
    return value if isinstance(value, bool) else _SWITCHES.get(_word(value))


def _shown(value: Any) -> str:
    """For an error, since the user may have typed something else than what we received."""
    if isinstance(value, bool):
        return f"{value} ({'on or yes' if value else 'off or no'} in YAML)"
    return "None (null or no value in YAML)" if value is None else repr(value)


def _choice(name: str, value: Any, choices: tuple[str, ...], *, off: str = "", on: str = "") -> str:
    switch = _switch(value)
    word = _word(value) if switch is None else on if switch else off
    if word not in choices:
        *others, last = (f'"{choice}"' for choice in choices)
        raise ValueError(f"{name} must be {', '.join(others)} or {last}, not {_shown(value)}.")
    return word


def parse_flag(name: str, value: Any) -> bool:
    flag = _switch(value) if isinstance(value, str) else value
    if flag not in (True, False):
        raise ValueError(f"{name} must be True or False, not {_shown(value)}.")
    return bool(flag)


def _budget(name: str, value: Any) -> int | None:
    # "ram_budget: none" reads as no RAM, yet None gives half of it. The same goes for min_free.
    may_mean_zero = isinstance(value, str) and value == "none" and name != "disk_budget"
    if may_mean_zero or _switch(value) is not None:
        raise ValueError(
            f"{name}={_shown(value)} is ambiguous. Give 0 for no bytes, a size such as "
            '"200GB", or None (null in YAML) for the default.'
        )
    return None if _is_none(value) else parse_size(value, name)


def _seconds(name: str, value: Any) -> float | None:
    if _is_none(value) or _switch(value) is False:
        return None
    is_readable = isinstance(value, str | numbers.Real) and not isinstance(value, bool)
    try:
        seconds = float(value) if is_readable else math.nan
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise ValueError(
            f"{name} must be a number of seconds above 0, or None, not {_shown(value)}."
        )
    return None if seconds == math.inf else seconds


def _directory(value: Any) -> Path | None:
    if value is None:
        return None
    # YAML's 2024 and 2024-01-15. A float is refused, because 1.10 would come back as "1.1".
    text = str(value) if type(value) in (int, datetime.date) else paths.as_text(value)
    if not text or "\0" in text:
        hint = f" {_QUOTE_IT}" if isinstance(value, bool | float | datetime.date) else ""
        raise ValueError(f"scratch_dir must be a path or None, not {_shown(value)}.{hint}")
    if "://" in text:
        raise ValueError(f"scratch_dir must be on a mounted file system, not the URL {text!r}.")
    if _is_none(value):
        warn(
            f"scratch_dir is the text {text!r}, so the files go to a directory of that name. For a "
            f'temporary directory, give None (null in YAML). To keep this one, write "./{text}".'
        )
    return paths.expanded(text)


def _stacks(frames: Any) -> dict[Key, FrameStack | None]:
    if frames is None or _word(frames) in ("auto", "all"):
        return {}
    if not isinstance(frames, Mapping):
        raise ValueError(
            f'frames must be "auto", "all", None or a dict, not {_shown(frames)}. '
            f"An example is {_STACKS_EXAMPLE}."
        )
    return dict(_stacks_under((), frames))


def _stacks_under(
    parent: Key, entries: Mapping[Any, Any]
) -> Iterator[tuple[Key, FrameStack | None]]:
    for name, entry in entries.items():
        key = (*parent, *name) if isinstance(name, tuple) else (*parent, name)
        if not all(isinstance(part, str) for part in key):
            raise ValueError(f"A key of frames must be text, not {_shown(name)}. {_QUOTE_IT}")
        # YAML has no tuples, so it nests keys. Going by the values leaves "n" free to be a key.
        if isinstance(entry, Mapping) and entry and all(map(_is_entry, entry.values())):
            yield from _stacks_under(key, entry)
        else:
            yield key, _stack(key, entry)


def _is_entry(value: Any) -> bool:
    return _is_none(value) or isinstance(value, Mapping | FrameStack)


def _stack(key: Key, entry: Any) -> FrameStack | None:
    if _is_none(entry):
        return None
    if isinstance(entry, FrameStack):
        return entry
    fields = dict(entry) if isinstance(entry, Mapping) else {}
    # Hydra leaves this in a config that it has not instantiated.
    if fields.get("_target_") == "rbstorage.FrameStack":
        del fields["_target_"]
    if fields.keys() not in ({"n"}, {"n", "dim"}):
        raise ValueError(
            f"frames has {entry!r} for {show_keys([key])}, where it needs n and, optionally, dim, "
            f"or None for a key that holds no frames. An example is {_STACKS_EXAMPLE}."
        )
    try:
        return FrameStack(**fields)
    except ValueError as error:
        raise ValueError(f"In frames, for {show_keys([key])}: {error}") from None
