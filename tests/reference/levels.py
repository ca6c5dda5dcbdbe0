"""Float planes that hold only 256 levels. native/levels.h explains them."""

import numpy as np


def _tables(dtype: str, computed_in: str) -> list[np.ndarray]:
    levels, top = np.arange(256, dtype=computed_in), np.dtype(computed_in).type(255)
    values = (levels, levels / top, levels * (1 / top))
    return [each.astype(dtype).view(f"u{np.dtype(dtype).itemsize}") for each in values]


# By the bytes of a value, the bits of each level on the scales 1, 2 and 3.
TABLES = {2: _tables("f2", "f4"), 4: _tables("f4", "f4"), 8: _tables("f8", "f8")}


def may_have_levels(plane_bytes: int, item_bytes: int) -> bool:
    return item_bytes in TABLES and plane_bytes >= 16


def to_levels(data: bytes, item_bytes: int) -> tuple[int, bytes]:
    """The scale and the narrow plane; or 0 and the plane itself."""
    if may_have_levels(len(data), item_bytes):
        for scale, table in enumerate(TABLES[item_bytes], 1):
            bits = np.frombuffer(data, table.dtype)
            narrow = table.searchsorted(bits).astype(np.uint8)
            if np.array_equal(table[narrow], bits):
                return scale, narrow.tobytes()
    return 0, data


def from_levels(narrow: np.ndarray, scale: int, item_bytes: int) -> np.ndarray:
    return TABLES[item_bytes][scale - 1][narrow].view(np.uint8)
