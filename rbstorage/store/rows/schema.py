"""What the table hands out: its schema, copies of rows, and views."""

from typing import NamedTuple, Protocol

import numpy as np

from rbstorage.format.manifest import Column, Manifest
from rbstorage.format.schema import Key
from rbstorage.pool import RowDecoder
from rbstorage.store.rows.plan import WritePlan

_MOST_PLANS = 64


class Schema:
    """The keys of a store, and the shape of its ring."""

    def __init__(self, manifest: Manifest) -> None:
        self.identity, self.shape, self.width = manifest.identity, manifest.shape, manifest.width
        self.columns, self.kinds = manifest.columns, manifest.kinds
        self.by_key = {column.field.key: column for column in self.columns}
        self.with_values = [each for each in self.columns if not each.field.is_empty_container]
        self.stored_row_bytes = manifest.stored_row_bytes
        self.decoder = RowDecoder(self.with_values)
        self._manifest = manifest
        self._plans: dict[tuple[Key, ...], WritePlan] = {}

    def plan_for(self, keys: tuple[Key, ...]) -> WritePlan | None:
        """None if a key is not in the schema."""
        plan = self._plans.get(keys)
        if plan is None and self.by_key.keys() >= set(keys):
            if len(self._plans) == _MOST_PLANS:
                self._plans = {}
            plan = self._plans[keys] = WritePlan([self.by_key[key] for key in keys], self._manifest)
        return plan


class Rows(NamedTuple):
    """Copies of rows that were picked in `shape`: a flat array for each of `schema.with_values`."""

    schema: Schema
    shape: tuple[int, ...]
    arrays: list[np.ndarray]


class Patch(NamedTuple):
    """New values for some distinct rows of an ordinary key."""

    column: Column
    rows: np.ndarray
    values: np.ndarray


class RowCopy(Protocol):
    """Some rows of one key, unread. It outlasts any change to the store, and can be pickled."""

    @property
    def nbytes(self) -> int:
        """About the size of its pickle."""

    def read(self, rows: np.ndarray, threads: int) -> np.ndarray:
        """`rows` count through the copy. Raises MemoryError."""

    def select(self, rows: np.ndarray) -> "RowCopy": ...


class Origin(NamedTuple):
    """It changes when a store is emptied or loaded, after which its row numbers mean other rows."""

    identity: str
    times_emptied: int | None

    @property
    def of_any_rows(self) -> "Origin":
        """One that outlasts emptying, as the values of ordinary keys do."""
        return Origin(self.identity, None)


class View(NamedTuple):
    """What a view needs to know of a store. `commits` changes with every write."""

    schema: Schema
    length: int
    origin: Origin
    commits: int


class StaleViewError(RuntimeError):
    """The store was emptied or loaded after the view was taken."""
