"""A tensor that stands for the rows of one key, and reads only those that an operation needs.

Slice samplers take `storage[:]` for every batch, so a view must cost nothing until it is used. A
`LazyRows` has a shape and strides but no memory. View operations give another `LazyRows`. An
operation that only reads runs on the source's own memory if it lends that, and otherwise on a
`Window` of decoded rows. One that writes always runs on a window, which is then written back.

torch.compile breaks its graph at such an operation, but would then try to compile the store's own
code, so every way into that is closed to it.
"""

import contextlib
import functools
import itertools
import pickle
import threading
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from rbstorage.adapter.tree import LazyTensor
from rbstorage.adapter.view.windows import (
    Loan,
    RowSource,
    Window,
    WindowPlan,
    covers_whole_rows,
    open_window,
    plan_window,
    reach,
    row_bytes,
    row_span,
    row_steps,
    strided,
)
from rbstorage.store import nested_call_error

aten = torch.ops.aten
_THIS_THREAD = threading.local()
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OVERWRITES = {aten.copy_, aten.fill_, aten.zero_}
# These store their last argument, so it is checked against the key's dtype first.
_ASSIGNS = {aten.fill_, aten.masked_fill_, aten.index_fill_}
_UNDECLARED_VIEWS = {aten.unsafe_chunk, aten.unsafe_split, aten.unsafe_split_with_sizes}
_RESHAPES_IN_PLACE = {aten.squeeze_, aten.unsqueeze_, aten.transpose_, aten.t_}
# A copy of more than this stays encoded until it is used.
_MOST_BYTES_DECODED_AT_ONCE = 2**24
_NEEDS_SHAPE_ONLY = {
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.rand_like, aten.randn_like),
    *(aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full),
}


def lazy_rows(source: RowSource, lead_shape: tuple[int, ...]) -> "LazyRows":
    """Show `source` as a `(*lead_shape, *row_shape)` tensor; rows count through it in C order."""
    with torch.inference_mode(False):
        return LazyRows(source, _dense_layout((*lead_shape, *source.row_shape), source.dtype))


@functools.lru_cache(maxsize=256)
def _dense_layout(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _lazy_copy(
    source: RowSource, plan: WindowPlan, row_count: int, dtype: torch.dtype
) -> "LazyRows":
    """The view that `plan` describes, in a source that has only its rows."""
    with torch.inference_mode(False):
        layout = _dense_layout((row_count, *source.row_shape), source.dtype)
        return LazyRows(source, plan.view_of(layout, dtype))


class LazyRows(LazyTensor):
    """A view of stored rows: views of it stay lazy, and writes to it reach the storage.

    Any other result is a copy. A large copy of whole rows is lazy too, and an edit changes only it.
    Pickles and NumPy or DLPack exports are copies.
    """

    _source: RowSource
    _layout: torch.Tensor  # On the meta device, so torch itself does the arithmetic of views.

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, source: RowSource, layout: torch.Tensor) -> "LazyRows":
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
        return _run_reading(torch.Tensor.contiguous, (self,), {})

    def _open(self, picks: dict[int, np.ndarray] | None = None, overwrite: bool = False) -> Window:
        return open_window(self._source, self._layout, picks, overwrite)

    def _refusal(self, action: str) -> str:
        return (
            f"{self._source.key} is a lazy view of stored rows, with no memory of its own, and "
            f"does not support {action}. Call .clone() on it first."
        )

    def _refuse(self, action: str) -> NoReturn:
        raise RuntimeError(self._refusal(action))

    def _checked(self, value: Any) -> Any:
        """`value`, a number or a tensor, in this dtype. torch would cast it whatever that loses."""
        if isinstance(value, bool | int | float | complex | np.generic):
            value = torch.as_tensor(np.array(value))
        is_own_dtype = self.dtype is self._source.dtype
        if isinstance(value, torch.Tensor) and value.dtype is not self.dtype and is_own_dtype:
            return self._source.cast(value)
        return value

    @torch.compiler.disable
    def __setitem__(self, index: Any, value: Any) -> None:
        # By the time that torch dispatches, it has cast a number.
        value = self._checked(value)
        # For a tensor with no axes, torch 2.16 asks for the address of this one's memory.
        is_scalar = isinstance(value, torch.Tensor) and not value.ndim
        super().__setitem__(index, value[None] if is_scalar else value)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if func.overloadpacket is aten.set_ and not isinstance(first, cls):
            args[1]._refuse("being the source of set_()")
        if isinstance(first, cls):
            if func.is_view or func.overloadpacket in _UNDECLARED_VIEWS:
                return _view(func, args, kwargs)
            if func.overloadpacket in _RESHAPES_IN_PLACE:
                return _reshape_in_place(func, args, kwargs)
            if torch.Tag.inplace_view in func.tags:
                first._refuse(f"{func.overloadpacket.__name__}()")
            if func is aten.index.Tensor:
                return _index(func, *args, **kwargs)
            if func in (aten.index_select.default, aten.gather.default):
                return _index_along(func, *args, **kwargs)
            if func.overloadpacket in _NEEDS_SHAPE_ONLY and "out" not in kwargs:
                device = kwargs.get("device") or "cpu"
                return func(first._layout, *_dense(args[1:]), **{**kwargs, "device": device})
        return (_run_editing if func._schema.is_mutable else _run_reading)(func, args, kwargs)

    # What follows does not pass through the dispatcher.

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        if self._source.is_cheap_to_read:
            with contextlib.suppress(RuntimeError, MemoryError):
                return _run_reading(repr, (self,), {})
        return f"LazyRows({self._source.key}, shape={tuple(self.shape)}, dtype={self.dtype})"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self) if self.ndim else self.item(), format_spec)

    def apply_(self, function: Callable[..., Any]) -> "LazyRows":
        return self._source.edit(lambda: self.copy_(self.materialize().apply_(function)))

    def map_(self, other: torch.Tensor, function: Callable[..., Any]) -> "LazyRows":
        other = other.clone()
        return self._source.edit(lambda: self.copy_(self.materialize().map_(other, function)))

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
        if (values := self._source.own_memory()) is not None:
            return self._within(values).numpy()
        array = self.materialize().numpy()
        array.flags.writeable = False
        return array

    def _within(self, values: torch.Tensor) -> torch.Tensor:
        """The same view of the source's own memory."""
        layout = self._layout
        return strided(values, layout.dtype, layout.shape, layout.stride(), layout.storage_offset())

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

    def share_memory_(self) -> "LazyRows":
        return self

    def data_ptr(self) -> NoReturn:
        self._refuse("data_ptr()")

    def untyped_storage(self) -> "_NoMemory":
        return _NoMemory(self)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._refuse("assignment to .data")


class _NoMemory:
    """Stands for the storage of a `LazyRows`, of which tensordict asks whether others share it.

    None does, since an edit reads all that it needs before it writes.
    """

    _addresses = itertools.count(-1, -1)

    def __init__(self, lazy: LazyRows) -> None:
        self._lazy = lazy

    def data_ptr(self) -> int:
        return next(self._addresses)

    def is_shared(self) -> bool:
        return True

    def __getattr__(self, name: str) -> NoReturn:
        self._lazy._refuse("access to its storage")


def _reduce_for_worker(lazy: LazyRows) -> tuple[Any, ...]:
    """A copy, which stays encoded if that is smaller."""
    if lazy.nbytes > _MOST_BYTES_DECODED_AT_ONCE:
        plan = plan_window(lazy._source, lazy._layout)
        copy = lazy._source.copy(plan.rows)
        if copy is not None and copy.nbytes < lazy.nbytes:
            return _lazy_copy, (copy, plan._replace(rows=plan.rows[:0]), len(plan.rows), lazy.dtype)
    # By value: a temporary copy in shared memory could be freed before a new child inherits it.
    return pickle.loads, (pickle.dumps(lazy),)


ForkingPickler.register(LazyRows, _reduce_for_worker)


def _map_lazy(convert: Callable[[LazyRows], torch.Tensor], value: Any) -> Any:
    """For an operation's arguments. It is many times as quick as torch's `tree_map`."""
    if isinstance(value, LazyRows):
        return convert(value)
    if isinstance(value, list | tuple):
        return [_map_lazy(convert, each) for each in value]
    if isinstance(value, dict):
        return {name: _map_lazy(convert, each) for name, each in value.items()}
    return value


def _dense(value: Any) -> Any:
    return _map_lazy(lambda lazy: lazy._open().view, value)


def _view(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    if _is_composite(func):
        # Inference mode sends reshape, contiguous and the like here whole, and they may copy.
        return func._op_dk(_COMPOSITE, *args, **kwargs)
    lazy = args[0]
    if func in (aten._conj.default, aten._neg_view.default):
        lazy._refuse("a conjugated or negated view")
    if func is aten.as_strided.default:
        # The meta kernel does not check bounds.
        shape, strides, offset = args[1], args[2], args[3] if len(args) > 3 else None
        end = (lazy.storage_offset() if offset is None else offset) + reach(shape, strides)
        limit = lazy._layout.untyped_storage().nbytes() // lazy.itemsize
        if end >= limit and 0 not in shape:
            raise RuntimeError(f"{lazy._source.key} has {limit:,} elements, not {end + 1:,}.")
    layouts = func(lazy._layout, *args[1:], **kwargs)

    def wrap(layout: torch.Tensor) -> LazyRows:
        if row_bytes(lazy._source) % layout.itemsize:
            lazy._refuse(f"a view as {layout.dtype}, which does not divide its rows")
        return LazyRows(lazy._source, layout)

    # A view shares its base's version counter, which an inference tensor cannot.
    with torch.inference_mode(False):
        return wrap(layouts) if isinstance(layouts, torch.Tensor) else list(map(wrap, layouts))


def _reshape_in_place(func: Any, args: tuple, kwargs: dict[str, Any]) -> LazyRows:
    lazy = args[0]
    lazy._layout = func(lazy._layout.detach(), *args[1:], **kwargs)  # Other views may share it.
    with torch._C._DisableTorchDispatch():
        func(*args, **kwargs)
    return lazy


@functools.cache
def _is_composite(func: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def _stand_in(shape: Any) -> torch.Tensor:
    """A tensor of one byte, on which torch checks indices and words its own errors."""
    return torch.zeros((), dtype=torch.bool).expand(shape)


def _index(func: Any, lazy: LazyRows, indices: Any, *rest: Any, **kwargs: Any) -> Any:
    """Run `index` or `index_put_` on the chosen rows alone, with indices renumbered to match."""
    indices, rest = _dense((list(indices), rest))
    by_dim: list[Any] = []
    for index in indices:
        is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
        by_dim += index.nonzero().unbind(1) if is_mask else [index]
    indexed = [dim for dim, index in enumerate(by_dim) if index is not None]
    probe = _stand_in([n if dim in indexed else min(n, 1) for dim, n in enumerate(lazy.shape)])
    index_shape = aten.index.Tensor(probe, indices).shape

    steps = row_steps(lazy._source, lazy._layout)
    row_dims = [dim for dim in indexed if dim in steps]
    picks = {}
    if row_dims:
        offsets = sum(by_dim[dim].cpu().long() % lazy.shape[dim] * steps[dim] for dim in row_dims)
        are_adjacent = row_dims == indexed == list(range(indexed[0], indexed[-1] + 1))
        if func is aten.index.Tensor and are_adjacent:
            picked = _pick_rows(lazy, row_dims, offsets)
            if picked is not None:
                return picked
        distinct, renumbered = torch.unique(offsets, return_inverse=True)
        # The first indexed row dim lists the distinct rows, and the others shrink to one entry.
        for dim in row_dims:
            picks[dim], by_dim[dim] = np.zeros(1, np.int64), torch.zeros_like(renumbered)
        picks[row_dims[0]], by_dim[row_dims[0]] = distinct.numpy(), renumbered

    if func is aten.index.Tensor:
        return func(lazy._open(picks).view, by_dim)
    accumulate = rest[1] if len(rest) > 1 else kwargs.get("accumulate", False)
    window = lazy._open(picks, overwrite=row_dims == indexed and not accumulate)
    func(window.view, by_dim, *rest, **kwargs)
    if index_shape.numel():
        window.write_back()
    return lazy


def _pick_rows(lazy: LazyRows, dims: list[int], offsets: Any) -> torch.Tensor | None:
    """Index adjacent `dims` by reading rows straight into the result. None for parts of rows."""
    source, layout = lazy._source, lazy._layout
    picks = dict.fromkeys(dims, np.zeros(1, np.int64)) | {dims[0]: offsets.numpy().reshape(-1)}
    plan = plan_window(source, layout, picks)
    if not len(plan.rows) or not covers_whole_rows(source, layout, plan):
        return None
    is_large = len(plan.rows) * row_bytes(source) > _MOST_BYTES_DECODED_AT_ONCE
    shape = (*lazy.shape[: dims[0]], *offsets.shape, *lazy.shape[dims[-1] + 1 :])
    if is_large and 0 not in plan.strides and (copy := source.copy(plan.rows)) is not None:
        with torch.inference_mode(False):
            return LazyRows(
                copy, _lazy_copy(copy, plan, len(plan.rows), lazy.dtype)._layout.view(shape)
            )
    return plan.view_of(source.read(plan.rows), lazy.dtype).view(shape).contiguous()


def _index_along(func: Any, lazy: LazyRows, dim: int, index: Any, **kwargs: Any) -> Any:
    """Run `index_select` or `gather` on the chosen rows alone."""
    index = _dense(index)
    size = lazy.size(dim) if lazy.ndim else 1
    steps = row_steps(lazy._source, lazy._layout)
    if not steps or dim % lazy.ndim not in steps or index.dtype not in (torch.int32, torch.int64):
        return func(_dense(lazy), dim, index, **kwargs)
    dim %= lazy.ndim
    distinct, renumbered = torch.unique(index, return_inverse=True)
    if len(distinct) and (distinct[0] < 0 or distinct[-1] >= size):
        func(_stand_in([size]), 0, distinct)
    if func is aten.index_select.default and index.ndim == 1:
        return _index(aten.index.Tensor, lazy, [*[None] * dim, index])
    window = lazy._open({dim: distinct.long().numpy() * steps[dim]})
    return func(window.view, dim, renumbered, **kwargs)


def _run_reading(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run an operation that changes nothing. Its result shares no memory with a source."""
    loans: list[Loan] = []

    def load(lazy: LazyRows) -> torch.Tensor:
        source, layout = lazy._source, lazy._layout
        loan = source.borrow(row_span(source, layout)) if layout.numel() else None
        if loan is None:
            return lazy._open().view
        loans.append(loan)
        return lazy._within(loan.values)

    def unshared(tensor: torch.Tensor) -> torch.Tensor:
        is_alias = any(torch._C._is_alias_of(tensor, loan.values) for loan in loans)
        return tensor.clone() if is_alias else tensor

    result = func(*_map_lazy(load, args), **_map_lazy(load, kwargs))
    if not loans:
        return result
    is_one = isinstance(result, torch.Tensor)
    result = unshared(result) if is_one else tree_map_only(torch.Tensor, unshared, result)
    if all(loan.is_unchanged() for loan in loans):
        return result
    return func(*_dense(args), **_dense(kwargs))


def _run_editing(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run an operation in place, as one edit of the source that it changes."""
    given = dict(zip(_argument_names(func), args, strict=False)) | kwargs
    outputs = tree_leaves([given.get(name) for name in _written_names(func)])
    sources = [each._source for each in outputs if isinstance(each, LazyRows)]
    if not sources:
        return func(*_dense(args), **_dense(kwargs))
    owners = {each.owner for each in sources}

    def read_if_foreign(lazy: LazyRows) -> torch.Tensor:
        """Now, since two threads that each held one storage and read the other would hang."""
        return lazy if lazy._source.owner in owners else lazy._open().view

    args, kwargs = _map_lazy(read_if_foreign, args), _map_lazy(read_if_foreign, kwargs)
    if getattr(_THIS_THREAD, "is_editing", False):
        raise nested_call_error()
    try:
        _THIS_THREAD.is_editing = True
        return sources[0].edit(lambda: _edit(func, args, kwargs))
    finally:
        _THIS_THREAD.is_editing = False


@functools.cache
def _argument_names(func: Any) -> list[str]:
    return [argument.name for argument in func._schema.arguments]


@functools.cache
def _written_names(func: Any) -> list[str]:
    arguments = func._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def _edit(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    first = args[0]
    if func is aten._foreach_copy_.default and len(first) == len(args[1]):
        for target, values in zip(first, args[1], strict=True):
            if isinstance(target, LazyRows):
                _edit(aten.copy_.default, [target, values], {})
            else:
                target.copy_(_dense(values))
        return None
    if isinstance(first, LazyRows):
        if func is aten.index_put_.default:
            return _index(func, *args, **kwargs)
        if func is aten.copy_.default:
            args = [first, first._checked(_dense(args[1])), *args[2:]]
        elif func.overloadpacket in _ASSIGNS:
            first._checked(_dense(args[-1]))
    return _run_on_windows(func, args, kwargs)


def _run_on_windows(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on decoded rows, and write back the arguments that it changes."""
    written: list[tuple[LazyRows, Window]] = []

    def open_for_writing(lazy: LazyRows) -> torch.Tensor:
        window = lazy._open(overwrite=func.overloadpacket in _OVERWRITES)
        for _, other in written:
            if other.source is window.source and np.isin(window.rows, other.rows).any():
                lazy._refuse("two outputs in the same rows")
        written.append((lazy, window))
        return window.view

    def load(name: str, value: Any) -> Any:
        return _map_lazy(open_for_writing, value) if name in _written_names(func) else _dense(value)

    loaded = map(load, _argument_names(func), args)
    result = func(*loaded, **{name: load(name, each) for name, each in kwargs.items()})
    for lazy, window in written:
        if window.view.shape != lazy.shape:
            lazy._refuse(f"resizing from {tuple(lazy.shape)} to {tuple(window.view.shape)}")
    for _, window in written:
        window.write_back()
    originals = {id(window.view): lazy for lazy, window in written}
    return tree_map_only(torch.Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
