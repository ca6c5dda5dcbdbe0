"""Each call that takes a directory, given that of another call."""

import pytest
import torch
from torchrl.data import (
    LazyMemmapStorage,
    PrioritizedSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)

import rbstorage
from rbstorage import CorruptStoreError, StorageWarning
from rbstorage.cli.main import main
from tests.buffers import assert_holds, buffer, contents, write


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("directories")
    with (rb := write(buffer(scratch_dir=root / "run"), 0, 20)).storage:
        rbstorage.save(rb, root / "buffer")
        rb.storage.dumps(root / "rows")
    for rank in range(2):
        write(buffer(scratch_dir=root / "ranks" / f"rank-{rank}"), 0, 20).storage.close()
    storage = LazyMemmapStorage(64, scratch_dir=root / "stock-run")
    stock = write(TensorDictReplayBuffer(storage=storage), 0, 20)
    stock.dumps(root / "stock")
    stock.storage.dumps(root / "stock-rows")
    (root / "empty").mkdir()
    return root


CALLS = {
    "rb.loads": lambda path: buffer().loads(path),
    "storage.loads": lambda path: buffer().storage.loads(path),
    "resume": lambda path: rbstorage.resume(buffer(), path),
    "scratch_dir": lambda path: rbstorage.resume(buffer(scratch_dir=path)),
    "open": lambda path: rbstorage.open(path),
}


@pytest.mark.parametrize(
    ("call", "name", "remedy"),
    [
        *(
            (call, name, remedy)
            for call in ("rb.loads", "resume")
            for name, remedy in (
                ("run", r"rbstorage.resume\(rb\).*rbstorage.open"),
                ("ranks", r"rbstorage.resume\(rb\)"),
                ("rows", "rb.storage.loads"),
                ("buffer/storage", "rb.storage.loads"),
                ("buffer/storage/rbsnapshot", "the directory that was saved to"),
                ("stock-rows", "rb.storage.loads"),
                ("stock-run", "rbstorage convert"),
            )
        ),
        ("rb.loads", "empty", "no checkpoint"),
        ("storage.loads", "run", "rbstorage.open"),
        ("storage.loads", "buffer", "rb.loads"),
        ("storage.loads", "stock", "rb.loads"),
        ("storage.loads", "stock-run", "rbstorage convert"),
        ("storage.loads", "empty", "no checkpoint"),
        ("scratch_dir", "buffer", r"rbstorage.resume\(rb, path\)"),
        ("scratch_dir", "buffer/storage", r"buffer is the checkpoint of a whole buffer"),
        ("scratch_dir", "rows", "rb.storage.loads"),
        ("scratch_dir", "stock", "rb.loads"),
        ("open", "stock", "rbstorage convert"),
        ("open", "stock-rows", "rbstorage convert"),
        ("open", "stock-run", "rbstorage convert"),
        ("open", "ranks", "2 stores, such as .*rank-0"),
        ("open", "", "Try .*buffer"),
        ("open", "empty", "no checkpoint and no store"),
        ("open", "missing", "nothing at"),
        ("open", "buffer/buffer_metadata.json", "is a file"),
    ],
)
@pytest.mark.usefixtures("cleaned_up")
def test_the_error_names_the_right_call(root, call, name, remedy):
    def data_files():
        return {name: data for name, data in contents(root).items() if data}

    before = data_files()
    with pytest.raises((OSError, ValueError, RuntimeError), match=remedy) as caught:
        CALLS[call](root / name)
    assert not isinstance(caught.value, CorruptStoreError)
    assert data_files() == before


def test_resume_does_not_start_empty_in_a_stock_scratch_dir(tmp_path):
    write(TensorDictReplayBuffer(storage=LazyMemmapStorage(64, scratch_dir=tmp_path)), 0, 20)
    with pytest.raises(ValueError, match=r"No row can be resumed.*rbstorage convert"):
        rbstorage.resume(buffer(scratch_dir=tmp_path))


SAMPLERS = [RandomSampler, SamplerWithoutReplacement, lambda: PrioritizedSampler(200, 1, 1)]


@pytest.mark.parametrize("call", ["loads", "resume", "state dict"])
@pytest.mark.parametrize("max_size", [64, 128])
@pytest.mark.parametrize(("was", "now"), [(0, 1), (0, 2), (1, 2), (2, 1)])
def test_another_sampler_starts_afresh_on_the_rows(tmp_path, was, now, max_size, call):
    rbstorage.save(old := write(buffer(sampler=SAMPLERS[was]()), 0, 20), tmp_path / "saved")
    rb = buffer(max_size, sampler=SAMPLERS[now]())
    with pytest.warns(StorageWarning, match="another sampler"):
        if call == "state dict":
            rb.load_state_dict(old.state_dict())
        else:
            path = tmp_path / "saved"
            rb.loads(path) if call == "loads" else rbstorage.resume(rb, path)
    torch.manual_seed(0)
    assert {step for _ in range(40) for step in rb.sample()["step"].tolist()} == set(range(20))
    assert_holds(write(rb, 20, 30), range(30))


def test_a_ranking_writer_refuses_another_writers_checkpoint(root):
    rb = write(buffer(writer=TensorDictMaxValueWriter(rank_key="step")), 50, 52)
    with pytest.raises(ValueError, match="another writer"):
        rb.loads(root / "buffer")
    assert sorted(rb[:]["step"].tolist()) == [50, 51]


def test_a_checkpoint_with_no_batch_size_leaves_the_buffers_own(tmp_path):
    rb = write(TensorDictReplayBuffer(storage=rbstorage.SafeMemmapStorage(64)), 0, 20)
    rbstorage.save(rb, tmp_path / "saved")
    (rb := buffer()).loads(tmp_path / "saved")
    assert len(rb.sample()) == 8


def test_a_samplers_own_state_that_lacks_a_part_is_not_taken_for_anothers():
    state = write(buffer(sampler=SAMPLERS[2]()), 0, 20).state_dict()
    del state["_sampler"]["_max_priority"]
    with pytest.raises(KeyError, match="_max_priority"):
        buffer(sampler=SAMPLERS[2]()).load_state_dict(state)


def test_an_hdf5_checkpoint_is_not_called_corrupt(tmp_path):
    (tmp_path / "storage").mkdir()
    (tmp_path / "storage" / "checkpoint.h5").touch()
    (tmp_path / "buffer_metadata.json").write_text("{}")
    with pytest.raises(ValueError, match="H5StorageCheckpointer"):
        buffer().loads(tmp_path)


@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_the_commands_name_a_stock_checkpoint_even_with_a_stray_lock(root, command, capsys):
    with buffer(scratch_dir=root / "stock").storage:
        assert main([command, str(root / "stock")]) == 2
    assert "stock storage" in capsys.readouterr().err
