"""Between nested data (tensordicts, tensorclasses, pytrees) and the store's flat columns.

Each leaf of a row is one column. Its field records the containers above it as tags, which is all
that is needed to build the same structure again.
"""

from rbstorage.adapter.tree.checks import check_containers
from rbstorage.adapter.tree.classes import GivenClasses, pickle_classes, unpickle_classes
from rbstorage.adapter.tree.flatten import Flattener
from rbstorage.adapter.tree.tensors import (
    TORCH_DTYPES,
    LazyTensor,
    cast,
    copy_to_array,
    to_array,
    to_tensor,
)
from rbstorage.adapter.tree.unflatten import Unflattener

__all__ = [
    "TORCH_DTYPES",
    "Flattener",
    "GivenClasses",
    "LazyTensor",
    "Unflattener",
    "cast",
    "check_containers",
    "copy_to_array",
    "pickle_classes",
    "to_array",
    "to_tensor",
    "unpickle_classes",
]
