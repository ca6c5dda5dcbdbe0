"""Building and taking apart tensordicts without the checks that make the public ways slow."""

import operator
from typing import Any

import torch
from tensordict import NonTensorData, TensorDict

CPU = torch.device("cpu")
# Gives a plain TensorDict's own dict of values.
entries = operator.attrgetter("_tensordict")


def from_entries(items: dict[str, Any], batch_size: torch.Size) -> TensorDict:
    """`items` must be on the CPU and have the batch size already."""
    return TensorDict._new_unsafe(items, batch_size=batch_size, device=CPU, nested=False)


def has_names(data: Any) -> bool:
    return data._has_names()


def unwrap_tensorclass(data: Any) -> Any:
    """The tensordict inside, which has no entry for a field that is None."""
    return data._tensordict


def entries_outside(data: Any) -> dict[str, NonTensorData]:
    """The values that a tensorclass keeps beside its tensordict, each the same in all its rows."""
    return {
        name: NonTensorData(data=value, batch_size=data.batch_size)
        for name, value in data._non_tensordict.items()
        if value is not None
    }


def field_names(kind: Any) -> set[str]:
    """The keys that a tensorclass may hold."""
    return set(kind.__expected_keys__)


def wrap_in_tensorclass(kind: Any, data: TensorDict) -> Any:
    return kind._from_tensordict(data)
