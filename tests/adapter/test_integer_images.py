"""Images of 0 to 255 never go into a key of floats, whose images may be of 0 to 1."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage, SchemaError
from tests.oracle import assert_same_rows, reference

pytestmark = pytest.mark.usefixtures("cleaned_up")


def rows(dtype, shape=(16, 16), value=200):
    return TensorDict(pixels=torch.full((2, *shape), value, dtype=dtype), batch_size=[2])


@pytest.mark.parametrize("frames", ["auto", None])
@pytest.mark.parametrize(
    ("stored", "given", "shape"),
    [
        (torch.float32, torch.uint8, (16, 16)),
        (torch.float32, torch.int64, (16, 16, 3)),
        (torch.bfloat16, torch.uint16, (3, 16, 16)),
        (torch.float16, torch.uint8, (7, 7, 3)),
    ],
)
def test_they_are_refused_by_name(frames, stored, given, shape):
    rb, dense = TensorDictReplayBuffer(storage=SafeMemmapStorage(10, frames=frames)), reference(10)
    for each in (rb, dense):
        each.extend(rows(stored, shape, 0.5))
    late = rows(given, shape)
    for write in (lambda: rb.extend(late), lambda: rb.storage.set(0, late[0], set_cursor=False)):
        with pytest.raises(SchemaError, match=r'"pixels" holds .*float.* images.*ToTensorImage'):
            write()
    assert_same_rows(rb, dense)


def test_they_are_refused_within_a_first_list_of_arrays():
    rb = ReplayBuffer(storage=SafeMemmapStorage(10))
    with pytest.raises(SchemaError, match="received uint8 ones"):
        rb.extend([rows(each)["pixels"].numpy() for each in (torch.float32, torch.uint8)])
    assert len(rb) == 0


@pytest.mark.filterwarnings("error::rbstorage.StorageWarning")
@pytest.mark.parametrize(
    ("first", "later"),
    [
        (rows(torch.float32, (40,)), rows(torch.uint8, (40,))),
        (rows(torch.float32, (4, 4)), rows(torch.int64, (4, 4))),
        (rows(torch.int16), rows(torch.uint8)),
        (rows(torch.float32), rows(torch.float16)),
        (rows(torch.float32), rows(torch.uint8, ())),
        (rows(torch.float32), rows(torch.bool, value=True)),
    ],
    ids=["no image", "counts", "into integers", "from floats", "one number", "a mask"],
)
def test_other_casts_are_silent(first, later):
    storage = SafeMemmapStorage(10)
    storage.set(torch.arange(2), first.apply(torch.zeros_like))
    storage[0] = later[0]
    assert (storage[0]["pixels"] == later["pixels"].max().item()).all()
