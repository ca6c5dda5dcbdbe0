"""What `storage.flatten()` returns for `ndim` above 1. Pickles name this module.

torchrl's own is a `TensorStorage` over a view. Sent to a DataLoader's worker, that would decode
every frame, and then be refused as a private copy. This one sends the storage itself.
"""

from typing import Any

from torch.utils._pytree import tree_map
from torchrl.data import TensorStorage


class FlatStorage(TensorStorage):
    def __init__(self, storage: TensorStorage, steps: int) -> None:
        """The first `steps` time steps of `storage`."""
        self._source, self._steps = storage, steps
        super().__init__(
            tree_map(
                lambda rows: rows[:steps].flatten(0, storage.ndim - 1),
                storage._storage,
                is_leaf=lambda node: hasattr(node, "flatten"),
            )
        )

    def _share_memory_(self) -> None:
        """Every byte is shared already."""

    def _fork_safe(self) -> bool:
        return True

    def __getstate__(self) -> dict[str, Any]:
        # As in torchrl's data sets, the buffers stay behind: some samplers cannot be sent.
        source = self._source.__getstate__() | {"_attached_entities_list": []}
        return {"kind": type(self._source), "source": source, "steps": self._steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        source = state["kind"].__new__(state["kind"])
        source.__setstate__(state["source"])
        FlatStorage.__init__(self, source, state["steps"])
