"""Each limit in docs/api.md is the true one: a row at it is kept, and one past it is refused."""

import os
import re
from pathlib import Path

import pytest
import torch
from tensordict import NonTensorData, TensorDict
from torchrl.data import ReplayBuffer, TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage, SchemaError, StorageFullError, StorageWarning
from tests import runs
from tests.oracle import assert_same

pytestmark = pytest.mark.usefixtures("cleaned_up")
_PAGE = (Path(__file__).parents[2] / "docs" / "api.md").read_text().partition("## Limits")[2]
DOCUMENTED = {
    what: int(number.replace(",", "")) * (2**20 if unit else 1)
    for what, number, unit in re.findall(r"^\| (.+?) \| ([\d,]+)( MiB)?", _PAGE, re.MULTILINE)
}
KEYS = "Keys in a row"
SIZE = "Size of one key's value in one row"
IMAGES = "Different combinations of image size and dtype"


def numbers(*shape):
    return torch.randint(256, (1, *shape), dtype=torch.uint8)


def images(count):
    return {f"camera {n}": numbers(16, 16 + n) for n in range(count)}


# For each limit, the keys of one row that has so many of what is limited.
ROWS = {
    KEYS: lambda count: {str(n): numbers() for n in range(count)},
    "Levels of nesting": lambda count: {("a",) * count: numbers(), ("b",) * count: numbers(16, 16)},
    "Characters in one part of a key": lambda count: {("é" * count, "n" * count): numbers(16, 16)},
    "Axes of one key's value in one row": lambda count: {
        "plain": numbers(*[1] * (count - 2), 2, 3),
        "frames": numbers(*[1] * (count - 3), 2, 16, 16),
    },
    SIZE: lambda count: {"large": numbers(1).expand(1, count)},
    IMAGES: images,
}


@pytest.fixture(
    params=[(TensorDictReplayBuffer, "memmap"), (ReplayBuffer, "zarr")], ids=["td", "plain"]
)
def new_buffer(request, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda fd: None)  # A thousand files take long to sync.
    kind, backend = request.param
    return lambda max_size=1, **options: kind(
        storage=SafeMemmapStorage(max_size, backend=backend, **options)
    )


def assert_kept(rows, new_buffer, path, **options):
    """Through an overwrite, a checkpoint, a resume and `rbstorage.open`."""

    def check(rb):
        for index in (torch.arange(1), slice(None)):
            assert_same(rb.storage[index].exclude("index"), stored)

    stored = rows.transpose(0, rows.ndim - 1) if rows.ndim > 1 else rows
    rb = new_buffer(scratch_dir=path / "run", **options)
    for _ in range(2):
        rb.extend(rows.copy())
    check(rb)
    rbstorage.save(rb, path / "saved")
    rb.storage.close()
    (rb := new_buffer(**options)).loads(path / "saved")
    check(rb)
    rb.storage.close()
    rbstorage.resume(rb := new_buffer(scratch_dir=path / "run", **options))
    check(rb)
    rb.storage.cleanup()
    with (rb := rbstorage.open(path / "saved")).storage:
        check(rb)


def test_every_documented_limit_is_tested():
    assert DOCUMENTED.keys() == {"`max_size`", "`ndim`", *ROWS}


@pytest.mark.parametrize("what", ROWS)
def test_a_row_at_the_limit_is_kept(what, new_buffer, tmp_path):
    if what in (KEYS, SIZE) and not runs.THOROUGH:
        pytest.skip("it writes thousands of files or gigabytes, so it needs --thorough")
    assert_kept(TensorDict(ROWS[what](DOCUMENTED[what]), [1]), new_buffer, tmp_path)


@pytest.mark.parametrize("what", ROWS)
def test_a_row_past_the_limit_is_refused_with_both_numbers(what, new_buffer):
    rb, limit = new_buffer(), DOCUMENTED[what]
    with pytest.raises(SchemaError) as caught:
        rb.extend(TensorDict(ROWS[what](limit + 1), [1]))
    for number in (limit, limit + 1):
        assert re.search(rf" {number:,}\b", str(caught.value))
    assert len(rb) == 0


def test_the_index_that_torchrl_adds_is_not_counted():
    rows = TensorDict(ROWS[KEYS](DOCUMENTED[KEYS]), [1])
    rb = TensorDictReplayBuffer(storage=SafeMemmapStorage(2))
    rb.extend(rows.copy())
    with pytest.warns(StorageWarning, match='"index" is missing'):
        rb.storage.set([1], rows)
    assert_same(rb.storage[torch.tensor([1])].exclude("index"), rows)


def test_text_counts_as_one_size_of_image(new_buffer):
    def rows(count):
        return TensorDict({**images(count), "task": NonTensorData("go", batch_size=[1])}, [1])

    (rb := new_buffer()).extend(rows(DOCUMENTED[IMAGES] - 1))
    assert rb[0]["task"] == "go"
    with pytest.raises(SchemaError, match="counting text as one"):
        new_buffer().extend(rows(DOCUMENTED[IMAGES]))


def test_the_most_batch_dimensions_go_with_the_most_axes(new_buffer, tmp_path):
    ndim, what = DOCUMENTED["`ndim`"], "Axes of one key's value in one row"
    rows = TensorDict(ROWS[what](DOCUMENTED[what]), [1]).expand(*[1] * (ndim - 2), 2, 1)
    assert_kept(rows, new_buffer, tmp_path, max_size=2, ndim=ndim)
    with pytest.raises(ValueError, match=f"ndim.*{ndim}"):
        new_buffer(ndim=ndim + 1)


def test_a_buffer_that_only_just_does_not_fit_is_not_said_to_need_what_there_is():
    rb = ReplayBuffer(storage=SafeMemmapStorage(10**6, disk_budget="2GB", ram_budget=0))
    with pytest.raises(StorageFullError, match=r"need about 2,0[\d,]+ B .* has [\d,]+ B to spare"):
        rb.extend(numbers(2000))


def test_the_largest_capacity_is_refused_only_for_lack_of_room(new_buffer):
    limit = DOCUMENTED["`max_size`"]
    rb = new_buffer(limit, disk_budget="1MB", ram_budget=0)
    with pytest.raises(StorageFullError, match=f"{limit:,} steps need"):
        rb.extend(TensorDict(value=numbers(), batch_size=[1]))
    with pytest.raises(ValueError, match=f"max_size.*{limit:,}"):
        new_buffer(limit + 1)
