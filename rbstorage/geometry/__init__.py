"""The shape of a store for a set of keys: which are cut into planes, and how large shards are.

The live store and the planner share it, so that a plan describes the store that a run will make.
"""

from rbstorage.geometry.layouts import (
    LAYOUT_TRIAL_BYTES,
    SMALLEST_SHARED_BYTES,
    find_layout,
    stack_for,
)
from rbstorage.geometry.manifests import sharing_all, with_all_frames, with_fields
from rbstorage.geometry.sizes import (
    corrected_slots,
    guessed_rate,
    likely_depth,
    likely_new_planes,
    planes_per_frame,
    planes_per_row,
    ring_shape,
    sized,
)

__all__ = [
    "LAYOUT_TRIAL_BYTES",
    "SMALLEST_SHARED_BYTES",
    "corrected_slots",
    "find_layout",
    "guessed_rate",
    "likely_depth",
    "likely_new_planes",
    "planes_per_frame",
    "planes_per_row",
    "ring_shape",
    "sharing_all",
    "sized",
    "stack_for",
    "with_all_frames",
    "with_fields",
]
