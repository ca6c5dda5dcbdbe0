"""A stock scratch_dir looks like any memory-mapped TensorDict, but has rows that nobody wrote."""

import json

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer, TensorDictReplayBuffer

from tests import oracle
from tests.convert.formats import assert_fails, checkpoint, convert, grid, loaded, memmap, texts
from tests.oracle import assert_same


def scratch_dir(path, *batches, max_size=12, ndim=1, kind=TensorDictReplayBuffer):
    rb = kind(storage=LazyMemmapStorage(max_size, scratch_dir=path, ndim=ndim, auto_cleanup=False))
    for batch in batches:
        rb.extend(batch)
    return rb


@pytest.mark.parametrize("kind", [ReplayBuffer, TensorDictReplayBuffer])
@pytest.mark.parametrize(("shape", "ndim"), [((4,), 1), ((2, 3), 2), ((4, 2), 1)])
def test_it_needs_its_length(cli, tmp_path, kind, shape, ndim):
    rows = grid(*shape) if shape[1:] else oracle.steps(0, *shape)
    rb = scratch_dir(path := tmp_path / "a", rows, ndim=ndim, kind=kind)
    assert_fails(cli, path, "stock scratch_dir", f"only {rows.numel()} of", "--rows", status=2)
    convert(cli, path, tmp_path / "b", "--rows", len(rb))
    assert_same(loaded(tmp_path / "b", 12, ndim), rb[:])


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_full_one_may_hold_rows_that_were_emptied(cli, tmp_path, ndim):
    old, new = (grid(2, 6), grid(2, 2, 50)) if ndim > 1 else oracle.steps(0, 14).split(12)
    rb = scratch_dir(path := tmp_path / "a", old, ndim=ndim)
    assert_fails(cli, path, "stock scratch_dir", "--rows 12", status=2)
    assert "keep their order" in convert(cli, path, tmp_path / "b", "--rows", 12).err
    assert_same(loaded(tmp_path / "b", 12, ndim), rb[:])
    rb.empty()
    rb.extend(new)
    assert_fails(cli, path, "stock scratch_dir", status=2)
    if ndim == 1:
        convert(cli, path, tmp_path / "c", "--rows", len(rb))
        assert_same(loaded(tmp_path / "c"), rb[:])


def test_lengths_that_cannot_be_right(cli, tmp_path):
    scratch_dir(path := tmp_path / "a", rows := oracle.steps(0, 4))
    ours, plain = checkpoint(tmp_path / "b", rows), memmap(tmp_path / "c", rows)
    for sources, length, words in (
        ([path], 12, "only 4 rows were written"),
        ([path], 0, "must be from 1"),
        ([plain], 5, "the batch size [4]"),
        ([ours], 4, "Leave it out"),
        ([path, plain], 4, "Convert that source alone"),
    ):
        cli("convert", *sources, tmp_path / "d", "--rows", length).assert_refused(words)
    assert "7 rows" in convert(cli, ours, path, tmp_path / "d", "--rows", 3).out


def test_its_text_is_told_of(cli, tmp_path):
    scratch_dir(tmp_path / "a", oracle.steps(0, 2).set("task", texts("ab")))
    assert '"task"' in convert(cli, tmp_path / "a", tmp_path / "b", "--rows", 2).err


def test_an_ordinary_tensordict_that_ends_in_zeros(cli, tmp_path):
    rows = TensorDict(n=torch.tensor([[1, 2, 3], [4, 5, 0]]), batch_size=[2, 3])
    assert_fails(cli, path := memmap(tmp_path / "a", rows), "--rows 6", status=2)
    convert(cli, path, tmp_path / "b", "--rows", 6)
    assert_same(loaded(tmp_path / "b", 6, ndim=2), rows)


def test_lerobots_index_is_no_sign(cli, tmp_path):
    rows = TensorDict(index=torch.arange(4), episode_index=torch.arange(4) // 2, batch_size=[4])
    convert(cli, memmap(tmp_path / "a", rows), tmp_path / "b")
    assert_same(loaded(tmp_path / "b"), rows)


@pytest.mark.parametrize("key", ["index", "zeros"])
def test_what_convert_wrote_needs_no_length(cli, tmp_path, key):
    rows = TensorDict({key: torch.arange(4) * (key == "index")}, [4])
    convert(cli, checkpoint(tmp_path / "a", rows), tmp_path / "b", "--to", "memmap")
    # Earlier releases wrote the same, and nothing else shows that their directories are whole.
    names = list(json.loads((tmp_path / "b" / "meta.json").read_text()))
    assert names == ["_type", "shape", "device", key]
    convert(cli, tmp_path / "b", tmp_path / "c")
    assert_same(loaded(tmp_path / "c"), rows)
