import numpy as np
import pytest
import torch
from PIL import Image
from tensordict import TensorDict
from torchrl.data import TensorDictReplayBuffer

import rbstorage
from rbstorage import SafeMemmapStorage, StorageWarning
from tests import oracle
from tests.cli.conftest import contents, die_after, filled, flip


@pytest.mark.parametrize("backend", ["memmap", "zarr"])
def test_a_live_store_shows_its_own_stats(cli, tmp_path, backend):
    rb = filled(tmp_path, backend=backend)
    before = contents(tmp_path)
    (store,) = cli("inspect", tmp_path, "--json").json["stores"]
    stats = rb.storage.stats().as_dict()
    del stats["pinned_bytes"]
    assert {name: store[name] for name in stats} == stats
    assert (store["status"], store["backend"]) == ("live", backend)
    assert sum(tier["planes"] for tier in store["tiers"]) == 104
    assert contents(tmp_path) == before
    assert "100 of 200 rows" in cli("inspect", tmp_path).out


def test_every_kind_of_directory(cli, tmp_path, monkeypatch):
    def statuses(path):
        return [(s["status"], s["rows"]) for s in cli("inspect", path, "--json").json["stores"]]

    rb = filled(tmp_path / "closed")
    rbstorage.save(rb, tmp_path / "saved")
    rb.storage.dumps(tmp_path / "dumped")
    rb.storage.close()
    die_after(lambda: filled(tmp_path / "killed"))
    unwritten = SafeMemmapStorage(10, scratch_dir=tmp_path / "unwritten")
    monkeypatch.setenv("WORLD_SIZE", "16")
    for rank in (10, 2):
        monkeypatch.setenv("RANK", str(rank))
        filled(tmp_path / "ranks", rows=rank).storage.close()

    assert (
        statuses(tmp_path / "closed") == statuses(tmp_path / "closed/rbstore") == [("closed", 100)]
    )
    assert statuses(tmp_path / "saved") == statuses(tmp_path / "dumped") == [("checkpoint", 100)]
    assert statuses(tmp_path / "killed") == [("interrupted", 100)]
    assert statuses(unwritten.scratch_dir) == [("unwritten", 0)]
    assert statuses(tmp_path / "ranks") == [("closed", 2), ("closed", 10)]
    cli("inspect", tmp_path).assert_refused(f"Try {tmp_path / 'closed'}")
    cli("inspect", tmp_path / "ranks", "--png", tmp_path / "a.png").assert_refused("rank-2")
    cli("inspect", tmp_path / "absent").assert_refused("does not exist")
    cli("inspect", __file__).assert_refused("is a file")


def test_the_ram_tier_shows_but_cannot_be_drawn(cli, tmp_path):
    with pytest.warns(StorageWarning):
        rb = filled(tmp_path / "run", 500, 500, noise=True, disk_budget="400kB", ram_budget="9MB")
    (store,) = cli("inspect", tmp_path / "run", "--json").json["stores"]
    assert [tier["tier"] for tier in store["tiers"]] == ["disk", "ram"]
    assert store["ram_shards"] == rb.storage.stats().ram_shards
    steps = store["episodes"]["steps"]
    assert 0 < steps < 500 and f"in {steps} of the rows" in cli("inspect", tmp_path / "run").out
    run = cli("inspect", tmp_path / "run", "--rows", "0,499", "--png", tmp_path / "a.png")
    run.assert_refused("Row 499 is in the RAM fallback")


def test_an_unreadable_record_is_bad_news(cli, tmp_path):
    filled(tmp_path).storage.close()
    flip(tmp_path / "rbstore/state", 40)
    run = cli("inspect", tmp_path)
    assert run.status == 1 and "rbstore/state is damaged" in run.err


def store_of(directory, **leaves):
    with SafeMemmapStorage(20, scratch_dir=directory) as storage:
        TensorDictReplayBuffer(storage=storage).extend(TensorDict(leaves, [20]))
    return directory


def episodes_in(cli, directory):
    return cli("inspect", directory, "--json").json["stores"][0]["episodes"]


@pytest.mark.parametrize("end", ["live", "killed", "closed"])
def test_episodes_of_a_ring_that_has_turned(cli, tmp_path, end):
    def run():
        rb, data = filled(tmp_path, 0, 20), oracle.steps(0, 27)
        data["next", "done"][[9, 12, 22]] = True
        rb.extend(data[:15])
        rb.extend(data[15:])
        return rb

    rb = die_after(run) if end == "killed" else run()
    if end == "closed":
        rb.storage.close()
    # They are the steps 7-9, 10-12, 13-22 and 23-26, and a step's reward is an eighth of it.
    assert episodes_in(cli, tmp_path) == {
        "count": 4,
        "steps": 20,
        "lengths": {"min": 3, "mean": 5, "max": 10},
        "reward_key": ["next", "reward"],
        "returns": {"min": 3, "mean": 330 / 32, "max": 175 / 8},
    }
    out = cli("inspect", tmp_path).out
    assert "4 episodes" in out and "3 to 10 steps, mean 5" in out and "3 to 21.875" in out


@pytest.mark.parametrize(
    "leaves",
    [
        {"reward": torch.ones(20)},
        {"done": torch.ones(20, 8, 1, dtype=torch.bool), "episode": torch.arange(20)},
        {"episode": torch.arange(20) % 2},
    ],
    ids=["no ids or flags", "rows of several steps", "ids that come back"],
)
def test_episodes_that_cannot_be_told_are_not_guessed(cli, tmp_path, leaves):
    assert episodes_in(cli, store_of(tmp_path, **leaves)) is None
    run = cli("inspect", tmp_path)
    assert (run.status, run.err) == (0, "") and "Lengths" not in run.out


@pytest.mark.parametrize("reward", [{}, {"reward": torch.ones(20, 3)}])
def test_there_are_no_returns_without_one_reward_a_step(cli, tmp_path, reward):
    found = episodes_in(cli, store_of(tmp_path, episode=torch.arange(20) // 5, **reward))
    assert (found["count"], found["returns"]) == (4, None)
    assert "Returns" not in cli("inspect", tmp_path).out


def test_returns_that_are_not_finite_stay_json(cli, tmp_path):
    reward = torch.ones(20, dtype=torch.bfloat16).index_fill(0, torch.tensor(0), torch.inf)
    found = episodes_in(cli, store_of(tmp_path, episode=torch.arange(20) // 5, reward=reward))
    assert found["returns"] == {"min": 5, "mean": None, "max": None}


def test_key_names_are_not_markup(cli, tmp_path):
    name = "[red]:smile:[/nope]\N{GREEK SMALL LETTER ALPHA}"
    store = store_of(tmp_path / "[b]", **{name: oracle.steps(0, 20)["pixels"]})
    run = cli("inspect", store, "--png", tmp_path / "a.png")
    assert run.status == 0 and name in run.out and str(store) in run.out


def place_of(frame, sheet):
    frame = frame.numpy().reshape(-1, 32, 32).transpose(1, 2, 0)
    for top, left in np.argwhere((sheet[:-31, :-31] == frame[0, 0]).all(axis=2)).tolist():
        if (sheet[top : top + 32, left : left + 32] == frame).all():
            return top, left
    return None


@pytest.mark.parametrize(
    ("shape", "form"),
    [
        ((32, 32), lambda stacks: stacks),
        ((32, 32), lambda stacks: stacks / 255),
        ((3, 32, 32), lambda stacks: stacks),
        ((3, 32, 32), lambda stacks: stacks.flatten(1, 2).permute(0, 2, 3, 1)),
    ],
)
def test_the_sheet_shows_the_frames_of_the_rows_in_order(cli, tmp_path, shape, form):
    stacks = oracle.steps(0, 20, shape, noise=True)["pixels"]
    store = store_of(tmp_path / "run", pixels=form(stacks))
    assert cli("inspect", store, "--rows", "-1,3", "--png", tmp_path / "a.png").status == 0
    sheet = np.array(Image.open(tmp_path / "a.png"))
    places = [place_of(frame, sheet) for row in (19, 3) for frame in stacks[row]]
    assert places == sorted(places) and len({top for top, _ in places}) == 2
    assert place_of(stacks[10, 0], sheet) is None


def test_rows_as_people_type_them(cli, tmp_path):
    store, png = (
        store_of(tmp_path / "run", pixels=oracle.steps(0, 20)["pixels"]),
        tmp_path / "a.png",
    )
    sheets = set()
    for text in ("17,18,19", "17-19", "[17, 18, 19]", "17 18 -1", "17,18-19,"):
        assert cli("inspect", store, "--rows", text, "--png", png).status == 0
        sheets.add(png.read_bytes())
    assert len(sheets) == 1
    causes = {"20": "0 to 19", "-21": "0 to 19", "1,000": "ambiguous", "9-3": "backwards"}
    for text, cause in {**causes, "": "''", "a": "'a'", "0-19," * 4: "64 rows"}.items():
        cli("inspect", store, "--rows", text, "--png", png).assert_refused(cause)
    cli("inspect", store, "--rows", "0").assert_refused("--png")
    cli("inspect", store, "--png", tmp_path / "absent/a.png").assert_refused("cannot be written")
    states = store_of(tmp_path / "states", state=torch.zeros(20, 3))
    cli("inspect", states, "--png", png).assert_refused("nothing to draw")
