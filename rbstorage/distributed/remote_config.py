"""The user's `remote_config`: what it asks of a node, and the options that a shard cannot have.

Each actor is pinned to the node that has its directory, so Ray's scheduler never chooses. Whatever
it would have weighed must be weighed here.
"""

import math
from collections.abc import Mapping
from typing import Any

_RESOURCE_OF_OPTION = {
    "num_cpus": "CPU",
    "num_gpus": "GPU",
    "memory": "memory",
    "object_store_memory": "object_store_memory",
}
_HONOURED = (*_RESOURCE_OF_OPTION, "resources", "accelerator_type", "label_selector", "runtime_env")
# These change nothing about where or how an actor runs.
_PASSED_ON = ("enable_task_events", "_labels")
# With these values, an option asks for what a shard does anyway.
_ALREADY_SO = {
    "max_restarts": (0,),
    "max_task_retries": (0,),
    "max_concurrency": (1,),
    "lifetime": ("non_detached",),
    "scheduling_strategy": ("DEFAULT", "SPREAD"),
}
# Ray turns `accelerator_type` into this much of a resource that is named after the type.
_ACCELERATOR_SHARE = 0.001


class RemoteConfig:
    """Raises ValueError for an option that the shards cannot honour."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        # Reserving no CPU lets any number of shards start on a laptop.
        self.options: dict[str, Any] = {"num_cpus": 0}
        for name, value in given.items():
            if value is None or value in _ALREADY_SO.get(name, ()):
                continue
            if name not in _HONOURED + _PASSED_ON:
                raise ValueError(
                    f"remote_config cannot have {name}={value!r}: the buffer itself names, places "
                    "and restarts its actors, and each runs one call at a time. It can have "
                    f"{', '.join(_HONOURED)}."
                )
            self.options[name] = _parse_selector(value) if name == "label_selector" else value

    def _reserved(self) -> dict[str, float]:
        """Return the resources that one actor takes, by Ray's names for them."""
        amounts = {name: self.options.get(option) for option, name in _RESOURCE_OF_OPTION.items()}
        if accelerator := self.options.get("accelerator_type"):
            amounts[f"accelerator_type:{accelerator}"] = _ACCELERATOR_SHARE
        amounts |= self.options.get("resources", {})
        return {name: amount for name, amount in amounts.items() if amount}

    def capacity_of(self, node: Mapping[str, Any]) -> float:
        """Return how many shards an entry of `ray.nodes()` can take."""
        labels, selector = node.get("Labels") or {}, self.options.get("label_selector", {})
        if not all(_matches(labels.get(key), wanted) for key, wanted in selector.items()):
            return 0
        has, reserved = node["Resources"], self._reserved()
        # Ray counts resources to four decimal places.
        shares = (round(has.get(kind, 0) / amount, 4) // 1 for kind, amount in reserved.items())
        return min(shares, default=math.inf)


def _parse_selector(value: Any) -> dict[str, str]:
    if not isinstance(value, Mapping) or not all(isinstance(v, str) for v in value.values()):
        raise ValueError(f"label_selector must give a string for each key, not {value!r}.")
    # Ray accepts "in(a, b)", but its scheduler then looks for the label " b".
    return {key: wanted.replace(", ", ",") for key, wanted in value.items()}


def _matches(label: str | None, wanted: str) -> bool:
    """Whether a label meets one of Ray's conditions: "a", "!a", "in(a,b)" or "!in(a,b)"."""
    condition = wanted.removeprefix("!")
    values = condition[3:-1].split(",") if condition.startswith("in(") else [condition]
    return (label in values) != wanted.startswith("!")
