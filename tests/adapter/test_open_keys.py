"""`rbstorage.open(path, keys=...)`."""

import pickle

import pytest
import torch
from tensordict import TensorDict, tensorclass
from torchrl.data import PrioritizedSampler, ReplayBuffer, SliceSampler

import rbstorage
from rbstorage import SafeMemmapStorage
from rbstorage.pool.reader import KindReader
from tests.adapter.test_open import SAMPLERS, episodes, saved
from tests.oracle import assert_same

IDS = ("collector", "traj_ids")
NEXT = [("next", name) for name in ("pixels", "reward", "done", "truncated", "terminated")]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("keys") / "saved", 50)


def saved_rows(path, rows):
    with SafeMemmapStorage(10) as storage:
        (rb := ReplayBuffer(storage=storage)).extend(rows)
        rbstorage.save(rb, path / "saved")
    return path / "saved"


@pytest.mark.parametrize(
    ("keys", "meant"),
    [
        ("pixels", ["pixels"]),
        ("next", NEXT),
        (("next", "pixels"), NEXT[:1]),
        ("next.pixels", NEXT[:1]),
        (("pixels", "step"), ["pixels", "step"]),
        ({"step", "collector"}, ["step", IDS]),
        (["next/reward", ["next", "pixels"], ("step",), "step"], [*NEXT[:2], "step"]),
    ],
)
def test_keys_as_people_type_them(path, keys, meant):
    opened, expected = rbstorage.open(path, keys=keys), episodes(0, 50).select(*meant)
    for each in (opened, pickle.loads(pickle.dumps(opened))):
        assert_same(each[:].clone(), expected)
        batch = each.sample(8)
        assert_same(batch.exclude("index"), expected[batch["index"]])
    assert opened.storage.stats() == rbstorage.open(path).storage.stats()


@pytest.mark.parametrize("keys", ["pixel", ["step", ("next", "nope")], [], "", [()], 3])
def test_an_unknown_key_gets_the_list_of_keys(path, keys):
    with pytest.raises(ValueError, match=r'"step".*\("next", "reward"\)'):
        rbstorage.open(path, keys=keys)


def test_no_other_frame_is_decoded(path, monkeypatch):
    counts, gather = [], KindReader.gather

    def counting(reader, ids, *others):
        counts.append(len(ids))
        gather(reader, ids, *others)

    monkeypatch.setattr(KindReader, "gather", counting)
    for keys in ("step", "pixels"):
        rbstorage.open(path, keys=keys).sample(8)
    assert counts == [8 * 4]


@pytest.mark.parametrize("name", [name for name in SAMPLERS if "slices" in name])
def test_a_slice_sampler_gets_the_keys_that_end_episodes(path, name):
    batches = []
    for keys in ("step", None):
        opened = rbstorage.open(path, keys=keys, sampler=SAMPLERS[name]())
        opened.set_rng(torch.Generator().manual_seed(0))
        batches.append(opened.sample(16))
    assert "pixels" not in batches[0] and ("next", "terminated") in batches[0]
    assert (batches[0]["step"].view(-1, 4) // 9).diff().count_nonzero() == 0
    if "prioritized" not in name:  # It draws from numpy's generator.
        assert_same(batches[0], batches[1].select(*batches[0].keys(True, True)))


def test_a_later_sampler_is_refused_if_it_would_go_by_other_keys(path):
    opened = rbstorage.open(path, keys=["step", "next"])
    opened.set_sampler(SliceSampler(slice_len=4, traj_key=IDS))
    with pytest.raises(ValueError, match=r"traj_ids.*leave out"):
        opened.sample(8)


def test_priorities(path):
    opened = rbstorage.open(path, keys="step", sampler=PrioritizedSampler(50, 1, 1))
    opened.update_priority(torch.tensor([5]), torch.tensor([1e9]))
    assert opened.sample(20)["step"].tolist() == [5] * 20


def test_entries_of_a_pytree_never_change_places(tmp_path):
    first, second = torch.arange(6), torch.ones(6)
    path = saved_rows(tmp_path, {"a": first, "b": (first, {"c": second, "d": first})})
    rows = rbstorage.open(path, keys=[("b", 0), "b.1.c"])[torch.arange(6)]
    torch.testing.assert_close(rows, {"b": (first, {"c": second})})
    with pytest.raises(ValueError, match=r'not \("b", "0"\)'):
        rbstorage.open(path, keys="b.1")


@tensorclass
class Step:
    action: torch.Tensor
    state: TensorDict


def test_a_tensorclass_has_none_for_what_is_left_out(tmp_path):
    state = TensorDict(x=torch.ones(6), y=torch.zeros(6), batch_size=[6])
    path = saved_rows(tmp_path, Step(torch.arange(6), state, batch_size=[6]))
    batch = rbstorage.open(path, keys="state.x")[torch.arange(6)]
    assert type(batch) is Step and batch.action is None
    assert_same(batch.state, state.select("x"))
