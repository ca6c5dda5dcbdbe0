"""Integer images in a float key are stored as the stock storage stores them, with one warning."""

import warnings

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage, StorageWarning
from tests.oracle import assert_same_rows, reference

pytestmark = pytest.mark.usefixtures("cleaned_up")


def rows(dtype, shape=(16, 16)):
    return TensorDict(pixels=torch.full((2, *shape), 200, dtype=dtype), batch_size=[2])


@pytest.mark.parametrize("frames", ["auto", None])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
def test_there_is_one_warning_that_names_the_key(frames, dtype):
    rb, dense = TensorDictReplayBuffer(storage=SafeMemmapStorage(10, frames=frames)), reference(10)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for each in (torch.float32, dtype, dtype):
            rb.extend(rows(each))
            dense.extend(rows(torch.float32))
    (message,) = (str(each.message) for each in heard if each.category is StorageWarning)
    assert message.startswith('"pixels" holds floats')
    assert_same_rows(rb, dense)


@pytest.mark.filterwarnings("error::rbstorage.StorageWarning")
@pytest.mark.parametrize(
    ("first", "later"),
    [
        (rows(torch.float32, (40,)), rows(torch.uint8, (40,))),
        (rows(torch.int16), rows(torch.uint8)),
        (rows(torch.float32), rows(torch.float16)),
        (rows(torch.float32), rows(torch.uint8, ())),
    ],
    ids=["no image", "into integers", "from floats", "one number"],
)
def test_other_casts_are_silent(first, later):
    storage = SafeMemmapStorage(10)
    storage.set(torch.arange(2), first.apply(torch.zeros_like))
    storage[0] = later[0]
    assert (storage[0]["pixels"] == 200).all()
