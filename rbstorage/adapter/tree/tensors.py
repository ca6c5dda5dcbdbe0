"""Between tensors and the arrays that the store takes, and from one dtype to another."""

from collections.abc import Callable

import numpy as np
import torch
from torch.overrides import has_torch_function_unary

from rbstorage import casting
from rbstorage.errors import SchemaError
from rbstorage.format.schema import CARRIERS, JSON, Field, Key, show_key
from rbstorage.store import copy_of_tensor

TORCH_DTYPES = {name: getattr(torch, name) for name in CARRIERS if hasattr(torch, name)}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
# The types that numpy lacks, and the type whose bits stand in for each.
_CARRIED_AS = {
    dtype: TORCH_DTYPES[CARRIERS[name].name]
    for name, dtype in TORCH_DTYPES.items()
    if CARRIERS[name].name != name
}


class LazyTensor(torch.Tensor):
    """A tensor that stands for stored rows, such as the frames of a view."""

    def materialize(self) -> torch.Tensor:
        """Read them into a new, contiguous, ordinary tensor."""
        raise NotImplementedError


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A blocking copy waits on its own stream only, unlike `torch.cuda.synchronize()`."""
    if isinstance(tensor, LazyTensor):
        return tensor.materialize()
    return tensor.detach().to("cpu", non_blocking=False)


def dtype_name(key: Key, tensor: torch.Tensor) -> str:
    name = DTYPE_NAMES.get(tensor.dtype)
    if name is None or tensor.is_nested or tensor.layout is not torch.strided or tensor.is_meta:
        what = "nested" if tensor.is_nested else "meta" if tensor.is_meta else tensor.layout
        raise SchemaError(
            f"{show_key(key)} is a {what} tensor of {tensor.dtype}, which cannot be stored. "
            "Make it an ordinary dense tensor of one shape."
        )
    return name


def to_array(tensor: torch.Tensor) -> np.ndarray:
    try:
        if type(tensor) is torch.Tensor:
            return tensor.numpy()
    except (RuntimeError, TypeError):
        pass  # It needs grad, is on a device, or has a type that numpy lacks.
    tensor = to_host(tensor).resolve_conj().resolve_neg()
    if tensor.dtype in _CARRIED_AS:
        tensor = tensor.view(_CARRIED_AS[tensor.dtype])
    return tensor.numpy()


def address_method(tensor: torch.Tensor) -> Callable[[], int] | None:
    """Return what tells where the tensor is, if a queue's thread could move it by sending it.

    It must run no Python, as the tensor's own methods do under `torch.set_default_device`.
    """
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    return (tensor.untyped_storage() if has_torch_function_unary(tensor) else tensor).data_ptr


def copy_to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a contiguous copy, which is right even if the tensor moves meanwhile."""
    address = address_method(tensor)
    return copy_of_tensor(address, lambda: to_array(tensor)) if address else to_array(tensor).copy()


def is_numpy_dtype(dtype: str) -> bool:
    """Whether `torch.from_numpy` alone makes the tensor."""
    return dtype != JSON and CARRIERS[dtype].name == dtype


def to_tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is TORCH_DTYPES[dtype] else tensor.view(TORCH_DTYPES[dtype])


def cast(tensor: torch.Tensor, stored: Field, row_shape: tuple[int, ...]) -> torch.Tensor:
    """Return `tensor` in the dtype of the key `stored`, or raise SchemaError if it may not go in.

    `row_shape` is the shape of one row of `tensor`, for the message.
    """
    dtype = dtype_name(stored.key, tensor)
    if dtype == stored.dtype:
        return tensor
    casting.check_dtype(stored, dtype, row_shape, tensor.numel())
    tensor, target = to_host(tensor), TORCH_DTYPES[stored.dtype]
    converted = tensor.to(target)
    finfo = torch.finfo(target) if target.is_floating_point or target.is_complex else None
    casting.check_values(stored, dtype, row_shape, _numbers(tensor), _numbers(converted), finfo)
    return converted


def _numbers(tensor: torch.Tensor) -> np.ndarray:
    """Unlike `to_array`, it widens the types that numpy lacks."""
    if tensor.dtype in _CARRIED_AS:
        tensor = tensor.to(torch.complex64 if tensor.is_complex() else torch.float32)
    return copy_to_array(tensor)
