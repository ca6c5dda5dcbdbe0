"""The checksums of rows."""

from collections.abc import Sequence

import numpy as np

from rbstorage.kernel import ENTRY
from tests.reference.shards import ShardTable

_WORD = np.dtype("<u8")
_STRIPE_WORDS = 512
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(words: np.ndarray) -> np.ndarray:
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> 31


_KEYS = _mix(np.arange(1, _STRIPE_WORDS + 1, dtype=_WORD) * _GOLDEN)


def _product_of_halves(words: np.ndarray) -> np.ndarray:
    return (words & 0xFFFFFFFF) * (words >> 32)


def _as_words(values: np.ndarray) -> np.ndarray:
    data = values.reshape(len(values), -1).view(np.uint8)
    missing = -data.shape[1] % _WORD.itemsize
    return (np.pad(data, [(0, 0), (0, missing)]) if missing else data).view(_WORD)


def _as_digests(ids: np.ndarray, shards: ShardTable) -> np.ndarray:
    """The start of each plane's digest. An id that no shard holds stands for itself."""
    flat = ids.reshape(-1).view("<i8")
    words, order = flat.astype(_WORD), flat.argsort()
    for source, part in shards.runs(flat[order]):
        if source and source.table is not None:
            digests = np.frombuffer(source.table, ENTRY)["digest"]
            words[order[part]] = digests[flat[order[part]] - source.first_id, 0]
    return words.reshape(ids.shape)


def checksum_rows(
    columns: Sequence[tuple[np.ndarray, int, ShardTable | None, np.ndarray | None]],
    rows: np.ndarray,
    records: np.ndarray,
    first_number: int,
) -> None:
    sums = np.zeros(len(rows), _WORD)
    for values, seed, shards, source in columns if len(rows) else ():
        if source is not None:
            values[rows] = source
        words = _as_words(values[rows])
        words = words if shards is None else _as_digests(words, shards)
        starts = np.arange(0, words.shape[1], _STRIPE_WORDS)
        keys = np.resize(_KEYS, words.shape[1])
        terms = _product_of_halves(words ^ keys) + words - _product_of_halves(keys)
        factors = _mix(np.arange(len(starts), dtype=_WORD) + np.uint64(seed)) | 1
        sums += (np.add.reduceat(terms, starts, axis=1) * factors).sum(axis=1)
    if first_number:
        records[rows, 0] = first_number + np.arange(len(rows))
    records[rows, 1] = _mix(sums + records[rows, 0] * _GOLDEN)
