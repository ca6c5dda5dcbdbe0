"""Reusing the memory of batches that their readers have dropped."""

import weakref

import numpy as np

_SMALLEST_RECYCLED_BYTES = 2**17
_MOST_RECYCLED_BYTES = 2**29
_MOST_RECYCLED_BUFFERS = 12


class Recycler:
    """Hands out memory that earlier batches no longer use.

    Faulting in fresh pages costs several times as much as the copy that fills them.
    """

    def __init__(self) -> None:
        self._buffers: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []

    def empty(self, size: int) -> np.ndarray:
        if not _SMALLEST_RECYCLED_BYTES <= size <= _MOST_RECYCLED_BYTES // 2:
            return np.empty(size, np.uint8)
        for position, (buffer, lease) in enumerate(self._buffers):
            if size <= len(buffer) <= 2 * size and lease() is None:
                del self._buffers[position]
                break
        else:
            # Decoded batches differ a little in size. Pages that stay untouched cost nothing.
            buffer = np.empty(size + size // 8, np.uint8)
        # Views of this array keep it alive, because its base is not an array.
        array = np.frombuffer(buffer.data, np.uint8, size)
        self._buffers.append((buffer, weakref.ref(array)))
        while (
            len(self._buffers) > _MOST_RECYCLED_BUFFERS
            or sum(len(kept) for kept, _ in self._buffers) > _MOST_RECYCLED_BYTES
        ):
            del self._buffers[0]
        return array
