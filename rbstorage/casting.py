"""Which values may go into a key of another dtype. Every front end uses these rules.

Floats are rounded to the key's floats, unless they overflow. Integer images never go into a float
key, whose images are probably on another scale. Any other value must stay exactly what it is.
"""

import functools
from typing import Any

import numpy as np

from rbstorage.errors import SchemaError
from rbstorage.format.schema import CARRIERS, JSON, Field, mismatch, show_key
from rbstorage.geometry import find_layout


def _is_inexact(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def check_dtype(stored: Field, dtype: str, row_shape: tuple[int, ...], size: int) -> None:
    """Raise SchemaError if no `size` values of `dtype` may go into the key, whatever they are."""
    if stored.dtype == JSON or ("complex" in dtype and "complex" not in stored.dtype):
        raise mismatch(stored, dtype, row_shape)
    # A mask of bools is no image, and nor is one number that fills a whole key.
    if not _is_inexact(stored.dtype) or _is_inexact(dtype) or dtype == "bool" or size <= 1:
        return
    # uint8 is the type of pixels, so it counts even where they are too few to be stored as frames.
    is_pixels = dtype == "uint8" and sum(side > 1 for side in stored.shape) > 1
    if is_pixels or find_layout(stored, None, find_images=True) is not None:
        raise SchemaError(
            f"{show_key(stored.key)} holds {stored.dtype} images, but received {dtype} ones, in "
            "which 255 would be stored as 255.0 and not as 1.0. Nothing was written. Scale them as "
            "the earlier rows were, for example with ToTensorImage. If those were not scaled, "
            f"convert these to {stored.dtype}."
        )


def check_values(
    stored: Field,
    dtype: str,
    row_shape: tuple[int, ...],
    given: np.ndarray,
    kept: np.ndarray,
    finfo: Any,
) -> None:
    """Raise SchemaError unless `kept`, which is `given` in the key's dtype, may stand for it.

    Values of a dtype that numpy lacks come in a wider one. `finfo` describes the key's floats.
    """
    with np.errstate(all="ignore"):
        if _is_inexact(dtype) and _is_inexact(stored.dtype):
            # A test for infinity would not do: some float8 types have none, and one has no sign.
            is_kept = np.ones(given.shape, bool)
            for part in (np.real, np.imag) if "complex" in stored.dtype else (np.real,):
                now, before = (part(each).astype(np.float64) for each in (kept, given))
                is_kept &= np.isclose(now, before, finfo.eps, finfo.tiny, equal_nan=True)
        else:
            # The round trip misses a wrap between signed and unsigned, and float64 large integers.
            is_kept = given.astype(np.float64) == kept.real.astype(np.float64)
            is_kept &= kept.real.astype(given.dtype) == given
    if not is_kept.all():
        at = is_kept.argmin()
        raise SchemaError(
            f"{mismatch(stored, dtype, row_shape)} As {stored.dtype}, {given.item(at)} would "
            f"become {kept.item(at)}."
        )


def cast_array(
    array: np.ndarray, stored: Field, row_shape: tuple[int, ...], *, checks_scale: bool = True
) -> np.ndarray:
    """Return `array` in the dtype of the key `stored`, or raise SchemaError if it may not go in.

    `row_shape` is the shape of one of its rows, for the message.
    """
    target = CARRIERS[stored.dtype]
    if array.dtype.kind == "b":
        return array.astype(target)
    dtype = _name_of(array.dtype)
    check_dtype(stored, dtype, row_shape, array.size if checks_scale else 0)
    with np.errstate(all="ignore"):
        kept = array.astype(target)
    # In numpy's own floats, that is all it takes.
    if not (array.dtype.kind == target.kind == "f" and np.isfinite(kept).all()):
        finfo = np.finfo(target) if target.kind in "fc" else None
        check_values(stored, dtype, row_shape, array, kept, finfo)
    return kept


@functools.cache
def _name_of(dtype: np.dtype) -> str:
    """numpy takes microseconds to work it out."""
    return dtype.name
