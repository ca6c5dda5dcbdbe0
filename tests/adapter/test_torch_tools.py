"""The storage under torch.compile and torch.distributed.checkpoint, and what tensordict counts."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage
from tests.oracle import assert_same, assert_same_rows, reference, steps

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore:torch.distributed is"),
]


def buffer(data=None):
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(10))
    if data is not None:
        rb.extend(data)
    return rb


def vectors(start, stop):
    return TensorDict(x=torch.arange(start, stop), batch_size=[stop - start])


@pytest.mark.filterwarnings("ignore:Dynamo")
@pytest.mark.parametrize(
    "use",
    [
        lambda rb, frames: frames.float().mean(0),
        lambda rb, frames: frames[1:3].add_(1).clone(),
        lambda rb, frames: torch.tensor(frames[0, 0].tolist()),
        lambda rb, frames: rb[:]["pixels"][torch.tensor([4, 1])] / 255,
    ],
)
def test_lazy_frames_work_in_a_compiled_function(use):
    rb, dense = buffer(steps(0, 6)), reference(10)
    dense.extend(steps(0, 6))
    compiled = torch.compile(use, backend="eager")
    assert_same(compiled(rb, rb[:]["pixels"]), use(dense, dense[:]["pixels"]))
    assert_same_rows(rb, dense)


def test_a_view_counts_its_bytes_as_a_dense_one_does():
    rb, dense = buffer(steps(0, 6)), reference(10)
    dense.extend(steps(0, 6))
    assert rb[:].bytes() == dense[:].bytes()
    assert rb[1:3].bytes() == dense[1:3].bytes()


def test_a_distributed_checkpoint_restores_rows_without_frames(tmp_path):
    rb, restored = buffer(vectors(0, 6)), buffer(vectors(50, 51))
    dcp.save({"rb": rb}, checkpoint_id=tmp_path)
    dcp.load({"rb": restored}, checkpoint_id=tmp_path)
    assert_same_rows(restored, rb)
    assert restored.writer._cursor == 6


def test_a_distributed_checkpoint_is_not_loaded_into_an_unwritten_storage(tmp_path):
    dcp.save({"rb": buffer(vectors(0, 6))}, checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="counts 6 rows, but holds 0 keys"):
        dcp.load({"rb": buffer()}, checkpoint_id=tmp_path)


def test_a_distributed_checkpoint_of_frames_is_refused_when_it_is_saved(tmp_path):
    with pytest.raises(RuntimeError, match=r"use rbstorage\.save"):
        dcp.save({"rb": buffer(steps(0, 6))}, checkpoint_id=tmp_path)


def test_a_state_dict_of_frames_is_not_loaded_in_part(tmp_path):
    dcp.save(buffer(steps(0, 6)).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match=r"Size mismatch|Missing key"):
        dcp.load(buffer(steps(0, 1)).state_dict(), checkpoint_id=tmp_path)
