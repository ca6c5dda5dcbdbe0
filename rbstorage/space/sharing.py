"""What a few rows show of how they share their planes, for the live store and the planner."""

from collections.abc import Iterable

import numpy as np

from rbstorage.format.planes import COLOURS
from rbstorage.format.schema import Key, show_keys

# `frames="all"` is named if the buffer would then take at most this share.
WORTHWHILE_SHARE = 2 / 3

_FEWEST_PLANES_IN_A_STACK = 3
_CLOSER_THAN_NEXT, _CLOSER_THAN_A_CLIP = 0.9, 0.5
# A row that adds this share of its planes or more shares few.
_POOR_SHARE = 0.75
_MOST_ELEMENTS_COMPARED = 2**12


def is_spoiled_stack(
    before: np.ndarray, after: np.ndarray, new_planes: float, *, after_is_next: bool
) -> bool:
    """Whether a key is a stack of frames that a transform has made unequal from step to step.

    The arrays are some rows' planes, as `(rows, planes, elements)`, and the same a step later.
    `new_planes` is how many each row adds. Several cameras in one key share no more than such a
    stack does, but in them a plane is most like the one that was in its own place.
    """
    count = before.shape[1]
    if count < _FEWEST_PLANES_IN_A_STACK or new_planes <= _POOR_SHARE * count or not len(before):
        return False
    stride = before.shape[2] // _MOST_ELEMENTS_COMPARED + 1
    shifts = [shift for shift in (1, COLOURS) if shift < count and count % shift == 0]
    if any(np.array_equal(before[:, shift:], after[:, :-shift]) for shift in shifts):
        return False  # It shares well, and its rows are clips, shuffled, or the first ones.
    if after_is_next and any(_slides(each, shift) for each in (before, after) for shift in shifts):
        return True  # One of the two is a sound stack, and the other is not its neighbour.
    # In a smooth clip that follows another, the shift also brings frames a little closer.
    closer = _CLOSER_THAN_NEXT if after_is_next else _CLOSER_THAN_A_CLIP
    before, after = (each[..., ::stride].astype(np.complex64).real for each in (before, after))
    with np.errstate(all="ignore"):
        return any(
            np.square(after[:, :-shift] - before[:, shift:]).sum()
            < closer * np.square(after[:, :-shift] - before[:, :-shift]).sum()
            for shift in shifts
        )


def _slides(rows: np.ndarray, shift: int) -> bool:
    """Whether most rows hold the planes of the one before, moved along by `shift`."""
    return 2 * np.count_nonzero((rows[:-1, shift:] == rows[1:, :-shift]).all((1, 2))) > len(rows)


def spoiled_stack_advice(keys: Iterable[Key], new_frames: float, frames: float) -> str:
    return (
        f"{show_keys(keys)} shares few frames: each step added {new_frames:.1f} new frames to the "
        f"{frames:g} that a row holds. A transform after CatFrames, such as VecNorm, noise or "
        "augmentation, gives a frame other values in each stack. Store the frames as they were "
        'before it, and apply it after sampling: see "Normalising frames" in docs/recipes.md.'
    )
