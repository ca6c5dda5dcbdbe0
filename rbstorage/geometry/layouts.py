"""Which keys are cut into planes, and along which axes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rbstorage import trial
from rbstorage.errors import SchemaError
from rbstorage.format.manifest import MAX_KINDS
from rbstorage.format.planes import Layout, PlaneKind
from rbstorage.format.schema import JSON, Batch, Field, Key, next_key, show_key, without_next
from rbstorage.format.shards.codecs import WORTHWHILE_RATIO, trial_ratio
from rbstorage.options import FrameStack, Options

_SHORTEST_SIDE = 16
# The keys that `frames="all"` shares. It leaves some kinds for the keys of later writes.
SMALLEST_SHARED_BYTES = 256
_MOST_KINDS_FOR_ALL = MAX_KINDS - 4
# A key with fewer planes than this, or larger ones, loses little by being cut into them.
_FEWEST_FEATURES, _LARGEST_FEATURE_BYTES = 32, 2**11
# A lone plane of floats up to this size may be a latent state, and loses little by being dense.
_LARGEST_LATENT_BYTES = 2**13
# Differences save a fifth even of random floats, whose signs and exponents are alike.
_WORTHWHILE_FOR_FLOATS = 0.75
LAYOUT_TRIAL_BYTES = 2**20
# Other axes than the shape suggests are taken only if the share of new planes differs this clearly.
_MANY_NEW, _FEW_NEW = 0.5, 0.25


def _long_pairs(shape: Sequence[int]) -> list[int]:
    return [at for at in range(len(shape) - 1) if min(shape[at : at + 2]) >= _SHORTEST_SIDE]


def _image_axis(shape: list[int]) -> int | None:
    """The first of the two adjacent long axes that are an image's height and width.

    Where three long axes follow each other, the image is the last two, as in a clip `(T, H, W)`.
    But the last is taken for channels if it is far shorter than the others, or if it ends the
    shape and the two before it are equal. Where colours follow, it must be shorter still, so that
    a long clip `(T, H, W, 3)` from an upright camera is cut into its frames.
    """
    if not (pairs := _long_pairs(shape)):
        return None
    at = pairs[-1]
    if at - 1 in pairs and shape[at] != shape[at + 1]:
        first, second, third = shape[at - 1 : at + 2]
        is_last = at + 2 == len(shape)
        is_far_shorter = (2 if is_last else 4) * third <= min(first, second)
        if is_far_shorter or (is_last and first == second):
            return at - 1
    return at


def stack_for(key: Key, stacks: Mapping[Key, FrameStack | None]) -> FrameStack | None:
    return stacks.get(key, stacks.get(without_next(key)))


def find_layout(field: Field, stack: FrameStack | None, find_images: bool) -> Layout | None:
    """None for a key that is stored dense."""
    if not field.row_bytes or (stack is None and not find_images):
        return None
    view, axes = list(field.shape), list(range(len(field.shape)))
    if stack is not None:
        split = len(view) + stack.dim
        if split < 0 or view[split] % stack.n:
            raise SchemaError(
                f"{show_key(field.key)} has shape {field.shape}, so its axis {stack.dim} cannot "
                f"hold {stack.n} frames. Give frames= the N and dim of your CatFrames."
            )
        view[split : split + 1] = [stack.n, view[split] // stack.n]
        axes = [axis for axis in range(len(view)) if axis != split]
    first = _image_axis([view[axis] for axis in axes])
    if first is None and stack is None:
        return None
    plane = axes if first is None else axes[first : first + 2]
    others = [axis for axis in range(len(view)) if axis not in plane]
    return Layout(tuple(view), (*others, *plane), len(plane))


def _whole_value(field: Field, *, may_split: bool) -> Layout:
    """One plane for a value, or if it `may_split`, for each large item along its first axis."""
    shape = field.shape
    splits = may_split and len(shape) > 1 and field.row_bytes // shape[0] >= SMALLEST_SHARED_BYTES
    return Layout(shape, tuple(range(len(shape))), len(shape) - splits)


def _first_values(field: Field, batch: Batch) -> list[np.ndarray]:
    """A few rows of the key and of its twin under "next", in that order, where there are any."""
    own = without_next(field.key)
    rows = trial.first_rows(
        {key: batch[key] for key in (own, next_key(own, batch)) if key in batch}
    )
    count = LAYOUT_TRIAL_BYTES // field.row_bytes + 2
    return [each[:count] for each in rows.values() if each.shape[1:] == field.shape and len(each)]


def _cut(field: Field, layout: Layout, values: np.ndarray) -> list[list[bytes]]:
    """The planes of each value."""
    planes = np.ascontiguousarray(layout.arrange(values, len(field.shape)))
    return [
        [each.tobytes() for each in row] for row in planes.reshape(len(values), layout.planes, -1)
    ]


def _layout_that_shares(field: Field, by_shape: Layout, twins: list[np.ndarray]) -> Layout:
    """Of three long axes, the one along which the values slide is the stack, or the time."""
    before, after = twins if len(twins) > 1 else (twins[0][:-1], twins[0][1:])

    def new_share(layout: Layout) -> float:
        rows = zip(_cut(field, layout, before), _cut(field, layout, after), strict=True)
        return float(np.median([len({*new} - {*old}) / len({*new}) for old, new in rows]))

    if not len(before) or new_share(by_shape) <= _MANY_NEW:
        return by_shape
    axes = range(len(field.shape))
    for at in _long_pairs(field.shape):
        layout = Layout(field.shape, (*axes[:at], *axes[at + 2 :], at, at + 1), 2)
        if layout != by_shape and new_share(layout) <= _FEW_NEW:
            return layout
    return by_shape


def _is_feature_map(field: Field, layout: Layout, values: np.ndarray) -> bool:
    """Whether a key has many small planes that do not compress, and repeat only as a whole.

    Each plane would cost an id, an entry and a place in the digest index, to no purpose.
    """
    if layout.planes < _FEWEST_FEATURES or field.row_bytes > layout.planes * _LARGEST_FEATURE_BYTES:
        return False
    rows = _cut(field, layout, values)
    distinct = list({plane: None for row in rows for plane in row})
    # One value cannot show whether the next would share its planes.
    if len(rows) < 2 or len(distinct) < WORTHWHILE_RATIO * len({*map(tuple, rows)}) * layout.planes:
        return False
    return not _compresses(field, layout, distinct)


def _is_latent(field: Field, layout: Layout, batch: Batch) -> bool:
    """Whether a key is one small matrix of floats, which neither repeats nor compresses.

    Such a key is often overwritten in training, which takes many times as long for a plane.
    """
    is_matrix = len(field.shape) == 2 and "float" in field.dtype
    if not is_matrix or field.row_bytes > _LARGEST_LATENT_BYTES:
        return False
    planes = [row[0] for each in _first_values(field, batch) for row in _cut(field, layout, each)]
    distinct = list(dict.fromkeys(planes))
    return len(distinct) > WORTHWHILE_RATIO * len(planes) and not _compresses(
        field, layout, distinct
    )


def _compresses(field: Field, layout: Layout, distinct: list[bytes]) -> bool:
    kind = PlaneKind(field.dtype, layout.plane_shape, len(distinct))
    worthwhile = _WORTHWHILE_FOR_FLOATS if "float" in field.dtype else WORTHWHILE_RATIO
    return trial_ratio(distinct, kind, "zstd") <= WORTHWHILE_RATIO or (
        trial_ratio(distinct[: 4 * layout.planes], kind, "delta") <= worthwhile
    )


def _layout_for(field: Field, options: Options, batch: Batch) -> Layout | None:
    stack = stack_for(field.key, options.stacks)
    if stack is None and options.stacks.keys() & {field.key, without_next(field.key)}:
        return None
    layout = find_layout(field, stack, options.find_images)
    if layout is None:
        is_large = options.shares_all and field.row_bytes >= SMALLEST_SHARED_BYTES
        return _whole_value(field, may_split=True) if is_large else None
    if not (stack or options.shares_all) and _is_latent(field, layout, batch):
        return None
    is_plain = len(_long_pairs(field.shape)) == 1 and layout.planes < _FEWEST_FEATURES
    if stack or is_plain or not (twins := _first_values(field, batch)):
        return layout
    layout = _layout_that_shares(field, layout, twins)
    if _is_feature_map(field, layout, np.concatenate(twins)):
        return _whole_value(field, may_split=False)
    return layout


def choose_layouts(
    fields: Sequence[Field],
    known: Iterable[tuple[str, tuple[int, ...]]],
    options: Options,
    batch: Batch,
) -> list[Layout | None]:
    """For new keys, whose first rows are in `batch`. `known` are the store's kinds of planes.

    Keys that only `frames="all"` shares stay dense once images and text would lack kinds.
    """
    layouts = [_layout_for(field, options, batch) for field in fields]
    kinds, optional = {*known, (JSON, ())}, {}
    for at, (field, layout) in enumerate(zip(fields, layouts, strict=True)):
        if layout and options.shares_all and not _long_pairs(field.shape):
            optional[at] = (field.dtype, layout.plane_shape)
        elif layout:
            kinds.add((field.dtype, layout.plane_shape))
    for kind in optional.values():
        if len(kinds) < _MOST_KINDS_FOR_ALL:
            kinds.add(kind)
    dense = {at for at, kind in optional.items() if kind not in kinds}
    return [None if at in dense else layout for at, layout in enumerate(layouts)]
