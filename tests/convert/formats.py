"""Sources to convert, and reading each target with the library that owns its format."""

import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer, SliceSampler, TensorStorage

import rbstorage
from rbstorage import SafeMemmapStorage
from tests import oracle

ZARR = pytest.param("zarr", marks=oracle.needs_zarr_python)
FORMATS = ["rbstorage", ZARR, "memmap"]


def texts(values):
    return NonTensorStack(*values)


def grid(envs, steps, first=0):
    """Rows in the shape `[envs, time]`, each with a number of its own."""
    rows = oracle.steps(first, first + envs * steps)
    return rows.reshape(envs, steps)


def checkpoint(path, *batches, max_size=None, **options):
    max_size = max_size or sum(batch.numel() for batch in batches)
    with SafeMemmapStorage(max_size, **options) as storage:
        rb = ReplayBuffer(storage=storage)
        for batch in batches:
            rb.extend(batch)
        rbstorage.save(rb, path)
    return path


def stock(path, *batches, max_size, ndim=1):
    rb = ReplayBuffer(storage=LazyMemmapStorage(max_size, ndim=ndim))
    for batch in batches:
        rb.extend(batch)
    rb.dumps(path)
    return path


def memmap(path, rows):
    rows.memmap(path)
    return path


def loaded(path, max_size=1000, ndim=1):
    """The rows of a checkpoint, with time as their last axis."""
    with SafeMemmapStorage(max_size, ndim=ndim) as storage:
        ReplayBuffer(storage=storage).loads(path)
        rows = storage[torch.arange(storage.shape[0] if ndim > 1 else len(storage))]
    return rows.transpose(0, ndim - 1) if ndim > 1 else rows


def read(path, name, ndim=1):
    """Plain tensors under plain keys, with time as their last axis."""
    if name == "rbstorage":
        return loaded(path, ndim=ndim)
    if name == "memmap":
        return TensorDict.load_memmap(path)
    import zarr

    arrays = {
        tuple(key.split("/")): torch.from_numpy(node[...]).transpose(0, ndim - 1)
        for key, node in zarr.open_group(path, mode="r").members(max_depth=None)
        if isinstance(node, zarr.Array)
    }
    return TensorDict(arrays, next(iter(arrays.values())).shape[:ndim])


def convert(cli, *arguments):
    run = cli("convert", *arguments)
    assert run.status == 0, run
    return run


def assert_fails(cli, source, *words, status=None, to="rbstorage", others=()):
    """One line that has `words`, and nothing left behind."""
    before = set(source.parent.iterdir())
    run = cli("convert", *others, source, source.parent / "target", "--to", to)
    assert run.status in ([status] if status else [1, 2]), run
    assert all("will take about" in line for line in run.out.splitlines()), run
    assert run.err.count("\n") == 1, run
    assert all(str(word) in run.err for word in words), run
    assert set(source.parent.iterdir()) == before


def assert_episodes(rows, lengths):
    """The ids and the end flags agree, and torchrl's sampler goes by them unasked."""
    numbers = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    ids = rows.get("episode_id", rows.get("episode_index"))
    assert ids.unique_consecutive(return_counts=True)[1].tolist() == lengths
    done = rows["next", "done"]
    oracle.assert_same(done, numbers.diff(append=torch.tensor([-1]))[:, None] != 0)
    oracle.assert_same(rows["next", "terminated"] | rows["next", "truncated"], done)
    storage = TensorStorage(rows.exclude("index").set("number", numbers))
    slices = ReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=2)).sample(200)
    assert torch.equal(*slices["number"].reshape(-1, 2).T)
