"""A tensor that stands for the frames of one key, and decodes only the rows an operation needs.

Slice samplers take `storage[:]` for every batch, so a view must cost nothing until it is used. A
`LazyFrames` has a shape and strides but no memory. View operations give another `LazyFrames`. Any
other operation decodes the rows under it into a `Window`, runs there, and writes back what it
changed.

torch.compile breaks its graph at such an operation, but would then try to compile the store's own
code, so every way into that is closed to it.
"""

import functools
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from rbstorage.adapter.tree import LazyTensor
from rbstorage.adapter.view.windows import (
    RowSource,
    Window,
    open_window,
    reach,
    row_bytes,
    row_steps,
)

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_}
_NEEDS_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


def lazy_frames(source: RowSource, lead_shape: tuple[int, ...]) -> "LazyFrames":
    """Show `source` as a `(*lead_shape, *row_shape)` tensor; rows count through it in C order."""
    with torch.inference_mode(False):
        layout = torch.empty((*lead_shape, *source.row_shape), dtype=source.dtype, device="meta")
        return LazyFrames(source, layout)


class LazyFrames(LazyTensor):
    """A view of stored rows: views of it stay lazy, and writes to it reach the storage.

    Any other result is an ordinary tensor. Pickles and NumPy or DLPack exports are copies.
    """

    _source: RowSource
    _layout: torch.Tensor  # On the meta device, so torch itself does the arithmetic of views.

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, source: RowSource, layout: torch.Tensor) -> "LazyFrames":
        self = torch.Tensor._make_wrapper_subclass(
            cls, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype
        )
        self._source, self._layout = source, layout
        # C++ that reaches for the data would otherwise follow a null pointer.
        storage = torch.Tensor.untyped_storage(self)
        torch._C._set_storage_data_ptr_access_error_msg(storage._cdata, self._refusal("this"))
        return self

    @torch.compiler.disable
    def materialize(self) -> torch.Tensor:
        return self._open().view.contiguous()

    def _open(self, picks: dict[int, np.ndarray] | None = None, overwrite: bool = False) -> Window:
        return open_window(self._source, self._layout, picks, overwrite)

    def _refusal(self, action: str) -> str:
        return (
            f"{self._source.key} is a lazy view of stored frames, with no memory of its own, and "
            f"does not support {action}. Call .clone() on it first."
        )

    def _refuse(self, action: str) -> NoReturn:
        raise RuntimeError(self._refusal(action))

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if func is aten._foreach_copy_.default and len(first or ()) == len(args[1]):
            for target, values in zip(args[0], args[1], strict=True):
                target.copy_(values)
            return None
        if func.overloadpacket is aten.set_ and not isinstance(first, cls):
            args[1]._refuse("being the source of set_()")
        if isinstance(first, cls):
            if func.is_view:
                return _view(func, args, kwargs)
            if torch.Tag.inplace_view in func.tags:
                first._refuse(f"{func.overloadpacket.__name__}()")
            if func in (aten.index.Tensor, aten.index_put_.default):
                return _index(func, *args, **kwargs)
            if func in (aten.index_select.default, aten.gather.default):
                return _index_along(func, *args, **kwargs)
            if func.overloadpacket in _NEEDS_SHAPE_ONLY and "out" not in kwargs:
                device = kwargs.get("device") or "cpu"
                return func(first._layout, *_dense(args[1:]), **{**kwargs, "device": device})
        return _run_dense(func, args, kwargs)

    # What follows does not pass through the dispatcher.

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"LazyFrames({self._source.key}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.materialize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.materialize()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        """`TensorDict.bytes` counts these attributes. With no inverse, torch does not trace it."""
        return ["_layout"], None

    def tolist(self) -> Any:
        return self.materialize().tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """Return a copy, read-only because writes to it could not reach the storage."""
        array = self.materialize().numpy()
        array.flags.writeable = False
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError(self._refusal("copy=False"))
        return np.asarray(self.materialize().numpy() if copy else self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        if options.get("copy") is False:
            raise BufferError(self._refusal("copy=False"))
        return self.materialize().__dlpack__(**options)

    def is_shared(self) -> bool:
        """Every process that holds the storage sees the same rows."""
        return True

    def share_memory_(self) -> "LazyFrames":
        return self

    def data_ptr(self) -> NoReturn:
        self._refuse("data_ptr()")

    def untyped_storage(self) -> NoReturn:
        self._refuse("access to its storage")

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._refuse("assignment to .data")


# By value: a temporary copy in shared memory could be freed before a new child inherits it.
ForkingPickler.register(LazyFrames, lambda frames: (pickle.loads, (pickle.dumps(frames),)))


def _dense(tree: Any) -> Any:
    return tree_map_only(LazyFrames, lambda frames: frames._open().view, tree)


def _view(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if _is_composite(func):
        # Inference mode sends reshape, contiguous and the like here whole, and they may copy.
        return func._op_dk(_COMPOSITE, *args, **kwargs)
    frames = args[0]
    if func in (aten._conj.default, aten._neg_view.default):
        frames._refuse("a conjugated or negated view")
    if func is aten.as_strided.default:
        # The meta kernel does not check bounds.
        shape, strides, offset = args[1], args[2], args[3] if len(args) > 3 else None
        end = (frames.storage_offset() if offset is None else offset) + reach(shape, strides)
        limit = frames._layout.untyped_storage().nbytes() // frames.itemsize
        if end >= limit and 0 not in shape:
            raise RuntimeError(f"{frames._source.key} has {limit:,} elements, not {end + 1:,}.")
    layouts = func(frames._layout, *args[1:], **kwargs)

    def wrap(layout: torch.Tensor) -> LazyFrames:
        if row_bytes(frames._source) % layout.itemsize:
            frames._refuse(f"a view as {layout.dtype}, which does not divide its rows")
        return LazyFrames(frames._source, layout)

    # A view shares its base's version counter, which an inference tensor cannot.
    with torch.inference_mode(False):
        return wrap(layouts) if isinstance(layouts, torch.Tensor) else list(map(wrap, layouts))


@functools.cache
def _is_composite(func: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def _stand_in(shape: Any) -> torch.Tensor:
    """A tensor of one byte, on which torch checks indices and words its own errors."""
    return torch.zeros((), dtype=torch.bool).expand(shape)


def _index(func: Any, frames: LazyFrames, indices: Any, *rest: Any, **kwargs: Any) -> Any:
    """Run `index` or `index_put_` on the chosen rows alone, with indices renumbered to match."""
    indices, rest = _dense((list(indices), rest))
    by_dim: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        by_dim += index.nonzero().unbind(1) if is_mask else [index]
    indexed = [dim for dim, index in enumerate(by_dim) if index is not None]
    probe = _stand_in([n if dim in indexed else min(n, 1) for dim, n in enumerate(frames.shape)])
    index_shape = aten.index.Tensor(probe, indices).shape

    steps = row_steps(frames._source, frames._layout)
    row_dims = [dim for dim in indexed if dim in steps]
    picks = {}
    if row_dims:
        offsets = sum(by_dim[dim].cpu().long() % frames.shape[dim] * steps[dim] for dim in row_dims)
        distinct, renumbered = torch.unique(offsets, return_inverse=True)
        # The first indexed row dim lists the distinct rows, and the others shrink to one entry.
        for dim in row_dims:
            picks[dim], by_dim[dim] = np.zeros(1, np.int64), torch.zeros_like(renumbered)
        picks[row_dims[0]], by_dim[row_dims[0]] = distinct.numpy(), renumbered

    if func is aten.index.Tensor:
        return func(frames._open(picks).view, by_dim)
    accumulate = rest[1] if len(rest) > 1 else kwargs.get("accumulate", False)
    window = frames._open(picks, overwrite=row_dims == indexed and not accumulate)
    func(window.view, by_dim, *rest, **kwargs)
    if index_shape.numel():
        window.write_back()
    return frames


def _index_along(func: Any, frames: LazyFrames, dim: int, index: Any, **kwargs: Any) -> Any:
    """Run `index_select` or `gather` on the chosen rows alone."""
    index = _dense(index)
    size = frames.size(dim) if frames.ndim else 1
    steps = row_steps(frames._source, frames._layout)
    if not steps or dim % frames.ndim not in steps or index.dtype not in (torch.int32, torch.int64):
        return func(_dense(frames), dim, index, **kwargs)
    dim %= frames.ndim
    distinct, renumbered = torch.unique(index, return_inverse=True)
    if len(distinct) and (distinct[0] < 0 or distinct[-1] >= size):
        func(_stand_in([size]), 0, distinct)
    window = frames._open({dim: distinct.long().numpy() * steps[dim]})
    return func(window.view, dim, renumbered, **kwargs)


def _run_dense(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run any operation on decoded rows, and write back the arguments that it changes."""
    written: list[tuple[LazyFrames, Window]] = []

    def open_for_writing(frames: LazyFrames) -> torch.Tensor:
        window = frames._open(overwrite=func.overloadpacket in _OVERWRITES)
        for _, other in written:
            if other.source is window.source and np.isin(window.rows, other.rows).any():
                frames._refuse("two outputs in the same rows")
        written.append((frames, window))
        return window.view

    schema = {argument.name: argument for argument in func._schema.arguments}

    def load(name: str, value: Any) -> Any:
        alias = schema[name].alias_info
        is_written = alias is not None and alias.is_write
        return tree_map_only(LazyFrames, open_for_writing, value) if is_written else _dense(value)

    result = func(*map(load, schema, args), **{name: load(name, v) for name, v in kwargs.items()})
    if not written:
        return result
    for frames, window in written:
        if window.view.shape != frames.shape:
            frames._refuse(f"resizing from {tuple(frames.shape)} to {tuple(window.view.shape)}")
    for _, window in written:
        window.write_back()
    originals = {id(window.view): frames for frames, window in written}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
