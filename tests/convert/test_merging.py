import pytest
import torch
from torchrl.data import SliceSampler, TensorDictReplayBuffer

from rbstorage import SafeMemmapStorage
from rbstorage.convert import source
from rbstorage.snapshot import Finished
from tests import oracle
from tests.convert.formats import (
    FORMATS,
    assert_fails,
    checkpoint,
    convert,
    grid,
    loaded,
    memmap,
    read,
    stock,
)
from tests.oracle import assert_same

IDS = ("collector", "traj_ids")


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(source, "_BATCH_BYTES", 60_000)


def cut(rows):
    rows = rows.clone()
    rows["next", "done"][..., -1, :] = rows["next", "truncated"][..., -1, :] = True
    return rows


@pytest.mark.parametrize("name", FORMATS)
def test_ids_are_kept_apart_and_last_episodes_ended(cli, tmp_path, name):
    first, second = oracle.steps(0, 10), oracle.steps(100, 110)
    for rows in (first, second):
        rows[IDS] = torch.arange(10) // 5
        rows["episode"] = rows["next", "episode"] = (torch.arange(10) // 5).float()
    first["index"] = torch.arange(10).roll(3)
    second["next", "done"][-1] = second["next", "terminated"][-1] = True
    sources = checkpoint(tmp_path / "a", first), memmap(tmp_path / "b", second)
    convert(cli, *sources, tmp_path / "c", "--to", name)
    expected = torch.cat([cut(first).exclude("index"), second])
    expected[IDS], expected["index"] = torch.arange(20) // 5, torch.arange(20)
    expected["episode"] = expected["next", "episode"] = expected[IDS].float()
    assert_same(read(tmp_path / "c", name), expected)


@pytest.mark.parametrize("has_ids", [False, True])
def test_no_slice_joins_two_sources(cli, tmp_path, has_ids):
    for number in range(3):
        rows = oracle.steps(100 * number, 100 * number + 6)
        memmap(tmp_path / str(number), rows.set(IDS, torch.zeros(6).long()) if has_ids else rows)
    convert(cli, *(tmp_path / name for name in "012c"))
    with SafeMemmapStorage(18) as storage:
        rb = TensorDictReplayBuffer(storage=storage, sampler=SliceSampler(slice_len=4))
        storage.loads(tmp_path / "c" / "storage")
        assert (rb.sample(400)["step"].reshape(-1, 4).diff() == 1).all()


def test_the_same_environments_follow_in_time(cli, tmp_path):
    first, second = grid(2, 5), grid(2, 4, first=50)
    sources = checkpoint(tmp_path / "a", first, ndim=2), memmap(tmp_path / "b", second)
    convert(cli, *sources, tmp_path / "c")
    assert_same(loaded(tmp_path / "c", ndim=2), torch.cat([cut(first), cut(second)], 1))


@pytest.mark.parametrize("name", FORMATS)
def test_other_environments_follow_one_another(cli, tmp_path, name):
    first, second = grid(3, 9), oracle.steps(50, 54)
    first["episode"], second["episode"] = torch.zeros(3, 9).long(), torch.tensor([0, 0, 0, -1])
    convert(cli, checkpoint(tmp_path / "a", first, ndim=2), tmp_path / "b", "--to", name)
    convert(cli, tmp_path / "b", memmap(tmp_path / "c", second), tmp_path / "d")
    expected = torch.cat([cut(first).reshape(-1), cut(second)])
    expected["episode"] = torch.tensor([0] * 9 + [1] * 9 + [2] * 9 + [3, 3, 3, -1])
    assert_same(loaded(tmp_path / "d"), expected)


def test_an_episode_ends_where_rows_were_lost(cli, tmp_path, monkeypatch):
    rows = oracle.steps(0, 12)
    monkeypatch.setattr(Finished, "before_gaps", torch.tensor([8]).numpy())
    convert(cli, checkpoint(tmp_path / "a", rows), tmp_path / "b")
    assert_same(loaded(tmp_path / "b"), torch.cat([cut(rows[:9]), rows[9:]]))


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (None, "missing"),
        (torch.zeros(4), "float32 of shape ()"),
        (torch.zeros(4, 2).long(), "(2,)"),
    ],
)
def test_sources_that_differ(cli, tmp_path, value, words):
    rows = oracle.steps(0, 4)
    other = rows.exclude("step") if value is None else rows.clone().set("step", value)
    first, second = memmap(tmp_path / "a", rows), memmap(tmp_path / "b", other)
    assert_fails(cli, second, '"step"', first, second, "int64", words, status=2, others=[first])


def test_ids_that_would_overflow(cli, tmp_path):
    rows = oracle.steps(0, 2).set("episode", torch.tensor([0, 200], dtype=torch.uint8))
    path = memmap(tmp_path / "a", rows)
    assert_fails(cli, path, '"episode"', "uint8", others=[path])


def test_rows_with_nothing_to_mark(cli, tmp_path):
    path = memmap(tmp_path / "a", oracle.steps(0, 2).select("step"))
    assert "nothing marks" in convert(cli, path, path, tmp_path / "b").err


@pytest.mark.parametrize("make", [checkpoint, stock])
def test_a_turned_ring_is_renumbered(cli, tmp_path, make):
    rows = oracle.steps(0, 7).set("index", torch.arange(7) % 5)
    convert(cli, make(tmp_path / "a", rows[:4], rows[4:], max_size=5), tmp_path / "b")
    assert_same(loaded(tmp_path / "b"), rows[2:].set("index", torch.arange(5)))


def test_named_environments_are_flattened(cli, tmp_path):
    for name, envs in (("a", 2), ("b", 3)):
        checkpoint(tmp_path / name, grid(envs, 4).refine_names("env", "time"), ndim=2)
    convert(cli, *(tmp_path / name for name in "abc"))
    assert loaded(tmp_path / "c")["step"].tolist() == [*range(8), *range(12)]
