"""A tensor that raises when it is written to, which torch does not have.

It wraps an ordinary one. Views of it are read-only too, and any other result is ordinary.
"""

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rbstorage.adapter.tree import LazyTensor


class ReadOnlyTensor(LazyTensor):
    """Pickles and DLPack exports are copies, and NumPy exports are read-only."""

    _plain: torch.Tensor
    _refuse: Callable[[], NoReturn]

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, plain: torch.Tensor, refuse: Callable[[], NoReturn]) -> "ReadOnlyTensor":
        self = torch.Tensor._make_subclass(cls, plain)
        self._plain, self._refuse = plain, refuse
        return self

    def materialize(self) -> torch.Tensor:
        return self._plain.clone(memory_format=torch.contiguous_format)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if func._schema.is_mutable:
            _refuse_if_written(func, args, kwargs)
        result = func(*map(_plain, args), **{name: _plain(each) for name, each in kwargs.items()})
        if not isinstance(first, cls):
            return result
        if isinstance(result, torch.Tensor):
            return first._as_view(result)
        return tree_map_only(torch.Tensor, first._as_view, result)

    def _as_view(self, result: torch.Tensor) -> torch.Tensor:
        # `func.is_view` cannot tell: `reshape` may copy, and `unsafe_chunk` does not.
        if not torch._C._is_alias_of(result, self._plain):
            return result
        # A view shares its base's version counter, which an inference tensor cannot.
        with torch.inference_mode(False):
            return ReadOnlyTensor(result, self._refuse)

    # What follows does not pass through the dispatcher.

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self._plain)

    def __format__(self, format_spec: str) -> str:
        return format(self._plain, format_spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.materialize()

    def tolist(self) -> Any:
        return self._plain.tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        array = self._plain.numpy()
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.materialize().numpy() if copy else self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.materialize().__dlpack__(**options)

    def apply_(self, *args: Any) -> NoReturn:
        self._refuse()

    map_ = map2_ = apply_


# As a plain copy, which torch knows how to send.
ForkingPickler.register(ReadOnlyTensor, lambda tensor: (pickle.loads, (pickle.dumps(tensor),)))


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tree_map_only(ReadOnlyTensor, _plain, value)
    return value._plain if isinstance(value, ReadOnlyTensor) else value


def _refuse_if_written(func: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    arguments = func._schema.arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    for argument in arguments:
        is_written = argument.alias_info is not None and argument.alias_info.is_write
        # `set_` would give its target the memory of its source.
        if is_written or func.overloadpacket is torch.ops.aten.set_:
            for leaf in tree_leaves(given.get(argument.name)):
                if isinstance(leaf, ReadOnlyTensor):
                    leaf._refuse()
