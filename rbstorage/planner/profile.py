"""What each row adds to a store: measured on examples, or assumed from shapes."""

from dataclasses import dataclass

from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.schema import Field, Key, show_key
from rbstorage.geometry import ring_shape, stack_for, with_fields
from rbstorage.options import Options

_CHANNELS = 3
_FLAGS = ("done", "terminated", "truncated")
_ASSUMED_JSON_BYTES = 64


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


@dataclass(frozen=True)
class Profile:
    manifest: Manifest
    kinds: tuple[KindProfile, ...]
    # The rows that one step of the environments makes.
    width: int = 1
    measured: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()


def manifest_for(fields: list[Field], env_shape: tuple[int, ...], options: Options) -> Manifest:
    shape = ring_shape(options.max_size, env_shape if options.ndim > 1 else ())
    return with_fields(Manifest("", options.backend, "store", "", shape), fields, options)


def trial_codec(options: Options) -> str:
    """For raw frames, the plan shows what zstd would make of them."""
    return options.codec if options.compresses else "zstd"


def columns_of(manifest: Manifest, kind: int) -> list[Column]:
    """Those under "next" come last, so that a frame is counted under the key that it came from."""
    columns = (column for column in manifest.columns if column.kind == kind)
    return sorted(columns, key=lambda column: column.field.key[:1] == ("next",))


def _likely_depth(column: Column) -> int:
    """The last axis outside the image holds the stack, unless it holds only colours."""
    if column.layout is None:
        return 1
    before, last = [1, 1, *column.layout.arranged[: -column.layout.plane_ndim]][-2:]
    if last in (1, _CHANNELS):
        return before
    return last // _CHANNELS if last % _CHANNELS == 0 else last


def _depth(column: Column, options: Options, stack: int | None) -> int:
    named = stack_for(column.field.key, options.stacks)
    depth = named.n if named else stack or _likely_depth(column)
    if column.row_shape[0] % depth:
        raise ValueError(f"The shape {column.field.shape} cannot be a stack of {depth} frames.")
    return depth


def assume_kind(
    manifest: Manifest, kind: int, options: Options, stack: int | None = None
) -> tuple[KindProfile, list[str]]:
    """One new frame a step for each key, and what was taken for granted."""
    columns = columns_of(manifest, kind)
    keys = {column.field.key for column in columns}
    new_planes, notes = {}, []
    for column in columns:
        key, name = column.field.key, show_key(column.field.key)
        if key[:1] == ("next",) and key[1:] in keys:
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


def from_shape(
    shape: tuple[int, ...], dtype: str, options: Options, stack: int | None = None
) -> Profile:
    """Transitions as a torchrl collector makes them, around an observation of `shape`."""
    if options.ndim > 1:
        raise ValueError("A shape says nothing of the environments, so it needs ndim=1.")
    if not shape or min(shape) < 1:
        raise ValueError(f"A shape needs one or more positive lengths, not {shape}.")
    name = "pixels" if len(shape) > 1 else "observation"
    observed: dict[Key, tuple[str, tuple[int, ...]]] = {(name,): (dtype, shape)}
    observed |= {(flag,): ("bool", (1,)) for flag in _FLAGS}
    row = observed | {("next", *key): leaf for key, leaf in observed.items()}
    row["next", "reward"] = ("float32", (1,))
    row |= {key: ("int64", ()) for key in (("action",), ("collector", "traj_ids"), ("index",))}
    fields = [Field(key, *leaf, ("tensordict",) * len(key)) for key, leaf in row.items()]
    manifest = manifest_for(fields, (), options)
    notes = [f'a row holds "{name}", its "next", an integer action, a reward, flags and ids']
    kinds = []
    for number in range(len(manifest.kinds)):
        kind, assumed = assume_kind(manifest, number, options, stack)
        kinds.append(kind)
        notes += assumed
    if not kinds and options.find_images:
        notes.append(f"{shape} is not an image, which has two adjacent axes of 16 or more")
    return Profile(manifest, tuple(kinds), assumed=tuple(notes))
