"""`Episodes` as a sequence, its statistics, and saving it."""

import pickle

import numpy as np
import pytest
import torch
from tensordict import NonTensorStack, TensorDict
from torchrl.data import ReplayBuffer, SliceSampler

import rbstorage
from rbstorage import ArrayBuffer, Episodes, FrameStack, SchemaError
from rbstorage.cli.main import main
from rbstorage.episodes import saving, statistics
from tests.episodes.conftest import LENGTHS
from tests.episodes.sets import plain, steps_of, write
from tests.volumes import MB, volume


def firsts(episodes):
    return [int(episode["step"][0]) for episode in episodes]


def test_an_episode_is_a_tensordict_of_its_steps(demos):
    assert len(demos) == 4 and demos.lengths.tolist() == LENGTHS
    assert list(map(plain, demos)) == list(map(plain, steps_of(LENGTHS).split(LENGTHS)))
    assert isinstance(demos[-2], TensorDict) and demos[-2].shape == (5,)
    assert demos[2]["task"][0] == "task 2"
    assert "episodes=4, steps=11" in repr(demos)


def test_indices(demos):
    assert (
        firsts(demos[::-2])
        == firsts(demos[[3, 1]])
        == firsts(demos[torch.tensor([-1, 1])])
        == [9, 3]
    )
    assert firsts(demos[demos.lengths > 2]) == [0, 4]
    assert firsts(demos[1:][1:]) == [4, 9] and firsts(demos[[]]) == []
    assert firsts([demos[np.int8(1)], demos[torch.tensor(2)]]) == [3, 4]
    assert firsts(pickle.loads(pickle.dumps(demos[[3, 0, 3]]))) == [9, 0, 9]
    for index in (4, -5, [0, 4], "action", 1.0, [True], (0, 1), [[0]]):
        with pytest.raises(IndexError, match="episodes"):
            demos[index]


def test_a_change_to_an_episode_stays_in_that_copy(demos):
    episode = demos[0]
    episode["action"] += 1
    episode["obs", "pixels"][1] = 0
    episode.set_at_("task", "other", 1)
    assert not episode["obs", "pixels"][1].any() and episode["task"][1] == "other"
    assert plain(demos[0]) == plain(steps_of(LENGTHS)[:3])


def test_frames_are_decoded_only_when_they_are_used(demos, decoded):
    assert firsts(demos.where(lambda e: e["action"].sum() < -2 and e["task"][0] != "task 3")) == [4]
    assert not decoded
    assert demos[2]["obs", "pixels"][1, 0, 0, 0] == 5
    assert decoded == [1]
    for predicate in (lambda episode: episode["next", "done"], lambda episode: None):
        with pytest.raises(ValueError, match="True or False"):
            demos.where(predicate)


def test_a_split_is_seeded_and_loses_no_episode(demos):
    splits = {tuple(tuple(firsts(part)) for part in demos.split(0.75, seed)) for seed in range(9)}
    assert len(splits) > 1
    assert all(len(a) == 3 and sorted(a + b) == firsts(demos) for a, b in splits)
    assert firsts(demos.split(0.5)[0]) == firsts(demos.split(0.5)[0])
    assert [len(part) for part in demos.split(0.99)] == [3, 1]
    with pytest.raises(ValueError, match="between 0 and 1"):
        demos.split(90)
    with pytest.raises(ValueError, match="at least 2"):
        demos[:1].split(0.5)


def test_a_run_that_is_alive(tmp_path):
    with rbstorage.SafeMemmapStorage(8, scratch_dir=tmp_path / "run") as storage:
        (rb := ReplayBuffer(storage=storage)).extend(steps_of(LENGTHS))
        with Episodes(tmp_path / "run") as episodes:
            rb.extend(steps_of([8], first=50))
            assert list(map(plain, episodes)) == list(
                map(plain, steps_of(LENGTHS).split(LENGTHS)[1:])
            )


def test_dicts_of_arrays_are_tensordicts_too(tmp_path):
    with ArrayBuffer(4, n_envs=2) as buffer:
        buffer.extend({"obs": {"x": np.arange(4).reshape(2, 2)}, "done": np.eye(2, dtype=bool)})
        rbstorage.save(buffer, tmp_path / "a")
    with Episodes(tmp_path / "a") as episodes:
        assert [episode["obs", "x"].tolist() for episode in episodes] == [[0], [1, 3], [2]]


@pytest.mark.parametrize(
    ("key", "axes"), [("action", (0,)), ("obs.pixels", (0, 1, 2)), (("obs", "state"), (0,))]
)
def test_statistics(demos, monkeypatch, key, axes):
    monkeypatch.setattr(statistics, "_NUMBERS_IN_A_PIECE", 3)
    values = steps_of(LENGTHS)[3:][tuple(key.split(".")) if isinstance(key, str) else key]
    found, values = demos[1:].statistics(key), values.double().numpy()
    for name in ("mean", "std", "min", "max"):
        expected = getattr(values, name)(axes, keepdims=True)[0]
        torch.testing.assert_close(found[name], torch.tensor(expected).float())
    for level, value in found["quantiles"].items():
        expected = np.quantile(values, level, axes, keepdims=True)[0]
        torch.testing.assert_close(value, torch.tensor(expected).float())
    assert list(found["quantiles"]) == [0.01, 0.1, 0.5, 0.9, 0.99]


def test_statistics_of_many_numbers_far_from_zero(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_NUMBERS_IN_A_PIECE", 1_000)
    monkeypatch.setattr(statistics, "_MOST_NUMBERS_KEPT", 2_000)
    values = 1e9 + torch.linspace(0, 1, 20_000, dtype=torch.float64)
    path = write(tmp_path / "a", TensorDict({"x": values}, [len(values)]))
    with Episodes(path, end_key=[]) as episodes:
        found = episodes.statistics("x", quantiles=[0.25])
    assert found["std"] == pytest.approx(12**-0.5, rel=1e-3)
    assert found["quantiles"][0.25] - 1e9 == pytest.approx(0.25, abs=0.01)


def test_statistics_leave_out_the_holes_of_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(statistics, "_NUMBERS_IN_A_PIECE", 1_000)
    depth = torch.rand(9, 2, 16, 16) + 3
    depth[torch.rand(depth.shape) < 0.1], depth[4:6, 0, 3] = torch.nan, torch.inf
    depth[:2, 0] = depth[:, 1] = torch.nan
    with Episodes(
        write(tmp_path / "a", TensorDict(depth=depth, batch_size=[9])), end_key=[]
    ) as episodes:
        found = episodes.statistics("depth", [0.5])
    found["median"], real = found.pop("quantiles")[0.5], depth[depth.isfinite()].numpy()
    for name, values in found.items():
        assert values[0].item() == pytest.approx(getattr(np, name)(real), rel=1e-5)
        assert values[1].isnan()


def test_keys_that_have_no_statistics(demos):
    for key, error, words in [
        ("task", ValueError, "no real numbers"),
        ("obs", ValueError, "several keys"),
        ("actions", KeyError, '"action"'),
    ]:
        with pytest.raises(error, match=words):
            demos.statistics(key)
    with pytest.raises(ValueError, match="no episodes"):
        demos[:0].statistics("action")


TRANSFORMS = {
    "none": None,
    "a new key": lambda e: e.set("reward", e["action"].sum(-1).requires_grad_()),
    "new text": lambda e: e.set("task", NonTensorStack(*["push"] * len(e))),
    "other frames": lambda e: e.set(("obs", "pixels"), e["obs", "pixels"][:, ::2] // 2),
    "no ids or flags": lambda e: e.exclude("episode", ("next", "done")),
    "one id, no end": lambda e: e.update(
        {"episode": e["step"] * 0, "next": {"done": e["step"] < 0}}
    ),
    "shorter": lambda e: e[::2],
    "longer": lambda e: e.exclude(("next", "done"))[torch.arange(len(e)).repeat(5)],
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_saved_episodes_stay_apart_and_equal(demos, tmp_path, name):
    some, transform = demos[[2, 2, 0, 1]], TRANSFORMS[name]
    some.save(tmp_path / "a", transform)
    with Episodes(tmp_path / "a") as saved:
        expected = map(plain, map(transform or (lambda e: e), some))
        assert [plain(each.exclude("episode_id")) for each in saved] == list(expected)
        saved[::-1].save(tmp_path / "b")
        with Episodes(tmp_path / "b") as again:
            assert list(map(plain, again)) == list(map(plain, saved))[::-1]
    assert not (tmp_path / "a" / "scratch").exists()


@pytest.mark.parametrize(
    "transform",
    [None, lambda e: e[:-1], lambda e: e[:-1].exclude("episode"), lambda e: e.exclude("next")],
    ids=["whole", "shortened", "no ids", "no flags"],
)
def test_no_slice_of_a_saved_set_joins_episodes(demos, tmp_path, transform):
    demos[[0, 0, 2, 0]].save(tmp_path / "a", transform)
    rb = rbstorage.open(tmp_path / "a", sampler=SliceSampler(slice_len=2), batch_size=200)
    with rb.storage:
        assert (rb.sample()["step"].view(-1, 2).diff() == 1).all()


def test_an_end_flag_that_a_transform_sets_splits_the_episode(demos, tmp_path):
    with pytest.warns(rbstorage.StorageWarning, match="divide them into 2"):
        demos[:1].save(tmp_path / "a", lambda e: e.set(("next", "done"), e["step"][:, None] >= 1))
    with Episodes(tmp_path / "a") as saved:
        assert saved.lengths.tolist() == [2, 1]


def test_ids_of_text_get_numbers_beside_them(demos, tmp_path):
    def named(episode):
        return episode.select("step").set("episode_id", NonTensorStack(*["demo"] * len(episode)))

    demos.save(tmp_path / "a", named)
    with Episodes(tmp_path / "a") as saved:
        assert torch.equal(saved.lengths, demos.lengths) and saved[0]["episode_id"][0] == "demo"


def test_a_saved_set_merges_with_the_one_that_it_came_from(tmp_path):
    with Episodes(source := write(tmp_path / "a", steps_of([3, 2]))) as episodes:
        episodes[1:].save(tmp_path / "b")
    assert main(["convert", str(tmp_path / "b"), str(source), str(tmp_path / "c")]) == 0
    with Episodes(tmp_path / "c") as merged:
        assert merged.lengths.tolist() == [2, 3, 2]


def test_saving_decodes_a_few_frames_at_a_time(tmp_path, monkeypatch, decoded):
    monkeypatch.setattr(saving, "_PIECE_BYTES", 10_000)
    with Episodes(write(tmp_path / "a", steps_of([30]))) as episodes:
        episodes.save(tmp_path / "b", lambda episode: episode.set("action", -episode["action"]))
    assert sum(decoded) == 30 and max(decoded) <= 4


def test_a_saved_set_shares_the_stacks_that_were_declared(tmp_path):
    stacks = torch.rand(43, 100).unfold(0, 4, 1).mT.reshape(40, 400)
    path = write(tmp_path / "a", TensorDict({"x": stacks}, [40]), frames={"x": FrameStack(4, -1)})
    with Episodes(path, end_key=[]) as episodes:
        episodes.save(tmp_path / "b")
    with rbstorage.open(tmp_path / "b").storage as storage:
        assert storage.stats().planes == 43


@pytest.mark.parametrize(
    ("late", "error", "words"),
    [
        (lambda e: 1 / 0, ZeroDivisionError, "zero"),
        (lambda e: None, ValueError, "episode 2 it gave NoneType"),
        (lambda e: e.select(), ValueError, "some key"),
        (lambda e: e[:0], ValueError, "where"),
        (lambda e: e.exclude("action"), SchemaError, "missing in episode 2"),
        (lambda e: e.set("action", e["action"].double()), SchemaError, "float64"),
    ],
)
def test_a_save_that_fails_leaves_nothing(demos, tmp_path, late, error, words):
    with pytest.raises(error, match=words):
        demos.save(tmp_path / "a", lambda episode: late(episode) if len(episode) == 5 else episode)
    assert not list(tmp_path.iterdir())


def test_a_save_that_does_not_fit(tmp_path):
    noise = torch.randint(256, (300, 3, 64, 64), dtype=torch.uint8)
    path = write(tmp_path / "a", TensorDict({"pixels": noise}, [300]))
    with Episodes(path, end_key=[]) as episodes, volume(size=2 * MB) as root:
        with pytest.raises(rbstorage.StorageFullError, match="another disk"):
            episodes.save(root / "b")
        assert not list(root.iterdir())


def test_saving_replaces_nothing(demos, tmp_path):
    with Episodes(write(tmp_path / "a", steps_of([2]))) as episodes:
        with pytest.raises(FileExistsError, match="already exists"):
            demos.save(tmp_path / "a")
        with pytest.raises(ValueError, match="inside"):
            episodes.save(tmp_path / "a" / "b")
    with pytest.raises(ValueError, match="no episodes"):
        demos[:0].save(tmp_path / "b")
