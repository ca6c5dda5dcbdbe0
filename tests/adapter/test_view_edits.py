"""An edit through a view is a write, and a copy out of one decodes only what is used."""

import pickle
import subprocess
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torchrl.data import ReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage, SchemaError, StorageWarning
from rbstorage.adapter.view import lazy_rows
from rbstorage.pool import RowDecoder
from rbstorage.store import Store
from tests.buffers import assert_holds, buffer, exit_code, fork, killed_after, rows_of, write
from tests.oracle import CONFIGS, assert_same, steps
from tests.store.lifecycle.test_resume import spoil_steps
from tests.volumes import MB, fill, volume

pytestmark = [
    pytest.mark.usefixtures("cleaned_up"),
    pytest.mark.filterwarnings("ignore:.*to RAM:rbstorage.StorageWarning"),
]


@pytest.mark.parametrize(
    "edit",
    [
        lambda rb: rb.set_("step", torch.full([20], 0.7)),
        lambda rb: rb.set_at_("step", torch.tensor([0.7]), torch.tensor([3])),
        lambda rb: rb.update_({"next": {"reward": torch.ones(20, 1)}, "step": torch.rand(20)}),
        lambda rb: rb[:]["step"].__setitem__(3, 0.7),
        lambda rb: rb[:]["step"].fill_(0.7),
        lambda rb: rb[:]["step"].masked_fill_(torch.ones(20, dtype=torch.bool), 0.7),
        lambda rb: rb[:]["pixels"][2].copy_(torch.tensor(300)),
        lambda rb: rb[:].update_({"next": {"reward": torch.ones(20, 1)}, "step": torch.rand(20)}),
    ],
)
def test_an_edit_that_would_change_a_value_changes_nothing(edit):
    rb = write(buffer(), 0, 20)
    with pytest.raises(SchemaError, match="would become"):
        edit(rb)
    assert_holds(rb, range(20))


@pytest.mark.parametrize(
    "edit",
    [
        lambda rb: rb[3]["step"].fill_(1),
        lambda rb: rb[3]["pixels"][0].zero_(),
        lambda rb: rb[3]["next"].zero_(),
        lambda rb: rb[3].set_("step", torch.tensor(1)),
        lambda rb: rb.storage[torch.tensor(3)]["step"].add_(1),
        lambda rb: np.copyto(rb[3]["pixels"].numpy(), 1),
        lambda rb: np.copyto(rb[:]["step"].numpy(), 1),
    ],
)
def test_an_edit_that_could_not_reach_the_buffer_raises(edit):
    with pytest.raises((RuntimeError, ValueError)):
        edit(write(buffer(), 0, 20))


def test_one_row_is_a_copy_that_can_be_written_back_and_a_batch_is_plain():
    rb = write(buffer(), 0, 20)
    row, batch = rb[3], rb.sample()
    write(rb, 20, 100)
    row["step"] = row["step"] + 1000
    rb[5] = row
    assert_same(rb[5].exclude("index"), steps(3, 4)[0].set("step", torch.tensor(1003)))
    assert type(batch["step"].zero_()) is torch.Tensor


def test_reading_through_a_view_leaves_the_checksums_on(tmp_path):
    killed_after(lambda: [rb := write(buffer(scratch_dir=tmp_path), 0, 20), rb[:]["step"].sum()])
    spoil_steps(tmp_path, [7])
    with pytest.warns(StorageWarning, match="1 of the 20 rows"):
        assert rbstorage.resume(buffer(scratch_dir=tmp_path)) == 19


def test_a_view_prints_and_formats_its_values():
    step = write(buffer(), 0, 3)[:]["step"]
    assert (repr(step), f"{step[2]:.1f}") == ("tensor([0, 1, 2])", "2.0")


def test_an_edit_is_not_mixed_with_another_process_s_rows():
    rb = ReplayBuffer(storage=SafeMemmapStorage(4))
    rb.extend(torch.zeros(4, 5000, dtype=torch.int64))

    def add_ones():
        for _ in range(200):
            rb[:].add_(1)
            assert rb[:].unique().numel() == 1

    worker = fork(add_ones)
    add_ones()
    assert exit_code(worker) == 0
    assert rb[:].unique().tolist() == [400]


def test_a_read_that_a_write_overlaps_is_made_again(monkeypatch):
    rb, borrow = write(buffer(), 0, 64), Store.borrow

    def torn_by_a_write(store, *arguments):
        array, commits = borrow(store, *arguments)
        write(rb, 64, 128)
        return np.full_like(array, -1), commits

    monkeypatch.setattr(Store, "borrow", torn_by_a_write)
    assert rb[:]["step"].tolist() == list(range(64, 128))


def test_a_view_follows_its_key_to_ram_on_a_full_copy_on_write_disk():
    with volume("xfs", 320 * MB) as root:
        rb = buffer(100_000, scratch_dir=root / "run", auto_cleanup=True, min_free=0)
        rb.extend(TensorDict(state=torch.zeros(100_000, 8), batch_size=[100_000]))
        state = rb[:]["state"]
        subprocess.run(["cp", "-r", "--reflink=always", root / "run", root / "copy"], check=True)
        fill(root)
        state.fill_(1)
        rb[torch.tensor([5])] = TensorDict(state=torch.full([1, 8], 2.0), batch_size=[1])
        assert_same(state.clone(), rows_of(rb)["state"])
        assert state.unique().tolist() == [1, 2]
        rb.storage.close()


@pytest.fixture
def decoded(monkeypatch):
    """The number of rows in each decoding of frames. Any copy counts as large."""
    counts, decode = [], RowDecoder._decode

    def counting(decoder, stored, *others):
        counts.extend(len(stored[0]) for column in decoder.columns if column.layout)
        return decode(decoder, stored, *others)

    monkeypatch.setattr(RowDecoder, "_decode", counting)
    monkeypatch.setattr(lazy_rows, "_MOST_BYTES_DECODED_AT_ONCE", 20_000)
    return counts


def sent(view):
    return pickle.loads(ForkingPickler.dumps(view))


COPIES = {
    "masked": lambda view: view[view["step"] >= 0],
    "sent": sent,
    "masked and sent": lambda view: sent(view[view["step"] >= 0]),
}


@pytest.mark.parametrize("way", COPIES)
@pytest.mark.parametrize("config", [*CONFIGS, "opened"])
def test_a_copy_of_a_view_stays_encoded_and_outlasts_the_rows(config, way, decoded, tmp_path):
    rb = live = write(buffer(config=config.replace("opened", "delta")), 0, 64)
    if config == "opened":
        rbstorage.save(live, tmp_path / "saved")
        rb = rbstorage.open(tmp_path / "saved")
    copy, expected = COPIES[way](rb[:]).exclude("index"), steps(0, 64)
    assert not decoded
    assert_same(copy[5:7], expected[5:7])
    assert decoded == [2, 2]
    copy["next", "pixels"][9] = expected["next", "pixels"][9] = 7
    assert_holds(rb, range(64))
    write(live, 64, 400).storage.close()
    rb.storage.close()
    assert_same(copy, expected)


def test_one_key_of_some_rows_is_decoded_once_into_the_result(decoded):
    pixels = write(buffer(), 0, 64)[:]["pixels"][torch.tensor([[9, 2], [2, 30]])]
    assert_same(pixels, steps(0, 64)["pixels"][torch.tensor([[9, 2], [2, 30]])])
    assert decoded == [4] and type(pixels) is torch.Tensor


def test_an_index_of_two_axes_is_assigned_through_a_view():
    rb = buffer(ndim=2)
    rb.extend(steps(0, 6).view(2, 3))
    rb[0, 1:2] = TensorDict(step=torch.tensor([9]), batch_size=[1])
    assert rb[:]["step"].tolist() == [[0, 9, 2], [3, 4, 5]]
