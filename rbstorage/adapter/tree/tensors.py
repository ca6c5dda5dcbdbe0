"""Between tensors and the arrays that the store takes, and from one dtype to another."""

import numpy as np
import torch

from rbstorage.errors import SchemaError
from rbstorage.format.schema import CARRIERS, JSON, Field, Key, mismatch, show_key
from rbstorage.geometry import find_layout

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


def can_move(tensor: torch.Tensor) -> bool:
    """Whether a queue's thread, by sending the tensor, would move it to shared memory."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter)


def copy_to_array(tensor: torch.Tensor) -> np.ndarray:
    """Return a contiguous copy. It is made again if the tensor has moved meanwhile."""
    address = tensor.data_ptr() if can_move(tensor) else None
    array = to_array(tensor).copy()
    return array if address is None or address == tensor.data_ptr() else copy_to_array(tensor)


def is_numpy_dtype(dtype: str) -> bool:
    """Whether `torch.from_numpy` alone makes the tensor."""
    return dtype != JSON and CARRIERS[dtype].name == dtype


def to_tensor(array: np.ndarray, dtype: str) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is TORCH_DTYPES[dtype] else tensor.view(TORCH_DTYPES[dtype])


def cast(tensor: torch.Tensor, stored: Field, row_shape: tuple[int, ...]) -> torch.Tensor:
    """Return `tensor` in the dtype of the key `stored`, or raise SchemaError if it may not go in.

    Floats are rounded to the key's floats, unless they overflow. Integer images never go into a
    float key, whose images are probably on another scale. Any other value must stay exactly what
    it is. `row_shape` is the shape of one row of `tensor`, for the message.
    """
    dtype = dtype_name(stored.key, tensor)
    if dtype == stored.dtype:
        return tensor
    if stored.dtype == JSON or (tensor.is_complex() and not TORCH_DTYPES[stored.dtype].is_complex):
        raise mismatch(stored, dtype, row_shape)
    target = TORCH_DTYPES[stored.dtype]
    if _is_inexact(target) and _is_integer_image(tensor, stored):
        raise SchemaError(
            f"{show_key(stored.key)} holds {stored.dtype} images, but received {dtype} ones, in "
            "which 255 would be stored as 255.0 and not as 1.0. Nothing was written. Scale them as "
            "the earlier rows were, for example with ToTensorImage. If those were not scaled, "
            f"call .to(torch.{stored.dtype})."
        )
    tensor = to_host(tensor)
    converted = tensor.to(target)
    may_round = _is_inexact(tensor.dtype) and _is_inexact(target)
    is_kept = _is_only_rounded(tensor, converted) if may_round else _is_same(tensor, converted)
    if not is_kept.all():
        given, kept = tensor[~is_kept][0].item(), converted[~is_kept][0].item()
        error = mismatch(stored, dtype, row_shape)
        raise SchemaError(f"{error} As {stored.dtype}, {given} would become {kept}.")
    return converted


def _is_inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _is_integer_image(tensor: torch.Tensor, stored: Field) -> bool:
    """A mask of bools is no image, and nor is one number that fills a whole key."""
    if _is_inexact(tensor.dtype) or tensor.dtype is torch.bool or tensor.numel() <= 1:
        return False
    # uint8 is the type of pixels, so it counts even where they are too few to be stored as frames.
    if tensor.dtype is torch.uint8 and sum(side > 1 for side in stored.shape) > 1:
        return True
    return find_layout(stored, None, find_images=True) is not None


def _is_only_rounded(tensor: torch.Tensor, converted: torch.Tensor) -> torch.Tensor:
    """Return, for each float, whether it has moved by no more than the precision of its new type.

    A test for infinity would not do: some float8 types have none, and one has no sign.
    """
    if converted.is_complex():
        before = tensor.to(torch.complex128)
        real, imaginary = map(
            _is_only_rounded, (before.real, before.imag), (converted.real, converted.imag)
        )
        return real & imaginary
    limits = torch.finfo(converted.dtype)
    return torch.isclose(
        converted.double(), tensor.double(), rtol=limits.eps, atol=limits.tiny, equal_nan=True
    )


def _is_same(tensor: torch.Tensor, converted: torch.Tensor) -> torch.Tensor:
    """Return, for each real number, whether its new type holds it exactly."""
    converted = converted.real if converted.is_complex() else converted
    # The round trip misses a wrap between signed and unsigned, and float64 misses large integers.
    return (tensor.double() == converted.double()) & (converted.to(tensor.dtype) == tensor)
