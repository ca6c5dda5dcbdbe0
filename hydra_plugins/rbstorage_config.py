"""Offers `SafeMemmapStorage` to Hydra as `storage/safe_memmap`, beside torchrl's `lazy_memmap`.

Every Hydra program imports all of `hydra_plugins` as it starts, so this imports neither rbstorage
nor torch. Other packages share the folder, so it must not get an `__init__.py`.
"""

from dataclasses import dataclass
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import MISSING


@dataclass
class SafeMemmapStorageConfig:
    """The constructor's arguments, with its defaults.

    Most are `Any`, so that the constructor judges them. OmegaConf would refuse `1e6` for an `int`,
    and turn `off` into "False" for a `str`.
    """

    _target_: str = "rbstorage.SafeMemmapStorage"
    _partial_: bool = False
    max_size: Any = MISSING
    scratch_dir: Any = None
    device: Any = "cpu"
    ndim: Any = 1
    existsok: bool = False
    compilable: bool = False
    shared_init: bool = False
    auto_cleanup: Any = None
    backend: Any = "memmap"
    compression: Any = "auto"
    frames: Any = "auto"
    disk_budget: Any = None
    ram_budget: Any = None
    min_free: Any = None
    preflight: Any = "raise"
    preallocate: bool = False
    sync_every: Any = 60.0


ConfigStore.instance().store(
    group="storage", name="safe_memmap", node=SafeMemmapStorageConfig, provider="rbstorage"
)
