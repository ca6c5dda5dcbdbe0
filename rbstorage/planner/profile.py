"""What each row adds to a store: measured on examples, or assumed from shapes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from rbstorage.boundaries import COLLECTOR_IDS, END_FLAGS
from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.schema import (
    INDEX_KEY,
    Batch,
    Field,
    Key,
    is_next,
    is_next_of,
    show_key,
    show_keys,
)
from rbstorage.geometry import (
    find_layout,
    likely_depth,
    ring_shape,
    sharing_all,
    stack_for,
    with_fields,
)
from rbstorage.options import Options

_USUAL_DEPTH, _LONGEST_STACKED_SIDE = 4, 128
_TAKEN_NAMES = (*END_FLAGS, "next", "action", "reward", "collector", "index")
_ASSUMED_JSON_BYTES = 64

# The frames in a stack, or how to guess them: only where a shape leaves no doubt, or always.
Stack = int | Literal["sure", "likely"]


@dataclass(frozen=True)
class KindProfile:
    """The planes of one kind."""

    # By column number, the planes that a row adds.
    new_planes: dict[int, float]
    plane_bytes: float
    # Compressed over raw bytes, if that was measured.
    ratio: float | None = None
    # The share of `new_planes` that is still new over a whole ring, in which more frames recur.
    distinct_share: float = 1.0
    # The planes of the first step beyond `new_planes`, which a ring pays for only once.
    first_planes: float = 0.0
    # If `ratio` was still rising at the end, by how much each time that the rows doubled.
    growth: float = 1.0


@dataclass(frozen=True)
class Profile:
    manifest: Manifest
    kinds: tuple[KindProfile, ...]
    # The rows that one step of the environments makes.
    width: int = 1
    measured: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    # The rows that were measured.
    rows: int = 0
    advice: tuple[str, ...] = ()
    alternatives: tuple["Alternative", ...] = ()


class Alternative(NamedTuple):
    """Another reading of the source, or other options. Unless always shown, it must save much."""

    condition: str
    profile: Profile
    is_always_shown: bool


def manifest_for(
    fields: list[Field], env_shape: tuple[int, ...], options: Options, batch: Batch
) -> Manifest:
    shape = ring_shape(options.max_size, env_shape if options.ndim > 1 else ())
    return with_fields(Manifest("", options.backend, "store", "", shape), fields, options, batch)


def trial_codec(options: Options) -> str:
    """For raw frames, the plan shows what zstd would make of them."""
    return options.codec if options.compresses else "zstd"


def columns_of(manifest: Manifest, kind: int) -> list[Column]:
    """Those under "next" come last, so that a frame is counted under the key that it came from."""
    columns = (column for column in manifest.columns if column.kind == kind)
    return sorted(columns, key=lambda column: is_next(column.field.key))


def _is_surely_a_stack(column: Column) -> bool:
    """Four small frames, as in (4, 84, 84), (4, 3, 84, 84) and (84, 84, 12).

    Other depths may be cameras or a clip, and four channels that come last may be RGB-D. What
    only `frames="all"` shares, such as (4, 13, 13), may be the views of four agents.
    """
    layout = column.layout
    if layout is None or likely_depth(column) != _USUAL_DEPTH:
        return False
    if find_layout(column.field, None, find_images=True) is None:
        return False
    may_be_rgbd = layout.planes == _USUAL_DEPTH and layout.view[-1] == _USUAL_DEPTH
    return max(layout.plane_shape) <= _LONGEST_STACKED_SIDE and not may_be_rgbd


def _depth(column: Column, options: Options, stack: Stack) -> int:
    if named := stack_for(column.field.key, options.stacks):
        return named.n
    if column.layout is None or column.layout.plane_ndim != 2 or stack == 1:
        return 1
    if isinstance(stack, int):
        return stack if column.row_shape[0] % stack == 0 else 1
    return likely_depth(column) if stack == "likely" or _is_surely_a_stack(column) else 1


def assume_kind(
    manifest: Manifest, kind: int, options: Options, stack: Stack = "sure"
) -> tuple[KindProfile, list[str]]:
    """One new frame a step for each key, and what was taken for granted."""
    columns = columns_of(manifest, kind)
    keys = {column.field.key for column in columns}
    new_planes, notes = {}, []
    for column in columns:
        key, name = column.field.key, show_key(column.field.key)
        if is_next_of(key, keys):
            new_planes[column.number] = 0.0
            continue
        depth = _depth(column, options, stack)
        new_planes[column.number] = column.row_shape[0] / depth
        if column.layout is None:
            notes.append(f"{name} is {_ASSUMED_JSON_BYTES} new bytes of JSON each step")
        elif depth == 1:
            notes.append(f"{name} is not a stack, and is new each step")
        else:
            notes.append(f"{name} stacks {depth} frames, of which one is new each step")
    plane_bytes = manifest.kinds[kind].plane_bytes or _ASSUMED_JSON_BYTES
    return KindProfile(new_planes, plane_bytes), notes


def as_stacks(profile: Profile, options: Options, assumed: Iterable[int]) -> list[Alternative]:
    """The other reading of the shapes that may or may not be stacks, in the `assumed` kinds."""
    manifest, kinds, depths = profile.manifest, list(profile.kinds), {}
    for kind in assumed:
        kinds[kind], _ = assume_kind(manifest, kind, options, "likely")
        for number, planes in kinds[kind].new_planes.items():
            if planes < profile.kinds[kind].new_planes[number]:
                column = manifest.columns[number]
                depths[column.field.key] = likely_depth(column)
    if not depths:
        return []
    stacks = " and ".join(f"{show_key(key)} stacks {depth} frames" for key, depth in depths.items())
    condition = f"If {stacks} (--stack {max(depths.values())}, or frames= in Python)"
    return [Alternative(condition, replace(profile, kinds=tuple(kinds)), is_always_shown=True)]


def with_all(profile: Profile) -> Alternative:
    """`profile` is for `frames="all"`."""
    return Alternative('With frames="all"', profile, is_always_shown=False)


class Observation(NamedTuple):
    # None for a name that suits the shape.
    name: str | None
    shape: tuple[int, ...]
    dtype: str


def _named(observations: Sequence[Observation]) -> dict[Key, tuple[str, tuple[int, ...]]]:
    given = [each.name for each in observations if each.name is not None]
    for twice in (name for name in given if given.count(name) > 1 or name in _TAKEN_NAMES):
        raise ValueError(f"A row would have two keys named {twice!r}. Give each its own name.")
    named: dict[Key, tuple[str, tuple[int, ...]]] = {}
    for name, shape, dtype in observations:
        if not shape or min(shape) < 1:
            raise ValueError(f"A shape needs one or more positive lengths, not {shape}.")
        stem = "pixels" if len(shape) > 1 else "observation"
        names = (stem, *(f"{stem}_{number}" for number in range(2, len(observations) + 2)))
        free = (each for each in names if (each,) not in named and each not in given)
        named[(next(free) if name is None else name,)] = (dtype, shape)
    return named


def _assume_all(fields: list[Field], options: Options, stack: Stack, notes: list[str]) -> Profile:
    manifest, kinds = manifest_for(fields, (), options, {}), []
    for number in range(len(manifest.kinds)):
        kind, assumed = assume_kind(manifest, number, options, stack)
        kinds.append(kind)
        notes = [*notes, *assumed]
    return Profile(manifest, tuple(kinds), assumed=tuple(notes))


def from_shapes(
    observations: Sequence[Observation], options: Options, stack: int | None = None
) -> Profile:
    """Transitions as a torchrl collector makes them, around these observations."""
    if options.ndim > 1:
        raise ValueError("A shape says nothing of the environments, so it needs ndim=1.")
    named = _named(observations)
    observed = named | {(flag,): ("bool", (1,)) for flag in END_FLAGS}
    row = observed | {("next", *key): leaf for key, leaf in observed.items()}
    row["next", "reward"] = ("float32", (1,))
    row |= {key: ("int64", ()) for key in (("action",), COLLECTOR_IDS, INDEX_KEY)}
    fields = [
        Field(key, dtype, shape, ("tensordict",) * len(key)) for key, (dtype, shape) in row.items()
    ]
    its = "its" if len(named) == 1 else "their"
    notes = [
        f'a row holds {show_keys(named)}, {its} "next", an integer action, a reward, flags and ids'
    ]
    profile = _assume_all(fields, options, stack or "sure", notes)
    images = [column for column in profile.manifest.columns if column.layout]
    if stack and images and all(column.row_shape[0] % stack for column in images):
        raise ValueError(f"The shape {images[0].field.shape} cannot be a stack of {stack} frames.")
    for column in profile.manifest.columns[: len(named)] if options.find_images else ():
        if column.layout is None:
            note = (
                f"{column.field.shape} is not an image, which has two adjacent axes of 16 or more"
            )
            profile = replace(profile, assumed=(*profile.assumed, note))
    others = [] if stack else as_stacks(profile, options, range(len(profile.kinds)))
    if options.find_images and not options.shares_all:
        shared = sharing_all(options)
        others.append(with_all(_assume_all(fields, shared, stack or "sure", [])))
    return replace(profile, alternatives=tuple(others))
