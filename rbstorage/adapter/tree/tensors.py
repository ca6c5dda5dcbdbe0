"""Between tensors and the arrays that the store takes, without losing a bit."""

import numpy as np
import torch

from rbstorage.errors import SchemaError
from rbstorage.format.schema import CARRIERS, JSON, Field, Key, mismatch, show_key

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


def is_numpy_dtype(dtype: str) -> bool:
    """Whether `torch.from_numpy` alone makes the tensor."""
    return dtype != JSON and CARRIERS[dtype].name == dtype


def to_tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is TORCH_DTYPES[dtype] else tensor.view(TORCH_DTYPES[dtype])


def cast(tensor: torch.Tensor, stored: Field, row_shape: tuple[int, ...]) -> torch.Tensor:
    """`tensor` in the stored dtype, if every value survives."""
    error = mismatch(stored, DTYPE_NAMES[tensor.dtype], row_shape)
    if stored.dtype == JSON or (tensor.is_complex() and not TORCH_DTYPES[stored.dtype].is_complex):
        raise error
    tensor = to_host(tensor)
    converted = tensor.to(TORCH_DTYPES[stored.dtype])
    wide = torch.complex128 if converted.is_complex() else torch.float64
    before, after = tensor.to(wide), converted.to(wide)
    # The round trip misses a wrap between signed and unsigned, and float64 misses large integers.
    back = (converted.real if converted.is_complex() > tensor.is_complex() else converted).to(
        tensor.dtype
    )
    is_same = ((before == after) & (back == tensor)) | (before.isnan() & after.isnan())
    if not is_same.all():
        given, kept = tensor[~is_same][0].item(), converted[~is_same][0].item()
        raise SchemaError(f"{error} As {stored.dtype}, {given} would become {kept}.")
    return converted
